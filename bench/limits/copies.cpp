// The limits of memory that both sides have mapped: one copy, whole or as a list, by one core or by two.
#include "limits/limits.hpp"

#include <algorithm>
#include <cstring>
#include <random>

namespace weft::bench {
namespace {

/// Times `work(part, count)` for each core's part. The cores never wait for each other, so this is the most they can
/// do.
void time_parts(benchmark::State& state, std::size_t size, std::size_t cores,
                const std::function<void(std::size_t part, std::uint64_t count)>& work) {
  time_stream(state, size, [&](std::uint64_t count) {
    if (cores == 1) return work(0, count);
    on_two_cores([&] { work(0, count); }, [&] { work(1, count); });
  });
}

void copy_whole(benchmark::State& state, std::size_t size, std::size_t cores, Copy copy) {
  const HeapMemory source{size, fresh}, target{size, stale};
  time_parts(state, size, cores, [&](std::size_t part, std::uint64_t count) {
    const std::size_t share = size / cores;
    std::byte* const to = target.data() + part * share;
    const std::byte* const from = source.data() + part * share;
    for (std::uint64_t i = 0; i < count; ++i) {
      copy(to, from, share);
      benchmark::ClobberMemory();
    }
  });
  verify_pattern(target.bytes(), fresh);
}

std::vector<std::size_t> shuffled_offsets(std::size_t elements, std::size_t stride, unsigned seed) {
  std::vector<std::size_t> offsets(elements);
  for (std::size_t i = 0; i < elements; ++i) offsets[i] = i * stride;
  std::ranges::shuffle(offsets, std::mt19937{seed});
  return offsets;
}

/// As in `weft perf`, the elements lie a cache line apart, and in another order on each side.
void copy_list(benchmark::State& state, std::size_t size, std::size_t elements, std::size_t cores) {
  const std::size_t stride = (size / cache_line + 1) * cache_line;
  const HeapMemory source{elements * stride, fresh}, target{elements * stride, stale};
  const std::vector from = shuffled_offsets(elements, stride, 1), to = shuffled_offsets(elements, stride, 2);
  time_parts(state, size * elements, cores, [&](std::size_t part, std::uint64_t count) {
    const std::size_t first = part * elements / cores, end = (part + 1) * elements / cores;
    for (std::uint64_t pass = 0; pass < count; ++pass) {
      for (std::size_t i = first; i < end; ++i) std::memcpy(target.data() + to[i], source.data() + from[i], size);
      benchmark::ClobberMemory();
    }
  });
  for (std::size_t i = 0; i < elements; ++i) {
    verify(std::memcmp(target.data() + to[i], source.data() + from[i], size) == 0, "an element");
  }
}

}  // namespace

void add_copy_cases() {
  for (const std::size_t cores : {1, 2}) {
    const std::string who = cores == 1 ? "one_core" : "two_cores";
    const auto add_whole = [&](const char* stores, Copy copy, std::size_t smallest) {
      add_cases("memcpy/" + who + stores, powers_of_two(smallest, 256 * MiB),
                [=](benchmark::State& state, std::size_t size) { copy_whole(state, size, cores, copy); });
    };
    add_whole("/plain", copy_plain, cores == 1 ? 8 : 4 * KiB);
    if (streaming_copy() != nullptr) add_whole("/streaming", streaming_copy(), 4 * KiB);
    add_case("list/" + who + "/4096x256", [=](benchmark::State& state) { copy_list(state, 4096, 256, cores); });
    add_case("list/" + who + "/576x2048", [=](benchmark::State& state) { copy_list(state, 576, 2048, cores); });
  }
}

}  // namespace weft::bench
