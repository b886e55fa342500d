// The way from plain C++ to the kernels.
#pragma once

#include "channels/script.hpp"

namespace weft::test {

/// For `cudaLaunchKernel`. Its one argument is a `Script`.
const void* player_for(Level level);

}  // namespace weft::test
