// Runs a server on a second thread and its client on this one.
#pragma once

#include "common/two_processes.hpp"

namespace weft::apps {

/// As `run_two_processes`, but a thread cannot be killed: the server has to end by itself if its client fails.
void run_two_threads(const std::function<void(const Announce&)>& server,
                     const std::function<void(std::uint16_t port)>& client);

}  // namespace weft::apps
