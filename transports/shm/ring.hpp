// The two ends of a single-producer, single-consumer ring of frames. Each keeps its positions to itself, so nothing
// that the other end writes can lead it outside the ring.
#pragma once

#include "engine/support/copy.hpp"
#include "transports/shm/link.hpp"

namespace weft::detail::shm {

/// Where a frame of `size` bytes starts, if the one before it ended at `position`: frames do not wrap.
inline std::uint64_t place_frame(std::uint64_t position, std::size_t size) noexcept {
  return position % data_size + size <= data_size ? position : round_up(position, data_size);
}

/// How many slots ahead the ends prefetch. That covers a cache miss at the highest message rate.
inline constexpr std::uint32_t lookahead = 16;

class RingWriter {
 public:
  explicit RingWriter(Ring& ring) noexcept : ring_(ring) {}

  /// Null while the ring is full.
  std::byte* reserve(std::size_t size) noexcept {
    if (!knows_of_room() && !find_slot()) [[unlikely]]
      return nullptr;
    size_ = static_cast<std::uint32_t>(size);
    return size <= Slot::inline_size ? slot().bytes.data() : reserve_data(size);
  }
  /// Room among the data, for a frame that a slot is going to announce. Null while the ring is full.
  std::byte* reserve_data(std::size_t size) noexcept {
    const std::uint64_t start = place_frame(data_written_, size);
    const std::uint64_t end = start + round_up(size, cache_line);
    if (end - data_read_ > data_size) {
      // Acquire: the reader is done with these bytes, by the release store in `RingReader::publish`.
      data_read_ = ring_.data_read.load(std::memory_order_acquire);
      if (end - data_read_ > data_size) return nullptr;
    }
    data_written_ = end;
    return &ring_.data[start % data_size];
  }

  void commit(std::uint32_t flags = 0) noexcept { publish(slot(), size_ | flags); }

  /// Whether a slot is free, going by the reader's position as it was last read.
  [[nodiscard]] bool knows_of_room() const noexcept { return next_ - slots_read_ < slot_count; }
  /// After `knows_of_room`: `reserve` and `commit` for a frame that fits its slot.
  template <class Fill>
  [[gnu::always_inline]] void fill_slot(std::size_t size, Fill fill) noexcept {
    Slot& current = slot();
    fill(current.bytes.data());
    publish(current, static_cast<std::uint32_t>(size));
  }

  /// Fetches the next slot's line for writing, which the reader's polling keeps in its own cache.
  void prefetch() noexcept { prefetch_to_write(&slot()); }

  /// Takes the lines for a next frame of `size` bytes from the reader's cache, so that writing it waits for none.
  void prefetch_data(std::size_t size) noexcept {
    prefetch_to_write({&ring_.data[place_frame(data_written_, size) % data_size], size});
  }

  /// Whether the reader's position, as last read, is ahead of the writer or too far behind it.
  [[nodiscard]] bool has_impossible_reader() const noexcept {
    return next_ - slots_read_ > slot_count || data_written_ - data_read_ > data_size;
  }

  /// True once there is room for any frame, and for enough more that a waiting writer does not stall again at once.
  bool has_room() noexcept {
    find_slot();
    data_read_ = ring_.data_read.load(std::memory_order_acquire);
    return next_ - slots_read_ <= slot_count - slot_count / 16 &&
           data_written_ - data_read_ <= data_size - 2 * max_frame;
  }

  [[nodiscard]] std::uint32_t frames() const noexcept { return next_; }
  /// How many bytes of the ring have been written so far, counting slots and data.
  [[nodiscard]] std::uint64_t position() const noexcept { return data_written_ + std::uint64_t{next_} * sizeof(Slot); }

  /// If the reader has had every frame, returns the ring's pages to the system, but for the slot that it watches.
  bool discard_pages() noexcept {
    find_slot();
    if (ring_.data_read.load(std::memory_order_acquire) != data_written_) return false;
    // A discarded slot reads as sequence 0, which is also that of the last frame before the numbers wrap.
    if (slots_read_ != next_ || next_ + slot_count < next_) return false;
    const std::span<Slot> slots{ring_.slots};
    discard_whole_pages(std::as_writable_bytes(slots.first(next_ % slot_count)));
    discard_whole_pages({reinterpret_cast<std::byte*>(&slot() + 1), ring_.data.data() + data_size});
    return true;
  }

