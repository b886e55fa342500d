// Kernels write and check all payloads, which keeps that to milliseconds for a gigabyte.
#include "gpu.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>

namespace weft::bench {
namespace {

constexpr std::size_t max_shuffled_pieces = mib;

bool is_on_gpu(const void* memory) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, memory), "asking about a pointer");
  return attributes.type == cudaMemoryTypeDevice;
}

}  // namespace

void check(cudaError_t error, const char* doing) {
  if (error != cudaSuccess) throw std::runtime_error{std::string{doing} + ": " + cudaGetErrorString(error)};
}

Shuffle::Shuffle(std::size_t count) : from(count), to(count) {
  std::mt19937_64 random{count};
  for (std::vector<std::uint32_t>* order : {&from, &to}) {
    std::iota(order->begin(), order->end(), 0U);
    std::ranges::shuffle(*order, random);
  }
}

Gpu& Gpu::get() {
  static Gpu gpu;
  return gpu;
}

Gpu::Gpu() {
  check(kernels::load(), "loading the kernels");
  for (cudaStream_t& stream : streams_)
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "a new stream");
  check(cudaMalloc(&memory_, buffer_size), "allocating GPU memory");
  check(cudaMalloc(&spare_, buffer_size), "allocating GPU memory");
  check(cudaMalloc(&sources_, max_shuffled_pieces * sizeof *sources_), "allocating GPU memory");
  check(cudaMallocHost(&outcome_, sizeof *outcome_), "allocating pinned memory");
  check(cudaMallocHost(&ring_, sizeof *ring_), "allocating pinned memory");
  *outcome_ = {};
}

void Gpu::finish(std::size_t stream) const {
  check(cudaStreamSynchronize(streams_.at(stream)), "waiting for a stream");
  check(cudaGetLastError(), "launching a kernel");
  if (outcome_->status == device::Status::ok) return;
  check(cudaDeviceSynchronize(), "waiting for the other stream");
  throw std::runtime_error{std::string{"a kernel got the status "} + name(std::exchange(outcome_->status, {}))};
}

void Gpu::copy(void* to, const void* from, std::size_t size) const {
  check(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, streams_[0]), "copying");
  check(cudaStreamSynchronize(streams_[0]), "waiting for a copy");
}

void Gpu::fill(std::byte* memory, std::size_t size, std::uint64_t seed) const {
  std::byte* filled = is_on_gpu(memory) ? memory : spare_;
  kernels::fill(launch(), filled, size, seed);
  finish();
  if (filled != memory) copy(memory, filled, size);
}

void Gpu::verify(const std::byte* memory, const Layout& layout, std::uint64_t seed) const {
  if (!is_on_gpu(memory)) {
    copy(spare_, memory, layout.extent());
    memory = spare_;
  }
  if (layout.is_shuffled) {
    const Shuffle shuffle{layout.count};
    std::vector<std::uint32_t> sources(layout.count);
    for (std::size_t i = 0; i < layout.count; ++i) sources[shuffle.to[i]] = shuffle.from[i];
    copy(sources_, sources.data(), sources.size() * sizeof *sources_);
  }
  kernels::check(launch(), memory, layout, layout.is_shuffled ? sources_ : nullptr, seed);
  finish();
  if (const std::uint64_t wrong = std::exchange(outcome_->wrong_piece, 0); wrong != 0) {
    throw std::runtime_error{"piece " + std::to_string(wrong - 1) + " of " + std::to_string(layout.count) +
                             " holds wrong bytes"};
  }
}

std::uint64_t new_seed() {
  static std::uint64_t last = 0;
  return ++last;
}

}  // namespace weft::bench
