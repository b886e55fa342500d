// One worker's work on GPUs.
#pragma once

#include "transports/api/gpu.hpp"

namespace weft::detail::cuda {

std::unique_ptr<GpuQueue> open_queue(EventLoop& loop, const Config& config, Callback on_idle);

}  // namespace weft::detail::cuda
