// What the kernel lets this process do with a range of its own addresses.
#pragma once

#include "engine/memory/key.hpp"

namespace weft::detail {

/// What all of the pages allow: `Access::none` if one is not mapped or not readable. It may answer `wanted` without
/// looking further. Where the kernel will not say, it does.
Access page_rights(Bytes bytes, Access wanted);

}  // namespace weft::detail
