// What a process keeps on the GPU for all the cases, and how payloads are written and verified there.
#pragma once

#include <array>
#include <vector>

#include "kernels.hpp"

namespace weft::bench {

using kernels::Layout;

constexpr std::size_t kib = 1024, mib = 1024 * kib, gib = 1024 * mib;

/// Throws unless CUDA succeeded in `doing` it.
void check(cudaError_t error, const char* doing);

/// Piece `from[i]` goes to piece `to[i]`. Both processes get the same order for the same count.
struct Shuffle {
  explicit Shuffle(std::size_t count);
  std::vector<std::uint32_t> from, to;
};

/// Lasts until the process ends, so no memory is freed while the other has it mapped.
class Gpu {
 public:
  /// The largest payload, and room for counters behind it.
  static constexpr std::size_t buffer_size = gib + 2 * mib;

  static Gpu& get();

  /// For Weft.
  [[nodiscard]] std::byte* memory() const { return memory_; }
  /// For a second rank, or a baseline. Host payloads pass through here, too.
  [[nodiscard]] std::byte* spare() const { return spare_; }
  [[nodiscard]] kernels::BareRing& ring() const { return *ring_; }
  /// There are two streams.
  [[nodiscard]] kernels::Launch launch(std::size_t stream = 0) const { return {streams_.at(stream), outcome_}; }

  /// Waits for a stream, and throws if a launch, or a kernel's call, has failed.
  void finish(std::size_t stream = 0) const;

  // These take host memory too, and have finished when they return.
  void copy(void* to, const void* from, std::size_t size) const;
  void fill(std::byte* memory, std::size_t size, std::uint64_t seed) const;
  /// Throws unless the pieces came from memory that was filled with this seed.
  void verify(const std::byte* memory, const Layout& layout, std::uint64_t seed) const;

 private:
  Gpu();

  std::array<cudaStream_t, 2> streams_{};
  std::byte* memory_ = nullptr;
  std::byte* spare_ = nullptr;
  std::uint32_t* sources_ = nullptr;
  kernels::Outcome* outcome_ = nullptr;
  kernels::BareRing* ring_ = nullptr;
};

/// One that this process has not given before.
std::uint64_t new_seed();

}  // namespace weft::bench
