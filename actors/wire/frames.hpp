// The frames that protocol actors exchange. Each begins with its kind, and is copied out before it is looked at.
#pragma once

#include <weft/signal.hpp>

#include "transports/api/lane.hpp"
#include "transports/api/untrusted.hpp"

namespace weft::detail {

enum class FrameKind : std::uint8_t {
  eager,
  ready_to_send,
  clear_to_send,
  sent,
  receipt,
  withdraw,
  credit,
  packed_put,
  packed_read,
  packed_data,
  atomic,
  flush,
  answer,
  close,
  staged,
  delegated,
  note,
};

/// Whether the peer's frames cause it, and not this side's operations.
constexpr bool is_reply(FrameKind kind) noexcept {
  return kind == FrameKind::answer || kind == FrameKind::receipt || kind == FrameKind::credit;
}

constexpr bool is_known(Location location) noexcept { return static_cast<std::size_t>(location.kind) < memory_kinds; }

/// Who a message is for. Each takes one message credit. A note travels in frames of its own kind.
enum class Space : std::uint8_t { tag, active, note };

enum class Protocol : std::uint8_t { eager, direct, fetch, fragments, put, read, atomic, staging };
const char* protocol_name(Protocol protocol) noexcept;

/// A whole message. Its header and payload follow.
struct Eager {
  FrameKind kind = FrameKind::eager;
  Space space = Space::tag;
  std::uint16_t header_size = 0;
  std::uint32_t unused = 0;
  std::uint64_t tag = 0;

  [[nodiscard]] bool is_plain_tagged() const noexcept {
    return kind == FrameKind::eager && space == Space::tag && header_size == 0;
  }
};
static_assert(sizeof(Eager) == 16);

/// Announces a message whose sender waits for a `Receipt`. Its header follows, and its payload if it has one here.
struct ReadyToSend {
  FrameKind kind = FrameKind::ready_to_send;
  Space space = Space::tag;
  std::uint16_t header_size = 0;
  Location source{};
  std::uint16_t has_payload = 0;
  std::uint64_t tag = 0;
  std::uint64_t size = 0;
  std::uint64_t send_id = 0;
  Handle window{};  ///< Lets the receiver read the payload. May be empty.
};
static_assert(sizeof(ReadyToSend) == 48);

/// The receiver names the landing place by a window: a key for this one use, which no tag can match.
struct ClearToSend {
  FrameKind kind = FrameKind::clear_to_send;
  Protocol protocol = Protocol::direct;
  Location destination{};
  std::uint32_t unused = 0;
  std::uint64_t send_id = 0;
  std::uint64_t size = 0;
  Handle window{};
};
static_assert(sizeof(ClearToSend) == 40);

/// All the payload has landed in that window.
struct Sent {
  FrameKind kind = FrameKind::sent;
  std::array<std::uint8_t, 7> unused{};
  std::uint64_t send_id = 0;
  std::uint64_t window_id = 0;
};

/// The receiver's last word on a message. It alone decides, so a send that succeeds was received.
struct Receipt {
  enum class Fate : std::uint8_t { received, withdrawn, discarded, closing, too_large };
  FrameKind kind = FrameKind::receipt;
  Fate fate = Fate::received;
  Protocol protocol = Protocol::eager;
  std::array<std::uint8_t, 5> unused{};
  std::uint64_t send_id = 0;
};

struct Withdraw {
  FrameKind kind = FrameKind::withdraw;
  std::uint8_t has_written = 0;  ///< Whether any of the payload may have landed.
  std::array<std::uint8_t, 6> unused{};
  std::uint64_t send_id = 0;
};

struct Credit {
  FrameKind kind = FrameKind::credit;
  std::array<std::uint8_t, 3> unused{};
  std::uint32_t messages = 0;
  std::uint64_t bytes = 0;
  std::uint64_t note_bytes = 0;
};

/// Heads the bytes of a note. One that is longer than a frame comes in several parts, with no other note between.
struct NotePart {
  FrameKind kind = FrameKind::note;
  std::array<std::uint8_t, 3> unused{};
  std::uint32_t note_size = 0;
};
static_assert(sizeof(NotePart) == 8);

/// The credit for the bytes of notes. It has room for the longest note beside what the receiver has yet to give back.
constexpr std::uint64_t note_credit(std::uint64_t eager_credit) noexcept {
  return std::max<std::uint64_t>(eager_credit, 2 * Signal::max_note_size);
}
/// What a note takes of that credit. The message credit alone bounds the short ones.
constexpr std::uint64_t note_charge(std::uint64_t size) noexcept { return size > NoteBytes::inline_size ? size : 0; }

/// Heads each element of a packed frame.
struct [[gnu::packed]] PackedExtent {
  std::uint64_t offset;
  std::uint32_t size;
};
static_assert(sizeof(PackedExtent) == 12);

/// A packed put is extents that are each followed by their bytes. A packed read is extents alone.
struct Packed {
  FrameKind kind = FrameKind::packed_put;
  std::uint8_t is_last = 0;       ///< Of a put: asks for the answer.
  std::uint8_t is_streaming = 0;  ///< Of a put: it is too large for the cache.
  std::uint8_t is_uncached = 0;   ///< Of a put: it was written with streaming stores, so the reader need not claim it.
  std::array<std::uint8_t, 4> unused{};
  std::uint64_t id = 0;
  Handle key{};
};
static_assert(sizeof(Packed) == 32);

/// Answers one packed read. Its bytes follow, unless it was refused.
struct PackedData {
  FrameKind kind = FrameKind::packed_data;
  Refusal refusal = Refusal::none;
  std::uint8_t is_uncached = 0;  ///< As in `Packed`.
  std::array<std::uint8_t, 5> unused{};
  std::uint64_t id = 0;
};

/// The most packed reads that a peer may have unanswered.
inline constexpr unsigned max_packed_reads = 64;

/// The most requests of other kinds that a peer may have waiting here, or whose replies it may leave unread.
inline constexpr std::size_t max_unanswered = std::size_t{1} << 23U;

struct Atomic {
  FrameKind kind = FrameKind::atomic;
  AtomicKind operation = AtomicKind::add;
  std::uint8_t is_signal = 0;  ///< A signal gives no value back, so it needs no right to read.
  std::array<std::uint8_t, 5> unused{};
  std::uint64_t id = 0;
  Handle key{};
  std::uint64_t offset = 0;
  std::uint64_t operand = 0;
  std::uint64_t expected = 0;  ///< For a signal: the id of the packed put just before it, which must not have failed.

