// Cutting, posting and collecting chunks.
#include "actors/transfer/striper.hpp"

#include "engine/support/assert.hpp"

namespace weft::detail {
namespace {
/// Transfers of a class go in order, which is kindest to the cache, but none keeps the others waiting for more than
/// this.
constexpr std::uint64_t turn_bytes = 4 * mib;
/// Checking and cutting one segment takes about as long as copying these.
constexpr std::uint64_t bytes_per_preparation = 640;
/// How far down the queue to look for a transfer whose rails have room.
constexpr unsigned most_passed_over = 256;
}  // namespace

void Striper::add(Transfer& transfer) {
  // In a stream of lists, this core prepares the next one while the peer's core copies, so its own share is smaller.
  transfer.demand_.head_start = picker_.is_idle() ? 0 : (transfer.plan_.segments.size() - 1) * bytes_per_preparation;
  if (lane_.capabilities().chooses_rails) {
    if (queue_.empty()) rails_wanted_ = 0;
    if (!queue_.empty()) choose_rails(transfer);
  }
  queue_.push(transfer);
  backlog_ += transfer.cursor_.left();
  pump();
  if (!transfer.is_urgent()) loop_.note_bulk(true);
}

void Striper::dequeue(Transfer& transfer) noexcept {
  if (transfer.is_linked()) backlog_ -= transfer.cursor_.left();
  transfer.unlink();
}

void Striper::stop(Transfer& transfer) {
  dequeue(transfer);
  transfer.chunks_.remove_and_dispose_if([](const StripedChunk& chunk) { return !chunk.is_posted; },
                                         std::default_delete<StripedChunk>{});
  for (StripedChunk& chunk : transfer.chunks_) {
    if (!chunk.is_abandoned) chunk.holds_buffer = !lane_.abandon(chunk);
    if (chunk.holds_buffer || chunk.direction == Direction::write) transfer.has_moved_bytes_ = true;
  }
}

void Striper::choose_rails(Transfer& transfer) {
  const Transfer::Plan& plan = transfer.plan_;
  Chunk whole;
  plan.describe(whole);
  whole.range = {plan.segments.data(), 0, plan.bytes, plan.segments.size()};
  transfer.demand_.rails = lane_.rails_for(whole);
  rails_wanted_ |= transfer.demand_.rails;
}

std::optional<PathPicker::Pick> Striper::pick_path(Transfer& transfer, std::uint64_t left) {
  if (lane_.capabilities().chooses_rails) choose_rails(transfer);
  transfer.demand_.left = left;
  transfer.demand_.backlog = backlog_;
  transfer.demand_.is_hurried = lane_.capabilities().hurried_chunk != 0 && is_hurried();
  transfer.demand_.is_round_robin =
      suits_round_robin(transfer) && others_on_later_paths_ == 0 && !transfer.demand_.is_hurried;
  return picker_.pick(transfer.demand_);
}

bool Striper::suits_round_robin(const Transfer& transfer) const noexcept {
  return transfer.demand_.is_striped && !transfer.is_streaming_ && lane_.capabilities().has_caching_paths;
}

void Striper::pump() {
  for (auto at = to_repost_.begin(); at != to_repost_.end() && !is_closed_;) {
    auto& chunk = static_cast<StripedChunk&>(*at++);
    const auto pick = pick_path(*chunk.transfer, chunk.range.bytes);
    if (!pick && chunk.transfer->demand_.rails == 0) continue;  // Its rail is being connected.
    if (!pick) return;
    chunk.Link<Chunk>::unlink();
    post(chunk, pick->path);
  }
  for (List<Transfer>* transfers : queue_.classes()) pump(*transfers);
}

void Striper::pump(List<Transfer>& transfers) {
  // Transfers differ in the paths that they may take, so one that has to wait lets the next few try, and after those
  // any that has other rails.
  unsigned refusals = 0;
  unsigned passed_over = 0;
  RailSet full = 0;
  for (auto at = transfers.begin(); at != transfers.end() && passed_over < most_passed_over && !is_closed_;) {
    Transfer& transfer = *at++;
    if (refusals >= 2 && (rails_wanted_ & ~full) == 0) return;
    if (refusals >= 2 && transfer.demand_.rails != 0 && (transfer.demand_.rails & ~full) == 0) {
      ++passed_over;
      continue;
    }
    while (transfer.cursor_.left() != 0 && transfer.turn_bytes_ < turn_bytes && post_next(transfer)) {
    }
    if (transfer.cursor_.left() != 0 && transfer.turn_bytes_ < turn_bytes) {
      ++passed_over;
      if (transfer.demand_.rails != 0) ++refusals;
      full |= transfer.demand_.rails;
      continue;
    }
    transfer.unlink();
    transfer.turn_bytes_ = 0;
    if (transfer.cursor_.left() == 0) continue;
    transfers.push_back(transfer);
    if (at == transfers.end()) --at;
  }
}

std::uint64_t Striper::least_chunk(const Transfer& transfer) const noexcept {
  const Capabilities& lane = lane_.capabilities();
  const std::size_t segments = transfer.plan_.segments.size();
  if (lane.long_list_segments == 0 || segments < 4 * lane.long_list_segments) return 0;
  return std::min(transfer.plan_.bytes / segments * lane.long_list_segments, lane.max_chunk);
}

bool Striper::post_next(Transfer& transfer) {
  const auto pick = pick_path(transfer, transfer.cursor_.left());
  if (!pick) return false;
  auto* chunk = new StripedChunk;
  chunk->transfer = &transfer;
  transfer.plan_.describe(*chunk);
  chunk->method = transfer.method_;
  chunk->is_streaming = transfer.is_streaming_;
  chunk->is_repeat = transfer.is_repeated_;
  chunk->range = transfer.cursor_.take(std::max(pick->bytes, least_chunk(transfer)), lane_.capabilities().max_segments);
  transfer.chunks_.push_back(*chunk);
  ++transfer.chunks_cut_;
  transfer.turn_bytes_ += chunk->range.bytes;
  backlog_ -= chunk->range.bytes;
  queue_.on_started(transfer, chunk->range.bytes);
  post(*chunk, pick->path);
  transfer.on_posted();
  return true;
}

void Striper::post(StripedChunk& chunk, std::uint32_t path) {
  chunk.path = chunk.posted_path = path;
  chunk.posted_at = Clock::now();
  chunk.is_posted = true;
  if (chunk.is_repeat) chunk.tally = 0;
  if (path != 0 && !suits_round_robin(*chunk.transfer)) ++others_on_later_paths_;
  picker_.on_start(path, chunk.range.bytes);
  lane_.post(chunk);
}

void Striper::repeat(StripedChunk& chunk) {
  const Transfer::Repeat answer = chunk.transfer->ask_to_repeat();
  if (answer == Transfer::Repeat::allowed) to_repost_.push_back(chunk);
  if (answer == Transfer::Repeat::needless) delete &chunk;
}

void Striper::resume(Transfer& transfer) {
  for (auto at = transfer.chunks_.begin(); at != transfer.chunks_.end();) {
    StripedChunk& chunk = *at++;
    if (!chunk.is_posted && !chunk.Link<Chunk>::is_linked()) repeat(chunk);
  }
  pump();
}

void Striper::on(Chunk& lent, ChunkStatus status) {
  auto& chunk = static_cast<StripedChunk&>(lent);
  WEFT_ASSERT(chunk.is_posted);
  Transfer& transfer = *chunk.transfer;
  const bool is_done = status == ChunkStatus::done;
  picker_.on_end(chunk.posted_path, is_done ? std::optional{chunk.path} : std::nullopt, chunk.range.bytes,
                 chunk.posted_at, Clock::now());
  chunk.is_posted = false;
  if (chunk.posted_path != 0 && !suits_round_robin(transfer)) --others_on_later_paths_;
  // A chunk that was lost with its path may have landed in part.
  transfer.has_moved_bytes_ |= (is_done || status == ChunkStatus::path_lost) && chunk.holds_buffer;
  const bool is_wanted = !transfer.has_failed();
  const Refusal refusal = chunk.refusal;
  const Error failure = std::move(chunk.failure);
  if (is_wanted && status == ChunkStatus::path_lost) {
    chunk.is_repeat = transfer.has_lost_chunk_ = true;
    repeat(chunk);
  } else {
    delete &chunk;
  }
  if (is_wanted && status == ChunkStatus::refused) transfer.fail(Transfer::Outcome::refused, refusal);
  if (is_wanted && status == ChunkStatus::failed) transfer.fail(Transfer::Outcome::failed, Refusal::none, failure);
  if (is_wanted && (status == ChunkStatus::unusable || status == ChunkStatus::dropped)) {
    transfer.outcome_ = Transfer::Outcome::declined;
    dequeue(transfer);
  }
  pump();
  if (!transfer.is_urgent()) loop_.note_bulk(!picker_.is_idle());
  transfer.review(transfer.has_failed());
}

void Striper::on_released(Chunk& lent) {
  auto& chunk = static_cast<StripedChunk&>(lent);
  chunk.holds_buffer = false;
  chunk.transfer->review(true);
}

void Striper::on_change() {
  picker_.on_change();
  pump();
}

}  // namespace weft::detail
