// Starting a page plan in a stream, as one kernel for each pair of grids.
#pragma once

#include "device/cuda/device.hpp"
#include "transports/api/gpu.hpp"

namespace weft::detail::cuda {

/// Call it in the GPU's context. `mapped` is as for `GpuQueue::copy`. It may set `scratch`, which must then last as
/// long as the kernels run, like the plan. Throws.
Ticket copy_pages(Device& device, Stream& stream, Direction direction, const PagePlan& plan,
                  std::span<std::byte* const> mapped, PinnedBlock& scratch);

}  // namespace weft::detail::cuda