  [[nodiscard]] Access access() const noexcept { return is_signal != 0 ? Access::write : Access::read_write; }
  [[nodiscard]] AtomicRequest request() const noexcept { return {operation, operand, expected}; }
};
static_assert(sizeof(Atomic) == 56);

/// Asks for a chunk of the receiver's GPU memory to be filled from `window`, or copied there. Its extents follow, and
/// for a write without a window, the bytes.
struct Staged {
  FrameKind kind = FrameKind::staged;
  Direction direction = Direction::write;
  std::uint8_t spares_kernels = 0;
  std::uint8_t unused = 0;
  std::uint32_t extents = 0;
  std::uint64_t id = 0;
  Handle key{};
  Handle window{};
};
static_assert(sizeof(Staged) == 48);

/// Asks the receiver's GPU to copy between the memory behind `key` and the sender's `window`. Its extents follow.
struct Delegated {
  /// The answer's value if the receiver's GPU does not reach both, so that another way has to be taken.
  static constexpr std::uint64_t declined = 1;

  FrameKind kind = FrameKind::delegated;
  Direction direction = Direction::write;  ///< As the sender sees it.
  std::array<std::uint8_t, 6> unused{};
  std::uint64_t id = 0;
  Handle key{};
  Handle window{};
};
static_assert(sizeof(Delegated) == 48);

struct [[gnu::packed]] DelegatedExtent {
  std::uint64_t key_offset;
  std::uint64_t window_offset;
  std::uint32_t size;
};

/// Is answered when all frames before it have been handled.
struct Flush {
  FrameKind kind = FrameKind::flush;
  std::array<std::uint8_t, 7> unused{};
  std::uint64_t id = 0;
};

/// To a packed put, a staged or delegated chunk, an atomic or a flush.
struct Answer {
  FrameKind kind = FrameKind::answer;
  Refusal refusal = Refusal::none;
  std::uint8_t is_final = 1;
  std::array<std::uint8_t, 5> unused{};
  std::uint64_t id = 0;
  std::uint64_t value = 0;
};

/// The sender has finished all its operations, and starts no more. It still serves the receiver's.
struct Close {
  FrameKind kind = FrameKind::close;
};

}  // namespace weft::detail
