// The threads that make a call together. All of them call with the same arguments, and all but a grid's get the same
// status. The members are not part of the API.
#pragma once

#include <weft/device/handles.hpp>

namespace weft::device {

// All groups are used alike, through an object.

/// The calling thread alone.
struct Thread {
  static constexpr bool spans_grid = false;
  [[nodiscard]] WEFT_DEVICE std::uint32_t rank() const { return 0; }
  [[nodiscard]] WEFT_DEVICE std::uint32_t size() const { return 1; }
  WEFT_DEVICE void sync() const {}
  /// Gives every member one of the values that are not 0, or else 0. Includes a `sync`.
  [[nodiscard]] WEFT_DEVICE std::uint64_t share(std::uint64_t value) const { return value; }
};

#ifdef __CUDACC__

struct Block {
  static constexpr bool spans_grid = false;
  [[nodiscard]] WEFT_DEVICE std::uint32_t rank() const {
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  }
  [[nodiscard]] WEFT_DEVICE std::uint32_t size() const { return blockDim.x * blockDim.y * blockDim.z; }
  WEFT_DEVICE void sync() const { __syncthreads(); }
  [[nodiscard]] WEFT_DEVICE std::uint64_t share(std::uint64_t value) const {
    __shared__ std::uint64_t shared;
    if (__syncthreads_or(value != 0 ? 1 : 0) == 0) return 0;
    if (value != 0) atomicExch(reinterpret_cast<unsigned long long*>(&shared), value);
    __syncthreads();
    return shared;
  }
};

/// The last warp of a block may be a partial one.
struct Warp {
  static constexpr bool spans_grid = false;
  [[nodiscard]] WEFT_DEVICE std::uint32_t rank() const { return Block{}.rank() % 32; }
  [[nodiscard]] WEFT_DEVICE std::uint32_t size() const { return min(32U, Block{}.size() - Block{}.rank() / 32 * 32); }
  WEFT_DEVICE void sync() const { __syncwarp(members()); }
  [[nodiscard]] WEFT_DEVICE std::uint64_t share(std::uint64_t value) const {
    sync();
    const unsigned holders = __ballot_sync(members(), value != 0 ? 1 : 0);
    return holders == 0 ? 0 : __shfl_sync(members(), value, __ffs(static_cast<int>(holders)) - 1);
  }

 private:
  [[nodiscard]] WEFT_DEVICE unsigned members() const { return 0xffffffffU >> (32 - size()); }
};

/// Make one at the top of the kernel, and pass that one to all its grid-level calls: it counts them.
///
/// No block waits for the others, so the grid needs no cooperative launch and need not fit on the GPU at once. Each
/// block does its share, and the last to finish moves the counter. So the source has to be written before any block
/// calls, as by an earlier kernel, and may be changed only when a request or the kernel has ended. A grid that does
/// not fit can make 1,024 calls with a counter on one list, and must not wait for its own calls. Each block needs a
/// request of its own.
class Grid : public Block {
 public:
  static constexpr bool spans_grid = true;
  Grid() = default;
  Grid(const Grid&) = delete;
  Grid& operator=(const Grid&) = delete;

  [[nodiscard]] WEFT_DEVICE std::uint32_t block() const {
    return (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  }
  [[nodiscard]] WEFT_DEVICE std::uint32_t blocks() const { return gridDim.x * gridDim.y * gridDim.z; }
  /// Tells this launch from others that run at the same time.
  [[nodiscard]] WEFT_DEVICE std::uint64_t launch() const {
    std::uint64_t id = 0;
    asm("mov.u64 %0, %%gridid;" : "=l"(id));
    return id;
  }
  WEFT_DEVICE std::uint32_t next_call() { return calls_++; }

 private:
  std::uint32_t calls_ = 0;
};

#endif

namespace detail {
template <class Group>
WEFT_DEVICE Status share(const Group& group, Status status) {
  return static_cast<Status>(group.share(static_cast<std::uint32_t>(status)));
}
}  // namespace detail

}  // namespace weft::device
