// The memory limits of this process's control groups. The kernel enforces them by killing, not by failing a call.
#pragma once

#include <cstddef>

namespace weft::detail {

/// Throws `Errc::out_of_resources` unless `size` more bytes fit under every limit, counting cached files as free.
void require_room_in_cgroups(std::size_t size);

}  // namespace weft::detail
