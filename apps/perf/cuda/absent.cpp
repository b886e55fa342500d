// Takes the place of gpu.cu in a build that has no CUDA compiler.
#include <stdexcept>
#include <string>

#include "perf/gpu.hpp"

namespace weft::apps::perf {

std::unique_ptr<Gpu> open_gpu(int id) {
  throw std::runtime_error{"cannot use GPU " + std::to_string(id) + ": this build has no CUDA support for kernels"};
}

}  // namespace weft::apps::perf
