// With --seed or --seeds, runs the simulation as a command. Otherwise runs its tests.
#include <gtest/gtest.h>

#include <charconv>
#include <iostream>
#include <optional>
#include <span>

#include "simulation/simulate.hpp"
#include "simulation/sweep.hpp"

namespace weft::simulation {
namespace {

constexpr int bad_usage = 2;
constexpr const char* usage =
    R"(usage: weft_simulation_tests [--checker] --seed=N               replay one seed, and print its steps
       weft_simulation_tests [--checker] --seeds=N [--first=N]  run N seeds, from 1 or from the first
       weft_simulation_tests [--gtest_...]                      run the tests

--checker runs the memory checker, in place of the program with every kind of operation.
)";

bool read_flag(std::string_view argument, std::string_view name, std::optional<std::uint64_t>& value) {
  if (!argument.starts_with(name)) return false;
  const char* end = argument.data() + argument.size();
  const auto [stop, error] = std::from_chars(argument.data() + name.size(), end, value.emplace());
  return error == std::errc{} && stop == end;
}

int replay(Simulate* program, std::uint64_t seed) {
  Coverage reach{};
  std::cout << std::unitbuf;  // The last steps before a crash matter most.
  program(seed, &std::cout, reach);
  std::cout << "seed " << seed << " passed\n";
  return EXIT_SUCCESS;
}

int run_many(Simulate* program, std::uint64_t first, std::uint64_t count) {
  const Sweep outcome = sweep(program, first, count, SIZE_MAX);
  for (std::size_t index = 0; index < milestone_names.size(); ++index) {
    if (outcome.reach[index] != 0) std::cout << outcome.reach[index] << "\treached: " << milestone_names[index] << '\n';
  }
  std::cout << outcome.failed.size() << " of " << count << " seeds failed";
  if (!outcome.failed.empty()) std::cout << "; replay the first with --seed=" << outcome.failed.front();
  std::cout << '\n';
  return outcome.failed.empty() ? EXIT_SUCCESS : EXIT_FAILURE;
}

int run_command(std::span<char*> arguments) {
  Simulate* program = simulate;
  std::optional<std::uint64_t> seed;
  std::optional<std::uint64_t> count;
  std::optional<std::uint64_t> first;
  const bool is_understood = std::ranges::all_of(arguments, [&](std::string_view argument) {
    if (argument == "--checker") program = simulate_checker;
    return argument == "--checker" || read_flag(argument, "--seed=", seed) || read_flag(argument, "--seeds=", count) ||
           read_flag(argument, "--first=", first);
  });
  if (is_understood && seed && !count && !first) return replay(program, *seed);
  if (is_understood && count && !seed) return run_many(program, first.value_or(1), *count);
  std::cerr << usage;
  return bad_usage;
}

}  // namespace
}  // namespace weft::simulation

int main(int argc, char** argv) {
  ::testing::InitGoogleTest(&argc, argv);
  if (argc == 1) return RUN_ALL_TESTS();
  return weft::simulation::run_command({argv + 1, argv + argc});
}
