// What every `BulkLane` promises, on each of its routes and paths: a chunk moves exactly its bytes or is refused, and
// completes exactly once. `RecordingSink` checks the latter for every case.
#include "conformance/lane_pair.hpp"

namespace weft::test {
namespace {

using detail::ChunkStatus;
using detail::Extent;
using detail::Refusal;

class Chunks : public LanePair {
 protected:
  static constexpr std::size_t size = 64 * KiB;

  /// The two sides of a transfer. The source holds a pattern, and the destination zeros.
  struct Memories {
    LaneBuffer& local;
    LaneBuffer& remote;
    LaneBuffer& destination;
  };
  Memories prepare(const ChunkWay& way, Access remote_access = Access::read_write) {
    LaneBuffer& local = buffer(*a, way.local, size);
    LaneBuffer& remote = buffer(*b, way.remote, size, remote_access);
    (way.is_write() ? local : remote).assign(pattern(size, 1));
    return {local, remote, way.is_write() ? remote : local};
  }
  /// What the destination holds after exactly these extents have moved.
  static Bytes image_of(const std::vector<Extent>& extents) {
    Bytes image(size);
    for (const auto& [offset, length] : extents) fill(std::span{image}.subspan(offset, length), 1, offset);
    return image;
  }
  void expect_refusal(const TestChunk& chunk, Refusal refusal) {
    EXPECT_EQ(outcome(chunk), ChunkStatus::refused);
    EXPECT_EQ(chunk.refusal, refusal);
  }
};
WEFT_ON_EVERY_TRANSPORT(Chunks);

TEST_P(Chunks, MoveTheirSegmentsAndNothingElse) {
  for_each_way([&](const ChunkWay& way) {
    std::vector<Extent> extents{{size - 1, 1}, {3, 5}, {4099, 20'001}, {64, 64}};
    extents.resize(std::min(extents.size(), limits().max_segments));
    const auto [local, remote, destination] = prepare(way);
    EXPECT_EQ(outcome(a->post(way, local, remote.key(), extents)), ChunkStatus::done);
    EXPECT_TRUE(destination.contents() == image_of(extents));
  });
}

TEST_P(Chunks, MayHaveAsManySegmentsAndBytesAsTheLimitsSay) {
  for_each_way([&](const ChunkWay& way) {
    std::vector<Extent> extents;
    for (std::size_t index = 0; index < std::min<std::size_t>(limits().max_segments, 2048); ++index)
      extents.push_back({index * 32, 1 + index % 31});
    const auto [local, remote, destination] = prepare(way);
    EXPECT_EQ(outcome(a->post(way, local, remote.key(), extents)), ChunkStatus::done);
    EXPECT_TRUE(destination.contents() == image_of(extents));

    const std::size_t most = std::min<std::uint64_t>(limits().max_chunk, MiB);
    const LaneBuffer& here = buffer(*a, way.local, most);
    const LaneBuffer& there = buffer(*b, way.remote, most);
    (way.is_write() ? here : there).assign(pattern(most, 2));
    EXPECT_EQ(outcome(a->post(way, here, there.key(), {{0, most}})), ChunkStatus::done);
    EXPECT_TRUE(holds((way.is_write() ? there : here).contents(), 2));
  });
}

TEST_P(Chunks, EachCompleteOnceWhenTheSinkKeepsAPathFullFromInsideThePoller) {
  for_each_way([&](const ChunkWay& way) {
    constexpr std::size_t each = KiB;
    const Memories memory = prepare(way);
    std::vector<const TestChunk*> posted;
    const auto fill_path = [&] {
      a->lane->cork(true);
      while (posted.size() < size / each && a->sink.chunks_in_flight < limits().path_depth)
        posted.push_back(&a->post(way, memory.local, memory.remote.key(), {{posted.size() * each, each}}));
      a->lane->cork(false);
    };
    a->sink.then = fill_path;
    fill_path();
    EXPECT_TRUE(drive_until([&] { return a->sink.chunks_in_flight == 0; }));
    a->sink.then = nullptr;
    EXPECT_EQ(posted.size(), size / each);
    for (const TestChunk* chunk : posted) EXPECT_EQ(chunk->status, ChunkStatus::done);
    EXPECT_TRUE(holds(memory.destination.contents(), 1));
  });
}

TEST_P(Chunks, AreRefusedForAKeyThatNeverWasOrHasBeenRevoked) {
  for_each_way([&](const ChunkWay& way) {
    const auto [local, remote, destination] = prepare(way);
    detail::Handle later_life = remote.key();
    later_life.generation += 2;
    for (const detail::Handle& key : {detail::Handle{}, detail::Handle{UINT32_MAX, 1, 0}, later_life})
      expect_refusal(a->post(way, local, key, {{0, 8}}), Refusal::gone);

    // The grant is used first, so that whatever the lane remembers of a key is out of date.
    Grant grant = remote.region.grant();
    const detail::Handle key = detail::decode_key(grant.key()).handle;
    EXPECT_EQ(outcome(a->post(way, local, key, {{0, 8}})), ChunkStatus::done);
    Future<void> revoked = grant.revoke();
    ASSERT_TRUE(succeeds(revoked));
    const TestChunk* late = &a->post(way, local, key, {{8, 8}});
    // A card answers a stale key by breaking the queue pair. The refusal then comes when the chunk is posted again.
    if (outcome(*late) == ChunkStatus::path_lost) {
      await_path(way);
      late = &a->post(way, local, key, {{8, 8}});
    }
    expect_refusal(*late, Refusal::gone);
    EXPECT_TRUE(destination.contents() == image_of({{0, 8}}));
  });
}

TEST_P(Chunks, AreRefusedInADirectionThatTheKeyDoesNotAllow) {
  for_each_way([&](const ChunkWay& way) {
    const auto [local, remote, destination] = prepare(way, way.is_write() ? Access::read : Access::write);
    expect_refusal(a->post(way, local, remote.key(), {{0, 8}}), Refusal::denied);
    EXPECT_TRUE(untouched(destination.contents()));
  });
}

TEST_P(Chunks, AreRefusedOutsideTheKeysRangeAndTheLaneGoesOn) {
  for_each_way([&](const ChunkWay& way) {
    const auto [local, remote, destination] = prepare(way);
    // The grant ends inside its region, so a byte too many would land where the test can see it.
    const Grant grant = remote.region.grant(0, size / 2, Access::read_write);
    const detail::Handle key = detail::decode_key(grant.key()).handle;
    for (const Extent& extent : {Extent{size / 2 - 7, 8}, Extent{size / 2, 1}, Extent{UINT64_MAX - 3, 8}})
      expect_refusal(a->post(way, local, key, {extent}), Refusal::out_of_bounds);
    EXPECT_EQ(outcome(a->post(way, local, key, {{size / 2 - 8, 8}})), ChunkStatus::done);
    EXPECT_TRUE(destination.contents() == image_of({{size / 2 - 8, 8}}));
  });
}

TEST_P(Chunks, ThatAreAbandonedCompleteAndLetGoOfTheirLocalBytes) {
  for_each_way([&](const ChunkWay& way) {
    for (const unsigned head_start : {0U, 1U, 2U, 4U}) {
      SCOPED_TRACE(head_start);
      const auto [local, remote, destination] = prepare(way);
      TestChunk& chunk = a->post(way, local, remote.key(), {{0, size}});
      unsigned turns = 0;
      ASSERT_TRUE(drive_until([&] { return turns++ == head_start; }));
      if (chunk.status) continue;
      if (!a->lane->abandon(chunk)) {
        ASSERT_TRUE(drive_until([&chunk] { return chunk.is_released || chunk.status; }));
      }
      // From here on the local bytes and the segments are the caller's again.
      local.assign(pattern(size, 3));
      chunk.segments.front() = {};
      EXPECT_THAT(outcome(chunk), ::testing::AnyOf(ChunkStatus::done, ChunkStatus::dropped));
      EXPECT_TRUE(holds(local.contents(), 3));
    }
    const auto [local, remote, destination] = prepare(way);
    EXPECT_EQ(outcome(a->post(way, local, remote.key(), {{0, size}})), ChunkStatus::done);
    EXPECT_TRUE(holds(destination.contents(), 1));
  });
}

}  // namespace
}  // namespace weft::test
