// A simulated lane's frames, and its life.
#include "simulation/simulated_lane.hpp"

#include "transports/api/striped_routes.hpp"

namespace weft::simulation {

using detail::Urgency;

LaneStyle LaneStyle::draw(Rng& rng, const std::string& name) {
  LaneStyle style;
  detail::Capabilities& lane = style.capabilities;
  lane.name = name;
  lane.frame_route = name + " frames";
  lane.immediate_route = name + " at once";
  // The limits are tiny, so that a few hundred bytes take every turn that megabytes take on a real lane.
  lane.latency_ns = 100;
  lane.frame_cost = {50, rng.pick({2.0, 8.0}), 10};
  lane.max_frame = rng.pick({256U, 512U});
  lane.max_eager = lane.max_frame - 64;
  lane.packed_frame = rng.pick<std::size_t>({160, lane.max_frame});
  lane.has_direct_send = !rng.one_in(5);
  lane.least_bare_window = rng.pick({0U, 0U, 400U});
  lane.max_segments = rng.pick({1U, 2U, 8U});
  lane.max_chunk = rng.pick({128U, 256U, 1024U});
  lane.path_depth = rng.pick({1U, 2U, 4U});
  lane.path_window = rng.pick({256U, 4096U});
  const auto paths = rng.pick({1U, 2U, 4U});
  for (unsigned rank = 0; rank < paths; ++rank)
    lane.paths.push_back({detail::concat("path ", rank), "rail", rank, 64, true, 0, std::min(paths, 2U)});

  style.chunk_cost = {rng.pick({100.0, 400.0, 900.0}), rng.pick({0.2, 1.0, 3.0}), 40};
  lane.routes = detail::striped_routes(name, style.chunk_cost, 0.5, lane.paths);
  style.longest_delay = rng.pick<Duration>({1us, 20us, 300us});
  style.frame_room = rng.pick({1U, 600U, 100'000U});
  style.busy_one_in = rng.pick({0U, 3U, 12U});
  style.unusable_one_in = rng.pick({0U, 0U, 20U});
  style.gathers = rng.one_in(2);
  style.is_mapped = rng.one_in(3);
  style.has_card = rng.one_in(3);
  lane.has_tallies = !style.is_mapped && !style.has_card;
  return style;
}

SimulatedLane::SimulatedLane(Simulator& simulator, detail::EventLoop& event_loop, LaneStyle style, LaneEnd& end)
    : Poller(event_loop), simulator_(simulator), style_(std::move(style)), end_(end) {
  capabilities_ = style_.capabilities;
  end_.lane = this;
}

// Frames.

std::byte* SimulatedLane::reserve(std::size_t size) {
  simulator_.require(end_.carries_frames && !is_closing_, "a frame was offered to a lane that takes none");
  simulator_.require(size <= capabilities_.max_frame, "a frame of ", size, " bytes is too large for its lane");
  simulator_.require(!reserved_, "a reserved frame was not committed");
  const bool is_full = end_.far->unread_bytes >= style_.frame_room;
  if (!is_full && !simulator_.rng.one_in(style_.busy_one_in)) return reserved_.emplace(size).data();
  simulator_.reach("no room for a frame");
  wants_room_ = true;
  if (!is_full) offer_room();
  return nullptr;
}

void SimulatedLane::offer_room() {
  if (!std::exchange(wants_room_, false)) return;
  later([](SimulatedLane& lane) {
    if (!lane.is_closing_) lane.enqueue([&lane] { lane.sink_->on_room(); });
  });
}

std::uint64_t SimulatedLane::commit(Urgency urgency) {
  simulator_.require(reserved_.has_value(), "a frame was committed that was not reserved");
  end_.far->unread_bytes += reserved_->size();
  gathered_.push_back({std::move(*reserved_), {}});
  reserved_.reset();
  ++committed_;
  if (urgency == Urgency::now || !style_.gathers || simulator_.rng.one_in(3)) {
    send_gathered();
    return 0;
  }
  simulator_.reach("a frame held back");
  later([](SimulatedLane& lane) {
    lane.enqueue([&lane] {
      if (lane.is_closing_) return;
      lane.send_gathered();
      lane.sink_->on_sent(lane.committed_);
    });
  });
  return committed_;
}

void SimulatedLane::send_gathered() {
  for (Packet& packet : gathered_) transmit(std::move(packet));
  gathered_.clear();
}

void SimulatedLane::transmit(Packet packet) {
  if (end_.is_mute || !end_.carries_frames) return;
  LaneEnd& far = *end_.far;
  far.last_arrival = std::max(far.last_arrival, simulator_.now() + delay());
  simulator_.after(far.last_arrival - simulator_.now(), [&far, arriving = std::move(packet)]() mutable {
    if (far.lane == nullptr || far.is_deaf || far.lane->is_closing_) return;
    far.lane->arrived_.push_back(std::move(arriving));
    far.lane->wake_up();
  });
}

SimulatedLane::Packet SimulatedLane::take_packet() {
  Packet packet = std::move(arrived_.front());
  arrived_.pop_front();
  end_.unread_bytes -= packet.frame.size();
  if (end_.far->lane != nullptr) end_.far->lane->offer_room();
  if (!packet.loss) end_.host->on_frame(packet.frame);
  return packet;
}

bool SimulatedLane::try_send_short(ShortHead head, const std::byte* first, const std::byte* second,
                                   ShortSizes sizes) noexcept {
  std::byte* at = style_.is_mapped && gathered_.empty() ? reserve(sizeof head + sizes.first + sizes.second) : nullptr;
  if (at == nullptr) return false;
  for (const detail::Bytes part : {detail::bytes_of(head), {first, sizes.first}, {second, sizes.second}})
    at = detail::put_bytes(at, part);
  simulator_.reach("a short frame sent in one call");
  commit(Urgency::now);
  return true;
}

SimulatedLane::ShortReceived SimulatedLane::try_receive_short(ShortHead wanted, std::uint64_t mask,
                                                              std::span<std::byte> body) noexcept {
  detail::Bytes frame = peek_frame();
  ShortHead head{};
  if (!detail::take_front(frame, head) || head[0] != wanted[0] || ((head[1] ^ wanted[1]) & mask) != 0 ||
      frame.size() > std::min(body.size(), max_short_bytes))
    return {};
  detail::put_bytes(body.data(), frame);
  simulator_.reach("a short frame taken in one call");
  take_packet();
  return {head[1], static_cast<std::uint32_t>(frame.size()), true};
}

detail::Bytes SimulatedLane::peek_frame() {
  simulator_.require(!loop().in_turn(), "a receive looked ahead inside a turn");
  return style_.is_mapped && !arrived_.empty() ? detail::Bytes{arrived_.front().frame} : detail::Bytes{};
}

void SimulatedLane::skip_frame() {
  simulator_.reach("a frame taken inside its receive");
  take_packet();
}

// Life.

bool SimulatedLane::poll() {
  loop().note_slow_poll();
  if (work_.empty() && arrived_.empty()) return false;
  for (auto budget = simulator_.rng.pick({1, 1, 2, 8}); budget != 0 && !(work_.empty() && arrived_.empty()); --budget) {
    if (arrived_.empty() || (!work_.empty() && simulator_.rng.one_in(2))) {
      const std::function<void()> work = std::move(work_.front());
      work_.pop_front();
      work();
    } else if (const Packet packet = take_packet(); packet.loss) {
      close();
      end_.is_deaf ? sink_->on_unreachable(packet.loss) : sink_->on_lost(packet.loss);
    } else {
      sink_->on_frame(packet.frame);
      end_.host->on_handled({});
    }
  }
  return true;
}

void SimulatedLane::close() {
  if (std::exchange(is_closing_, true)) return;
  note_cached_copies();
  send_gathered();
  transmit({{}, {Errc::closed, "it closed the connection"}});
  end_.is_mute = true;
  arrived_.clear();
  if (end_.carries_frames) end_.host->on_end();
  if (is_hurried_) return wind_up();
  later([](SimulatedLane& lane) { lane.wind_up(); });
}

void SimulatedLane::wind_up() {
  if (is_wound_up_) return;
  for (const auto& flight : flights_) finish(flight.first, detail::ChunkStatus::dropped);
  enqueue([this] { sink_->on_closed(); });
  is_wound_up_ = true;
}

void SimulatedLane::kill() {
  transmit({{}, {Errc::peer_lost, "its process died"}});
  end_.is_mute = true;
}

void SimulatedLane::cut() {
  end_.is_mute = end_.is_deaf = true;
  if (!end_.carries_frames) return;
  later([](SimulatedLane& lane) {
    if (lane.is_closing_) return;
    lane.arrived_.push_back({{}, {Errc::peer_lost, "the network is silent"}});
    lane.wake_up();
  });
}

void SimulatedLane::hurry() {
  is_hurried_ = true;
  if (is_closing_) wind_up();
}

void SimulatedLane::wake_up() {
  activate();
  end_.host->wake();
}

void SimulatedLane::enqueue(std::function<void()> work) {
  if (is_wound_up_) return;
  work_.push_back(std::move(work));
  wake_up();
}

void SimulatedLane::later(std::function<void(SimulatedLane&)> event) {
  simulator_.after(delay(), [&end = end_, body = std::move(event)] {
    if (end.lane != nullptr) body(*end.lane);
  });
}

Duration SimulatedLane::delay() {
  const Duration most = simulator_.rng.one_in(16) ? 10 * style_.longest_delay : style_.longest_delay;
  return simulator_.rng.up_to(most);
}

}  // namespace weft::simulation
