// What the driver knows of an address. Nothing is cached by address: the memory behind one may change at any time.
#pragma once

#include "device/cuda/driver.hpp"
#include "engine/gpu/gpus.hpp"

namespace weft::detail::cuda {

struct PointerFacts {
  unsigned memory_type = 0;  ///< 0 if the driver knows no memory there.
  int ordinal = 0;
  unsigned long long buffer = 0;
  CUdeviceptr base = 0;
  std::size_t size = 0;
  /// For virtual memory, the physical allocation that is mapped there.
  CUdeviceptr mapping_base = 0;
  std::size_t mapping_size = 0;
  CUcontext context = nullptr;
  CUmemoryPool pool = nullptr;
  unsigned long long handle_types = 0;
  unsigned is_ipc_capable = 0;

  static PointerFacts of(const void* pointer) noexcept;
};

/// The driver's id for what is mapped there, or 0. It takes 50 to 100 ns, and never waits for another call.
std::uint64_t buffer_at(const std::byte* place) noexcept;

bool is_reached_from_current_context(const std::byte* place) noexcept;

/// As in `Gpus`.
std::optional<PinnedRange> find_pinned(const void* pointer) noexcept;
bool is_host(const void* pointer) noexcept;
Result<GpuAllocation> identify(const std::byte* data, std::size_t size);
bool is_intact(const GpuAllocation& allocation) noexcept;

/// Each physical allocation of a virtual range takes 0.3 us to look at, so of a longer one `is_intact` checks the ends
/// and the middle.
inline constexpr std::uint64_t most_walked = std::uint64_t{64} << 20U;
/// Like `is_intact`, but it checks all, whatever that takes.
bool is_whole(const GpuAllocation& allocation) noexcept;

}  // namespace weft::detail::cuda
