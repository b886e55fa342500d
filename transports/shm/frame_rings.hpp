// The frames between the two ends of an shm lane, in order: through the rings, and through the ping-pong slot.
#pragma once

#include "engine/runtime/consumer_backoff.hpp"
#include "engine/runtime/time_share.hpp"
#include "transports/shm/control_socket.hpp"
#include "transports/shm/ping_pong_slot.hpp"
#include "transports/shm/ring.hpp"

namespace weft::detail::shm {

class FrameRings : Immovable {
 public:
  enum class Next : std::uint8_t { none, paused, in_ring, in_ping_pong_slot };

  FrameRings(const RingLink& link, ControlSocket& control) noexcept
      : writer_(link.outgoing()),
        reader_(link.incoming()),
        ping_pong_slot_(link.ping_pong_slot(), link.side()),
        control_(control) {}

  bool is_polled = false;  ///< Set by the lane while its loop polls it, so that a reply would be seen.

  [[nodiscard]] RingWriter& writer() noexcept { return writer_; }

  /// Null while the ring is full.
  std::byte* reserve(std::size_t size) noexcept {
    if (!ping_pong_slot_.has_room(size)) return writer_.reserve(size);
    if (size <= Slot::inline_size) return ping_pong_slot_.reserve(size);
    std::byte* const frame = writer_.reserve_data(size);
    if (frame != nullptr) ping_pong_slot_.reserve(size);
    return frame;
  }
  void commit() noexcept {
    if (!ping_pong_slot_.is_reserved()) {
      writer_.commit();
      return wake_reader();
    }
    ping_pong_slot_.commit(writer_.frames());
    wake_reader();
    // This end now waits for an answer, and its next frame is likely to be of this size again.
    if (const std::size_t size = ping_pong_slot_.reserved_size(); size > Slot::inline_size) writer_.prefetch_data(size);
  }

  /// `reserve` and `commit` in one, for a frame that fits a slot. `wake_reader` must follow. False if there is no room,
  /// or if the lane would first have to wake up for the answer.
  template <class Fill>
  [[gnu::always_inline]] bool send_slot(std::size_t size, Fill fill) noexcept {
    if (!is_polled) [[unlikely]]
      return false;
    if (ping_pong_slot_.has_room(size)) {
      fill(ping_pong_slot_.reserve(size));
      ping_pong_slot_.commit(writer_.frames());
      return true;
    }
    if (!writer_.knows_of_room()) [[unlikely]]
      return false;
    writer_.fill_slot(size, fill);
    return true;
  }
  void wake_reader() noexcept {
    backoff_.put_off();
    control_.wake_peer(Side::wake_for_frames);
  }

  /// As `FrameChannel::peek_frame` and `skip_frame`. They do not poll the ping-pong slot while the ring is empty,
  /// because the peer may be writing its reply there.
  Bytes peek() noexcept { return is_next_in_ring() ? reader_.look() : Bytes{}; }
  void skip() noexcept {
    reader_.prefetch();
    reader_.claim_slot();
    if (reader_.skip()) release_ring_space();
  }
  [[nodiscard]] bool is_empty() const noexcept {
    return !reader_.peek() && !ping_pong_slot_.has_arrived(reader_.frames());
  }
  /// Both in one, for most frames that lie in their slot. `take` may decline.
  template <class Take>
  [[gnu::always_inline]] bool take_from_slot(Take take) noexcept {
    return reader_.take_from_slot([this](std::uint32_t number) { return !ping_pong_slot_.has_arrived(number); }, take);
  }

  /// `paused` lasts some microseconds at most, and ends with `stop_pausing`.
  [[gnu::always_inline]] Next poll() noexcept { return backoff_.is_on() ? Next::paused : find_next(); }
  void stop_pausing() noexcept {
    backoff_.end();
    ping_pong_slot_.stop_pausing();
  }
  [[nodiscard]] bool has_more_in_ring() const noexcept { return reader_.peek(); }
  /// Tells the writer how far this end has come, without waking it.
  void publish() noexcept { reader_.publish(); }

