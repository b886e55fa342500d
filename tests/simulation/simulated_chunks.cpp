// A simulated lane's chunks and atomics. Each travels to its target and back with delays of its own, and is served
// there as by a card: whether or not the target's worker runs. Only a chunk with a tally waits for that worker.
#include "simulation/simulated_lane.hpp"
#include "transports/api/striped_routes.hpp"

namespace weft::simulation {

using detail::Chunk;
using detail::ChunkStatus;
using detail::Direction;
using detail::KeyTable;

namespace {

/// So few that a seed goes back and forth between the cached mapping, `copy_now` and the queued form.
constexpr std::int64_t cached_copies = 3;

std::vector<std::byte> gather(const Chunk& chunk) {
  std::vector<std::byte> bytes(chunk.range.bytes);
  std::byte* at = bytes.data();
  chunk.range.for_each([&](const detail::Segment& part) { at = detail::put_bytes(at, {part.local, part.size}); });
  return bytes;
}

void scatter(const Chunk& chunk, const std::byte* from) {
  chunk.range.for_each([&](const detail::Segment& part) {
    detail::copy_bytes(part.local, from, part.size);
    from += part.size;
  });
}

}  // namespace

void SimulatedLane::post(Chunk& chunk) {
  const detail::Capabilities& lane = capabilities_;
  simulator_.require(!is_closing_, "a chunk was posted to a closed lane");
  simulator_.require(chunk.path < lane.paths.size() && lane.paths[chunk.path].is_up,
                     "a chunk took a path that is down");
  simulator_.require(
      chunk.range.bytes != 0 && chunk.range.bytes <= lane.max_chunk && chunk.range.count <= lane.max_segments,
      "a chunk is outside its lane's limits");
  unsigned depth = 1;
  for (const auto& other : flights_) depth += other.second.chunk != nullptr && other.second.path == chunk.path ? 1 : 0;
  simulator_.require(depth <= lane.path_depth, "a chunk took a path that is full");
  if (depth == lane.path_depth) simulator_.reach("no room for a chunk");

  InFlight flight;
  flight.chunk = &chunk;
  flight.path = chunk.path;
  chunk.range.for_each([&](const detail::Segment& part) { flight.extents.push_back({part.offset, part.size}); });
  launch(std::move(flight));
}

bool SimulatedLane::post_atomic(detail::LaneAtomic& atomic) {
  if (!style_.has_card || !capabilities_.paths[0].is_up) return false;
  InFlight flight;
  flight.atomic = &atomic;
  launch(std::move(flight));
  return true;
}

void SimulatedLane::launch(InFlight flight) {
  const std::uint64_t number = ++end_.host->chunks_posted;
  simulator_.trace("  ", capabilities_.name, " posts chunk ", number, " on path ", flight.path);
  flights_.emplace(number, std::move(flight));
  later([number](SimulatedLane& lane) { lane.reach_target(number); });
}

SimulatedLane::InFlight* SimulatedLane::find_flying(std::uint64_t number) {
  const auto found = flights_.find(number);
  return found == flights_.end() || found->second.is_over ? nullptr : &found->second;
}

bool SimulatedLane::abandon(Chunk& chunk) {
  const auto found = std::ranges::find(flights_, &chunk, [](const auto& entry) { return entry.second.chunk; });
  simulator_.require(found != flights_.end(), "a chunk was abandoned that its lane does not have");
  simulator_.reach("a chunk abandoned");
  chunk.is_abandoned = true;
  // A write may still land, from a copy. A read that is over has landed, which only its completion can tell.
  const auto let_go = [](InFlight& flight) {
    if (flight.chunk->direction == Direction::write) flight.bytes = gather(*flight.chunk);
    flight.holds_local = false;
  };
  if (!found->second.is_over && simulator_.rng.one_in(2)) {
    let_go(found->second);
    return true;
  }
  later([number = found->first, let_go](SimulatedLane& lane) {
    lane.enqueue([&lane, number, let_go] {
      InFlight* flight = lane.find_flying(number);
      if (flight == nullptr) return;
      let_go(*flight);
      lane.simulator_.reach("a chunk released early");
      lane.sink_->on_released(*flight->chunk);
    });
  });
  return false;
}

void SimulatedLane::reach_target(std::uint64_t number) {
  InFlight* flight = find_flying(number);
  if (flight == nullptr || end_.far->is_mute) return;  // Then it comes back when the lane closes.
  ChunkStatus status = ChunkStatus::unusable;
  if (const detail::LaneAtomic* atomic = flight->atomic) {
    if (!simulator_.rng.one_in(6) && apply(atomic->key, atomic->offset, atomic->request, flight->before))
      status = ChunkStatus::done;
  } else if (flight->chunk->is_abandoned && simulator_.rng.one_in(3)) {
    status = ChunkStatus::dropped;
  } else if (simulator_.rng.one_in(style_.unusable_one_in)) {
    simulator_.reach("a route unusable");
  } else if (flight->chunk->tally != 0 && capabilities_.has_tallies) {
    if (SimulatedLane* target = end_.far->lane) {
      target->enqueue([&end = end_, number, target] {
        if (end.lane != nullptr && !end.far->is_mute) end.lane->serve(number, *target);
      });
    }
    return;
  } else {
    status = touch_target(*flight, UINT64_MAX);
  }
  later([number, status](SimulatedLane& lane) { lane.finish(number, status); });
}

void SimulatedLane::serve(std::uint64_t number, SimulatedLane& target) {
  InFlight* flight = find_flying(number);
  if (flight == nullptr) return;
  const Chunk& chunk = *flight->chunk;
  flight->was_served = true;
  ChunkStatus status = touch_target(*flight, UINT64_MAX);
  if (status == ChunkStatus::done) {
    target.sink_->on_landed(chunk.tally, chunk.range.bytes);
    target.end_.host->on_handled(chunk.tally);
    // As when a card's flush fails behind a write that has been counted.
    if (simulator_.rng.one_in(style_.unusable_one_in)) {
      simulator_.reach("a counted chunk unusable");
      status = ChunkStatus::unusable;
    }
  }
  later([number, status](SimulatedLane& lane) { lane.finish(number, status); });
}

ChunkStatus SimulatedLane::touch_target(InFlight& flight, std::uint64_t most_bytes) {
  Chunk& chunk = *flight.chunk;
  const KeyTable::Pin pin{*end_.far->keys, chunk.key, detail::access_for(chunk.direction)};
  if (!pin) {
    chunk.refusal = pin.refusal();
    return ChunkStatus::refused;
  }
  const bool is_write = chunk.direction == Direction::write;
  if (is_write && flight.holds_local) flight.bytes = gather(chunk);
  std::uint64_t done = 0;
  for (const detail::Extent& extent : flight.extents) {
    simulator_.require(detail::fits(extent.offset, extent.size, pin->size), "a chunk reaches outside its key");
    std::byte* there = pin->data + extent.offset;
    const std::uint64_t size = std::min(extent.size, most_bytes - done);
    if (is_write) {
      detail::copy_bytes(there, flight.bytes.data() + done, size);
    } else {
      flight.bytes.insert(flight.bytes.end(), there, there + size);
    }
    done += size;
  }
  return ChunkStatus::done;
}

void SimulatedLane::finish(std::uint64_t number, ChunkStatus status) {
  InFlight* flight = find_flying(number);
  if (flight == nullptr) return;
  flight->is_over = true;
  const Chunk* chunk = flight->chunk;
  if (chunk != nullptr && status == ChunkStatus::done && chunk->direction == Direction::read && flight->holds_local)
    scatter(*chunk, flight->bytes.data());
  enqueue([this, number, status] { complete(number, status); });
}

void SimulatedLane::complete(std::uint64_t number, ChunkStatus status) {
  const InFlight flight = std::move(flights_.extract(number).mapped());
  constexpr std::array words{"done", "refused", "lost with its path", "unusable", "dropped", "failed"};
  simulator_.trace("  ", capabilities_.name, " completes chunk ", number, ": ",
                   words.at(static_cast<std::size_t>(status)));
  if (flight.atomic != nullptr) {
    using Outcome = detail::LaneAtomic::Outcome;
    if (status == ChunkStatus::unusable) return flight.atomic->on_outcome(Outcome::declined, 0);
    if (status != ChunkStatus::done) return flight.atomic->on_outcome(Outcome::in_doubt, 0);
    simulator_.reach("an atomic by the card");
    return flight.atomic->on_outcome(Outcome::applied, flight.before);
  }
  LaneHost& host = *end_.host;
  if (number < host.last_chunk_done)
    simulator_.reach(host.last_lane_done == &end_ ? Milestone{"a chunk overtook another"} : "a lane overtook another");
  host.last_chunk_done = number;
  host.last_lane_done = &end_;
  if (status == ChunkStatus::refused) simulator_.reach("a chunk refused");
  if (status == ChunkStatus::path_lost) simulator_.reach("a chunk lost with its path");
  sink_->on_chunk(*flight.chunk, status);
}

void SimulatedLane::lose_any_path() {
  const auto path = static_cast<std::uint32_t>(simulator_.rng.below(capabilities_.paths.size()));
  enqueue([this, path] {
    if (is_closing_ || !capabilities_.paths[path].is_up) return;
    // Of a write that was on it, nothing, some or all has landed.
    for (auto& [number, flight] : flights_) {
      if (flight.path != path || flight.is_over) continue;
      const bool is_write = flight.chunk != nullptr && flight.chunk->direction == Direction::write;
      if (is_write && !flight.was_served && !end_.far->is_mute) touch_target(flight, simulator_.rng.below(128));
      finish(number, ChunkStatus::path_lost);
    }
    set_path(path, false);
    sink_->on_path_lost("the simulation took it down");
    later([path](SimulatedLane& lane) { lane.enqueue([&lane, path] { lane.set_path(path, true); }); });
  });
}

void SimulatedLane::set_path(std::uint32_t path, bool is_up) {
  if (is_closing_) return;
  simulator_.trace("  ", capabilities_.name, " path ", path, is_up ? " is up" : " is down");
  capabilities_.paths[path].is_up = is_up;
  capabilities_.routes = detail::striped_routes(capabilities_.name, style_.chunk_cost, 0.5, capabilities_.paths);
  sink_->on_change();
}

// Immediate access works on a dead peer's memory too, as a mapping does.

bool SimulatedLane::copy_now(Direction direction, const detail::Handle& key, const detail::Segment& segment) {
  if (!style_.is_mapped || simulator_.rng.one_in(2)) return false;
  const KeyTable::Pin pin{*end_.far->keys, key, detail::access_for(direction)};
  if (!pin || !detail::fits(segment.offset, segment.size, pin->size)) return false;
  std::byte* there = pin->data + segment.offset;
  const bool is_write = direction == Direction::write;
  detail::copy_bytes(is_write ? there : segment.local, is_write ? segment.local : there, segment.size);
  simulator_.reach("a copy inside its call");
  if (!pin->is_guarded) cache_mapping(key, pin->data);
  return true;
}

void SimulatedLane::note_cached_copies() {
  // The lane does not see those copies. It can tell only from the count that they have used up.
  if (cached_mapping_.copies_left > 0 && cached_mapping_.copies_left < cached_copies)
    simulator_.reach("a copy through the cached mapping");
}

void SimulatedLane::cache_mapping(const detail::Handle& key, std::byte* data) {
  note_cached_copies();
  const detail::PublicTable& keys = end_.far->keys->public_table();
  cached_mapping_ = {cached_copies, &keys.entries[key.slot].generation, &is_peer_closed_,
                     detail::KeyView::of(keys, key)};
  cached_mapping_.view.mapped = data;
}

bool SimulatedLane::atomic_now(const detail::Handle& key, std::uint64_t offset, const detail::AtomicRequest& request,
                               std::uint64_t& before) {
  return style_.is_mapped && !simulator_.rng.one_in(3) && apply(key, offset, request, before);
}

bool SimulatedLane::apply(const detail::Handle& key, std::uint64_t offset, const detail::AtomicRequest& request,
                          std::uint64_t& before) {
  const KeyTable::Pin pin{*end_.far->keys, key, Access::read_write};
  if (!pin || !detail::fits(offset, sizeof before, pin->size)) return false;
  before = request.apply(pin->data + offset);
  end_.far->keys->counter_moved();
  return true;
}

}  // namespace weft::simulation
