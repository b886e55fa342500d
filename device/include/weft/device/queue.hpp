// A channel's queue: a ring in host memory that any number of GPU threads write and the device actor reads.
// Not part of the API.
//
// A record carries its payload, so the device actor serves it without a CUDA call, which could wait for the very
// kernel that posted it. A writer claims units by an atomic in GPU memory, waits until the reader has consumed what
// was there a lap ago, writes them, and then publishes the stamp of the first. A record that begins near the end runs
// on into spare room, so each is contiguous. Stamps lie apart from the units, so no payload can look like one.
#pragma once

#include <weft/device/copy.hpp>
#include <weft/device/inbox.hpp>

namespace weft::device::detail {

inline constexpr std::uint32_t unit_size = 32;
inline constexpr std::uint32_t max_payload = 16384;

/// The payload follows: the bytes to write, or the amount to add.
struct alignas(16) RecordHead {
  std::uint32_t list;
  std::uint32_t element;
  std::uint64_t offset;  ///< In the element's remote slice.
};

/// 44 bits of position, which take half a petabyte to come round, and what the record is.
struct Stamp {
  static constexpr std::uint64_t is_add = 1U << 16U, is_urgent = 1U << 17U;

  WEFT_ANYWHERE static constexpr std::uint64_t make(std::uint64_t position, std::uint32_t size, std::uint64_t flags) {
    return (position + 1) << 20U | flags | size;
  }
  WEFT_ANYWHERE static constexpr bool is_for(std::uint64_t stamp, std::uint64_t position) {
    return (stamp ^ make(position, 0, 0)) >> 20U == 0;
  }
  WEFT_ANYWHERE static constexpr std::uint32_t size(std::uint64_t stamp) { return stamp & 0xffffU; }
};

WEFT_ANYWHERE constexpr std::uint32_t units_for(std::uint32_t payload_size) {
  return (static_cast<std::uint32_t>(sizeof(RecordHead)) + payload_size + unit_size - 1) / unit_size;
}

/// Where the parts of one channel lie.
class Queue {
 public:
  WEFT_ANYWHERE static constexpr std::uint64_t size_for(std::uint32_t units) {
    return sizeof(QueueHead) + std::uint64_t{units} * (sizeof(std::uint64_t) + unit_size) + max_payload + 128;
  }

  /// Any id names a channel.
  WEFT_ANYWHERE Queue(const Channels& channels, std::uint32_t id)
      : state_(channels.states + id % channels.count),
        memory_(channels.queues + id % channels.count * size_for(channels.units)),
        inbox_(channels.inbox),
        patience_ns_(channels.patience_ns),
        units_(channels.units) {}

  [[nodiscard]] WEFT_ANYWHERE ChannelState& state() const { return *state_; }
  [[nodiscard]] WEFT_ANYWHERE QueueHead& head() const { return *reinterpret_cast<QueueHead*>(memory_); }
  [[nodiscard]] WEFT_ANYWHERE std::uint64_t* stamp(std::uint64_t position) const {
    return reinterpret_cast<std::uint64_t*>(memory_ + sizeof(QueueHead)) + (position & (units_ - 1));
  }
  [[nodiscard]] WEFT_ANYWHERE std::byte* record(std::uint64_t position) const {
    return memory_ + sizeof(QueueHead) + units_ * sizeof(std::uint64_t) + (position & (units_ - 1)) * unit_size;
  }
  [[nodiscard]] WEFT_ANYWHERE std::uint32_t units() const { return units_; }

