// What a fast transport, such as verbs, implements so as to run under a `FailoverLane`, and what it gets in return.
//
// A primary lane moves chunks as any lane does. It does not carry frames itself. It offers links that send packets, and
// that may die with packets in flight; the failover lane numbers the packets, and sends them again elsewhere. The
// primary's own set-up messages travel in the same packets, through a `ControlChannel`, so it needs no socket.
#pragma once

#include "transports/api/lane.hpp"
#include "transports/api/untrusted.hpp"
#include "transports/net/message.hpp"

namespace weft::detail::failover {

inline constexpr std::size_t max_packet = 16 * kib + 256;
/// The largest frame or control message. The rest of a packet is its number and one record's head.
inline constexpr std::size_t max_record = max_packet - 16;

/// The `Route::method` of a plain copy between host memory, in the primary and the backup alike. The backup takes no
/// chunk of any other method.
inline constexpr std::uint8_t host_method = 0;

/// A buffer of `max_packet` bytes. Frames are written straight into it, and a link sends it without a copy.
struct Packet : Link<Packet> {
  std::byte* data = nullptr;
  std::size_t used = 0;
};

/// The transport provides the buffers, because its hardware may need them registered.
class PacketPool {
 public:
  virtual Packet& allocate() = 0;
  /// Also takes the packet out of the list that it is in.
  virtual void release(Packet& packet) noexcept = 0;

 protected:
  ~PacketPool() = default;
};

/// One way for packets to reach the peer, in order, for as long as it lives. The peer's primary lane passes each packet
/// to its sink's `on_frame`. This side's calls its sink's `on_room` when another `transmit` may make progress.
class PacketLink {
 public:
  /// Releases the packets at the front of `in_flight` that the peer has taken. Then sends as many from the front
  /// of `unsent` as it can, moves those to `in_flight`, and returns their count.
  virtual std::size_t transmit(List<Packet>& unsent, List<Packet>& in_flight) = 0;
  /// How many of the last packets that it has taken would not arrive yet if this worker were driven no more.
  [[nodiscard]] virtual std::size_t unfinished() const noexcept { return 0; }
  /// Whether a packet has gone to it so recently that the next frame may be part of a burst.
  [[nodiscard]] virtual bool has_just_sent() const noexcept { return unfinished() != 0; }
  /// Provokes an acknowledgement of everything sent so far. If none comes, the link fails.
  virtual void probe() = 0;

 protected:
  ~PacketLink() = default;
};

/// Carries a primary lane's messages to its twin's `on_control`: exactly once, and in order with each other and with
/// the frames. It works before the first rail is up and after the last has died. `Type` is the transport's own enum.
class ControlChannel {
 public:
  /// Queues a message of up to `max_record` bytes, and returns where they go. It leaves with whatever is sent next.
  template <class Type>
  std::byte* append(Type type, std::size_t size) {
    return append_control(static_cast<std::uint32_t>(type), size);
  }
  /// Queues a message that leaves at the end of the turn.
  template <class Type>
  void send(Type type, Bytes body, std::string_view reason = {}) {
    const Bytes text = bytes_of_reason(reason);
    put_bytes(put_bytes(append(type, body.size() + text.size()), body), text);
    flush_soon();
  }
  template <class Message>
  void send(const Message& message, std::string_view reason = {}) {
    send(Message::type, bytes_of(message), reason);
  }
  virtual void flush_soon() noexcept = 0;

  /// Makes `link` carry all packets, or with null the backup lane. The primary must call this as soon as the present
  /// link has died, and before destroying it. What was in flight is sent again.
  virtual void set_link(PacketLink* link) = 0;

 protected:
  ~ControlChannel() = default;
  virtual std::byte* append_control(std::uint32_t type, std::size_t size) = 0;
  static Bytes bytes_of_reason(std::string_view reason) { return std::as_bytes(std::span{reason.substr(0, kib)}); }
};

/// The text at the end of a peer's message, made safe for a terminal.
inline std::string reason_in(Bytes bytes) {
  return WireText<400>{std::string_view{reinterpret_cast<const char*>(bytes.data()), bytes.size()}}.text();
}

inline constexpr ProtocolViolation malformed_packet = "sent a malformed packet, or too many out of order";
inline constexpr ProtocolViolation replies_unread = "goes on asking, and has left more answers unread than the limit";

/// It begins to connect its rails in `start`, and reports each change in them through `on_change`. Its chunks must be
/// within the backup's limits too. After `close`, its links keep working until it is destroyed, so that the last frames
/// can drain. Of `DirectAccess`, only `post_atomic` is used.
class PrimaryLane : public Lane, public DirectAccess {
 public:
  enum class Rails : std::uint8_t {
    connecting,  ///< None is up, and some have not been tried to the end, as a spare after a loss.
    up,          ///< At least one is up, and the control channel has a link on it.
    down,        ///< Each has failed at least once, and none is up. They may come back.
  };
  [[nodiscard]] virtual Rails rails() const noexcept = 0;
  /// Explains to the user why no rail has come up, or why none is left.
  [[nodiscard]] virtual std::string why_never_up() const = 0;
  [[nodiscard]] virtual std::string why_down() const = 0;

  /// Handles a message from the twin's control channel. `body` is the peer's, and needs checking.
  virtual ProtocolViolation on_control(std::uint32_t type, Bytes body) = 0;
  /// The next frame names this key, so the lane may send ahead what the peer needs to use it.
  virtual void announce(const Handle& /*window*/) {}
  /// While this is on, the peer gets no leave to send more packets than it may already.
  virtual void hold_back(bool is_on) = 0;
  /// Probes every rail that is up, so that those which are dead fail soon.
  virtual void probe_rails() = 0;
  /// Delivers everything that has already arrived. Unlike the other functions, this one calls the sink.
  virtual void drain() = 0;
};

}  // namespace weft::detail::failover
