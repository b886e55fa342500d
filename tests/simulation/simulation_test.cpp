// The seeds that CI runs, and that they are worth running: they reach everything, and each replays exactly.
#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <sstream>

#include "engine/support/text.hpp"
#include "simulation/simulate.hpp"
#include "simulation/sweep.hpp"
#include "support/sanitizers.hpp"

namespace weft::simulation {
namespace {

std::string trace_of(Simulate* program, std::uint64_t seed) {
  std::ostringstream trace;
  Coverage reach{};
  program(seed, &trace, reach);
  return trace.str();
}

/// What another process prints, with other addresses and other keys.
std::string replay_of(std::uint64_t seed) {
  const std::string command = detail::concat("/proc/", ::getpid(), "/exe --seed=", seed);
  FILE* pipe = ::popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor)
  if (pipe == nullptr) return {};
  std::string output;
  for (int sent = std::fgetc(pipe); sent != EOF; sent = std::fgetc(pipe)) output += static_cast<char>(sent);
  EXPECT_EQ(::pclose(pipe), 0);
  return output;
}

std::ptrdiff_t count_descriptors() { return std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {}); }

void expect_seeds_to_pass(Simulate* program, std::size_t first_milestone, std::size_t end_of_milestones) {
  constexpr std::uint64_t seeds = test::sanitized ? 200 : 2000;
  const Sweep outcome = sweep(program, 1, seeds, 5);
  ASSERT_TRUE(outcome.failed.empty()) << "replay with " << (program == simulate ? "" : "--checker ")
                                      << "--seed=" << outcome.failed.front();
  if (test::sanitized) return;  // So few seeds may miss the rarest milestones, which about one in a hundred reaches.
  for (std::size_t index = first_milestone; index < end_of_milestones; ++index)
    EXPECT_GE(outcome.reach[index], 5U) << "too few seeds reach: " << milestone_names[index];
}

TEST(Simulation, EverySeedKeepsToTheModelAndTogetherTheyReachEverything) {
  expect_seeds_to_pass(simulate, 0, first_of_checker.index);
}

TEST(Simulation, EverySeedPassesTheMemoryChecker) {
  expect_seeds_to_pass(simulate_checker, first_of_checker.index, milestone_names.size());
}

// In this seed a chunk lands in part and is lost with its path, and then its message is withdrawn.
TEST(Simulation, AReceiveThatALostChunkHasWrittenToDoesNotGoOnWaiting) {
  EXPECT_TRUE(sweep(simulate, 87436, 1, 1).failed.empty());
}

TEST(Simulation, ASeedGivesTheSameTraceWhateverRanBefore) {
  constexpr std::uint64_t seeds = test::sanitized ? 5 : 40;
  const auto trace = [](std::uint64_t seed) { return trace_of(seed % 4 < 2 ? simulate : simulate_checker, seed); };
  std::vector<std::string> traces;
  traces.reserve(seeds);
  for (std::uint64_t seed = 0; seed < seeds; ++seed) traces.push_back(trace(seed));
  const std::ptrdiff_t descriptors = count_descriptors();
  for (std::uint64_t seed = seeds; seed-- != 0;) EXPECT_TRUE(trace(seed) == traces[seed]) << "seed " << seed;
  EXPECT_TRUE(traces[0] != traces[1]);
  EXPECT_EQ(count_descriptors(), descriptors);
}

TEST(Simulation, TheFlagReplaysASeedInAnotherProcess) {
  const std::string trace = trace_of(simulate, 7);
  EXPECT_NE(trace.find(" succeeds"), std::string::npos);
  EXPECT_TRUE(replay_of(7) == trace + "seed 7 passed\n");
}

}  // namespace
}  // namespace weft::simulation
