// One peer, over all the lanes that reach it.
#pragma once

#include <weft/detail/handle_count.hpp>
#include <weft/metrics.hpp>
#include <weft/page_table.hpp>
#include <weft/signal.hpp>

#include <compare>
#include <memory>
#include <span>
#include <string>

namespace weft {
namespace detail {
class Peer;
}
struct Message;

/// 64 bits of the sender's choice, by which a receive picks its message.
struct Tag {
  std::uint64_t value = 0;
  friend auto operator<=>(Tag, Tag) = default;
};

/// What the future of a put stands for.
enum class Completion : std::uint8_t {
  source_reusable,    ///< At least: the source may be changed.
  visible_at_target,  ///< The data, and the signal if there is one, have reached the target.
};

/// Urgent data goes ahead of the background's, which keeps about a ninth of the bandwidth.
enum class Priority : std::uint8_t {
  by_size,  ///< An operation of up to 16 KiB is urgent.
  urgent,
  background,
};

/// A handle: copies share one connection. When the side that connected drops its last one, the connection closes in
/// the background, once that side's operations are done. The side that accepted ends it only by `close`.
///
/// Ownership: lists, index arrays, signals and active-message headers may be freed when a call returns. Keep the
///            payload alive, and a source unchanged, until the future completes.
/// Threading: any thread may call. On the worker's own thread an operation starts before the call returns.
///            Operations posted by one thread start in the order posted.
/// Errors:    all come through the future. An argument error is found before any byte moves.
class Endpoint {
 public:
  /// The largest header of an active message.
  static constexpr std::size_t max_header_size = 4096;

  Endpoint() = default;
  explicit operator bool() const noexcept { return static_cast<bool>(peer_); }
  friend bool operator==(const Endpoint& left, const Endpoint& right) noexcept { return left.peer_ == right.peer_; }

  /// Another handle for this connection, whose puts, reads and large messages have that priority. It changes no order
  /// that is promised: messages match as they were sent, and counters and flushes wait for all earlier data.
  [[nodiscard]] Endpoint with_priority(Priority chosen) const noexcept {
    Endpoint other = *this;
    other.priority_ = chosen;
    return other;
  }
  [[nodiscard]] Priority priority() const noexcept { return priority_; }

  /// Completes when `payload` may be reused: for a small message usually at once, for a large one when received.
  /// If it fails, no receive gets the message, unless the error `is_outcome_unknown`.
  Future<void> send(Tag tag, ConstBuffer payload) const { return send_buffer(tag, payload); }
  /// Completes only after a receive has matched the message, at any size.
  Future<void> send_sync(Tag tag, ConstBuffer payload) const;
  /// `Worker::receive` for this source alone.
  Future<Message> receive(Tag tag, MutableBuffer buffer) const;

  /// Runs the peer's handler for `id`. Messages with one id arrive in order, and wait there until it has a handler.
  /// Completes when `payload` may be reused.
  Future<void> send_active(std::uint16_t id, ConstBuffer header, ConstBuffer payload = {}) const {
    return send_active_buffers(id, header, payload);
  }

  /// Writes local bytes to the peer's memory, then raises `signal`. Puts in flight together are unordered. Once a
  /// put's future has ended, in any way, nothing of it lands after a put that is issued later.
  /// One bad element fails a whole list before any byte moves; after a later failure the target is undefined.
  Future<void> put(ConstBuffer local, const RemoteSlice& remote, const Signal& signal = {},
                   Completion completion = Completion::source_reusable) const {
    return put_buffer(local, remote, signal, completion);
  }
  Future<void> put(std::span<const Element> elements, const Signal& signal = {},
                   Completion completion = Completion::source_reusable) const;
  /// The two sides hold equally many bytes. `BasicPageTable::select` says which belong together.
  Future<void> put(const Pages& local, const RemotePages& remote, const Signal& signal = {},
                   Completion completion = Completion::source_reusable) const;
  /// Pages of several tables, as one operation with one outcome.
  Future<void> put(std::span<const PagePair> pairs, const Signal& signal = {},
                   Completion completion = Completion::source_reusable) const;

