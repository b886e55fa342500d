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

/// What the reader reports, as one word that only grows: the position before which all records are at their target
/// or have failed, whether it has closed, and the low bits of how often some have failed.
struct Progress {
  static constexpr std::uint64_t is_closed = 1U << 15U;

  WEFT_ANYWHERE static constexpr std::uint64_t make(std::uint64_t done, std::uint64_t losses = 0) {
    return done << 16U | losses % is_closed;
  }
  WEFT_ANYWHERE static constexpr bool has_news(std::uint64_t before, std::uint64_t after) {
    return ((before ^ after) & 0xffffU) != 0;
  }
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
        patience_ns_(channels.room_timeout_ns),
        units_(channels.units) {}

  [[nodiscard]] WEFT_ANYWHERE ChannelState& state() const { return *state_; }
  [[nodiscard]] WEFT_ANYWHERE QueueHead& head() const { return *reinterpret_cast<QueueHead*>(memory_); }
  [[nodiscard]] WEFT_ANYWHERE std::uint64_t* stamp(std::uint64_t position) const {
    return reinterpret_cast<std::uint64_t*>(memory_ + sizeof(QueueHead)) + (position & (units_ - 1));
  }
  [[nodiscard]] WEFT_ANYWHERE std::byte* record(std::uint64_t position) const {
    return memory_ + sizeof(QueueHead) + units_ * sizeof(std::uint64_t) + (position & (units_ - 1)) * unit_size;
  }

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

  /// Whether the records before `end` are known to be done. Acquire: so is what the reader did with them.
  [[nodiscard]] WEFT_DEVICE bool is_done(std::uint64_t end) const {
    return end == 0 || load_acquire(&state_->progress_seen) >= Progress::make(end);
  }
  /// The same, but asks the reader.
  [[nodiscard]] WEFT_DEVICE Status test(std::uint64_t end) const {
    if (is_done(end)) return Status::ok;
    const Status status = outlook();
    return is_done(end) ? Status::ok : status;
  }
  [[nodiscard]] WEFT_DEVICE Status await_done(std::uint64_t end) const {
    return is_done(end) ? Status::ok : await(state_->progress_seen, Progress::make(end));
  }

 private:
  static constexpr std::uint64_t bus_trip_ns = 1000;

  // Acquire, and release in `raise_to`: the waiting threads follow the reader as if each had looked itself.
  WEFT_DEVICE void ask_for_room() const {
    if (is_due(state_->consumed_asked_at_ns, bus_trip_ns))
      raise_to(&state_->consumed_seen, load_acquire(&head().consumed));
  }
  WEFT_DEVICE void ask_for_progress() const {
    if (!is_due(state_->progress_asked_at_ns, bus_trip_ns)) return;
    const std::uint64_t fresh = load_acquire(&head().progress);
    if (Progress::has_news(load_acquire(&state_->progress_seen), fresh)) raise_to(&state_->loss_seen_at_ns, now_ns());
    raise_to(&state_->progress_seen, fresh);
  }

  /// `pending` while the reader may still move on. That may hang on an atomic for this GPU, so it helps.
  [[nodiscard]] WEFT_DEVICE Status outlook() const {
    ask_for_progress();
    help(inbox_);
    // Relaxed: the flags publish nothing.
    if (load_relaxed(&state_->is_broken) != 0) return Status::timed_out;
    return (load_relaxed(&state_->progress_seen) & Progress::is_closed) != 0 ? Status::closed : Status::pending;
  }

  [[nodiscard]] WEFT_DEVICE Status await(const std::uint64_t& seen, std::uint64_t goal) const {
    const bool is_for_room = &seen == &state_->consumed_seen;
    TimedBackoff patience{patience_ns_};
    for (std::uint32_t round = 1; round == 1 || patience.wait(); ++round) {
      if (is_for_room) ask_for_room();
      const Status status = !is_for_room || round % 16 == 0 ? outlook() : Status::pending;
      const std::uint64_t value = load_acquire(&seen);
      if (value >= goal) return Status::ok;
      if (status != Status::pending) return status;
      patience.note(value);
    }
    return Status::timed_out;
  }

  [[nodiscard]] WEFT_DEVICE Status await_room(std::uint64_t end) const {
    // Acquire: the reader has copied what lay there.
    if (end <= units_ + load_acquire(&state_->consumed_seen)) return Status::ok;
    const Status status = await(state_->consumed_seen, end - units_);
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
