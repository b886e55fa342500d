// Narrowing and checking indices at the speed of a copy.
#include "engine/pages/index_list.hpp"

#include <algorithm>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "engine/support/copy.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

/// A shorter list is cheaper to copy once more, at the launch. Pinned memory is never given back, hence the upper
/// bound.
constexpr std::size_t fewest_pinned = 2048, most_pinned = 4 * mib;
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
  std::uint32_t* to;
  bool is_streaming;
};

/// Gives the highest, or 2^32 - 1 if one does not fit. An index below `first` wraps, and so is too high.
template <class Index>
[[gnu::always_inline]] inline std::uint32_t narrow_all(const Narrowing job) noexcept {
  // No branch, and a place of its own for each lane, so that it vectorises for any width.
  std::array<Index, indices_per_line> bits{};
  IndexLine highest{};
  const auto narrow = [&](std::size_t at, std::size_t lane) __attribute__((always_inline)) {
    const Index index = job.from.load<Index>(at) - static_cast<Index>(job.first);
    bits[lane] |= index;
    highest[lane] = std::max(highest[lane], static_cast<std::uint32_t>(index));
    return static_cast<std::uint32_t>(index);
  };
  std::size_t at = 0;
  for (; at + indices_per_line <= job.from.size(); at += indices_per_line) {
    IndexLine line{};
#pragma GCC unroll 1
    for (std::size_t lane = 0; lane < indices_per_line; ++lane) line[lane] = narrow(at + lane, lane);
    store_line(job.to + at, line, job.is_streaming);
  }
  for (; at < job.from.size(); ++at) job.to[at] = narrow(at, 0);
  if (job.is_streaming) finish_streaming();
  return std::ranges::max(bits) > INT32_MAX ? UINT32_MAX : std::ranges::max(highest);
}

[[gnu::always_inline]] inline std::uint32_t narrow_any(const Narrowing& job) noexcept {
  return job.from.is_wide() ? narrow_all<std::uint64_t>(job) : narrow_all<std::uint32_t>(job);
}

#ifdef __x86_64__
[[gnu::target("avx2")]] std::uint32_t narrow_with_avx2(const Narrowing& job) noexcept { return narrow_any(job); }
#endif

/// The GPU that last read a list. An `IndexArray` is made before its transfer is known, and is pinned with its help.
constinit std::atomic<Location> latest_reader{Location{}};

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

Error IndexView::check() const {
  if (size_ > longest_list) return list_too_long(size_, "pages");
  if (size_ == 0 || array_ != nullptr || (data_ != nullptr && is_host_pointer(data_))) return {};
  return make_error(Errc::invalid_argument, "the page indices must be in host memory.");
}

Error list_too_long(std::size_t length, const char* items) {
  return make_error(Errc::limit_exceeded, "the list has ", length, " ", items, ", and the limit is ", longest_list,
                    ". Make several lists.");
}

IndexStorage::IndexStorage(std::size_t count, Location reader) : size_(count) {
  const std::size_t bytes = count * sizeof(std::uint32_t);
  if (reader.is_gpu() && count >= fewest_pinned && count <= most_pinned && Gpus::get() != nullptr) {
    if (Result<PinnedBlock> block = try_pin(reader.device, bytes)) pinned_ = std::move(*block);
  }
  if (!is_pinned()) plain_ = Block{bytes};
}

void IndexStorage::assign(const IndexView& indices, std::uint64_t first) noexcept {
  const Narrowing job{indices, first, words().data(), is_pinned()};
#ifdef __x86_64__
  highest = __builtin_cpu_supports("avx2") != 0 ? narrow_with_avx2(job) : narrow_any(job);
#else
  highest = narrow_any(job);
#endif
}

std::optional<IndexList> IndexList::checked(const IndexView& indices, std::uint64_t first, std::uint64_t count,
                                            Location reader) {
  IndexList list;
  if (indices.size() == 0) return list;
  // Relaxed: it is only a hint.
  if (indices.size() >= fewest_pinned) latest_reader.store(reader, std::memory_order_relaxed);
  if (indices.array() != nullptr && first == 0) {
    list.storage_ = Ref{static_cast<IndexStorage*>(indices.array())};
  } else {
    list.storage_ = Ref{new IndexStorage{indices.size(), reader}};
    list.storage_->assign(indices, first);
  }
  return list.storage_->highest < count ? std::optional{std::move(list)} : std::nullopt;
}

}  // namespace weft::detail

namespace weft {

IndexArray::IndexArray(Indices indices) {
  const detail::IndexView view{indices};
  if (const Error error = view.check()) error.raise();
  auto* storage = new detail::IndexStorage{view.size(), detail::latest_reader.load(std::memory_order_relaxed)};
  state_ = detail::Ref<detail::Counted>{storage};
  storage->assign(view, 0);
  if (storage->highest < detail::IndexList::limit) return;
  // These are page numbers of a huge table, or else a mistake that the transfer's error will quote.
  storage->is_signed = view.is_signed();
  for (std::size_t at = 0; at < view.size(); ++at) storage->unfit.push_back(view[at]);
}

Indices::Indices(const IndexArray& array) noexcept : state_(array.state_.get()) {
  if (state_ == nullptr) return;
  const auto& storage = static_cast<const detail::IndexStorage&>(*state_);
  wide_ = !storage.unfit.empty();
  data_ = wide_ ? static_cast<const void*>(storage.unfit.data()) : storage.words().data();
  size_ = storage.words().size();
  signed_ = storage.is_signed;
}

}  // namespace weft
