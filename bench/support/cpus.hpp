// Which thread runs where.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

namespace weft::bench {

enum class Role : std::uint8_t { caller, worker, peer_caller, peer_worker };

/// Those that the process was started with.
std::vector<int> allowed_cpus();
/// A CPU of its own, if the process may use enough of them.
int cpu_for(Role role);

void confine_this_thread(std::initializer_list<int> cpus);
void pin_this_thread(Role role);
/// Threads inherit their maker's CPUs, so set-up, in which CUDA and Weft may start some, runs unpinned.
void unpin_this_thread();

}  // namespace weft::bench
