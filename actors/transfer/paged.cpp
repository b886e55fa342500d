// Narrowing and checking page indices at the speed of a copy.
#include "actors/transfer/paged.hpp"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "engine/copy.hpp"
#include "engine/memory/region_state.hpp"

namespace weft::detail {
namespace {

/// Below this, segments cost less than pinned memory does.
constexpr std::size_t fewest_pages = 16;
/// A GPU that reads a line takes it out of the core's cache, so writing it again the plain way means fetching it first.
/// On a Sapphire Rapids core, 1.3 MB take 180 us that way and 80 us with streaming stores.
constexpr std::size_t streaming_from = kib;
constexpr std::size_t per_line = cache_line / sizeof(std::uint32_t);
using Line = std::array<std::uint32_t, per_line>;

[[gnu::always_inline]] inline void store(std::uint32_t* to, const Line& line, bool is_streaming) noexcept {
#ifdef __x86_64__
  for (std::size_t at = 0; is_streaming && at < per_line; at += 4)
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), _mm_loadu_si128(reinterpret_cast<const __m128i*>(&line[at])));
  if (is_streaming) return;
#endif
  std::memcpy(to, line.data(), sizeof line);
}

/// Writes each index less `first`, and says whether all lie below `count`. A negative one is too large.
template <class Index>
[[gnu::always_inline]] inline bool narrow_all(const Indices& indices, std::size_t first, std::size_t count,
                                              std::uint32_t* to) noexcept {
  const auto* from = static_cast<const std::byte*>(Internals::data(indices));
  const std::size_t size = indices.size();
  // No branch and no comparison, so that it vectorises for any width: either subtraction that wraps sets the top bit.
  std::array<Index, per_line> wrapped{};
  const auto narrow = [&](std::size_t at, Index& flags) __attribute__((always_inline)) {
    Index index = 0;
    std::memcpy(&index, from + at * sizeof index, sizeof index);
    index -= static_cast<Index>(first);
    flags |= index | (static_cast<Index>(count - 1) - index);
    return static_cast<std::uint32_t>(index);
  };
  std::size_t at = 0;
  for (; at + per_line <= size; at += per_line) {
    Line line{};
#pragma GCC unroll 1
    for (std::size_t i = 0; i < per_line; ++i) line[i] = narrow(at + i, wrapped[i]);
    store(to + at, line, size >= streaming_from);
  }
  for (; at < size; ++at) to[at] = narrow(at, wrapped[0]);
  if (size >= streaming_from) finish_streaming();
  return std::ranges::none_of(wrapped, [](Index flags) { return flags >> (8 * sizeof flags - 1) != 0; });
}

[[gnu::always_inline]] inline bool narrow_any(const Indices& indices, std::size_t first, std::size_t count,
                                              std::uint32_t* to) noexcept {
  return Internals::is_wide(indices) ? narrow_all<std::uint64_t>(indices, first, count, to)
                                     : narrow_all<std::uint32_t>(indices, first, count, to);
}

#ifdef __x86_64__
[[gnu::target("avx2")]] bool narrow_with_avx2(const Indices& indices, std::size_t first, std::size_t count,
                                              std::uint32_t* to) noexcept {
  return narrow_any(indices, first, count, to);
}
#endif

bool copy_indices(const Indices& indices, std::size_t first, std::size_t count, std::uint32_t* to) noexcept {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") != 0) return narrow_with_avx2(indices, first, count, to);
#endif
  return narrow_any(indices, first, count, to);
}

/// The run that holds the first page, or null.
template <class SliceType>
auto* first_run(const BasicPages<SliceType>& pages) noexcept {
  std::uint64_t page = 0;
  std::memcpy(&page, Internals::data(pages.indices), Internals::is_wide(pages.indices) ? 8 : 4);
  const auto& runs = Internals::runs(*pages.table);
  const auto run = std::ranges::partition_point(runs, [&](const auto& at) { return at.first_page + at.count <= page; });
  return run != runs.end() && run->first_page + run->count <= INT32_MAX ? &*run : nullptr;
}

}  // namespace

std::unique_ptr<Paged> Paged::make(const Pages& local, const RemotePages& remote) {
  const std::size_t count = local.indices.size();
  if (Gpus::get() == nullptr || count < fewest_pages) return nullptr;
  const auto* mine = first_run(local);
  const auto* theirs = first_run(remote);
  if (mine == nullptr || theirs == nullptr || mine->page_size != theirs->page_size) return nullptr;
  const RegionState& region = *RegionState::of(mine->memory.detail_region());
  if (region.gpu() == nullptr || !RemoteState::of(theirs->memory.detail_region())->location.is_gpu()) return nullptr;

  Result<PinnedBlock> indices = try_pin(region.location().device, 2 * padded(count) * sizeof(std::uint32_t));
  if (!indices) return nullptr;
  auto paged = std::make_unique<Paged>();
  static_cast<PageList&>(*paged) = {
      .local = region.data() + mine->memory.offset(),
      .local_stride = mine->stride,
      .remote_offset = theirs->memory.offset(),
      .remote_stride = theirs->stride,
      .remote_end = theirs->memory.offset() + (theirs->count - 1) * theirs->stride + theirs->page_size,
      .page_size = mine->page_size,
      .count = count,
      .indices = std::move(*indices)};
  paged->local_memory = &mine->memory;
  paged->remote_memory = &theirs->memory;
  const bool are_inside = copy_indices(local.indices, mine->first_page, mine->count, paged->local_pages()) &&
                          copy_indices(remote.indices, theirs->first_page, theirs->count, paged->remote_pages());
  return are_inside ? std::move(paged) : nullptr;
}

std::span<const Segment> Paged::segments() {
  segments_.clear();
  segments_.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    const Segment page{local + local_pages()[i] * local_stride, remote_offset + remote_pages()[i] * remote_stride,
                       page_size};
    if (segments_.empty() || !segments_.back().try_append(page)) segments_.push_back(page);
  }
  return segments_;
}

}  // namespace weft::detail
