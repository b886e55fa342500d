// The frames that the protocols exchange. Each begins with its kind. A frame may lie in memory that the peer can still
// write, so a reader copies the head out before checking it.
#pragma once

#include <weft/endpoint.hpp>

#include "engine/support/copy.hpp"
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
  reading,
  early_signal,
  tally_end,
};

/// Whether a frame of this kind is caused by the peer's frames, and not by this side's operations.
constexpr bool is_reply(FrameKind kind) noexcept {
  return kind == FrameKind::answer || kind == FrameKind::receipt || kind == FrameKind::credit;
}

constexpr bool is_known(Location location) noexcept { return static_cast<std::size_t>(location.kind) < memory_kinds; }

/// The kind of receiver that a message is for.
enum class Space : std::uint8_t { tag, active, note };

enum class Protocol : std::uint8_t { eager, direct, fetch, fragments, put, read, atomic, staging };

constexpr const char* protocol_name(Protocol protocol) noexcept {
  constexpr std::array names{
      "eager", "rendezvous direct", "rendezvous read", "rendezvous fragments", "put", "read", "atomic", "staging"};
  return names[static_cast<std::size_t>(protocol)];
}

/// A whole message. Its header and payload follow.
struct Eager {
  FrameKind kind = FrameKind::eager;
  Space space = Space::tag;
  std::uint16_t header_size = 0;
  std::uint32_t unused = 0;
  std::uint64_t tag = 0;
};
static_assert(sizeof(Eager) == 16);

inline Eager eager_head(Space space, std::uint64_t tag, Bytes header) noexcept {
  return {.space = space, .header_size = static_cast<std::uint16_t>(header.size()), .tag = tag};
}

/// An `Eager` frame that has passed its checks. The bytes are still the lane's.
struct EagerMessage {
  Space space = Space::tag;
  std::uint16_t header_size = 0;
  std::uint64_t tag = 0;
  Bytes body;  ///< The header, and then the payload.

  [[nodiscard]] Bytes header() const noexcept { return body.first(header_size); }
  [[nodiscard]] Bytes payload() const noexcept { return body.subspan(header_size); }
};

/// Checks the fields that `Eager` and `ReadyToSend` have in common.
inline ProtocolViolation check_envelope(Space space, std::uint64_t tag, std::size_t header_size) noexcept {
  static_assert(Endpoint::max_header_size == 4096);
  if (space == Space::tag) return header_size == 0 ? nullptr : "sent a tagged message with a header";
  if (space != Space::active) return "sent an unknown kind of message";
  if (header_size > Endpoint::max_header_size) return "sent a header above the limit of 4096 bytes";
  return tag <= UINT16_MAX ? nullptr : "sent an active message whose id has more than 16 bits";
}

inline bool is_eager(Bytes frame) noexcept {
  return !frame.empty() && static_cast<FrameKind>(frame[0]) == FrameKind::eager;
}

/// The one parser of eager frames, for a frame that `is_eager`.
[[gnu::always_inline]] inline ProtocolViolation parse_eager(Bytes frame, EagerMessage& message) noexcept {
  Eager head;
  if (!take_shared(frame, head)) return "sent a frame that is cut short";
  if (head.header_size > frame.size()) return "sent a header that is longer than its frame";
  message = {head.space, head.header_size, head.tag, frame};
  return check_envelope(head.space, head.tag, head.header_size);
}

/// Copies a message's bytes into or out of a frame. If they fit one cache line with their head, it makes no call.
[[gnu::always_inline]] inline void copy_message(std::byte* to, Bytes from, CopyStyle style = {}) noexcept {
  static_assert(FrameChannel::max_short_bytes <= largest_small_copy);
  if (from.size() <= FrameChannel::max_short_bytes) [[likely]]
    return copy_small(to, from.data(), from.size());
  copy_long(to, from.data(), from.size(), style);
}

/// Announces a message whose sender waits for a `Receipt`. The header follows, and the payload too if `has_payload`.
struct ReadyToSend {
  FrameKind kind = FrameKind::ready_to_send;
  Space space = Space::tag;
  std::uint16_t header_size = 0;
  Location source{};
  std::uint8_t has_payload = 0;
  Priority priority = Priority::by_size;
  std::uint64_t tag = 0;
  std::uint64_t size = 0;
  std::uint64_t send_id = 0;
  Handle window{};  ///< Lets the receiver read the payload. May be empty.
};
static_assert(sizeof(ReadyToSend) == 48);

/// Asks the sender to write the payload into a window: a key that the receiver has opened for this one use.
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

/// A hash of a route's name, by which the end that moved a rendezvous's bytes tells the other, for its metrics.
using RouteId = std::uint32_t;
constexpr RouteId route_id(std::string_view name) noexcept {
  RouteId id = 0;
  for (const char letter : name) id = id * 131 + static_cast<unsigned char>(letter);
  return id;
}

/// Tells the receiver that the whole payload has landed in the window of its `ClearToSend`.
struct Sent {
  FrameKind kind = FrameKind::sent;
  std::array<std::uint8_t, 3> unused{};
  RouteId route = 0;
  std::uint64_t send_id = 0;
  std::uint64_t window_id = 0;
};

/// Comes before the receiver reads a sender's window without the sender's help. A sender that has closed its window,
/// and finds no such frame, knows that the message cannot have been received.
struct Reading {
  FrameKind kind = FrameKind::reading;
  std::array<std::uint8_t, 7> unused{};
  std::uint64_t send_id = 0;
};

