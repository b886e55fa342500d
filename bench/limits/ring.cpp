// A limit of memory that the other side cannot map: one core copies into a ring while the other copies out of it.
#include "limits/limits.hpp"

#include <algorithm>
#include <atomic>

namespace weft::bench {
namespace {

/// Both counts are of bytes, and only grow. Each is stored with release after a copy, for the other side's acquire
/// load.
class CopyRing {
 public:
  explicit CopyRing(std::size_t capacity) : ring_(capacity, stale) {}

  void produce(std::span<const std::byte> source, std::uint64_t count, Copy copy) {
    const std::size_t piece = piece_of(source.size()), capacity = ring_.bytes().size();
    for (std::uint64_t at = 0, room_until = 0; at < count * source.size(); at += piece) {
      while (at == room_until) room_until = consumed_.load(std::memory_order_acquire) + capacity;
      copy(ring_.data() + at % capacity, &source[at % source.size()], piece);
      produced_.store(at + piece, std::memory_order_release);
    }
  }

  void consume(std::span<std::byte> target, std::uint64_t count, Copy copy) {
    const std::size_t piece = piece_of(target.size()), capacity = ring_.bytes().size();
    for (std::uint64_t at = 0, full_until = 0; at < count * target.size(); at += piece) {
      while (at == full_until) full_until = produced_.load(std::memory_order_acquire);
      copy(&target[at % target.size()], ring_.data() + at % capacity, piece);
      consumed_.store(at + piece, std::memory_order_release);
    }
  }

 private:
  static std::size_t piece_of(std::size_t size) { return std::min(size, 64 * KiB); }

  HeapMemory ring_;
  alignas(2 * cache_line) std::atomic<std::uint64_t> produced_{0};
  alignas(2 * cache_line) std::atomic<std::uint64_t> consumed_{0};
};

void add_ring(const std::string& stores, Copy copy_in, Copy copy_out) {
  add_cases("ring/" + stores, powers_of_two(4 * KiB, 256 * MiB), [=](benchmark::State& state, std::size_t size) {
    const HeapMemory source{size, fresh}, target{size, stale};
    CopyRing ring{2 * MiB};
    time_stream(state, size, [&](std::uint64_t count) {
      on_two_cores([&] { ring.produce(source.bytes(), count, copy_in); },
                   [&] { ring.consume(target.bytes(), count, copy_out); });
    });
    verify_pattern(target.bytes(), fresh);
  });
}

}  // namespace

void add_ring_cases() {
  add_ring("plain", copy_plain, copy_plain);
  const Copy streaming = streaming_copy();
  if (streaming == nullptr) return;
  // Streaming into the ring pays where the cores share no cache, and out of it where the target outgrows the cache.
  add_ring("streaming_in", streaming, copy_plain);
  add_ring("streaming_out", copy_plain, streaming);
  add_ring("streaming_both", streaming, streaming);
}

}  // namespace weft::bench