 private:
  Slot& slot() noexcept { return ring_.slots[next_ % slot_count]; }
  bool find_slot() noexcept {
    slots_read_ = ring_.slots_read.load(std::memory_order_acquire);
    return knows_of_room();
  }
  [[gnu::always_inline]] void publish(Slot& current, std::uint32_t size) noexcept {
    const std::uint32_t next = ++next_;
    // The reader's core still has the free slots. Taking them ahead of time keeps later stores from waiting in line.
    if (next - slots_read_ < slot_count - lookahead) [[likely]]
      prefetch_to_write(&ring_.slots[(next + lookahead) % slot_count]);
    current.size.store(size, std::memory_order_relaxed);
    hint_release(&current.sequence);
    // Release: publishes the size and the bytes to the acquire load in `RingReader::peek`.
    current.sequence.store(next, std::memory_order_release);
  }

  Ring& ring_;
  std::uint32_t next_ = 0;
  std::uint32_t slots_read_ = 0;
  std::uint32_t size_ = 0;
  std::uint64_t data_written_ = 0;
  std::uint64_t data_read_ = 0;
};

class RingReader {
 public:
  struct Frame {
    Bytes bytes;
    bool is_for_the_lane;
    bool is_malformed;
  };

  explicit RingReader(Ring& ring) noexcept : ring_(ring) {}

  [[nodiscard]] bool peek() const noexcept {
    // Acquire: sees the frame that the release store in `RingWriter::commit` published.
    return ring_.slots[next_ % slot_count].sequence.load(std::memory_order_acquire) == next_ + 1;
  }

  [[nodiscard]] std::uint32_t frames() const noexcept { return next_; }

  /// After a successful `peek`. The bytes stay until `publish`.
  Frame take() noexcept {
    const Slot& slot = ring_.slots[next_++ % slot_count];
    hint_acquire(&slot.sequence);
    const std::uint32_t word = slot.size.load(std::memory_order_relaxed);
    const std::uint32_t size = word & ~Slot::for_the_lane;
    if (size <= Slot::inline_size) return {{slot.bytes.data(), size}, word != size, false};
    if (size > max_frame) return {{}, false, true};
    return {take_data(size), word != size, false};
  }
  /// The next frame among the data, which a slot has announced.
  Bytes take_data(std::size_t size) noexcept {
    const std::uint64_t start = place_frame(data_read_, size);
    data_read_ = start + round_up(size, cache_line);
    return {&ring_.data[start % data_size], size};
  }

  /// Like `take`, but leaves the frame in the ring, and gives nothing if it is for the lane itself.
  [[nodiscard]] Bytes look() noexcept {
    RingReader ahead = *this;
    const Frame frame = ahead.take();
    data_looked_at_ = ahead.data_read_;
    return frame.is_for_the_lane ? Bytes{} : frame.bytes;
  }
  /// Takes the frame that `look` gave. True if it is time to `publish`.
  bool skip() noexcept {
    constexpr std::uint64_t step = 8 * kib;
    const std::uint64_t before = std::exchange(data_read_, data_looked_at_);
    return ++next_ % slots_per_step == 0 || before / step != data_read_ / step;
  }

  /// Offers `take` the next frame, if that lies in its slot, `is_next` for its number, and leaves nothing to `publish`.
  template <class IsNext, class Take>
  [[gnu::always_inline]] bool take_from_slot(IsNext is_next, Take take) noexcept {
    const std::uint32_t number = next_;
    Slot* const slots = ring_.slots.data();
    const Slot& slot = slots[number % slot_count];
    if (slot.sequence.load(std::memory_order_acquire) != number + 1) return false;  // As in `peek`.
    hint_acquire(&slot.sequence);
    const std::uint32_t size = slot.size.load(std::memory_order_relaxed);
    if (size > Slot::inline_size || (number + 1) % slots_per_step == 0 || !is_next(number) ||
        !take(Bytes{slot.bytes.data(), size})) [[unlikely]]
      return false;
    claim_line(slot.bytes.data());
    prefetch_to_write(&slots[(number + lookahead) % slot_count]);
    next_ = number + 1;
    return true;
  }

  /// Only for a reader that is well behind: otherwise it would take a line that the writer is about to need.
  void prefetch() const noexcept { prefetch_to_write(&ring_.slots[(next_ + lookahead) % slot_count]); }

  /// After a successful `peek`, in a stream: see `claim_line`.
  void claim_slot() const noexcept { claim_line(ring_.slots[next_ % slot_count].bytes.data()); }

  /// Gives the frames that were taken back to the writer.
  void publish() noexcept {
    // Release: this end's reads come before the writer's reuse.
    ring_.data_read.store(data_read_, std::memory_order_release);
    ring_.slots_read.store(next_, std::memory_order_release);
  }

 private:
  static constexpr std::uint32_t slots_per_step = 128;

  Ring& ring_;
  std::uint32_t next_ = 0;
  std::uint64_t data_read_ = 0;
  std::uint64_t data_looked_at_ = 0;
};

}  // namespace weft::detail::shm
