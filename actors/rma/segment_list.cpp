// Checking, merging and grouping elements and pages.
#include "actors/rma/segment_list.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "engine/pages/choose_pages.hpp"

namespace weft::detail {

inline bool SegmentList::add(const Segment& segment, RegionState* local, const RemoteState& remote) {
  if ((local != last_local_ || &remote != last_remote_) && !begin_run(local, remote)) return false;
  Group& group = groups_.back();
  group.bytes += segment.size;
  if (group.count != 0 && segments_.back().try_append(segment)) return true;
  ++group.count;
  segments_.push_back(segment);
  return true;
}

inline Error SegmentList::check_and_add(const ConstBuffer& local, const RemoteSlice& remote) {
  LocalBytes bytes;
  if (!resolve(local, direction_ == Direction::read, bytes)) return why_unusable(local);
  const RemoteState* theirs = resolve(remote, peer_, access_for(direction_));
  const bool is_nothing = remote.detail_region() == nullptr && remote.size() == 0 && bytes.size == 0;
  if (theirs == nullptr && !is_nothing) return why_unusable(remote, peer_, access_for(direction_));
  if (bytes.size != remote.size()) {
    return make_error(Errc::length_mismatch, "has ", bytes.size, " local bytes but ", remote.size(),
                      " remote ones. Make them equal.");
  }
  if (bytes.size == 0) return {};
  Ref<RegionState> found;
  if (bytes.region == nullptr && !is_on_host(bytes)) {
    if (Error error = locate_on_gpu(bytes, *domain_, found)) return error;
  } else if (bytes.region == nullptr && bytes.size >= worth_finding_region) {
    found = domain_->find_allocated(bytes.data, bytes.size);
  }
  RegionState* region = found ? found.get() : bytes.region;
  return add({bytes.data, remote.offset(), bytes.size}, region, *theirs) ? Error{} : why_mixed(region, *theirs);
}

[[gnu::flatten]] std::size_t SegmentList::add_alike(std::span<const Element> elements) {
  if (last_local_ == nullptr) return 0;
  // These are copied into locals, or the compiler would load them again after each store of a segment.
  const Counted* const local = last_local_;
  const Counted* const remote = last_remote_;
  std::byte* const data = last_local_->data();
  const std::uint64_t local_size = last_local_->size(), remote_size = last_remote_->size;
  const std::size_t segments_before = segments_.size();
  std::uint64_t bytes = 0;
  std::size_t count = 0;
  for (const auto& [mine, theirs] : elements) {
    const std::uint64_t size = mine.size();
    if (mine.detail_region() != local || theirs.detail_region() != remote || size != theirs.size() || size == 0 ||
        !fits(mine.offset(), size, local_size) || !fits(theirs.offset(), size, remote_size)) {
      break;
    }
    if (!segments_.back().try_append({data + mine.offset(), theirs.offset(), size}))
      segments_.push_back({data + mine.offset(), theirs.offset(), size});
    bytes += size;
    ++count;
  }
  groups_.back().bytes += bytes;
  groups_.back().count += segments_.size() - segments_before;
  return count;
}

bool SegmentList::begin_run(RegionState* local, const RemoteState& remote) {
  const Location here = local != nullptr ? local->location_in(*domain_) : Location{};
  if (!groups_.empty() &&
      !(here.mixes_with(groups_.front().local) && remote.location.mixes_with(groups_.front().remote)))
    return false;
  const auto recent = std::span{regions_}.last(std::min<std::size_t>(regions_.size(), 4));
  if (local != nullptr && !pages_ && std::ranges::find(recent, local, &Ref<RegionState>::get) == recent.end())
    regions_.emplace_back(local);
  const RegionState* shared = here.kind == MemoryKind::shared ? local : nullptr;
  groups_.push_back({remote.handle, remote.location, remote.is_grant, here, shared, segments_.size(), 0, 0});
  last_local_ = local;
  last_remote_ = &remote;
  return true;
}

Error SegmentList::why_mixed(const RegionState* local, const RemoteState& remote) const {
  const Group& first = groups_.front();
  const bool is_remote = !remote.location.mixes_with(first.remote);
  const Location odd = is_remote ? remote.location : local != nullptr ? local->location() : Location{};
  return make_error(Errc::mixed_memory, "has its ", is_remote ? "remote" : "local", " side in ", odd.name(),
                    ", but the earlier ones in ", (is_remote ? first.remote : first.local).name(), ". Make two lists.");
}

/// So far each change of region has begun a group. Order within a list means nothing, so those with one key can join.
void SegmentList::group_by_key() {
  if (groups_.size() < 2) return;
  std::ranges::sort(groups_, {},
                    [](const Group& group) { return std::tuple{group.key.id(), group.key.secret, group.first}; });
  if (std::ranges::adjacent_find(groups_, {}, &Group::key) == groups_.end()) return;
  PoolVector<Segment> sorted;
  sorted.reserve(segments_.size());
  PoolVector<Group> joined;
  for (const Group& group : groups_) {
    if (joined.empty() || joined.back().key != group.key) {
      joined.push_back(group);
      joined.back().first = sorted.size();
    } else {
      Group& whole = joined.back();
      whole.count += group.count;
      whole.bytes += group.bytes;
      if (whole.shared != group.shared) {
        whole.shared = nullptr;
        whole.local = {};
      }
    }
    const auto segments = std::span{segments_}.subspan(group.first, group.count);
    sorted.insert(sorted.end(), segments.begin(), segments.end());
  }
  segments_ = std::move(sorted);
  groups_ = std::move(joined);
}

void SegmentList::bring_neighbours_together(const Group& group) {
  constexpr std::size_t buckets = 64;
  if (group.count < buckets) return;
  const std::span<Segment> segments = std::span{segments_}.subspan(group.first, group.count);
  const auto place = [is_write = direction_ == Direction::write](const Segment& segment) {
    return is_write ? segment.offset : reinterpret_cast<std::uintptr_t>(segment.local);
  };
  std::uint64_t lowest = UINT64_MAX, highest = 0;
  for (const Segment& segment : segments) {
    lowest = std::min(lowest, place(segment));
    highest = std::max(highest, place(segment));
  }
  if (highest - lowest > 8 * group.bytes) return;
  const auto shift = std::bit_width((highest - lowest) / buckets);
  std::array<std::size_t, buckets + 1> next{};
  for (const Segment& segment : segments) ++next[((place(segment) - lowest) >> shift) + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (const Segment& segment : PoolVector<Segment>(segments.begin(), segments.end()))
    segments[next[(place(segment) - lowest) >> shift]++] = segment;
}

Error SegmentList::assign(const ConstBuffer& local, const RemoteSlice& remote) {
  const Error error = check_and_add(local, remote);
  return error ? about(error, "the slice") : finish_elements();
}

void SegmentList::assign_checked(const Segment& segment, RegionState* local, const Handle& key, Location remote,
                                 bool is_grant) {
  segments_.push_back(segment);
  if (local != nullptr) regions_.emplace_back(local);
  const Location here = local != nullptr ? local->location_in(*domain_) : Location{};
  const RegionState* shared = here.kind == MemoryKind::shared ? local : nullptr;
  groups_.push_back({key, remote, is_grant, here, shared, 0, 1, segment.size});
}

void SegmentList::assign_posted(PoolVector<Segment> segments, std::span<const PostedRun> runs) {
  is_posted_ = true;
  segments_ = std::move(segments);
  // Each key has a transfer of its own, so here kinds of memory may mix.
  for (std::size_t index = 0; index < runs.size(); ++index) {
    const auto& [remote, first, bytes] = runs[index];
    const std::size_t end = index + 1 < runs.size() ? runs[index + 1].first : segments_.size();
    groups_.push_back({remote->handle, remote->location, remote->is_grant, {}, nullptr, first, end - first, bytes});
  }
}

Error SegmentList::finish_elements() {
  if (std::ranges::any_of(regions_, [](const Ref<RegionState>& region) { return region->is_freed(); }))
    return about(freed_gpu_memory(), "the local side");
  if (regions_.size() > 1) std::ranges::sort(regions_, std::less<>{}, &RegionState::data);
  group_by_key();
  return {};
}

Error SegmentList::assign(std::span<const Element> elements) {
  if (elements.size() > longest_list) return list_too_long(elements.size(), "elements");
  segments_.reserve(elements.size());
  for (std::size_t index = 0; index < elements.size(); ++index) {
    if (const Error error = check_and_add(elements[index].local, elements[index].remote)) [[unlikely]] {
      return about(error, "element ", index);
    }
    index += add_alike(elements.subspan(index + 1));
  }
  return finish_elements();
}

Error SegmentList::assign(const Pages& local, const RemotePages& remote) {
  pages_ = std::make_unique<PageList>();
  const Error error = pages_->add(local, remote, direction_, peer_);
  if (!error) finish_pages();
  return error;
}

Error SegmentList::assign(std::span<const PagePair> pairs) {
  pages_ = std::make_unique<PageList>();
  for (std::size_t index = 0; index < pairs.size(); ++index) {
    if (const Error error = pages_->add(pairs[index].local, pairs[index].remote, direction_, peer_))
      return about(error, "in pair ", index, ",");
  }
  finish_pages();
  return {};
}

void SegmentList::finish_pages() {
  if (!pages_->suits_kernel()) return next_batch();
  const GridPair& first = pages_->plan().front();
  add({nullptr, 0, pages_->bytes()}, RegionState::of(first.local.regions[0]),
      *RemoteState::of(first.remote.regions[0]));
  is_planned_ = true;
}

void SegmentList::next_batch() {
  // A batch stays in a core's cache, and the wait between two is small beside their copying.
  const std::size_t batch_segments = std::max(is_hurried_ ? 1024U : 16'384U, least_batch_);
  if (regions_.empty()) {
    for (const GridPair& pair : pages_->plan()) {
      for (Counted* region : pair.local.regions) regions_.emplace_back(RegionState::of(region));
    }
    std::ranges::sort(regions_, std::less<>{}, &RegionState::data);
    regions_.erase(std::ranges::unique(regions_).begin(), regions_.end());
  }
  is_planned_ = false;
  groups_.clear();
  segments_.resize(std::min<std::uint64_t>(pages_->most_segments(), batch_segments));
  std::size_t used = 0;
  while (used < segments_.size() && pages_->has_more_segments()) {
    const PageList::Run run = pages_->next_segments(std::span{segments_}.subspan(used));
    begin_run(run.local, *run.remote);
    groups_.back().first = std::exchange(used, used + run.count);
    groups_.back().count = run.count;
    groups_.back().bytes = run.bytes;
  }
  segments_.resize(used);
  group_by_key();
}

std::uint64_t SegmentList::bytes() const noexcept {
  if (pages_) return pages_->bytes();
  std::uint64_t bytes = 0;
  for (const Group& group : groups_) bytes += group.bytes;
  return bytes;
}

}  // namespace weft::detail
