// A channel's queue, with threads in the place of a kernel's: what it carries from 1 to N of them to one reader.
#include <benchmark/benchmark.h>

#include <weft/device/groups.hpp>
#include <weft/device/queue.hpp>
#include <weft/weft.hpp>

#include <cstring>
#include <thread>
#include <vector>

namespace weft::device::detail {
namespace {

constexpr std::uint32_t units = 8192;
constexpr std::uint64_t records_each = 200'000;

/// Posts the numbers below `records_each`.
void post_numbers(const Queue& queue) {
  const Thread alone;
  for (std::uint64_t number = 0, end = 0; number < records_each; ++number) {
    if (queue.post(alone, {}, reinterpret_cast<const std::byte*>(&number), sizeof number, 0, end) != Status::ok) return;
  }
}

/// Takes `count` records from `position` on, and gives the sum of their numbers. Stops early if the queue breaks.
std::uint64_t add_up_records(const Queue& queue, std::uint64_t& position, std::uint64_t count) {
  constexpr std::uint64_t batch = 256;
  std::uint64_t sum = 0;
  while (count != 0 && load_relaxed(&queue.head().is_broken) == 0) {
    const std::uint64_t before = count;
    // Acquire: sees the record that the stamp publishes.
    for (; before - count < batch && Stamp::is_for(load_acquire(queue.stamp(position)), position); --count) {
      std::uint64_t number = 0;
      std::memcpy(&number, queue.record(position) + sizeof(RecordHead), sizeof number);
      sum += number;
      position += units_for(sizeof number);
    }
    // Release: the writers may use these units again.
    store_release(&queue.head().consumed, position, Scope::system);
    if (before - count < batch) std::this_thread::yield();
  }
  return sum;
}

/// The benchmark's thread is the reader.
void channel_queue_from_producers(benchmark::State& state) {
  const auto producers = static_cast<std::uint64_t>(state.range(0));
  const Region memory = Context{}.allocate(Queue::size_for(units));
  ChannelState channel{};
  const Channels channels{.states = &channel,
                          .inbox = {},
                          .queues = memory.data(),
                          .room_timeout_ns = default_limit_ns,
                          .count = 1,
                          .units = units};
  const Queue queue{channels, 0};
  std::uint64_t position = 0;
  for ([[maybe_unused]] auto round : state) {
    std::vector<std::jthread> threads;
    threads.reserve(producers);
    for (std::uint64_t i = 0; i < producers; ++i) threads.emplace_back(post_numbers, queue);
    if (add_up_records(queue, position, producers * records_each) !=
        producers * records_each * (records_each - 1) / 2) {
      state.SkipWithError("the records that came out are not those that went in");
      break;
    }
  }
  state.SetItemsProcessed(state.iterations() * static_cast<std::int64_t>(producers * records_each));
}
BENCHMARK(channel_queue_from_producers)->RangeMultiplier(2)->Range(1, 8)->UseRealTime()->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace weft::device::detail