/// Ends an announced message. Only the receiver decides its fate, so a send that succeeds was received.
struct Receipt {
  enum class Fate : std::uint8_t { received, withdrawn, discarded, closing, too_large };
  FrameKind kind = FrameKind::receipt;
  Fate fate = Fate::received;
  Protocol protocol = Protocol::eager;
  std::uint8_t unused = 0;
  RouteId route = 0;
  std::uint64_t send_id = 0;
};

/// Takes an announced message back. The receiver answers with a `Receipt`, unless it has sent one already.
struct Withdraw {
  FrameKind kind = FrameKind::withdraw;
  std::uint8_t has_written = 0;  ///< Whether any of the payload may have landed.
  std::array<std::uint8_t, 6> unused{};
  std::uint64_t send_id = 0;
};

/// Returns credit that the sender has spent.
struct Credit {
  FrameKind kind = FrameKind::credit;
  std::array<std::uint8_t, 3> unused{};
  std::uint32_t messages = 0;
  std::uint64_t bytes = 0;
  std::uint64_t note_bytes = 0;
  std::uint64_t further_bytes = 0;  ///< New credit, which a long link calls for.
};

/// The most that the credit for eager payload grows to.
inline constexpr std::uint64_t max_grown_credit = 64 * mib;

/// A message credit stands for this much of the receiver's memory.
inline constexpr std::uint64_t bytes_per_message_credit = 768;
/// How many message credits a message takes, of `all`. A long header needs more memory than one stands for.
constexpr std::uint64_t message_charge(std::size_t header_size, std::uint64_t all) noexcept {
  return header_size < 128 ? 1 : std::min<std::uint64_t>(1 + (header_size + 128) / 256, (all + 1) / 2);
}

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
/// How much of `note_credit` a note takes. Short notes are bounded by the message credit alone.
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
  std::uint8_t is_last = 0;       ///< The last frame of a put asks for the `Answer`. Of reads, only bulk ones say so.
  std::uint8_t is_streaming = 0;  ///< The transfer is too large for the cache.
  std::uint8_t is_uncached = 0;   ///< The frame was written with streaming stores, so its reader need not claim it.
  std::uint8_t is_bulk = 0;       ///< The transfer is not urgent.
  std::array<std::uint8_t, 3> unused{};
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

/// How much of the target's memory a packed read takes while it waits, and the most that a peer's may take together.
constexpr std::uint64_t read_charge(std::uint64_t extent_bytes) noexcept { return 256 + extent_bytes; }
inline constexpr std::uint64_t max_read_charge = 8 * mib;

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

/// Follows the last frame or chunk of a put at once, and heads the bytes of its note, or its `Atomic`. The `Answer`
/// says whether that was raised: see actors/rma/early_signals.hpp.
struct EarlySignal {
  /// The answer's value if it was not.
  static constexpr std::uint64_t declined = 1;

  FrameKind kind = FrameKind::early_signal;
  std::uint8_t is_counter = 0;
  std::uint8_t is_all_chunks = 0;  ///< No part of the put goes in frames, so `refusals` do not matter.
  std::uint8_t unused = 0;
  std::uint32_t tally = 0;
  std::uint64_t id = 0;
  std::uint64_t chunk_bytes = 0;  ///< How much of the put goes in chunks, as the lane counts it.
  /// How many refusals of packed puts the sender has heard of. One more may have been that of this put.
  std::uint64_t refusals = 0;
};
static_assert(sizeof(EarlySignal) == 32);

/// How much of the target's memory an early signal takes while it waits, and the most that a peer's may take together.
constexpr std::uint64_t early_charge(std::uint64_t signal_bytes) noexcept { return 256 + signal_bytes; }
inline constexpr std::uint64_t max_early_charge = 2 * mib;

/// The chunks with this tally count no more. A signal that still waits for some is declined, unless all have landed.
struct TallyEnd {
  FrameKind kind = FrameKind::tally_end;
  std::uint8_t has_landed = 0;
  std::uint16_t unused = 0;
  std::uint32_t tally = 0;
};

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

/// Asks for an `Answer` once all earlier frames have been handled.
struct Flush {
  FrameKind kind = FrameKind::flush;
  std::array<std::uint8_t, 7> unused{};
  std::uint64_t id = 0;
};

/// The reply to a packed put, a staged or delegated chunk, an atomic, an early signal or a flush.
struct Answer {
  FrameKind kind = FrameKind::answer;
  Refusal refusal = Refusal::none;
  std::uint8_t is_final = 1;
  std::array<std::uint8_t, 5> unused{};
  std::uint64_t id = 0;
  std::uint64_t value = 0;
};

/// Waits for the `Answer` that bears its id.
class PendingRequest {
 public:
  virtual void on_answer(const Answer& answer) = 0;

 protected:
  ~PendingRequest() = default;
};

/// Says that its sender has finished all its operations and starts no more. The sender still serves the receiver's.
struct Close {
  FrameKind kind = FrameKind::close;
  std::uint8_t has_failed = 0;   ///< Instead, its worker has broken down, and may have dropped what it was sent.
  std::uint8_t was_dropped = 0;  ///< The close began with the loss of its last handle.
};

}  // namespace weft::detail
