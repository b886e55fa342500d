// The control messages of a verbs lane, which travel through its `ControlChannel`.
#pragma once

#include <compare>

#include "engine/memory/key_table.hpp"
#include "transports/failover/primary_lane.hpp"
#include "transports/verbs/ports.hpp"

namespace weft::detail::verbs {

using failover::ControlChannel;
using failover::max_packet;
using failover::max_record;
using failover::reason_in;

enum class ControlType : std::uint32_t {
  // Between the two sides' `ConnectionManager`s.
  rail_added,
  rail_failed,
  rail_wanted,
  path_wanted,
  path_refused,
  port_changed,
  open,
  opened,
  established,
  closed,
  // Between an `RkeyCache` and the peer's `RkeyPublisher`.
  rail_used,
  rkey_request,  ///< A `Handle`.
  rkey_reply,    ///< An `RkeyReply`, its ranges, and the reason why some are missing.
  rkey_ack,      ///< How many replies the sender has received, in 8 bytes.
  flush_gpu,     ///< A GPU's number, in 1 byte: what was written to it has to be made visible to kernels.
  // About marks: see bulk_qp.hpp.
  marks_taken,  ///< A `MarkCount`: the sender has posted a receive again for each of so many.
  marks_done,  ///< A `MarkCount`: the chunks of so many have completed, so those that are still to be polled are stale.
};

struct RemoteAddress {
  std::uint64_t address = 0;
  std::uint32_t key = 0;
};

/// Enhanced connection establishment: features, such as selective repeat, that two cards of one vendor agree on. The
/// connecting side offers its own, and the other answers with those that it has taken.
struct EceOptions {
  std::uint32_t vendor = 0;
  std::uint32_t options = 0;
};

/// One queue pair, and what the other end has to know to use it.
struct QpAddress {
  std::uint32_t number = 0;
  std::uint32_t first_psn = 0;
  std::uint32_t flow_label = 0;
  std::uint32_t max_message = 0;
  std::uint32_t mtu = largest_mtu;  ///< A limit besides those of the ports.
  std::uint32_t proof_key = 0;      ///< For a page at address 0, which the other end may write and read.
  EceOptions ece{};
  /// A word that the other end may read or add 0 to, which pushes its earlier writes out of the card and into memory.
  std::uint64_t flush_address = 0;
  std::uint32_t flush_key = 0;
  std::uint16_t credits = 0;  ///< For packets, or on a path for marks.
  std::uint8_t max_reads = 0;
  std::uint8_t needs_global_route = 0;
  std::uint32_t gate = 0;  ///< For a path: the number of the queue pair at which the other end's requests arrive.
  std::uint32_t has_atomics = 0;  ///< Whether the flush word takes them.
};
static_assert(sizeof(QpAddress) == 56);

/// Names a queue pair by its place on a rail. The first of each rail carries packets, and the others are its paths.
struct QpId {
  std::uint16_t rail = 0;
  std::uint16_t index = 0;
  std::uint32_t epoch = 0;  ///< Counts the queue pairs that have been in that place.

  friend auto operator<=>(const QpId&, const QpId&) = default;
};

/// The most rails that one lane ever dials, which is enough to join each of 8 cards to each of 8.
inline constexpr std::size_t most_rails = 64;

/// The connecting side has given a pair of ports the next rail's number, and dials it.
struct RailAdded {
  static constexpr ControlType type = ControlType::rail_added;
  std::uint64_t min_chunk = 0;
  std::uint32_t pair = 0;  ///< Its number in the `RailMap`.
  std::uint16_t put_paths = 0;
  std::uint16_t read_paths = 0;

  static constexpr unsigned most_paths = 64;
  [[nodiscard]] bool is_well_formed(std::size_t pairs) const noexcept {
    return pair < pairs && put_paths != 0 && put_paths <= read_paths && read_paths <= most_paths;
  }
};

/// A dial of the connecting side's has failed, and the reason follows. Or it is late, and goes on.
struct RailFailed {
  static constexpr ControlType type = ControlType::rail_failed;
  std::uint32_t rail = 0;
  std::uint32_t is_only_late = 0;
};

/// The listening side has work for a pair of ports, or for a path, that has not been dialled.
struct RailWanted {
  static constexpr ControlType type = ControlType::rail_wanted;
  std::uint32_t pair = 0;
};
struct PathWanted {
  static constexpr ControlType type = ControlType::path_wanted;
  std::uint16_t rail = 0;
  std::uint16_t index = 0;
};

/// The sender's card cannot make that path's queue pair. The reason follows.
struct PathRefused {
  static constexpr ControlType type = ControlType::path_refused;
  QpId qp;
};

/// One of the sender's ports has had an event, and is up, at this address.
struct PortChanged {
  static constexpr ControlType type = ControlType::port_changed;
  std::uint64_t port = 0;
  PortAddress address;
};

struct Open {
  static constexpr ControlType type = ControlType::open;
  QpId qp;
  QpAddress pair;
};

struct Opened {
  static constexpr ControlType type = ControlType::opened;
  QpId qp;
  QpAddress pair;
};

/// The connecting side's first request has completed.
struct Established {
  static constexpr ControlType type = ControlType::established;
  QpId qp;
};

/// The sender's queue pair takes nothing more. Each side sends one for each epoch. The reason follows.
struct Closed {
  static constexpr ControlType type = ControlType::closed;
  QpId qp;
  std::uint64_t is_rail_fault = 0;
};

struct MarkCount {
  QpId qp;
  std::uint32_t count = 0;  ///< Since the queue pair was made.
};

/// The rkey for one stretch of the memory behind a key.
struct RkeyRange {
  /// As the index of `qp`: this is no memory of the key's, but the word that flushes the rail's writes to its GPU.
  static constexpr std::uint16_t gpu_word = 0xffff;

  std::uint64_t end = 0;   ///< The range covers the offsets from the previous range's end to this.
  std::uint64_t base = 0;  ///< What to add to an offset to get the card's address.
  std::uint32_t key = 0;
  QpId qp;  ///< The one path that it works on. An index of 0 stands for all of the rail.
  std::uint32_t unused = 0;
};

/// The sender reaches memory at that site by that rail, so replies about such memory have to cover the rail.
struct RailUsed {
  static constexpr ControlType type = ControlType::rail_used;
  Site site;
  std::uint64_t rail = 0;
};

struct RkeyReply {
  static constexpr ControlType type = ControlType::rkey_reply;
  static constexpr std::uint8_t no_rail = 0xff;
  Handle handle;
  std::uint64_t size = 0;
  /// A bit for each rail whose paths are all alike. Such a one without ranges cannot reach the memory.
  RailSet rails = 0;
  Site site{};
  std::uint32_t ranges = 0;
  Refusal refusal = Refusal::none;
  Access access = Access::none;
  std::uint8_t gpu = 0;  ///< Its number plus 1, or 0 for host memory.
  std::uint8_t needs_gpu_flush = 0;
  std::uint8_t atomic_rail = no_rail;
  std::array<std::uint8_t, 7> unused{};
};
static_assert(sizeof(RkeyReply) == 56);

/// The immediate data of every send: the credits that it returns, whether it has used the sender's last, how many more
/// packets the sender has taken, and whether it wants to hear soon that this one was.
inline constexpr std::uint32_t credit_bits = 0xffff, starved_bit = 1U << 16U;
inline constexpr std::uint32_t taken_shift = 17, taken_bits = 0xffU << taken_shift, receipt_bit = 1U << 25U;

}  // namespace weft::detail::verbs
