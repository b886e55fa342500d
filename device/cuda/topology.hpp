// What one GPU can do to another's memory.
#pragma once

#include "device/cuda/device.hpp"

namespace weft::detail::cuda {

inline bool is_same(const CUuuid& left, const CUuuid& right) noexcept {
  return std::ranges::equal(left.bytes, right.bytes);
}

/// Whether atomics of `device` reach the memory of the GPU with that identity. For one that CUDA_VISIBLE_DEVICES hides
/// from this process, the first call starts NVML, which is slow.
bool has_atomics_to(const Device& device, const CUuuid& gpu);

}  // namespace weft::detail::cuda