  /// Posts one record, and sets `end` to the position after it. A full ring holds the group up.
  template <class Group>
  WEFT_DEVICE Status post(Group& group, const RecordHead& what, const std::byte* payload, std::uint32_t size,
                          std::uint64_t flags, std::uint64_t& end) const {
    // One value has to say both where and whether.
    constexpr std::uint64_t is_status = std::uint64_t{1} << 63U;
    std::uint64_t answer = 0;
    if (group.rank() == 0) {
      // Relaxed: the stamp publishes the record.
      answer = add_relaxed(&state_->claimed, units_for(size)) + units_for(size);
      if (const Status status = await_room(answer); status != Status::ok)
        answer = is_status | static_cast<std::uint32_t>(status);
    }
    answer = group.share(answer);
    if ((answer & is_status) != 0) return static_cast<Status>(answer & ~is_status);
    end = answer;
    const std::uint64_t position = end - units_for(size);
    if (group.rank() == 0) *reinterpret_cast<RecordHead*>(record(position)) = what;
    copy_bytes(record(position) + sizeof what, payload, size, group.rank(), group.size());
    group.sync();
    // Release: publishes the record, and the group's earlier writes to mapped peers, to the device actor's acquire.
    if (group.rank() == 0) store_release(stamp(position), Stamp::make(position, size, flags), Scope::system);
    return Status::ok;
  }

  /// Whether the records before `end` are done.
  [[nodiscard]] WEFT_DEVICE Status test(std::uint64_t end) const {
    return look(end, state_->done_seen, head().done) ? Status::ok : why_not_yet();
  }
  [[nodiscard]] WEFT_DEVICE Status await_done(std::uint64_t end) const {
    return await(end, state_->done_seen, head().done);
  }

 private:
  /// Whether the reader's `word` has reached `goal`. `seen` saves most callers the way over the bus.
  WEFT_DEVICE bool look(std::uint64_t goal, std::uint64_t& seen, const std::uint64_t& word) const {
    // Acquire, twice: what the reader did before it moved the word happens before this thread goes on.
    const std::uint64_t known = load_acquire(&seen);
    if (known >= goal) return true;
    const std::uint64_t fresh = load_acquire(&word);
    // Some of what is done may have failed, so what was heard of the peers before now no longer holds.
    if (fresh > known && &seen == &state_->done_seen) raise_to(&state_->done_seen_at_ns, now_ns());
    if (fresh > known) raise_to(&seen, fresh);
    return fresh >= goal;
  }

  /// What it waits for may hang on an atomic for this GPU, so it helps. Relaxed: the flags publish nothing.
  [[nodiscard]] WEFT_DEVICE Status why_not_yet() const {
    help(inbox_);
    if (load_relaxed(&state_->is_broken) != 0) return Status::timed_out;
    return load_relaxed(&head().is_closed) != 0 ? Status::closed : Status::pending;
  }

  WEFT_DEVICE Status await(std::uint64_t goal, std::uint64_t& seen, const std::uint64_t& word) const {
    return load_acquire(&seen) >= goal ? Status::ok : await_slowly(*this, goal, seen, word);
  }
  WEFT_DEVICE_APART static Status await_slowly(Queue queue, std::uint64_t goal, std::uint64_t& seen,
                                               const std::uint64_t& word) {
    Patience patience{queue.patience_ns_};
    for (std::uint32_t round = 1; round == 1 || patience.wait(); ++round) {
      const Status status = round % 16 == 0 ? queue.why_not_yet() : Status::pending;
      if (queue.look(goal, seen, word)) return Status::ok;
      if (status != Status::pending) return status;
      patience.note(load_relaxed(&seen));
    }
    return Status::timed_out;
  }

  [[nodiscard]] WEFT_DEVICE Status await_room(std::uint64_t end) const {
    const Status status = await(end > units_ ? end - units_ : 0, state_->consumed_seen, head().consumed);
    if (status == Status::timed_out) {  // The units are claimed and will stay empty, so the reader can never pass.
      store_relaxed(&state_->is_broken, 1);
      store_relaxed(&head().is_broken, 1);
    }
    return status;
  }

  ChannelState* state_;
  std::byte* memory_;
  Inbox inbox_;
  std::uint64_t patience_ns_;
  std::uint32_t units_;
};

}  // namespace weft::device::detail