  /// Reads the peer's memory, over several paths if it is large, then raises `signal`. Completes when the data is here.
  Future<void> read(MutableBuffer local, const RemoteSlice& remote, const Signal& signal = {}) const {
    return read_buffer(local, remote, signal);
  }
  Future<void> read(std::span<const Element> elements, const Signal& signal = {}) const;
  Future<void> read(const Pages& local, const RemotePages& remote, const Signal& signal = {}) const;
  Future<void> read(std::span<const PagePair> pairs, const Signal& signal = {}) const;

  /// Sends a note that speaks for no transfer: it neither waits for those in flight nor depends on their outcome.
  /// Like any put, it does wait until earlier puts that were cancelled or failed can no longer land.
  Future<void> notify(std::uint64_t id, Completion completion = Completion::source_reusable) const {
    return notify(ConstBuffer{&id, sizeof id}, completion);
  }
  Future<void> notify(ConstBuffer bytes, Completion completion = Completion::source_reusable) const;

  /// Atomics on an aligned 8-byte word, atomic across all peers and lanes. Each gives the value from before.
  /// One that is cancelled, or loses its peer, after it was sent may have been applied; its error says so.
  Future<std::uint64_t> fetch_add(const RemoteSlice& word, std::uint64_t amount) const;
  Future<std::uint64_t> swap(const RemoteSlice& word, std::uint64_t value) const;
  Future<std::uint64_t> compare_swap(const RemoteSlice& word, std::uint64_t expected, std::uint64_t desired) const;

  /// Completes when all earlier puts, reads, signals and atomics are done at the target, and all earlier messages have
  /// reached its worker (of a large one, the announcement). Fails if one of the former failed with its future dropped,
  /// unless it was cancelled. It also waits, as `close` does, for what finished kernels have posted through the queues
  /// of device lists, and so for any other peer that holds up one of their channels.
  Future<void> flush() const;

  /// Refuses new operations, lets those in flight finish on both sides, and ends the connection. Messages that had
  /// arrived whole can still be received, but an unmatched rendezvous to this side fails at its sender with
  /// `Errc::closed`. Cancelling the close, or `WEFT_CLOSE_TIMEOUT`, cuts the connection instead.
  Future<void> close() const;
  /// Completes when the connection has ended: with success after a close by either side, or with why it was lost.
  /// By then the handlers have run for the peer's active messages that arrived whole.
  Future<void> closed() const;

  /// The peer's `host:port`.
  [[nodiscard]] std::string name() const;
  /// The name of the peer's worker. The peer chose it, so it proves nothing and need not be unique.
  [[nodiscard]] std::string peer_name() const;
  /// False once the worker knows that the connection has ended, by a close or a loss. It asks nobody and never blocks.
  [[nodiscard]] bool alive() const noexcept;
  /// The lanes and paths, the protocol for each size with its cost, and any fallback with its reason.
  [[nodiscard]] std::string explain() const;
  [[nodiscard]] Metrics metrics() const;

 private:
  friend detail::Internals;
  // By reference: copying a buffer that the caller has just built stalls the processor for a fifth of a small put.
  [[nodiscard]] Future<void> send_buffer(Tag tag, const ConstBuffer& payload) const;
  [[nodiscard]] Future<void> send_active_buffers(std::uint16_t id, const ConstBuffer& header,
                                                 const ConstBuffer& payload) const;
  [[nodiscard]] Future<void> put_buffer(const ConstBuffer& local, const RemoteSlice& remote, const Signal& signal,
                                        Completion completion) const;
  [[nodiscard]] Future<void> read_buffer(const MutableBuffer& local, const RemoteSlice& remote,
                                         const Signal& signal) const;

  detail::Ref<detail::HandleCount> peer_;
  Priority priority_ = Priority::by_size;
};

}  // namespace weft
