// What a test asks of a kernel: a few calls, as plain data. One kernel for each level plays any script, so that nvcc
// compiles the kernel header four times in all, and host threads can play the same scripts.
#pragma once

#include <weft/device/arguments.hpp>

#include <cstddef>
#include <cstdint>

namespace weft::test {

using device::Counter;
using device::Part;
using device::Status;

enum class Level : std::uint8_t { thread, warp, block, grid };

/// A launch. Its threads form teams, which are the groups of its level.
struct Shape {
  Level level = Level::thread;
  std::uint32_t blocks = 1;
  std::uint32_t threads = 1;
};

/// The arguments that may differ between teams and rounds.
struct Job {
  Part part{};
  Counter counter{};
  std::uint32_t channel = 0;
};

enum class Action : std::uint8_t {
  put_single,
  put_multi,
  put_multi_partial,
  counter_inc,
  test_request,
  poll_request,
  wait_request,
  read_counter,
  wait_counter,
  reset_counter,
  compare,
  wipe,
  mark,
  hold,
  rest
};

WEFT_ANYWHERE constexpr std::uint32_t bit_of(Status status) { return 1U << static_cast<std::uint32_t>(status); }

/// One call, and what it must answer. steps.hpp makes them.
struct Step {
  static constexpr std::uint32_t every_block = ~std::uint32_t{0};

  Action action = Action::rest;
  device::List list{};
  device::Counters counters{};
  Job job{};
  const Job* jobs = nullptr;  ///< In place of `job`: one for each round.
  const Part* parts = nullptr;
  const std::byte* original = nullptr;
  std::byte* bytes = nullptr;
  std::uint64_t value = 0;
  std::uint64_t value_per_round = 0;
  std::uint64_t limit_ns = 5'000'000'000;
  std::uint32_t jobs_per_team = 0;
  std::uint32_t number = 0;   ///< How many parts, or which counter.
  std::uint32_t request = 0;  ///< 1 or 2, or 0 for none.
  std::uint32_t block = every_block;
  std::uint32_t allowed = bit_of(Status::ok);
  bool is_exit = false;
  bool no_delay = false;
};

/// In memory that the host can use while the kernel runs. Plain stores are enough: any one fault will do.
struct Report {
  static constexpr std::uint32_t max_steps = 12;  ///< Keeps a script within 4 KiB of kernel arguments.

  struct Fault {
    std::uint64_t is_set, status, team, round, value;
  };

  std::uint64_t runs;
  std::uint64_t marks;      ///< How many rounds have come to a `mark`.
  std::uint64_t permits;    ///< How many rounds may pass a `hold`.
  Fault faults[max_steps];  // std::array is not for kernels.
};

struct Script {
  Step steps[Report::max_steps];
  Report* report = nullptr;
  std::uint32_t count = 0;
  std::uint32_t rounds = 1;
};
static_assert(sizeof(Script) <= 4096);

}  // namespace weft::test
