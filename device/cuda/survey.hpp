// Finding out which GPUs there are, and whether Weft's kernels load on them.
#pragma once

#include <string>
#include <vector>

namespace weft::detail::cuda {

struct GpuSurvey {
  bool is_usable = false;  ///< Whether the kernels load on at least one GPU.
  std::vector<std::string> details;
};

/// It starts CUDA. The first call may wait for running kernels.
GpuSurvey survey();

}  // namespace weft::detail::cuda
