// Giving the pool's memory back to the system after a burst. Any thread may call.
#pragma once

namespace weft::detail {

/// Whether many small blocks are free.
bool pool_has_surplus() noexcept;
/// Gives back the memory of those that have been free since the last call. Call it about once a second while there is
/// a surplus, so that a burst which comes again and again keeps its memory.
void trim_pool() noexcept;

}  // namespace weft::detail
