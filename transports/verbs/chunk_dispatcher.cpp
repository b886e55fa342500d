// Numbering the paths, and checking chunks before a card sees them: one bad request would cost a queue pair.
#include "transports/verbs/chunk_dispatcher.hpp"

#include "engine/support/text.hpp"

namespace weft::detail::verbs {
namespace {

Refusal check(const Chunk& chunk, const RemoteMemory& target) {
  Refusal refusal = Refusal::none;
  chunk.range.for_each([&](const Segment& segment) {
    if (refusal == Refusal::none) refusal = target.check(access_for(chunk.direction), segment.offset, segment.size);
  });
  return refusal;
}

}  // namespace

Path& ChunkDispatcher::path_at(const PathSlot& slot, std::vector<Path>& paths) {
  const auto index = static_cast<std::size_t>(std::ranges::find(slots_, slot) - slots_.begin());
  if (index < slots_.size()) return paths[index];
  slots_.push_back(slot);
  return paths.emplace_back();
}

void ChunkDispatcher::describe(std::vector<Path>& paths) {
  const std::span<const ConnectionManager::Rail> rails = manager_.rails();
  for (unsigned rail = 0; rail < rails.size(); ++rail) {
    for (unsigned index = 1; rails[rail].was_up() && index < rails[rail].slots.size(); ++index) {
      Path& path = path_at({rail, index}, paths);
      path = {.name = concat("queue pair ", &path - paths.data() + 1),
              .rail = rails[rail].port->name(),
              .rank = index - 1,
              .min_chunk = std::clamp<std::uint64_t>(rails[rail].hints.min_chunk, 4 * kib, 4 * mib),
              .is_up = manager_.qp(rail, index) != nullptr,
              .rail_index = rail,
              .put_ranks = rails[rail].hints.paths};
    }
  }
}

void ChunkDispatcher::post(Chunk& chunk) { start(chunk, rkeys_.find(chunk.key)); }

void ChunkDispatcher::start(Chunk& chunk, const RemoteMemory* target) {
  const auto [rail, index] = slots_[chunk.path];
  auto* qp = static_cast<BulkQp*>(manager_.qp(rail, index));
  if (qp == nullptr) return complete_later(chunk, ChunkStatus::path_lost);
  if (target == nullptr || (target->refusal == Refusal::none && !target->covers(rail))) {
    chunk.lane_state = waiting;
    waiting_.push_back(chunk);
    return rkeys_.request(chunk.key);
  }
  chunk.refusal = check(chunk, *target);
  if (chunk.refusal != Refusal::none) return complete_later(chunk, ChunkStatus::refused);
  if (target->range(rail, 0) == nullptr) {
    chunk.failure = target->why_unreachable;
    return complete_later(chunk, ChunkStatus::unusable);
  }
  chunk.lane_state = on_qp;
  qp->add(chunk, *target);
  // An idle card starts at once. A busy one loses nothing if this waits to share a doorbell.
  !loop_.in_turn() && !is_corked_ && qp->is_idle() ? qp->flush() : qp->flush_soon();
}

void ChunkDispatcher::on_reply(const RemoteMemory& target) {
  List<Chunk> all;
  all.swap(waiting_);
  while (Chunk* chunk = pop_front(all))
    chunk->key == target.handle ? start(*chunk, &target) : waiting_.push_back(*chunk);
}

bool ChunkDispatcher::abandon(Chunk& chunk) {
  chunk.is_abandoned = true;
  if (chunk.lane_state == on_qp) return BulkQp::abandon(chunk);
  if (chunk.lane_state == waiting) {
    chunk.unlink();
    complete_later(chunk, ChunkStatus::dropped);
  }
  return true;
}

void ChunkDispatcher::close() {
  while (Chunk* chunk = pop_front(waiting_)) complete_later(*chunk, ChunkStatus::dropped);
  return_chunks();
}

void ChunkDispatcher::complete_later(Chunk& chunk, ChunkStatus status) {
  chunk.lane_state = returning;
  returning_.push_back({&chunk, status});
  loop_.defer(return_);
}

void ChunkDispatcher::return_chunks() {
  for (const auto& [chunk, status] : std::exchange(returning_, {})) {
    if (const Error cause = std::exchange(chunk->failure, {}))
      sink_->on_fallback("RDMA cannot reach the peer's memory, so its worker copies: " + cause.message());
    sink_->on_chunk(*chunk, status);
  }
}

}  // namespace weft::detail::verbs
