// A copy that threads share, with 16-byte stores at any alignment. It touches no byte outside the two ranges.
// Not part of the API.
#pragma once

#include <weft/device/handles.hpp>

#include <cstring>

namespace weft::device::detail {

#ifdef __CUDACC__

/// Each thread has four loads in flight, which it takes to keep the memory busy.
WEFT_DEVICE void copy_vectors(std::byte* to, const std::byte* from, std::uint64_t count, std::uint32_t rank,
                              std::uint32_t threads) {
  auto* target = reinterpret_cast<uint4*>(to) + rank;
  const auto* source = reinterpret_cast<const uint4*>(from) + rank;
#pragma unroll 1
  for (auto left = static_cast<std::int64_t>(count - rank); left > 0; left -= 4 * threads) {
    uint4 vectors[4];
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i) {
      if (i * threads < left) vectors[i] = source[i * threads];
    }
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i) {
      if (i * threads < left) target[i * threads] = vectors[i];
    }
    source += 4 * threads;
    target += 4 * threads;
  }
}

/// The ends go byte by byte. Between them, each vector is shifted out of the five aligned words that hold it.
WEFT_DEVICE void copy_unaligned(std::byte* to, const std::byte* from, std::uint64_t size, std::uint32_t rank,
                                std::uint32_t threads) {
  constexpr std::uint64_t margin = 4;  // Keeps those words inside the source.
  const std::uint64_t head = size < 48 ? size : margin + (0 - reinterpret_cast<std::uintptr_t>(to) - margin) % 16;
  const std::uint64_t count = size < 48 ? 0 : (size - head - margin) / 16;
  const auto skew = static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(from + head) % 4);
  const auto* source = reinterpret_cast<const std::uint32_t*>(from + head - skew);
#pragma unroll 1
  for (std::uint64_t i = rank; i < count; i += threads) {
    const std::uint32_t* at = source + 4 * i;
    const std::uint32_t a = at[0], b = at[1], c = at[2], d = at[3], e = at[4];
    reinterpret_cast<uint4*>(to + head)[i] = {__funnelshift_r(a, b, 8 * skew), __funnelshift_r(b, c, 8 * skew),
                                              __funnelshift_r(c, d, 8 * skew), __funnelshift_r(d, e, 8 * skew)};
  }
#pragma unroll 1
  for (std::uint64_t i = rank; i < size - 16 * count; i += threads) {
    const std::uint64_t at = i < head ? i : i + 16 * count;
    to[at] = from[at];
  }
}

WEFT_DEVICE void copy_bytes(std::byte* to, const std::byte* from, std::uint64_t size, std::uint32_t rank,
                            std::uint32_t threads) {
  const std::uint64_t bits = reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) | size;
  if (bits % 16 == 0) return copy_vectors(to, from, size / 16, rank, threads);
  if (bits % 8 != 0 || size != 8) return copy_unaligned(to, from, size, rank, threads);
  if (rank == 0) *reinterpret_cast<std::uint64_t*>(to) = *reinterpret_cast<const std::uint64_t*>(from);
}

#else

inline void copy_bytes(std::byte* to, const std::byte* from, std::uint64_t size, std::uint32_t rank,
                       std::uint32_t threads) {
  const std::uint64_t first = size * rank / threads;
  const std::uint64_t end = size * (rank + 1) / threads;
  if (end != first) std::memcpy(to + first, from + first, end - first);
}

#endif

}  // namespace weft::device::detail
