// Cutting, posting and collecting chunks.
#include "actors/transfer/striper.hpp"

namespace weft::detail {
namespace {
/// Transfers go in order, which is kindest to the cache, but none keeps the others waiting for more than this.
constexpr std::uint64_t turn_bytes = 4 * mib;
/// Checking and cutting one segment takes about as long as copying these.
constexpr std::uint64_t bytes_per_preparation = 640;
}  // namespace

void Striper::add(Transfer& transfer) {
  // In a stream, this core prepares the next list while the other copies, so it gets less to copy itself.
  transfer.handicap_ = picker_.is_idle() ? 0 : (transfer.plan_.segments.size() - 1) * bytes_per_preparation;
  queue_.push_back(transfer);
  backlog_ += transfer.cursor_.left();
  pump();
}

void Striper::dequeue(Transfer& transfer) noexcept {
  if (transfer.is_linked()) backlog_ -= transfer.cursor_.left();
  transfer.unlink();
}

void Striper::stop(Transfer& transfer) {
  dequeue(transfer);
  transfer.pieces_.remove_and_dispose_if([](const StripedChunk& piece) { return !piece.is_posted; },
                                         std::default_delete<StripedChunk>{});
  for (StripedChunk& piece : transfer.pieces_) {
    if (!piece.is_abandoned) piece.holds_buffer = !lane_.abandon(piece);
    if (piece.holds_buffer || piece.direction == Direction::write) transfer.has_moved_bytes_ = true;
  }
}

PathPicker::Demand Striper::demand_of(const Transfer& transfer) const noexcept {
  return {.total = transfer.plan_.bytes,
          .left = transfer.cursor_.left(),
          .backlog = backlog_,
          .first_rank = transfer.first_rank_,
          .end_rank = transfer.end_rank_,
          .is_striped = transfer.is_striped_,
          .is_dealt = suits_dealing(transfer) && others_on_later_paths_ == 0,
          .handicap = transfer.handicap_};
}

bool Striper::suits_dealing(const Transfer& transfer) const noexcept {
  return transfer.is_striped_ && !transfer.is_streaming_ && lane_.capabilities().has_caching_paths;
}

void Striper::pump() {
  while (!to_repost_.empty() && !is_closed_) {
    auto& piece = static_cast<StripedChunk&>(to_repost_.front());
    PathPicker::Demand demand = demand_of(*piece.transfer);
    demand.left = piece.range.bytes;
    const auto pick = picker_.pick(demand);
    if (!pick) return;
    to_repost_.pop_front();
    post(piece, pick->path);
  }
  // Transfers differ in the paths that they may take, so one that has to wait lets the next few try.
  unsigned refusals = 0;
  for (auto at = queue_.begin(); at != queue_.end() && refusals < 2 && !is_closed_;) {
    Transfer& transfer = *at++;
    while (transfer.cursor_.left() != 0 && transfer.turn_bytes_ < turn_bytes && post_next(transfer)) {
    }
    if (transfer.cursor_.left() != 0 && transfer.turn_bytes_ < turn_bytes) {
      ++refusals;
      continue;
    }
    transfer.unlink();
    transfer.turn_bytes_ = 0;
    if (transfer.cursor_.left() == 0) continue;
    queue_.push_back(transfer);
    if (at == queue_.end()) --at;
  }
}

std::uint64_t Striper::least_chunk(const Transfer& transfer) const noexcept {
  const Capabilities& lane = lane_.capabilities();
  const std::size_t segments = transfer.plan_.segments.size();
  if (lane.long_list_segments == 0 || segments < 4 * lane.long_list_segments) return 0;
  return std::min(transfer.plan_.bytes / segments * lane.long_list_segments, lane.max_chunk);
}

bool Striper::post_next(Transfer& transfer) {
  const auto pick = picker_.pick(demand_of(transfer));
  if (!pick) return false;
  auto* piece = new StripedChunk;
  piece->transfer = &transfer;
  transfer.plan_.describe(*piece);
  piece->method = transfer.method_;
  piece->is_streaming = transfer.is_streaming_;
  piece->range = transfer.cursor_.take(std::max(pick->bytes, least_chunk(transfer)), lane_.capabilities().max_segments);
  transfer.pieces_.push_back(*piece);
  transfer.turn_bytes_ += piece->range.bytes;
  backlog_ -= piece->range.bytes;
  post(*piece, pick->path);
  return true;
}

void Striper::post(StripedChunk& piece, std::uint32_t path) {
  piece.path = piece.posted_path = path;
  piece.posted_at = Clock::now();
  piece.is_posted = true;
  if (path != 0 && !suits_dealing(*piece.transfer)) ++others_on_later_paths_;
  picker_.on_start(path, piece.range.bytes);
  lane_.post(piece);
}

void Striper::on(Chunk& chunk, ChunkStatus status) {
  auto& piece = static_cast<StripedChunk&>(chunk);
  Transfer& transfer = *piece.transfer;
  const bool is_done = status == ChunkStatus::done;
  picker_.on_end(piece.posted_path, is_done ? std::optional{piece.path} : std::nullopt, piece.range.bytes,
                 piece.posted_at, Clock::now());
  piece.is_posted = false;
  if (piece.posted_path != 0 && !suits_dealing(transfer)) --others_on_later_paths_;
  // One that was lost with its path may have landed in part.
  transfer.has_moved_bytes_ |= (is_done || status == ChunkStatus::path_lost) && piece.holds_buffer;
  const bool is_wanted = transfer.outcome_ == Transfer::Outcome::success;
  const Refusal refusal = piece.refusal;
  const Error failure = std::move(piece.failure);
  if (is_wanted && status == ChunkStatus::path_lost) {
    to_repost_.push_back(piece);
  } else {
    delete &piece;
  }
  if (is_wanted && status == ChunkStatus::refused) transfer.fail(Transfer::Outcome::refused, refusal);
  if (is_wanted && status == ChunkStatus::failed) transfer.fail(failure);
  if (is_wanted && (status == ChunkStatus::unusable || status == ChunkStatus::dropped)) {
    transfer.must_repack_ = true;
    dequeue(transfer);
  }
  pump();
  transfer.review(transfer.outcome_ != Transfer::Outcome::success);
}

void Striper::on_released(Chunk& chunk) {
  auto& piece = static_cast<StripedChunk&>(chunk);
  piece.holds_buffer = false;
  piece.transfer->review(true);
}

void Striper::on_change() {
  picker_.on_change();
  pump();
}

}  // namespace weft::detail
