// A child process runs the seeds. When one ends it, the next child takes up after that seed.
#include "simulation/sweep.hpp"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include "engine/support/system.hpp"

namespace weft::simulation {
namespace {

/// For a loop that neither ends nor reads the clock. A seed takes milliseconds.
constexpr unsigned most_seconds_per_seed = 60;

/// Shared with the child.
struct Progress {
  std::uint64_t seed;
  Coverage reach;
};

[[noreturn]] void run_seeds(Simulate* program, Progress& progress, std::uint64_t first, std::uint64_t end) {
  for (std::uint64_t seed = first; seed != end; ++seed) {
    progress.seed = seed;
    ::alarm(most_seconds_per_seed);
    program(seed, nullptr, progress.reach);
  }
  std::exit(EXIT_SUCCESS);  // NOLINT(concurrency-mt-unsafe): there is one thread, and LeakSanitizer looks on exit.
}

}  // namespace

Sweep sweep(Simulate* program, std::uint64_t first, std::uint64_t count, std::size_t most_failures) {
  void* shared = ::mmap(nullptr, sizeof(Progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) detail::throw_system_error("map the progress");
  Progress& progress = *new (shared) Progress{};
  Sweep outcome;
  for (std::uint64_t next = first; next != first + count && outcome.failed.size() < most_failures;
       next = progress.seed + 1) {
    progress.seed = next;
    std::cout.flush();
    const pid_t child = ::fork();
    if (child == 0) run_seeds(program, progress, next, first + count);
    int status = 0;
    if (child < 0 || ::waitpid(child, &status, 0) != child) detail::throw_system_error("run the seeds");
    if (WIFSIGNALED(status)) std::cout << "seed " << progress.seed << ": ended by signal " << WTERMSIG(status) << '\n';
    if (status != 0) outcome.failed.push_back(progress.seed);
  }
  outcome.reach = progress.reach;
  ::munmap(shared, sizeof(Progress));
  return outcome;
}

}  // namespace weft::simulation