  /// After `poll` has returned `in_ping_pong_slot`.
  [[gnu::always_inline]] Bytes take_from_ping_pong_slot() noexcept {
    ping_pong_slot_.take();
    const std::size_t size = ping_pong_slot_.read_size();
    return size <= Slot::inline_size ? ping_pong_slot_.read(size) : take_announced_data(size);
  }
  /// Hands `handle` the frame that `poll` has found in the ring, and some of those that follow, while it returns true.
  /// `was_awaited` says that the loop had been spinning.
  template <class Handle>
  void read_ring(bool was_awaited, TimeShare& share, Handle handle) {
    if (!was_awaited || backoff_.has_paused() || !read_lone_frame(handle)) read_batch(share, handle);
  }

 private:
  static constexpr std::uint64_t bytes_per_publish = 32 * kib;

  [[nodiscard]] bool is_next_in_ring() const noexcept {
    return reader_.peek() && !ping_pong_slot_.has_arrived(reader_.frames());
  }

  [[gnu::always_inline]] Next find_next() noexcept {
    if (reader_.peek()) return ping_pong_slot_.has_arrived(reader_.frames()) ? Next::in_ping_pong_slot : Next::in_ring;
    if (ping_pong_slot_.is_pausing()) return Next::paused;
    return ping_pong_slot_.poll(reader_.frames()) ? Next::in_ping_pong_slot : Next::none;
  }

  [[gnu::noinline]] Bytes take_announced_data(std::size_t size) noexcept {
    unpublished_ += size;
    if (unpublished_ >= bytes_per_publish) {  // This frame is still to be read, but no earlier one is.
      unpublished_ = 0;
      release_ring_space();
    }
    const Bytes frame = reader_.take_data(size);
    prefetch_to_write(frame.first(std::min<std::size_t>(size, 512)));  // These lines then cross together.
    return frame;
  }

  /// Reads a frame that the loop had been waiting for, which is most likely a lone request. So it does not poll the
  /// next slot, which would be a cache miss to no purpose, and it prefetches the slot for the reply, which saves 90 ns
  /// between two dies.
  template <class Handle>
  bool read_lone_frame(Handle handle) {
    writer_.prefetch();
    const Bytes frame = reader_.look();
    if (frame.empty()) return false;
    handle(RingReader::Frame{frame, false, false});
    if (reader_.skip()) release_ring_space();
    backoff_.on_read(1, true);
    return true;
  }

  /// A batch lasts a whole slice so that it uses up the posted receives: later receives then take their frames from
  /// the ring inside the call, which is three times as fast.
  template <class Handle>
  [[gnu::noinline]] void read_batch(TimeShare& share, Handle handle) {
    unsigned count = 0;
    share.begin();
    Next next = Next::in_ring;
    is_behind_ |= backoff_.has_paused();
    for (std::uint64_t bytes = 0; next == Next::in_ring; next = find_next()) {
      if (is_behind_) reader_.prefetch();
      if (is_behind_ || count != 0) reader_.claim_slot();
      const RingReader::Frame frame = reader_.take();
      if (++count == lookahead) is_behind_ = true;
      if (!handle(frame)) {
        // The rest may go inside calls, which is this peer's turn. Otherwise the first lane would get every receive.
        if (!share.has_rivals() || is_next_in_ring()) share.give_way();
        break;
      }
      if (!share.spend(frame.bytes.size())) break;
      if (frame.bytes.size() >= kib) {
        const std::uint64_t before = std::exchange(bytes, bytes + frame.bytes.size());
        if (before / bytes_per_publish != bytes / bytes_per_publish) reader_.publish();  // Keeps the writer going.
      }
    }
    if (count >= lookahead) share.give_way();       // Receiving these may well take longer than reading them did.
    const bool has_caught_up = next == Next::none;  // After a `break` it may not have.
    if (has_caught_up) is_behind_ = false;
    backoff_.on_read(count, has_caught_up);
    release_ring_space();
  }

  void release_ring_space() noexcept {
    reader_.publish();
    control_.wake_peer(Side::wake_for_progress);
  }

  RingWriter writer_;
  RingReader reader_;
  PingPongSlot ping_pong_slot_;
  ConsumerBackoff backoff_;
  ControlSocket& control_;
  std::uint64_t unpublished_ = 0;  // About how much data the ping-pong slot has announced since the writer was told.
  bool is_behind_ = false;  // Whether the writer is so far ahead that prefetching takes no line that it still needs.
};

}  // namespace weft::detail::shm
