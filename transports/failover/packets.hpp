// A sequence of numbered packets that arrive in order and exactly once, although the link that carries them may change.
//
// A packet is its 8-byte number, followed by records. A record is a head and `size` bytes, padded to a multiple of 8.
#pragma once

#include <map>

#include "engine/runtime/event_loop.hpp"
#include "transports/failover/primary_lane.hpp"

namespace weft::detail::failover {

enum class RecordType : std::uint32_t {
  frame,
  ready,          ///< The connecting side has a rail, or has stopped waiting for one. Why it has none follows.
  accepted,       ///< The listening side's answer to `ready`.
  backup_lost,    ///< The network under the backup lane has gone silent, and the sender goes on without that lane.
  goodbye,        ///< The sender closes on purpose.
  first_control,  ///< This and all higher types belong to the primary lane.
};

struct RecordHead {
  RecordType type;
  std::uint32_t size;
};

/// Packs records into packets, and sends those over a link of the primary lane, or as frames of the backup lane while
/// there is no link. A packet on a link is kept until it is acknowledged, so that it can be sent again.
class PacketSender final : public ControlChannel, Immovable {
 public:
  /// `on_flushed` is called from the loop, after packets may have left.
  PacketSender(EventLoop& loop, PacketPool& pool, FrameChannel& backup, Callback on_flushed) noexcept
      : loop_(loop), pool_(pool), backup_(&backup), on_flushed_(on_flushed) {}
  ~PacketSender();

  /// Queues a record of up to `max_record` bytes, however many are waiting, and returns where its bytes go.
  std::byte* append_record(RecordType type, std::size_t size);
  /// Queues a record that leaves at the end of the turn.
  void send_record(RecordType type, std::string_view reason = {});

  void flush();
  /// Brings `sent` up to date with the link, as `flush` also does.
  void count_sent() noexcept;
  void flush_soon() noexcept override { loop_.defer(flush_); }
  void set_link(PacketLink* link) override;
  [[nodiscard]] PacketLink* link() const noexcept { return link_; }

  /// The backup lane's frames have left, up to its `mark`.
  void on_backup_sent(std::uint64_t mark);
  void detach_backup() noexcept { backup_ = nullptr; }

  /// How many packets have been begun, how many of those have left at least once, and how many wait to be sent.
  [[nodiscard]] std::uint64_t made() const noexcept { return made_; }
  [[nodiscard]] std::uint64_t sent() const noexcept { return sent_; }
  [[nodiscard]] std::size_t waiting() const noexcept { return waiting_; }
  [[nodiscard]] bool is_delivered() const noexcept { return waiting_ == 0 && in_flight_.empty(); }

 private:
  /// The first `packets` packets have left once the backup lane reports `backup_mark`.
  struct PendingMark {
    std::uint64_t backup_mark;
    std::uint64_t packets;
  };

  std::byte* append_control(std::uint32_t type, std::size_t size) override;
  void flush_and_notify();
  void flush_to_backup();
  std::uint64_t count_as_taken(std::size_t packets) noexcept;

  EventLoop& loop_;
  PacketPool& pool_;
  FrameChannel* backup_;
  PacketLink* link_ = nullptr;
  Callback on_flushed_;
  List<Packet> unsent_;
  List<Packet> in_flight_;
  Packet* open_ = nullptr;  // The last unsent packet, which takes more records unless it has been sent before.
  std::size_t waiting_ = 0;
  std::uint64_t made_ = 0;
  std::uint64_t sent_ = 0;
  PoolVector<PendingMark> pending_marks_;
  Deferred flush_{Callback::to<&PacketSender::flush_and_notify>(this)};
};

/// Drops packets that have come before, and holds those that have overtaken others when the sender changed links.
class PacketReceiver {
 public:
  /// Calls `handle(type, body)`, which returns a `ProtocolViolation`, for each record that is due.
  template <class Handler>
  ProtocolViolation receive(Bytes packet, Handler handle) {
    std::uint64_t number = 0;
    if (packet.size() > max_packet || !take_front(packet, number)) return malformed_packet;
    if (number > next_) early_.try_emplace(number, packet);
    if (number != next_) return early_.size() <= most_early ? nullptr : malformed_packet;
    ProtocolViolation violation = unpack(packet, handle);
    while (violation == nullptr && !early_.empty() && early_.begin()->first == next_) {
      const auto held = early_.extract(early_.begin());
      violation = unpack(held.mapped().bytes(), handle);
    }
    return violation;
  }
  [[nodiscard]] bool has_gap() const noexcept { return !early_.empty(); }
  [[nodiscard]] std::uint64_t delivered() const noexcept { return next_; }

 private:
  static constexpr std::size_t most_early = 16 * 1024;

  template <class Handler>
  ProtocolViolation unpack(Bytes records, Handler& handle) {
    ++next_;
    for (RecordHead head{}; take_front(records, head); records = records.subspan(round_up(head.size, 8))) {
      if (round_up(head.size, 8) > records.size()) return malformed_packet;
      if (const ProtocolViolation violation = handle(head.type, records.first(head.size))) return violation;
    }
    return records.empty() ? nullptr : malformed_packet;
  }

  std::uint64_t next_ = 0;
  std::map<std::uint64_t, Block> early_;
};

}  // namespace weft::detail::failover
