// Puts that a kernel makes into mapped memory: their bandwidth, and their latency from kernel to kernel.
#include "cases.hpp"
#include "contiguous.hpp"
#include "support/child.hpp"

namespace weft::bench {
namespace {

constexpr std::size_t word = sizeof(std::uint64_t);

void clear_word(std::byte* at) {
  const std::uint64_t zero = 0;
  Gpu::get().copy(at, &zero, word);
}

void expect_word(const std::byte* at, std::uint64_t expected) {
  std::uint64_t value = 0;
  Gpu::get().copy(&value, at, word);
  if (value != expected)
    throw std::runtime_error{"a counter is " + std::to_string(value) + " and not " + std::to_string(expected)};
}

Figures put_by_blocks(benchmark::State& state, std::size_t size) {
  const Gpu& gpu = Gpu::get();
  const Side side = open_session({.mode = Mode::threaded});
  const DeviceList list = side.device_list(Kind::gpu);
  const Layout layout{.count = gib / size, .size = size};
  std::byte* const counter = there(Kind::gpu, gib).address;
  const auto launch = [&] {
    kernels::put_by_blocks(gpu.launch(), list.handle(), layout, gib);
    gpu.finish();
  };
  const Timed weft = [&] {
    child::call([counter] { clear_word(counter); });
    const double seconds =
        verified(here(side, Kind::gpu), there(Kind::gpu), layout, [&] { return median_seconds_of(bulk_runs, launch); });
    child::call([counter, puts = layout.count * bulk_runs] { expect_word(counter, puts); });
    return seconds;
  };
  return compare(state, {Work::Unit::bytes, gib}, weft, [] { return contiguous_copy(Direction::put, gib); });
}

/// Both ranks are in this process, because kernels of two processes take turns.
Figures ping_pong(benchmark::State& state) {
  constexpr std::size_t rounds = 4096, payload = rounds * word;
  const Gpu& gpu = Gpu::get();
  const std::array memory{gpu.memory(), gpu.spare()};
  std::array sides{Side{{}, Mode::threaded, Role::worker, memory[0]},
                   Side{{}, Mode::threaded, Role::peer_caller, memory[1]}};
  sides[0].connect(sides[1].port());
  sides[1].accept();
  std::array<DeviceList, 2> lists;
  std::array<DeviceCounters, 2> counters;
  for (std::size_t rank = 0; rank < 2; ++rank) {
    Side& side = sides[rank];
    side.receive_keys();
    lists[rank] = side.device_list(Kind::gpu);
    counters[rank] = await(make_device_counters(side.worker(), side.local(Kind::gpu).slice(2 * payload, word)));
  }

  const auto counter = [&](std::size_t rank) { return memory[rank] + 2 * payload; };
  const auto play = [&](const auto& launch) {
    for (std::size_t rank = 0; rank < 2; ++rank) clear_word(counter(rank));
    const double seconds = seconds_of([&] {
      for (std::size_t rank = 0; rank < 2; ++rank) launch(rank);
      for (std::size_t rank = 0; rank < 2; ++rank) gpu.finish(rank);
    });
    for (std::size_t rank = 0; rank < 2; ++rank) expect_word(counter(rank), rounds);
    return seconds;
  };
  const auto verified_from = [&](std::size_t rank, const Timed& timed) {
    return verified({memory[rank], false}, {memory[1 - rank] + payload, false}, {.count = rounds, .size = word}, timed);
  };
  const auto put = [&](std::size_t rank) {
    kernels::ping_pong(gpu.launch(rank), lists[rank].handle(), counters[rank].handle(), rounds, rank == 0);
  };
  const auto flag = [&](std::size_t rank) {
    kernels::ping_pong_flags(gpu.launch(rank), reinterpret_cast<std::uint64_t*>(counter(rank)),
                             reinterpret_cast<std::uint64_t*>(counter(1 - rank)), rounds, rank == 0);
  };
  return compare(
      state, {Work::Unit::trips, 2 * rounds},
      [&] { return verified_from(0, [&] { return verified_from(1, [&] { return play(put); }); }); },
      [&] { return play(flag); });
}

}  // namespace

void add_kernel_put_cases() {
  for (const std::size_t size : {64 * kib, 256 * kib, mib, 4 * mib}) {
    add({.name = "kernel/block_put/" + std::to_string(size),
         .title = "kernel's block-level puts of " + size_text(size),
         .baseline = "one copy",
         .run = [=](benchmark::State& state) { return put_by_blocks(state, size); }});
  }
  add({.name = "kernel/latency",
       .title = "8-byte put with a counter, kernel to kernel, one way",
       .baseline = "bare flag",
       .run = ping_pong});
}

}  // namespace weft::bench
