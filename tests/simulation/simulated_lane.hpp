// A lane that keeps the Lane contract and takes every liberty that the contract leaves it, at random.
// It also fails the seed if an actor breaks its own half of the contract.
#pragma once

#include <deque>
#include <optional>

#include "engine/runtime/event_loop.hpp"
#include "simulation/simulator.hpp"
#include "transports/api/lane.hpp"

namespace weft::simulation {

/// What both ends of a lane are like.
struct LaneStyle {
  static LaneStyle draw(Rng& rng, const std::string& name);

  detail::Capabilities capabilities;
  detail::Cost chunk_cost;
  Duration longest_delay{};
  std::size_t frame_room = 0;  ///< For frames that the peer has not read.
  unsigned busy_one_in = 0;
  unsigned unusable_one_in = 0;
  bool gathers = false;    ///< It holds frames back, as tcp does.
  bool is_mapped = false;  ///< It has immediate access and looks ahead, as shm does.
  bool has_card = false;   ///< It applies atomics, as verbs may.
};

/// The host of one worker's lanes to one peer.
class LaneHost {
 public:
  /// A lane has work for its worker.
  virtual void wake() = 0;
  /// The worker is about to see this frame.
  virtual void on_frame(detail::Bytes frame) = 0;
  /// The worker has handled a frame, or heard that a chunk with this tally has landed.
  virtual void on_handled(std::optional<std::uint32_t> /*tally*/) {}
  /// The worker has ended the connection.
  virtual void on_end() = 0;

  std::uint64_t chunks_posted = 0;
  std::uint64_t last_chunk_done = 0;
  const void* last_lane_done = nullptr;

 protected:
  ~LaneHost() = default;
};

class SimulatedLane;

/// One end of a lane, as the network sees it. It outlives the lane.
struct LaneEnd {
  LaneHost* host = nullptr;
  detail::KeyTable* keys = nullptr;  ///< Of the memory at this end.
  LaneEnd* far = nullptr;
  SimulatedLane* lane = nullptr;
  bool carries_frames = false;
  bool is_mute = false;  ///< Nothing more leaves it, and no chunk reaches it.
  bool is_deaf = false;  ///< Frames on their way to it are lost.
  Duration last_arrival{};
  std::size_t unread_bytes = 0;
};

class SimulatedLane final : public detail::Lane,
                            public detail::FrameChannel,
                            public detail::DirectAccess,
                            detail::Poller {
 public:
  SimulatedLane(Simulator& simulator, detail::EventLoop& event_loop, LaneStyle style, LaneEnd& end);
  ~SimulatedLane() override { end_.lane = nullptr; }

  /// Takes a path down for a while.
  void lose_any_path();
  /// Its process has died. What had left still arrives.
  void kill();
  /// Its network has gone silent, with whatever was on it.
  void cut();
  /// From now on it closes without delay, because no time passes while a worker is destroyed.
  void hurry();

 private:
  /// A frame, or with a `loss` the last thing that the peer hears.
  struct Packet {
    std::vector<std::byte> frame;
    Error loss;
  };
  /// A chunk or an atomic, from its post to its completion.
  struct InFlight {
    detail::Chunk* chunk = nullptr;
    detail::LaneAtomic* atomic = nullptr;
    std::uint32_t path = 0;
    std::vector<detail::Extent> extents;
    std::vector<std::byte> bytes;  ///< On the wire.
    std::uint64_t before = 0;
    bool holds_local = true;
    bool is_over = false;
    bool was_served = false;
  };

  // Frames.
  std::byte* reserve(std::size_t size) override;
  std::uint64_t commit(detail::Urgency urgency) override;
  bool try_send_short(ShortHead head, const std::byte* first, const std::byte* second,
                      ShortSizes sizes) noexcept override;
  ShortReceived try_receive_short(ShortHead wanted, std::uint64_t mask, std::span<std::byte> body) noexcept override;
  detail::Bytes peek_frame() override;
  void skip_frame() override;
  void send_gathered();
  void transmit(Packet packet);
  Packet take_packet();
  void offer_room();

  // Chunks and atomics.
  void post(detail::Chunk& chunk) override;
  bool abandon(detail::Chunk& chunk) override;
  bool post_atomic(detail::LaneAtomic& atomic) override;
  bool copy_now(detail::Direction direction, const detail::Handle& key, const detail::Segment& segment) override;
  bool atomic_now(const detail::Handle& key, std::uint64_t offset, const detail::AtomicRequest& request,
                  std::uint64_t& before) override;
  void cache_mapping(const detail::Handle& key, std::byte* data);
  void note_cached_copies();
  void launch(InFlight flight);
  InFlight* find_flying(std::uint64_t number);
  void reach_target(std::uint64_t number);
  void serve(std::uint64_t number, SimulatedLane& target);
  detail::ChunkStatus touch_target(InFlight& flight, std::uint64_t most_bytes);
  bool apply(const detail::Handle& key, std::uint64_t offset, const detail::AtomicRequest& request,
             std::uint64_t& before);
  void finish(std::uint64_t number, detail::ChunkStatus status);
  void complete(std::uint64_t number, detail::ChunkStatus status);
  void set_path(std::uint32_t path, bool is_up);

  // Life.
  void start(detail::LaneSink& sink) override { sink_ = &sink; }
  bool is_peer_gone() override { return end_.far->is_mute && simulator_.rng.one_in(2); }
  void close() override;
  void wind_up();
  bool poll() override;
  WakeUp arm() override { return WakeUp::certain; }
  void wake_up();
  /// Has the poller do it.
  void enqueue(std::function<void()> work);
  /// Has the network do it after a delay, if the lane still exists.
  void later(std::function<void(SimulatedLane&)> event);
  Duration delay();

  Simulator& simulator_;
  LaneStyle style_;
  LaneEnd& end_;
  detail::LaneSink* sink_ = nullptr;
  std::deque<std::function<void()>> work_;

  std::optional<std::vector<std::byte>> reserved_;
  std::vector<Packet> gathered_;
  std::deque<Packet> arrived_;
  std::uint64_t committed_ = 0;
  bool wants_room_ = false;

  std::map<std::uint64_t, InFlight> flights_;
  std::atomic<std::uint8_t> is_peer_closed_{0};  // For the cached mapping. A closed peer's memory stays mapped here.
  bool is_hurried_ = false;
  bool is_closing_ = false;
  bool is_wound_up_ = false;
};

}  // namespace weft::simulation
