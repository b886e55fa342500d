// Starting copies in a stream, on the copy engines or as one kernel. Call these in the stream's context. They throw.
#pragma once

#include "device/cuda/device.hpp"
#include "transports/api/gpu.hpp"

namespace weft::detail::cuda {

/// Whether the driver's own copies are the better way.
bool suits_driver(GpuMove move, std::span<const GpuCopy> copies, const Config& config) noexcept;
/// Whether few calls of the driver would upload them all.
bool are_regular(std::span<const GpuCopy> copies) noexcept;
void copy_by_driver(CUstream stream, GpuMove move, std::span<const GpuCopy> copies);
/// In place of a kernel that has not been loaded. A copy may run from one allocation into the next.
void copy_piecewise(CUstream stream, std::span<const GpuCopy> copies);

/// Sets the job's `scratch` to the memory that the kernel reads its list from.
Ticket copy_by_kernel(Device& device, Stream& stream, std::span<const GpuCopy> copies, GpuJob& job);

/// Starts a page plan, as one kernel for each pair of grids. `mapped` is as for `GpuQueue::copy`. It may set the
/// job's `scratch`, which must then last as long as the kernels run, like the plan.
Ticket copy_pages(Device& device, Stream& stream, Direction direction, const PagePlan& plan,
                  std::span<std::byte* const> mapped, GpuJob& job);

}  // namespace weft::detail::cuda
