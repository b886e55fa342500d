// Checks a page table's runs, once, when they are added.
#include <weft/page_table.hpp>

#include "engine/memory/region_state.hpp"
#include "engine/text.hpp"

namespace weft {
namespace {

struct Extent {
  std::uint64_t size;
  detail::Location location;
};

Extent region_of(const Slice& slice) {
  const auto* region = detail::RegionState::of(slice.detail_region());
  return {region->size(), region->location()};
}

Extent region_of(const RemoteSlice& slice) {
  const auto* region = detail::RemoteState::of(slice.detail_region());
  return {region->size, region->location};
}

}  // namespace

template <class SliceType>
BasicPageTable<SliceType>& BasicPageTable<SliceType>::add(const SliceType& memory, std::size_t page_size,
                                                          std::size_t stride, std::size_t count) {
  const auto refuse = [&](Errc code, const auto&... parts) {
    detail::make_error(code, "page table: run ", runs_.size(), " ", parts...).raise();
  };
  if (memory.detail_region() == nullptr) refuse(Errc::invalid_argument, "has no region");
  if (page_size == 0) refuse(Errc::invalid_argument, "has pages of 0 bytes");
  if (count > 1 && stride < page_size) {
    refuse(Errc::invalid_argument, "has a stride of ", stride, ", so its ", page_size, "-byte pages would overlap");
  }
  const Extent region = region_of(memory);
  if (!detail::fits(memory.offset(), memory.size(), region.size)) {
    refuse(Errc::out_of_bounds, "asks for ", memory.size(), " bytes at offset ", memory.offset(), " of a ", region.size,
           "-byte region");
  }
  std::size_t last_offset = 0;
  if (count != 0 && (__builtin_mul_overflow(count - 1, stride, &last_offset) ||
                     !detail::fits(last_offset, page_size, memory.size()))) {
    refuse(Errc::out_of_bounds, "has ", count, " pages of ", page_size, " bytes, ", stride,
           " apart, which do not fit in ", memory.size(), " bytes");
  }
  if (!runs_.empty() && !region.location.mixes_with(region_of(runs_.front().memory).location)) {
    refuse(Errc::mixed_memory, "lies in ", region.location.name(), ", but the earlier runs in ",
           region_of(runs_.front().memory).location.name());
  }
  runs_.push_back({memory, page_size, stride, size_, count});
  size_ += count;
  return *this;
}

template class BasicPageTable<Slice>;
template class BasicPageTable<RemoteSlice>;

}  // namespace weft
