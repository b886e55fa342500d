// Runs a server in a child process and its client in this one.
#pragma once

#include <cstdint>
#include <functional>

namespace weft::apps {

/// A server calls this once, when it listens.
using Announce = std::function<void(std::uint16_t port)>;

/// Returns when both have finished, and throws the error that explains a failure best, whichever side it is from.
/// The child never outlives the call. It is forked, so call this while the process has no worker and no other thread.
void run_two_processes(const std::function<void(const Announce&)>& server,
                       const std::function<void(std::uint16_t port)>& client);

}  // namespace weft::apps
