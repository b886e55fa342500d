// Takes its CPUs from those that the process was started with, so `taskset` chooses them.
#include "support/cpus.hpp"

#include <sched.h>

#include <cerrno>
#include <system_error>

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

std::vector<int> allowed_cpus() {
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed())) cpus.push_back(cpu);
  }
  return cpus;
}

int cpu_for(Role role) {
  const std::vector<int> cpus = allowed_cpus();
  // Neighbours may be two threads of one core, and the first CPU takes the most interrupts.
  const auto index = static_cast<std::size_t>(role);
  return cpus[cpus.size() >= 8 ? 2 * index + 1 : (index + index / cpus.size()) % cpus.size()];
}

void confine_this_thread(std::initializer_list<int> cpus) {
  cpu_set_t set{};
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  run_on(set);
}

void pin_this_thread(Role role) { confine_this_thread({cpu_for(role)}); }

void unpin_this_thread() { run_on(allowed()); }

}  // namespace weft::bench
