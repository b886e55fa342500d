// A lane that moves nothing. It keeps the frames and chunks that it is given, for a test to look at and to complete.
#pragma once

#include <gtest/gtest.h>

#include <deque>

#include "actors/wire/frames.hpp"

namespace weft::detail {

using Buffer = std::vector<std::byte>;

inline Buffer filled(std::size_t size, char value) { return Buffer(size, static_cast<std::byte>(value)); }

/// The bytes of structures and buffers, one after the other.
template <class... Parts>
Buffer join(const Parts&... parts) {
  Buffer all;
  const auto add = [&]<class Part>(const Part& part) {
    if constexpr (std::is_same_v<Part, Buffer>) {
      all.insert(all.end(), part.begin(), part.end());
    } else {
      all.insert(all.end(), bytes_of(part).begin(), bytes_of(part).end());
    }
  };
  (add(parts), ...);
  return all;
}

class RecordingLane final : public Lane, public FrameChannel, public DirectAccess {
 public:
  /// A transfer of this size is one chunk, and one of twice the size is a chunk on each of the two paths.
  static constexpr std::size_t chunk_size = 4 * kib;
  /// A smaller transfer is packed, and a smaller message is eager.
  static constexpr std::size_t max_eager = kib;
  /// How much of one segment a packed frame holds.
  static constexpr std::size_t packed_size = 256;

  RecordingLane() {
    Capabilities& lane = capabilities_;
    lane.name = "test";
    lane.latency_ns = 100;
    lane.frame_route = "test frames";
    lane.immediate_route = "test mapped";
    lane.frame_cost = {100, 1, 1};
    lane.max_frame = 2 * kib;
    lane.max_eager = max_eager;
    lane.packed_frame = sizeof(Packed) + sizeof(PackedExtent) + packed_size;
    lane.has_direct_send = true;
    lane.max_segments = 16;
    lane.max_chunk = chunk_size;
    lane.path_depth = 1;
    lane.path_window = mib;
    for (const unsigned rank : {0U, 1U})
      lane.paths.push_back({.name = "path", .rail = "rail", .rank = rank, .min_chunk = chunk_size, .is_up = true});
    for (const Direction direction : {Direction::write, Direction::read})
      lane.routes.push_back({"test chunks", direction, 0, host_memory, host_memory, {2000, 0.01, 1}, 0, 2, true});
  }

  /// Takes the oldest frame, which must be of this kind, and leaves the bytes that follow its head in `tail`.
  template <class Frame>
  Frame take(FrameKind kind = Frame{}.kind) {
    Frame frame;
    Bytes bytes = sent.empty() ? Bytes{} : Bytes{sent.front()};
    if (!take_front(bytes, frame) || frame.kind != kind) throw std::logic_error{"the expected frame was not sent"};
    tail.assign(bytes.begin(), bytes.end());
    sent.pop_front();
    return frame;
  }
  void set_path_up(std::size_t path, bool is_up) { capabilities_.paths.at(path).is_up = is_up; }
  void set_round_trip(std::chrono::nanoseconds time) { capabilities_.round_trip_ns = time.count(); }

  std::deque<Buffer> sent;
  Buffer tail;
  std::deque<Chunk*> chunks;
  std::deque<Buffer> incoming;  ///< What `peek_frame` shows.
  LaneAtomic* atomic = nullptr;

  bool has_room = true;
  bool is_out_of_memory = false;
  std::uint64_t next_mark = 0;  ///< What `commit` returns.
  bool frees_abandoned = true;  ///< What `abandon` returns.
  bool has_card = false;        ///< Whether `post_atomic` takes atomics.
  bool has_peer_gone = false;
  std::byte* mapped = nullptr;  ///< If set, the memory behind every key, for immediate access.

 private:
  void start(LaneSink& /*sink*/) override {}
  void close() override {}
  bool is_peer_gone() override { return has_peer_gone; }

  std::byte* reserve(std::size_t size) override {
    if (is_out_of_memory) throw std::bad_alloc{};
    return has_room ? sent.emplace_back(size).data() : nullptr;
  }
  std::uint64_t commit(Urgency /*urgency*/) override { return next_mark; }
  bool try_send_short(ShortHead head, const std::byte* first, const std::byte* second,
                      ShortSizes sizes) noexcept override {
    if (has_room) sent.push_back(join(head, Buffer(first, first + sizes.first), Buffer(second, second + sizes.second)));
    return has_room;
  }
  Bytes peek_frame() override { return incoming.empty() ? Bytes{} : Bytes{incoming.front()}; }
  void skip_frame() override { incoming.pop_front(); }

  void post(Chunk& chunk) override { chunks.push_back(&chunk); }
  bool abandon(Chunk& chunk) override {
    chunk.is_abandoned = true;
    return frees_abandoned;
  }

  bool copy_now(Direction direction, const Handle& /*key*/, const Segment& segment) override {
    if (mapped == nullptr || segment.size >= chunk_size) return false;
    std::byte* remote = mapped + segment.offset;
    direction == Direction::write ? copy_bytes(remote, segment.local, segment.size)
                                  : copy_bytes(segment.local, remote, segment.size);
    return true;
  }
  bool atomic_now(const Handle& /*key*/, std::uint64_t offset, const AtomicRequest& request,
                  std::uint64_t& before) override {
    if (mapped != nullptr) before = request.apply(mapped + offset);
    return mapped != nullptr;
  }
  bool post_atomic(LaneAtomic& lent) override {
    if (has_card) atomic = &lent;
    return has_card;
  }
};

}  // namespace weft::detail
