// A primary and a backup lane without a network. Each keeps what it is given, until a test says what happens to it.
#pragma once

#include <deque>

#include "transports/failover/primary_lane.hpp"

namespace weft::detail::failover {

/// What the two kinds share: chunks stay posted until `complete_chunks`, and `close` completes in the next turn.
template <class Base>
class ScriptedLane : public Base {
 public:
  ScriptedLane(EventLoop& loop, const std::string& name, std::size_t paths) : loop_(loop) {
    Capabilities& own = this->capabilities_;
    own.name = name;
    own.frame_route = name + " frames";
    own.routes.push_back({name + " route", Direction::write, host_method, host_memory, host_memory, {}});
    own.paths.assign(paths, {.name = name + " path", .rail = {}, .is_up = true});
  }

  void start(LaneSink& its_sink) override { sink = &its_sink; }
  void post(Chunk& chunk) override { chunks.push_back(&chunk); }
  bool abandon(Chunk& chunk) override {
    abandoned.push_back(&chunk);
    return true;
  }
  void close() override {
    if (!std::exchange(is_closing, true)) loop_.defer(finish_);
  }

  void complete_chunks(ChunkStatus status) {
    for (Chunk* chunk : std::exchange(chunks, {})) sink->on_chunk(*chunk, status);
  }

  LaneSink* sink = nullptr;
  std::vector<Chunk*> chunks;
  std::vector<Chunk*> abandoned;
  bool is_closing = false;

 private:
  void finish() {
    complete_chunks(ChunkStatus::dropped);
    sink->on_closed();
  }

  EventLoop& loop_;
  Deferred finish_{Callback::to<&ScriptedLane::finish>(this)};
};

class ScriptedBackup final : public ScriptedLane<Lane>, public FrameChannel {
 public:
  explicit ScriptedBackup(EventLoop& loop) : ScriptedLane(loop, "slow", 1) {}

  std::byte* reserve(std::size_t size) override { return is_full ? nullptr : outgoing.emplace_back(size).data(); }
  std::uint64_t commit(Urgency /*urgency*/) override { return next_mark; }

  /// As a real lane does, it closes when it reports a loss.
  void lose(bool is_silent) {
    close();
    const Error cause{Errc::peer_lost, is_silent ? "silence" : "reset"};
    is_silent ? sink->on_unreachable(cause) : sink->on_lost(cause);
  }

  std::deque<Block> outgoing;
  bool is_full = false;
  std::uint64_t next_mark = 0;
};

class CountingPool final : public PacketPool {
 public:
  Packet& allocate() override {
    ++in_use;
    auto* packet = new Storage;
    packet->data = packet->bytes.data();
    return *packet;
  }
  void release(Packet& packet) noexcept override {
    --in_use;
    delete static_cast<Storage*>(&packet);
  }

  std::size_t in_use = 0;

 private:
  struct Storage final : Packet {
    std::array<std::byte, max_packet> bytes{};
  };
};

class ScriptedLink final : public PacketLink {
 public:
  explicit ScriptedLink(PacketPool& pool) : pool_(pool) {}

  std::size_t transmit(List<Packet>& unsent, List<Packet>& in_flight) override {
    for (; acknowledged != 0; --acknowledged) pool_.release(in_flight.front());
    std::size_t count = 0;
    for (; credits != 0 && !unsent.empty(); --credits, ++count) {
      outgoing.emplace_back(Bytes{unsent.front().data, unsent.front().used});
      in_flight.push_back(*pop_front(unsent));
    }
    return count;
  }
  void probe() override { ++probes; }

  std::deque<Block> outgoing;
  std::size_t credits = SIZE_MAX;
  std::size_t acknowledged = 0;  ///< Packets that the next `transmit` finds acknowledged.
  unsigned probes = 0;

 private:
  PacketPool& pool_;
};

class ScriptedPrimary final : public ScriptedLane<PrimaryLane> {
 public:
  enum class Message : std::uint8_t { greeting, nonsense };

  ScriptedPrimary(EventLoop& loop, ControlChannel& channel, PacketPool& pool)
      : ScriptedLane(loop, "fast", 2), control(channel), links{ScriptedLink{pool}, ScriptedLink{pool}} {}

  [[nodiscard]] Rails rails() const noexcept override { return rails_; }
  [[nodiscard]] std::string why_never_up() const override { return "no rail came up"; }
  [[nodiscard]] std::string why_down() const override { return "no rail is left"; }
  ProtocolViolation on_control(std::uint32_t type, Bytes body) override {
    messages.push_back(reason_in(body));
    return type == static_cast<std::uint32_t>(Message::greeting) ? nullptr : "sent nonsense";
  }
  void hold_back(bool is_on) override { is_holding_back = is_on; }
  void probe_rails() override { ++rail_probes; }
  void drain() override {
    for (const Block& packet : std::exchange(undrained, {})) sink->on_frame(packet.bytes());
  }

  /// Null takes the last rail down.
  void use_link(ScriptedLink* link) {
    rails_ = link != nullptr ? Rails::up : Rails::down;
    for (Path& path : capabilities_.paths) path.is_up = link != nullptr;
    control.set_link(link);
    sink->on_change();
  }

  ControlChannel& control;
  std::array<ScriptedLink, 2> links;
  std::deque<Block> undrained;  ///< Packets that have arrived, and that only `drain` finds.
  std::vector<std::string> messages;
  unsigned rail_probes = 0;
  bool is_holding_back = false;

 private:
  Rails rails_ = Rails::connecting;
};

}  // namespace weft::detail::failover
