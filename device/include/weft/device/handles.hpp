// The small plain values that the host hands to kernels, and what a kernel's call answers.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define WEFT_ANYWHERE __host__ __device__
#define WEFT_DEVICE __device__ __forceinline__
// Unrolling such a loop, like a call that is not inlined, would cost the caller's kernel registers.
#define WEFT_ROLLED _Pragma("unroll 1")
#else
// Without nvcc the same code runs on host threads, which is how ThreadSanitizer gets to see it.
#define WEFT_ANYWHERE
#define WEFT_DEVICE inline
#define WEFT_ROLLED
#endif

namespace weft::device {

/// After one of the argument errors, from `invalid_argument` to `mixed_peers`, nothing was written.
enum class Status : std::uint32_t {  // A GPU stores whole words best.
  ok,
  pending,           ///< Only from `test`: the request is not done yet.
  invalid_argument,  ///< An empty handle, or a null array.
  bad_index,         ///< There is no such element or counter.
  out_of_bounds,     ///< An offset and size reach outside the element.
  no_local_memory,   ///< The operation moves data, and the element has no local slice.
  length_mismatch,   ///< `put_multi` met an element whose two sides differ in length.
  misaligned,        ///< The counter is not 8-byte aligned.
  mixed_peers,       ///< The counter is at another peer than some of the data.
  peer_lost,         ///< The peer died, or no path reaches it.
  closed,            ///< The endpoint, the worker or the handle's owner is gone.
  stale_key,         ///< The peer has released or freed the region.
  revoked,           ///< The peer has revoked the grant.
  timed_out,         ///< A time limit passed.
  failed,            ///< Something else. `DeviceList::flush` has the message.
};

/// Such as "peer lost".
WEFT_ANYWHERE constexpr const char* name(Status status) {
  // std::array is not for kernels.
  constexpr const char* names[] = {"ok",
                                   "pending",
                                   "invalid argument",
                                   "bad index",
                                   "out of bounds",
                                   "no local memory",
                                   "length mismatch",
                                   "misaligned",
                                   "mixed peers",
                                   "peer lost",
                                   "closed",
                                   "stale key",
                                   "revoked",
                                   "timed out",
                                   "failed"};
  return status <= Status::failed ? names[static_cast<std::uint32_t>(status)] : "unknown status";
}

/// Time limits, in nanoseconds.
inline constexpr std::uint64_t default_limit_ns = 30'000'000'000;
inline constexpr std::uint64_t no_limit = ~std::uint64_t{0};

namespace detail {

// Each shared word has writers on one side only, because PCIe has no atomics between processor and GPU.
// Reads of one word in host memory take over a microsecond each, one after the other. So one thread at a time reads
// it, and leaves what it has seen in GPU memory for the rest.

/// In GPU memory. What kernels last learnt from a peer status.
struct alignas(32) CachedPeerStatus {
  std::uint64_t fetched_at_ns;
  std::uint64_t status;
  std::uint64_t asked_at_ns;
  std::uint64_t has_grid_failed;
};

/// In GPU memory, and never changed.
struct alignas(16) Element {
  std::byte* local;   ///< Null if it has none.
  std::byte* mapped;  ///< Null if it is reached through a queue.
  std::uint64_t local_size;
  std::uint64_t remote_size;
  std::uint64_t key_offset;  ///< Where the remote slice starts, behind its key.
  std::uint32_t link;        ///< Which of the list's peers.
  std::uint16_t misalignment;
  std::uint8_t is_on_this_gpu;
  std::uint8_t takes_atomics;  ///< It is mapped, and the bus to it carries atomics.
};

/// In host memory, written by the worker: one for a whole list, and then one for each of its peers.
struct PeerStatus {
  std::uint64_t refusal;  ///< The status for new operations.
  std::uint64_t loss;     ///< Set once an operation that was posted has failed.
};

/// In GPU memory. Positions count a queue's units, and only grow.
struct alignas(128) ChannelState {
  std::uint64_t claimed;
  std::uint64_t consumed_seen;
  std::uint64_t progress_seen;
  std::uint64_t
      loss_seen_at_ns;  ///< When a new loss was last seen there. What was heard of peers before no longer holds.
  std::uint64_t consumed_asked_at_ns;
  std::uint64_t progress_asked_at_ns;
  std::uint64_t is_broken;
};

/// In host memory. The ring's stamps follow, and then its units.
struct alignas(64) QueueHead {
  // Written by the worker.
  std::uint64_t consumed;  ///< Units before this may be written again.
  std::uint64_t progress;  ///< A `Progress`.
  // Written by kernels.
  alignas(64) std::uint64_t is_broken;  ///< A kernel gave up waiting for room, and left a gap.
};

/// An atomic that a worker has to apply to GPU memory.
struct alignas(64) InboxEntry {
  enum Kind : std::uint8_t { add, swap, compare_swap };
  std::uint64_t* word;
  std::uint64_t* result;  ///< In host memory.
  std::uint64_t operand;
  std::uint64_t expected;
  std::uint64_t kind;
};

/// The atomics for one GPU. All but the state is in host memory.
struct Inbox {
  static constexpr std::uint64_t capacity = 16384;
  struct State {
    std::uint64_t lock;
    std::uint64_t helped_at_ns;
  };
  const InboxEntry* entries;
  const std::uint64_t* posted;  ///< Written by workers.
  std::uint64_t* applied;       ///< Written by whoever holds the lock.
  State* state;
};

/// The channels of one worker on one GPU.
struct Channels {
  ChannelState* states;
  Inbox inbox;
  std::byte* queues;  ///< In host memory.
  std::uint64_t room_timeout_ns;
  std::uint32_t count;
  std::uint32_t units;  ///< In each ring: a power of two.
};

}  // namespace detail

/// From `DeviceList::handle`. Pass it to kernels by value. Its fields are not part of the API.
struct List {
  const detail::Element* elements = nullptr;
  detail::CachedPeerStatus* cached_status = nullptr;  ///< One for each peer status.
  std::uint64_t* arrivals = nullptr;
  const detail::PeerStatus* peer_statuses = nullptr;
  detail::Channels channels{};
  std::uint32_t element_count = 0;
  std::uint32_t id = 0;

  [[nodiscard]] WEFT_ANYWHERE constexpr std::uint32_t size() const { return element_count; }
  [[nodiscard]] WEFT_ANYWHERE constexpr std::uint32_t channel_count() const { return channels.count; }
};

/// From `DeviceCounters::handle`. Pass it to kernels by value. Its fields are not part of the API.
struct Counters {
  std::uint64_t* words = nullptr;
  detail::CachedPeerStatus* cached_status = nullptr;
  std::uint64_t* arrivals = nullptr;
  const detail::PeerStatus* peer_status = nullptr;
  detail::Inbox inbox{};
  std::uint32_t word_count = 0;

  [[nodiscard]] WEFT_ANYWHERE constexpr std::uint32_t size() const { return word_count; }
};

}  // namespace weft::device
