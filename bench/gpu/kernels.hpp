// The benchmarks' kernels. Each function launches one, and returns without waiting.
#pragma once

#include <cuda_runtime.h>
#include <weft/device/handles.hpp>

#include <cstddef>
#include <cstdint>

namespace weft::bench::kernels {

/// No kernel, and no thread that serves one, waits for longer.
constexpr std::uint64_t limit_ns = 5'000'000'000;

/// In pinned memory.
struct Outcome {
  device::Status status;      ///< Written only by a call that fails.
  std::uint64_t wrong_piece;  ///< Written only by `check`: the number of a wrong piece, plus 1.
};

struct Launch {
  cudaStream_t stream;
  Outcome* outcome;
};

/// Equal pieces, `stride` bytes from one to the next on both sides.
struct Layout {
  std::uint64_t count = 1;
  std::uint64_t size = 0;
  std::uint64_t stride = size;
  bool is_shuffled = false;

  [[nodiscard]] std::uint64_t bytes() const { return count * size; }
  [[nodiscard]] std::uint64_t extent() const { return count * stride; }
};

/// The first launch of a kernel would load it, and that waits for the kernels that are running.
cudaError_t load();

/// Writes random bytes, which depend on the seed and on their position.
void fill(const Launch& launch, std::byte* memory, std::uint64_t size, std::uint64_t seed);
/// Checks that each piece holds what `fill` wrote to the same piece, or to piece `sources[i]` if there is that array.
void check(const Launch& launch, const std::byte* memory, const Layout& layout, const std::uint32_t* sources,
           std::uint64_t seed);

// These put through the first element of the list, whose local and remote offsets are the same unless it says
// otherwise.

/// A block for each piece, which also adds 1 to the counter.
void put_by_blocks(const Launch& launch, const device::List& list, const Layout& layout, std::uint64_t counter_offset);

enum class ChannelMode : std::uint8_t { single, random, per_thread };
/// The threads take the pieces in turn. `threads` is a power of two.
void put_by_threads(const Launch& launch, const device::List& list, const Layout& layout, unsigned threads,
                    ChannelMode mode);

/// One side of a ping-pong. It puts word `i` of its memory to word `rounds + i` of the other's, and counts in word
/// `2 * rounds`.
void ping_pong(const Launch& launch, const device::List& list, const device::Counters& counters, std::uint64_t rounds,
               bool starts);
/// The same exchange without Weft or a payload: a release store, and acquire loads.
void ping_pong_flags(const Launch& launch, std::uint64_t* mine, std::uint64_t* theirs, std::uint64_t rounds,
                     bool starts);

/// The least that a queue from kernels to the host needs. In pinned memory.
struct BareRing {
  static constexpr std::uint64_t size = 65536;
  struct Slot {
    std::uint64_t value;  ///< The complement of its position.
    std::uint64_t stamp;  ///< Its position, plus 1.
  };
  alignas(64) std::uint64_t consumed;
  alignas(64) Slot slots[size];  // std::array is not for kernels.
};
/// `claimed` is a word of GPU memory that holds 0.
void post_to_ring(const Launch& launch, BareRing* ring, std::uint64_t* claimed, std::uint64_t count, unsigned threads);

}  // namespace weft::bench::kernels
