// Copy loops for processors that have AVX2.
#include "engine/support/copy.hpp"

#include <unistd.h>

#include "engine/support/fork.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace weft::detail {

bool outgrows_cache(std::size_t size) noexcept {
  // Large servers report the sum over their dies, but a core fills only its own die's share.
  const std::size_t cache = made_once([] {
    const long reported = ::sysconf(_SC_LEVEL3_CACHE_SIZE);
    return std::clamp(reported > 0 ? static_cast<std::size_t>(reported) : 0, 8 * mib, 32 * mib);
  });
  return size >= cache / 2;
}

#ifdef __x86_64__
namespace {

// NOLINTBEGIN(portability-simd-intrinsics)
template <bool IsStreaming>
[[gnu::target("avx2"), gnu::always_inline]] inline void copy_line(std::byte* to, const std::byte* from) noexcept {
  const auto* source = reinterpret_cast<const __m256i*>(from);
  auto* destination = reinterpret_cast<__m256i*>(to);
  const __m256i low = _mm256_loadu_si256(source);
  const __m256i high = _mm256_loadu_si256(source + 1);
  if constexpr (IsStreaming) {
    _mm256_stream_si256(destination, low);
    _mm256_stream_si256(destination + 1, high);
  } else {
    _mm256_store_si256(destination, low);
    _mm256_store_si256(destination + 1, high);
  }
}

/// Whole lines, to an aligned place. The processor fetches ahead only within a page, so a cold source comes a tenth
/// faster if several pages are read at once.
template <bool IsStreaming>
[[gnu::target("avx2")]] void copy_lines(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  constexpr std::size_t parts = 4;
  const std::size_t part = IsStreaming || size < parts * 4 * kib ? 0 : size / parts / cache_line * cache_line;
  for (std::size_t done = 0; done < part; done += cache_line) {
    for (std::size_t index = 0; index < parts; ++index)
      copy_line<false>(to + index * part + done, from + index * part + done);
  }
  for (std::size_t done = parts * part; done < size; done += cache_line) copy_line<IsStreaming>(to + done, from + done);
}

/// Stores end in order, so with claims between them the destination's lines would be fetched one by one, at half the
/// speed, if nothing asked for them earlier.
template <bool IsStreaming>
[[gnu::target("avx2")]] void copy_and_claim_lines(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  constexpr std::size_t ahead = kib, destination_ahead = 2 * kib;
  prefetch_to_write({from, std::min(ahead, size)});
  if (!IsStreaming) prefetch_to_write({to, std::min(destination_ahead, size)});
  for (std::size_t done = 0; done < size; done += cache_line) {
    if (done + ahead < size) prefetch_to_write(from + done + ahead);
    if (!IsStreaming && done + destination_ahead < size) prefetch_to_write(to + done + destination_ahead);
    copy_line<IsStreaming>(to + done, from + done);
    claim_line(from + done);
  }
}
// NOLINTEND(portability-simd-intrinsics)

bool suits_vectors(const std::byte* to, const std::byte* from, std::size_t size, CopyStyle style) noexcept {
  if (style.is_streaming) return suits_streaming(to, size);
  if (style.claims_source) return size >= kib;
  return size >= 2 * kib && !suits_string_copy(to, from, size);
}

void copy_with_vectors(std::byte* to, const std::byte* from, std::size_t size, CopyStyle style) noexcept {
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % cache_line;
  const std::size_t body = (size - head) / cache_line * cache_line;
  const auto cached = style.claims_source ? copy_and_claim_lines<false> : copy_lines<false>;
  const auto streaming = style.claims_source ? copy_and_claim_lines<true> : copy_lines<true>;
  if (head != 0) std::memcpy(to, from, head);
  (style.is_streaming ? streaming : cached)(to + head, from + head, body);
  if (head + body == size) return;
  std::memcpy(to + head + body, from + head + body, size - head - body);
  if (style.claims_source) claim_line(from + size - 1);
}

}  // namespace
#endif

void copy_long(std::byte* to, const std::byte* from, std::size_t size, CopyStyle style) noexcept {
#ifdef __x86_64__
  if (suits_vectors(to, from, size, style) && can_stream()) return copy_with_vectors(to, from, size, style);
#endif
  std::memcpy(to, from, size);
  if (style.claims_source && size > cache_line) claim_lines({from, size});
}

#ifdef __x86_64__
void finish_streaming() noexcept { _mm_sfence(); }
bool can_stream() noexcept { return __builtin_cpu_supports("avx2") != 0; }
#else
void finish_streaming() noexcept {}
bool can_stream() noexcept { return false; }
#endif

}  // namespace weft::detail
