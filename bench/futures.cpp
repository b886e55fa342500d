// Futures: the cost of each way to take an outcome, without any transport.
#include <benchmark/benchmark.h>

#include <weft/weft.hpp>

#include <vector>

namespace weft {
namespace {

/// Completed by the benchmark itself.
struct Manual final : detail::State<int> {
  void interrupt(Errc /*reason*/, detail::Clock::time_point /*when*/) override {}
  detail::Executor* driver() noexcept override { return nullptr; }
};

void future_ready_get(benchmark::State& state) {
  for ([[maybe_unused]] auto round : state) {
    Future<int> future{std::in_place, 1};
    benchmark::DoNotOptimize(future);
    benchmark::DoNotOptimize(future.get());
  }
}
BENCHMARK(future_ready_get);

void future_complete_get(benchmark::State& state) {
  for ([[maybe_unused]] auto round : state) {
    auto* source = new Manual;
    Future<int> future{source};
    source->succeed(1);
    benchmark::DoNotOptimize(future.get());
  }
}
BENCHMARK(future_complete_get);

void future_then(benchmark::State& state) {
  for ([[maybe_unused]] auto round : state) {
    auto* source = new Manual;
    Future<int> next = Future<int>{source}.then([](int value) { return value + 1; });
    source->succeed(1);
    benchmark::DoNotOptimize(next.get());
  }
}
BENCHMARK(future_then);

Future<void> await_each(Manual** current) {
  for (int value = 1; value != 0;) {
    *current = new Manual;
    value = co_await Future<int>{*current};
  }
}

void future_resume_coroutine(benchmark::State& state) {
  Manual* current = nullptr;
  Future<void> loop = await_each(&current);
  for ([[maybe_unused]] auto round : state) current->succeed(1);
  current->succeed(0);
  loop.get();
}
BENCHMARK(future_resume_coroutine);

void future_when_all(benchmark::State& state) {
  std::vector<Manual*> sources(static_cast<std::size_t>(state.range(0)));
  for ([[maybe_unused]] auto round : state) {
    std::vector<Future<int>> futures;
    futures.reserve(sources.size());
    for (Manual*& source : sources) futures.emplace_back(source = new Manual);
    auto all = when_all(std::move(futures));
    for (Manual* source : sources) source->succeed(1);
    benchmark::DoNotOptimize(all.get());
  }
  state.SetItemsProcessed(state.iterations() * state.range(0));
}
BENCHMARK(future_when_all)->Arg(8)->Arg(1024);

void future_round_trip_to_worker_thread(benchmark::State& state) {
  const Worker worker{Context{}};
  for ([[maybe_unused]] auto round : state) worker.run([] {}).get();
}
BENCHMARK(future_round_trip_to_worker_thread)->UseRealTime();

}  // namespace
}  // namespace weft
