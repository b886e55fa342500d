// Working through a list of iovecs that a system call moves only in part.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <span>

namespace weft::detail {

/// The most that one system call takes.
inline constexpr std::size_t max_iovecs = 1024;

/// Drops the first `bytes`, which `pieces` must hold, and returns the pieces that are left.
inline std::span<iovec> advance(std::span<iovec> pieces, std::size_t bytes) noexcept {
  while (!pieces.empty() && bytes >= pieces.front().iov_len) {
    bytes -= pieces.front().iov_len;
    pieces = pieces.subspan(1);
  }
  if (!pieces.empty()) {
    pieces.front().iov_base = static_cast<std::byte*>(pieces.front().iov_base) + bytes;
    pieces.front().iov_len -= bytes;
  }
  return pieces;
}

}  // namespace weft::detail
