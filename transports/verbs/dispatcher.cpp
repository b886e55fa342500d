// Numbering the paths, and checking chunks before a card sees them: one bad request would cost a queue pair.
#include "transports/verbs/dispatcher.hpp"

#include "engine/support/text.hpp"
#include "transports/verbs/routes.hpp"

namespace weft::detail::verbs {
namespace {

Refusal check(const Chunk& chunk, const Descriptor& target) {
  if (target.refusal != Refusal::none) return target.refusal;
  if (!allows(target.access, access_for(chunk.direction))) return Refusal::denied;
  bool is_inside = true;
  chunk.range.for_each([&](const Segment& segment) { is_inside &= fits(segment.offset, segment.size, target.size); });
  return is_inside ? Refusal::none : Refusal::out_of_bounds;
}

}  // namespace

Path& Dispatcher::path_at(const Place& place, std::vector<Path>& paths) {
  const auto index = static_cast<std::size_t>(std::ranges::find(places_, place) - places_.begin());
  if (index < places_.size()) return paths[index];
  if (!place.rail) tcp_paths_.push_back(static_cast<std::uint32_t>(index));
  places_.push_back(place);
  return paths.emplace_back();
}

void Dispatcher::describe(std::vector<Path>& paths, bool tcp_stands_in) {
  for (Path& path : paths) path.is_up = false;
  const std::span<const Switchboard::Rail> rails = board_.rails();
  for (unsigned rail = 0; rail < rails.size(); ++rail) {
    for (unsigned index = 1; rails[rail].was_up && index < rails[rail].slots.size(); ++index) {
      Path& path = path_at({rail, index}, paths);
      path = {.name = concat("queue pair ", &path - paths.data() + 1),
              .rail = rails[rail].port->name(),
              .rank = index - 1,
              .min_chunk = std::clamp<std::uint64_t>(rails[rail].hints.min_chunk, 4 * kib, 4 * mib),
              .is_up = board_.line(rail, index) != nullptr,
              .rail_index = rail,
              .put_ranks = rails[rail].hints.paths};
    }
  }
  const std::vector<Path>& sockets = tcp_.capabilities().paths;
  for (std::size_t index = 0; tcp_stands_in && index < sockets.size(); ++index)
    path_at({std::nullopt, index}, paths) = sockets[index];
}

void Dispatcher::post(Chunk& chunk) {
  const Place& place = places_[chunk.path];
  if (place.rail) return start(chunk, directory_.find(chunk.key));
  if (chunk.method == with_gpu) return hand_back(chunk, ChunkStatus::unusable);
  chunk.lane_state = on_tcp;
  chunk.path = static_cast<std::uint32_t>(place.index);
  tcp_.post(chunk);
}

void Dispatcher::start(Chunk& chunk, const Descriptor* target) {
  const Place& place = places_[chunk.path];
  const auto rail = static_cast<unsigned>(*place.rail);
  auto* line = static_cast<BulkLine*>(board_.line(rail, place.index));
  if (line == nullptr) return hand_back(chunk, ChunkStatus::path_lost);
  if (target == nullptr || (target->refusal == Refusal::none && !target->covers(rail))) {
    chunk.lane_state = waiting;
    waiting_.push_back(chunk);
    return directory_.ask(chunk.key);
  }
  chunk.refusal = check(chunk, *target);
  if (chunk.refusal != Refusal::none) return hand_back(chunk, ChunkStatus::refused);
  if (target->door(rail, 0) == nullptr) {
    chunk.failure = target->no_door;
    return hand_back(chunk, ChunkStatus::unusable);
  }
  chunk.lane_state = on_line;
  line->add(chunk, *target);
  // An idle card starts at once. A busy one loses nothing if this waits to share a doorbell.
  !loop_.in_turn() && !is_corked_ && line->is_idle() ? line->flush() : line->flush_soon();
}

void Dispatcher::on_told(const Descriptor& target) {
  List<Chunk> all;
  all.swap(waiting_);
  while (Chunk* chunk = pop_front(all))
    chunk->key == target.handle ? start(*chunk, &target) : waiting_.push_back(*chunk);
}

bool Dispatcher::abandon(Chunk& chunk) {
  chunk.is_abandoned = true;
  if (chunk.lane_state == on_line) return BulkLine::abandon(chunk);
  if (chunk.lane_state == on_tcp) return tcp_.abandon(chunk);
  if (chunk.lane_state == waiting) {
    chunk.unlink();
    hand_back(chunk, ChunkStatus::dropped);
  }
  return true;
}

void Dispatcher::close() {
  while (Chunk* chunk = pop_front(waiting_)) hand_back(*chunk, ChunkStatus::dropped);
  return_chunks();
}

void Dispatcher::hand_back(Chunk& chunk, ChunkStatus status) {
  chunk.lane_state = returning;
  returning_.push_back({&chunk, status});
  loop_.defer(return_);
}

void Dispatcher::return_chunks() {
  for (const auto& [chunk, status] : std::exchange(returning_, {})) {
    if (const Error cause = std::exchange(chunk->failure, {}))
      sink_->on_fallback("RDMA cannot reach the peer's memory, so its worker copies: " + cause.message());
    sink_->on_chunk(*chunk, status);
  }
}

}  // namespace weft::detail::verbs
