// All the benchmarks' device code, in one file because each takes nvcc seconds.
#include <weft/device.hpp>

#include <algorithm>

#include "kernels.hpp"

namespace weft::bench::kernels {
namespace {

using device::Status;
namespace bare = device::detail;

constexpr unsigned sweep_blocks = 2048, sweep_threads = 256;
/// Posting threads come in blocks of this many, so that they are spread over SMs.
constexpr unsigned posters_per_block = 32;

__device__ std::uint64_t thread_id() { return std::uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ std::uint64_t thread_count() { return std::uint64_t{gridDim.x} * blockDim.x; }

/// SplitMix64.
__device__ std::uint64_t scramble(std::uint64_t value) {
  value *= 0x9e3779b97f4a7c15;
  value = (value ^ value >> 30U) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27U) * 0x94d049bb133111eb;
  return value ^ value >> 31U;
}

__device__ std::byte pattern(std::uint64_t seed, std::uint64_t at) {
  return static_cast<std::byte>(scramble((seed << 40U) + at));
}

__device__ bool succeeds(Outcome* outcome, Status status) {
  if (status != Status::ok) outcome->status = status;
  return status == Status::ok;
}

/// Reads the clock seldom, so that the baselines do not pay for it.
__device__ bool reaches(const std::uint64_t* word, std::uint64_t target, std::uint64_t& seen, Outcome* outcome) {
  std::uint64_t since_ns = 0;
  for (std::uint32_t spin = 1; (seen = bare::load_acquire(word)) < target; ++spin) {
    if (spin % 1024 != 0) continue;
    if (since_ns == 0) since_ns = bare::now_ns();
    if (bare::now_ns() - since_ns > limit_ns) return succeeds(outcome, Status::timed_out);
  }
  return true;
}

__global__ void fill_kernel(std::byte* memory, std::uint64_t size, std::uint64_t seed) {
  for (std::uint64_t at = thread_id(); at < size; at += thread_count()) memory[at] = pattern(seed, at);
}

__global__ void check_kernel(const std::byte* memory, Layout layout, const std::uint32_t* sources, std::uint64_t seed,
                             Outcome* outcome) {
  for (std::uint64_t i = thread_id(); i < layout.count * layout.size; i += thread_count()) {
    const std::uint64_t piece = i / layout.size, at = i % layout.size;
    const std::uint64_t source = sources != nullptr ? sources[piece] : piece;
    if (memory[piece * layout.stride + at] != pattern(seed, source * layout.stride + at)) {
      outcome->wrong_piece = piece + 1;
      return;
    }
  }
}

__global__ void __launch_bounds__(1024) put_by_blocks_kernel(const __grid_constant__ device::List list, Layout layout,
                                                             std::uint64_t counter_offset, Outcome* outcome) {
  const std::uint64_t offset = blockIdx.x * layout.stride;
  succeeds(outcome, device::put_single(device::Block{}, list, {0, offset, offset, layout.size}, {0, 1, counter_offset},
                                       {blockIdx.x}));
}

__global__ void __launch_bounds__(posters_per_block)
    put_by_threads_kernel(const __grid_constant__ device::List list, Layout layout, ChannelMode mode,
                          Outcome* outcome) {
  for (std::uint64_t piece = thread_id(); piece < layout.count; piece += thread_count()) {
    const std::uint64_t offset = piece * layout.stride;
    const std::uint64_t channel = mode == ChannelMode::single   ? 0
                                  : mode == ChannelMode::random ? scramble(piece)
                                                                : thread_id();
    const Status status = device::put_single(device::Thread{}, list, {0, offset, offset, layout.size}, {},
                                             {static_cast<std::uint32_t>(channel)});
    if (!succeeds(outcome, status)) return;
  }
}

__global__ void __launch_bounds__(1)
    ping_pong_kernel(const __grid_constant__ device::List list, const __grid_constant__ device::Counters counters,
                     std::uint64_t rounds, bool starts, Outcome* outcome) {
  constexpr std::uint64_t word = sizeof(std::uint64_t);
  const device::Thread alone;
  const auto await = [&](std::uint64_t count) {
    return succeeds(outcome, device::wait(alone, counters, 0, count, limit_ns));
  };
  for (std::uint64_t i = 0; i < rounds; ++i) {
    if (!await(starts ? i : i + 1)) return;
    if (!succeeds(outcome,
                  device::put_single(alone, list, {0, i * word, (rounds + i) * word, word}, {0, 1, 2 * rounds * word})))
      return;
  }
  await(rounds);
}

__global__ void ping_pong_flags_kernel(std::uint64_t* mine, std::uint64_t* theirs, std::uint64_t rounds, bool starts,
                                       Outcome* outcome) {
  std::uint64_t seen = 0;
  for (std::uint64_t i = 0; i < rounds; ++i) {
    if (!reaches(mine, starts ? i : i + 1, seen, outcome)) return;
    bare::store_release(theirs, i + 1, bare::Scope::gpu);
  }
  reaches(mine, rounds, seen, outcome);
}

__global__ void post_to_ring_kernel(BareRing* ring, std::uint64_t* claimed, std::uint64_t count, Outcome* outcome) {
  std::uint64_t consumed = 0;
  for (std::uint64_t i = thread_id(); i < count; i += thread_count()) {
    const std::uint64_t position = bare::add_relaxed(claimed, 1);
    const bool is_full = position >= consumed + BareRing::size;
    if (is_full && !reaches(&ring->consumed, position + 1 - BareRing::size, consumed, outcome)) return;
    BareRing::Slot& slot = ring->slots[position % BareRing::size];
    slot.value = ~position;
    // Release: publishes the value to the host's acquire load of the stamp.
    bare::store_release(&slot.stamp, position + 1, bare::Scope::system);
  }
}

template <class... Kernels>
cudaError_t load_each(Kernels... kernels) {
  cudaFuncAttributes attributes{};
  (cudaFuncGetAttributes(&attributes, kernels), ...);
  return cudaGetLastError();
}

unsigned poster_blocks(unsigned threads) { return (threads + posters_per_block - 1) / posters_per_block; }

}  // namespace

cudaError_t load() {
  return load_each(fill_kernel, check_kernel, put_by_blocks_kernel, put_by_threads_kernel, ping_pong_kernel,
                   ping_pong_flags_kernel, post_to_ring_kernel);
}

void fill(const Launch& launch, std::byte* memory, std::uint64_t size, std::uint64_t seed) {
  fill_kernel<<<sweep_blocks, sweep_threads, 0, launch.stream>>>(memory, size, seed);
}

void check(const Launch& launch, const std::byte* memory, const Layout& layout, const std::uint32_t* sources,
           std::uint64_t seed) {
  check_kernel<<<sweep_blocks, sweep_threads, 0, launch.stream>>>(memory, layout, sources, seed, launch.outcome);
}

void put_by_blocks(const Launch& launch, const device::List& list, const Layout& layout, std::uint64_t counter_offset) {
  // The fewer the puts, the more threads each needs to fill the GPU.
  const auto threads = static_cast<unsigned>(std::clamp<std::uint64_t>(layout.size / 2048, 256, 1024));
  put_by_blocks_kernel<<<static_cast<unsigned>(layout.count), threads, 0, launch.stream>>>(list, layout, counter_offset,
                                                                                           launch.outcome);
}

void put_by_threads(const Launch& launch, const device::List& list, const Layout& layout, unsigned threads,
                    ChannelMode mode) {
  const unsigned blocks = poster_blocks(threads);
  put_by_threads_kernel<<<blocks, threads / blocks, 0, launch.stream>>>(list, layout, mode, launch.outcome);
}

void ping_pong(const Launch& launch, const device::List& list, const device::Counters& counters, std::uint64_t rounds,
               bool starts) {
  ping_pong_kernel<<<1, 1, 0, launch.stream>>>(list, counters, rounds, starts, launch.outcome);
}

void ping_pong_flags(const Launch& launch, std::uint64_t* mine, std::uint64_t* theirs, std::uint64_t rounds,
                     bool starts) {
  ping_pong_flags_kernel<<<1, 1, 0, launch.stream>>>(mine, theirs, rounds, starts, launch.outcome);
}

void post_to_ring(const Launch& launch, BareRing* ring, std::uint64_t* claimed, std::uint64_t count, unsigned threads) {
  const unsigned blocks = poster_blocks(threads);
  post_to_ring_kernel<<<blocks, threads / blocks, 0, launch.stream>>>(ring, claimed, count, launch.outcome);
}

}  // namespace weft::bench::kernels
