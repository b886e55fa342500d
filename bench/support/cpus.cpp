// Takes its CPUs from those that the process was started with, so `taskset` chooses them.
#include "support/cpus.hpp"

#include <sched.h>

#include <cerrno>
#include <system_error>
#include <vector>

namespace weft::bench {
namespace {

const cpu_set_t& allowed() {
  static const cpu_set_t cpus = [] {
    cpu_set_t set{};
    if (sched_getaffinity(0, sizeof set, &set) != 0)
      throw std::system_error{errno, std::generic_category(), "affinity"};
    return set;
  }();
  return cpus;
}

void run_on(const cpu_set_t& cpus) {
  if (sched_setaffinity(0, sizeof cpus, &cpus) != 0) throw std::system_error{errno, std::generic_category(), "pinning"};
}

}  // namespace

int cpu_for(Role role) {
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed())) cpus.push_back(cpu);
  }
  // Neighbours may be two threads of one core, and the first CPU takes the most interrupts.
  const auto index = static_cast<std::size_t>(role);
  return cpus[cpus.size() >= 8 ? 2 * index + 1 : (index + index / cpus.size()) % cpus.size()];
}

void pin_this_thread(Role role) {
  cpu_set_t one{};
  CPU_SET(cpu_for(role), &one);
  run_on(one);
}

void unpin_this_thread() { run_on(allowed()); }

}  // namespace weft::bench
