// Narrowing and checking indices at the speed of a copy.
#include "engine/pages/index_list.hpp"

#include <algorithm>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "engine/copy.hpp"
#include "engine/text.hpp"

namespace weft::detail {
namespace {

/// A shorter list is cheaper to copy once more, into the arguments of a kernel or into an upload.
constexpr std::size_t fewest_pinned = 2048;
constexpr std::size_t indices_per_line = cache_line / sizeof(std::uint32_t);
using IndexLine = std::array<std::uint32_t, indices_per_line>;

/// A GPU that reads a line takes it out of the core's cache, so writing it again the plain way means fetching it first.
/// On a Sapphire Rapids core, 1.3 MB take 180 us that way and 80 us with streaming stores.
[[gnu::always_inline]] inline void store_line(std::uint32_t* to, const IndexLine& line,
                                              [[maybe_unused]] bool is_streaming) noexcept {
#ifdef __x86_64__
  for (std::size_t at = 0; is_streaming && at < indices_per_line; at += 4)
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), _mm_loadu_si128(reinterpret_cast<const __m128i*>(&line[at])));
  if (is_streaming) return;
#endif
  std::memcpy(to, line.data(), sizeof line);
}

struct Narrowing {
  IndexView from;
  std::uint64_t first;
  std::uint64_t count;
  std::uint32_t* to;
  bool is_streaming;
};

template <class Index>
[[gnu::always_inline]] inline bool narrow_all(const Narrowing job) noexcept {
  // No branch and no comparison, so that it vectorises for any width: either subtraction that wraps sets the top bit.
  std::array<Index, indices_per_line> wrapped{};
  const auto narrow = [&](std::size_t at, Index& flags) __attribute__((always_inline)) {
    const Index index = job.from.load<Index>(at) - static_cast<Index>(job.first);
    flags |= index | (static_cast<Index>(job.count - 1) - index);
    return static_cast<std::uint32_t>(index);
  };
  std::size_t at = 0;
  for (; at + indices_per_line <= job.from.size(); at += indices_per_line) {
    IndexLine line{};
#pragma GCC unroll 1
    for (std::size_t i = 0; i < indices_per_line; ++i) line[i] = narrow(at + i, wrapped[i]);
    store_line(job.to + at, line, job.is_streaming);
  }
  for (; at < job.from.size(); ++at) job.to[at] = narrow(at, wrapped[0]);
  if (job.is_streaming) finish_streaming();
  return std::ranges::none_of(wrapped, [](Index flags) { return flags >> (8 * sizeof flags - 1) != 0; });
}

[[gnu::always_inline]] inline bool narrow_any(const Narrowing& job) noexcept {
  return job.from.is_wide() ? narrow_all<std::uint64_t>(job) : narrow_all<std::uint32_t>(job);
}

#ifdef __x86_64__
[[gnu::target("avx2")]] bool narrow_with_avx2(const Narrowing& job) noexcept { return narrow_any(job); }
#endif

template <class Index>
bool all_differ_by(const IndexView& later, const IndexView& earlier, std::uint64_t distance) noexcept {
  Index differences = 0;
  for (std::size_t at = 0; at < later.size(); ++at)
    differences |= (later.load<Index>(at) - earlier.load<Index>(at)) ^ static_cast<Index>(distance);
  return differences == 0;
}

}  // namespace

std::string IndexView::text(std::size_t position) const {
  const std::uint64_t index = (*this)[position];
  return is_signed_ ? concat(static_cast<std::int64_t>(index)) : concat(index);
}

bool IndexView::is_shifted(const IndexView& other, std::uint64_t distance) const noexcept {
  return is_wide_ ? all_differ_by<std::uint64_t>(*this, other, distance)
                  : all_differ_by<std::uint32_t>(*this, other, distance);
}

IndexList::IndexList(std::size_t size, Location location) : size_(size) {
  const std::size_t bytes = size * sizeof(std::uint32_t);
  if (location.is_gpu() && size >= fewest_pinned && Gpus::get() != nullptr) {
    if (Result<PinnedBlock> block = try_pin(location.device, bytes)) pinned_ = std::move(*block);
  }
  if (!is_pinned()) plain_ = Block{bytes};
}

bool IndexList::assign(const IndexView& indices, std::uint64_t first, std::uint64_t count) noexcept {
  const Narrowing job{indices, first, count, words().data(), is_pinned()};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") != 0) return narrow_with_avx2(job);
#endif
  return narrow_any(job);
}

}  // namespace weft::detail
