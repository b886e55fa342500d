// Checking pairs of pages against each other and against their keys, and judging whether a kernel should take them.
#include "actors/rma/page_list.hpp"

#include "actors/transfer/arguments.hpp"
#include "engine/gpu/uses.hpp"
#include "engine/pages/choose_pages.hpp"

namespace weft::detail {
namespace {

Error check_regions(const GridPair& pair, Direction direction, const ContextId& peer) {
  std::uint64_t checked_allocation = 0;  // Layers are often views of one pool.
  for (Counted* held : pair.local.regions) {
    const RegionState& region = *RegionState::of(held);
    if (direction == Direction::read && !region.is_writable()) return about(read_only_memory(), "the local table");
    const bool is_checked =
        region.gpu() != nullptr && std::exchange(checked_allocation, region.gpu()->id) == region.gpu()->id;
    if (!is_checked && region.is_freed()) return about(freed_gpu_memory(), "the local table");
  }
  for (const Counted* held : pair.remote.regions) {
    const RemoteState& key = *RemoteState::of(held);
    if (key.context != peer || !allows(key.access, access_for(direction)))
      return about(why_unusable(key, peer, access_for(direction)), "the remote table");
  }
  return {};
}

Error check_mix(const PageGrid& grid, const PageGrid& first, const char* side) {
  if (grid.table->location.mixes_with(first.table->location)) return {};
  return make_error(Errc::mixed_memory, "the ", side, " table lies in ", grid.table->location.name(),
                    ", but the earlier ones in ", first.table->location.name(), ". Make two transfers.");
}

}  // namespace

Error PageList::add(const Pages& local, const RemotePages& remote, Direction direction, const ContextId& peer) {
  ChosenPages mine{local};
  ChosenPages theirs{remote};
  const bool is_between_gpus =
      mine.table && theirs.table && mine.table->location.is_gpu() && theirs.table->location.is_gpu();
  const Location reader = is_between_gpus ? mine.table->location : Location{};
  GridPair pair;
  if (Error error = choose_pages(std::move(mine), reader, pair.local)) return error;
  if (Error error = choose_pages(std::move(theirs), reader, pair.remote)) return error;
  if (pair.local.bytes != pair.remote.bytes) {
    return make_error(Errc::length_mismatch, "the ", pair.local.page_count(), " local pages hold ", pair.local.bytes,
                      " bytes, but the ", pair.remote.page_count(), " remote ones ", pair.remote.bytes,
                      ". Make them equal.");
  }
  if (pair.local.bytes == 0) return {};
  if (Error error = check_regions(pair, direction, peer)) return error;
  if (Error error = pair_up(pair.local, pair.remote)) return error;
  if (!plan_.empty()) {
    if (Error error = check_mix(pair.local, plan_.front().local, "local")) return error;
    if (Error error = check_mix(pair.remote, plan_.front().remote, "remote")) return error;
  }
  bytes_ += pair.local.bytes;
  if (bytes_ > most_paged_bytes)
    return make_error(Errc::limit_exceeded, "the pages hold more than the limit of ", size_text(most_paged_bytes), ".");
  plan_.push_back(std::move(pair));
  return {};
}

std::uint64_t PageList::page_count() const noexcept {
  std::uint64_t count = 0;
  for (const auto& [local, remote] : plan_) count += std::max(local.page_count(), remote.page_count());
  return count;
}

std::uint64_t PageList::most_segments() const noexcept {
  std::uint64_t count = 0;
  for (const auto& [local, remote] : plan_) {
    const bool end_together = local.page_size != 0 && local.page_size == remote.page_size;
    count += local.page_count() + (end_together ? 0 : remote.page_count());
  }
  return count;
}

bool PageList::suits_kernel() const noexcept {
  // A launch takes the processor as long as making 128 segments does. Below `fewest_pages`, a list costs no more.
  constexpr std::uint64_t pages_per_launch = 128, fewest_pages = 16;
  // Where the sides' page sizes share no larger factor, the pieces would be far smaller than the segments.
  constexpr std::uint64_t least_piece = 256;
  constexpr std::uint64_t most_pieces = INT32_MAX;
  if (plan_.empty()) return false;
  const Location there = plan_[0].remote.table->location;
  const bool is_pinned_here = RegionState::of(plan_[0].local.regions[0])->sharing() == Sharing::pinned_host;
  if (plan_[0].local.table->location.is_gpu() ? there.kind == MemoryKind::heap : !(is_pinned_here && there.is_gpu()))
    return false;
  std::size_t keys = 0;
  for (const GridPair& pair : plan_) {
    const std::uint64_t piece = pair.piece_size();
    if (piece == 0 || piece < std::min({least_piece, pair.local.page_size, pair.remote.page_size}) ||
        pair.local.bytes / std::min(piece, GridPair::least_cut) > most_pieces) {
      return false;
    }
    keys += pair.remote.regions.size();
  }
  // For a list, the processor also cuts each long segment into tiles. One segment alone it does not cut.
  constexpr std::uint64_t tile = 32 * kib, fewest_tiles = 1024;
  const std::uint64_t pages = page_count(), further_launches = (plan_.size() - 1) * pages_per_launch;
  const bool is_long = pages > 1 && there.is_gpu() && plan_[0].local.table->location.is_gpu() &&
                       bytes_ / tile >= fewest_tiles + further_launches;
  return keys <= UseTable::most_for_a_job && (is_long || pages >= fewest_pages + further_launches);
}

PageList::Run PageList::next_segments(std::span<Segment> room) noexcept {
  if (left_ == 0) {
    const GridPair& next = plan_[next_pair_++];
    local_.emplace(next.local);
    remote_.emplace(next.remote);
    left_ = next.local.bytes;
  }
  const GridPair& pair = plan_[next_pair_ - 1];
  const std::uint32_t local_region = local_->page().region, remote_region = remote_->page().region;
  RegionState* const local = RegionState::of(pair.local.regions[local_region]);
  std::byte* const data = local->data();
  // Without `__restrict`, the compiler would load the cursors again after each store of a segment.
  Segment* __restrict const segments = room.data();
  std::uint64_t left = left_;
  std::size_t count = 0;
  Segment last{data + local_->page().offset, remote_->page().offset, 0};
  while (left != 0 && local_->page().region == local_region && remote_->page().region == remote_region) {
    Segment piece{data + local_->page().offset, remote_->page().offset, 0};
    // An engine's list of single tokens is mostly long runs. To scan one costs far less than to step through it.
    if (last.size > local_->page().size && last.try_append(piece)) local_->join_following_pages(*remote_);
    piece.size = std::min(local_->page().size, remote_->page().size);
    if (!last.try_append(piece)) {
      if (count + 1 == room.size()) break;
      segments[count++] = std::exchange(last, piece);
    }
    local_->advance(piece.size);
    remote_->advance(piece.size);
    left -= piece.size;
  }
  segments[count++] = last;
  return {local, RemoteState::of(pair.remote.regions[remote_region]), count, std::exchange(left_, left) - left};
}

}  // namespace weft::detail
