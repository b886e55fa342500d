// The two ends of a lane's stream of packets. They arrive in order and exactly once, whatever carries them.
#pragma once

#include <map>

#include "transports/verbs/packet_qp.hpp"

namespace weft::detail::verbs {

/// Records are written straight into registered packets. One is kept until the peer's card has acknowledged it, so
/// that another carrier can send it again.
class PacketSender : Immovable {
 public:
  /// `on_progress` is called from the loop, after packets may have left.
  PacketSender(WorkerResources& resources, Lane& tcp, Callback on_progress) noexcept
      : loop_(resources.loop), buffers_(resources.buffers), tcp_(tcp.frames()), on_progress_(on_progress) {}
  ~PacketSender();

  /// Adds a record of up to `max_record` bytes, however much is waiting, and returns where they go.
  std::byte* append(RecordType type, std::size_t size);
  /// The same, and it leaves at the end of the turn.
  void say(RecordType type, Bytes body = {}, Bytes more = {});
  template <class Record>
  void say(const Record& record, std::string_view text = {}) {
    say(Record::type, bytes_of(record), std::as_bytes(std::span{text.substr(0, 1024)}));
  }

  void flush();
  void flush_soon() noexcept { loop_.defer(flush_); }
  /// Null stands for tcp.
  void carry_on(PacketQp* qp);
  [[nodiscard]] PacketQp* carrier() const noexcept { return line_; }
  void on_tcp_sent(std::uint64_t mark);
  void on_tcp_gone() noexcept { tcp_ = nullptr; }

  /// Counts of packets.
  [[nodiscard]] std::uint64_t made() const noexcept { return made_; }
  [[nodiscard]] std::uint64_t left() const noexcept { return left_; }
  [[nodiscard]] std::size_t waiting() const noexcept { return waiting_; }
  [[nodiscard]] bool is_delivered() const noexcept { return waiting_ == 0 && in_flight_.empty(); }

 private:
  void flush_and_tell();
  std::uint64_t take_first();
  void flush_over_tcp();

  EventLoop& loop_;
  BufferPool& buffers_;
  FrameChannel* tcp_;
  PacketQp* line_ = nullptr;
  Callback on_progress_;
  List<Buffer> unsent_;
  List<Buffer> in_flight_;
  Buffer* open_ = nullptr;  // The last unsent one, unless it has been out before.
  std::size_t waiting_ = 0;
  std::uint64_t made_ = 0;
  std::uint64_t left_ = 0;
  struct Handed {
    std::uint64_t tcp_mark;
    std::uint64_t count;
  };
  PoolVector<Handed> in_tcp_;
  Deferred flush_{Callback::to<&PacketSender::flush_and_tell>(this)};
};

/// Drops packets that came before, and holds those that have overtaken others on a change of carrier.
class PacketReceiver {
 public:
  /// Calls `handle(type, body)` for each record that is now due. False if that or a packet is malformed.
  template <class Handle>
  bool take(Bytes packet, Handle handle) {
    std::uint64_t number = 0;
    if (packet.size() > max_packet || !take_front(packet, number)) return false;
    if (number > next_) early_.try_emplace(number, packet);
    if (number != next_) return early_.size() <= most_early;
    bool is_good = unpack(packet, handle);
    while (is_good && !early_.empty() && early_.begin()->first == next_) {
      const auto held = early_.extract(early_.begin());
      is_good = unpack(held.mapped().bytes(), handle);
    }
    return is_good;
  }
  [[nodiscard]] bool has_gap() const noexcept { return !early_.empty(); }
  [[nodiscard]] std::uint64_t count() const noexcept { return next_; }

 private:
  static constexpr std::size_t most_early = 16 * 1024;

  template <class Handle>
  bool unpack(Bytes records, Handle& handle) {
    ++next_;
    for (RecordHead head{}; take_front(records, head); records = records.subspan(round_up(head.size, 8))) {
      if (round_up(head.size, 8) > records.size() || !handle(head.type, records.first(head.size))) return false;
    }
    return records.empty();
  }

  std::uint64_t next_ = 0;
  std::map<std::uint64_t, Block> early_;
};

}  // namespace weft::detail::verbs
