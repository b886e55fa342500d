// The mailbox: what it carries from 1 to N threads into one running worker, and what the short way costs.
#include <benchmark/benchmark.h>

#include <weft/weft.hpp>

#include <thread>
#include <vector>

#include "engine/runtime/executor.hpp"

namespace weft::detail {
namespace {

/// Needs no state of its own, so the figure is the mailbox's alone.
struct Count final : Task {
  void run() noexcept override { ++runs; }
  void reject() noexcept override {}
  alignas(cache_line) std::uint64_t runs = 0;
};

/// The benchmark's thread is the worker.
void mailbox_from_producers(benchmark::State& state) {
  constexpr std::uint64_t tasks_each = 1'000'000;
  const auto producers = static_cast<std::uint64_t>(state.range(0));
  const Executor::Lease executor = Executor::open(false, std::chrono::nanoseconds::max());
  for ([[maybe_unused]] auto round : state) {
    Count count;
    std::vector<std::jthread> threads;
    threads.reserve(producers);
    for (std::uint64_t i = 0; i < producers; ++i) {
      threads.emplace_back([&] {
        for (std::uint64_t task = 0; task < tasks_each; ++task) executor->post(count);
      });
    }
    for (unsigned idle = 0; count.runs < producers * tasks_each;) {
      if (executor->turn() == Executor::Outcome::idle && ++idle % 64 == 0) std::this_thread::yield();
    }
  }
  state.SetItemsProcessed(state.iterations() * static_cast<std::int64_t>(producers * tasks_each));
}
BENCHMARK(mailbox_from_producers)->RangeMultiplier(2)->Range(1, 8)->UseRealTime()->Unit(benchmark::kMillisecond);

void submit_on_own_thread(benchmark::State& state) {
  const Executor::Lease executor = Executor::open(true, {});
  Count count;
  for ([[maybe_unused]] auto round : state) executor->submit(count);
  benchmark::DoNotOptimize(count.runs);
  state.SetItemsProcessed(state.iterations());
}
BENCHMARK(submit_on_own_thread);

void idle_turn(benchmark::State& state) {
  const Worker worker{Context{}, Mode::inline_progress};
  for ([[maybe_unused]] auto round : state) worker.progress();
}
BENCHMARK(idle_turn);

}  // namespace
}  // namespace weft::detail
