// GPU memory of Weft's own that another process can map.
#pragma once

#include "device/cuda/device.hpp"

namespace weft::detail::cuda {

/// Lets a GPU read and write virtual or pool memory.
CUmemAccessDesc access_from(const Device& device) noexcept;

/// As in `Gpus`.
std::shared_ptr<const GpuAllocation> allocate_shareable(Device& device, std::size_t size);

}  // namespace weft::detail::cuda
