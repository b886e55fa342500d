// A transfer, as the striper and the packer move it.
#include "protocols/fixture.hpp"

namespace weft::detail {
namespace {

class Transferring : public ProtocolTest, Transfer::Owner {
 protected:
  void start(Direction direction, std::size_t size) {
    segment = {local.data(), 0, size};
    transfer.start(router, *this, {direction, their_key, {&segment, 1}, size}, Protocol::put);
  }
  /// As each owner of a transfer does when the connection ends.
  void lose_peer_and_abort() {
    lose_peer();
    transfer.abort();
  }

  Segment segment{};
  Transfer transfer;
  int notices = 0;

 private:
  void on_transfer(Transfer& /*transfer*/) override { ++notices; }
};

using Striping = Transferring;

TEST_F(Striping, KeepsEachPathAsBusyAsItsDepthAllows) {
  start(Direction::write, 3 * chunk_size);
  ASSERT_EQ(lane.chunks.size(), 2U);
  EXPECT_NE(lane.chunks[0]->path, lane.chunks[1]->path);
  complete_chunk();
  complete_chunk();
  EXPECT_EQ(lane.chunks.at(0)->range.skip, 2 * chunk_size);
  EXPECT_EQ(notices, 0);
  complete_chunk();
  EXPECT_EQ(notices, 1);
  EXPECT_TRUE(transfer.is_settled());
  EXPECT_EQ(transfer.metrics_row().bytes, 3 * chunk_size);
}

TEST_F(Striping, PostsAChunkAgainWhenAPathIsUp) {
  start(Direction::write, chunk_size);
  lane.set_path_up(0, false);
  lane.set_path_up(1, false);
  complete_chunk(ChunkStatus::path_lost);
  EXPECT_TRUE(lane.chunks.empty());
  lane.set_path_up(1, true);
  router.striper(0).on_change();
  EXPECT_EQ(lane.chunks.at(0)->path, 1U);
  complete_chunk();
  EXPECT_EQ(transfer.outcome(), Transfer::Outcome::success);
}

TEST_F(Striping, AbandonsTheOtherChunksAfterARefusal) {
  start(Direction::write, 3 * chunk_size);
  complete_chunk(ChunkStatus::refused, Refusal::denied);
  EXPECT_EQ(transfer.refusal(), Refusal::denied);
  ASSERT_EQ(lane.chunks.size(), 1U);
  EXPECT_TRUE(lane.chunks[0]->is_abandoned);
}

TEST_F(Striping, FallsBackToFramesIfTheRouteIsUnusable) {
  start(Direction::read, chunk_size);
  complete_chunk(ChunkStatus::unusable);
  EXPECT_EQ(lane.take<Packed>(FrameKind::packed_read).key, their_key);
  transfer.abort();
}

TEST_F(Striping, FailsIfTheFallbackIsForbidden) {
  config.allow_fallback = false;
  start(Direction::read, chunk_size);
  complete_chunk(ChunkStatus::unusable);
  EXPECT_EQ(transfer.failure().code(), Errc::fallback_forbidden);
}

TEST_F(Striping, AbortedWhileWaitingForAPathSettlesAtOnce) {
  lane.set_path_up(0, false);
  lane.set_path_up(1, false);
  start(Direction::write, chunk_size);
  transfer.abort();
  EXPECT_TRUE(transfer.is_settled());
  EXPECT_FALSE(transfer.has_moved_bytes());
}

TEST_F(Striping, AbortedInFlightHoldsTheBufferAsLongAsTheLaneDoes) {
  lane.frees_abandoned = false;
  start(Direction::read, chunk_size);
  transfer.abort();
  EXPECT_TRUE(transfer.holds_buffer());
  Striper::on_released(*lane.chunks.at(0));
  EXPECT_FALSE(transfer.holds_buffer() || transfer.is_settled());
  complete_chunk(ChunkStatus::path_lost);
  EXPECT_TRUE(transfer.is_settled());
  EXPECT_EQ(transfer.outcome(), Transfer::Outcome::aborted);
}

TEST_F(Striping, PostsNothingAfterThePeerIsLost) {
  start(Direction::write, 4 * chunk_size);
  lose_peer();
  complete_chunk();
  EXPECT_EQ(lane.chunks.size(), 1U);
  transfer.abort();
}

using Packing = Transferring;

TEST_F(Packing, SendsAPutInFramesAndAsksForOneAnswer) {
  start(Direction::write, packed_size + 10);
  EXPECT_EQ(lane.take<Packed>().is_last, 0);
  const auto last = lane.take<Packed>();
  EXPECT_EQ(last.is_last, 1);
  EXPECT_EQ(lane.tail, join(PackedExtent{packed_size, 10}, filled(10, 'l')));
  EXPECT_EQ(transfer.id_if_all_sent(), last.id);
  answer({.id = last.id});
  EXPECT_TRUE(transfer.is_settled());
}

TEST_F(Packing, LandsTheAnswersOfAReadInOrder) {
  start(Direction::read, packed_size + 10);
  const std::uint64_t id = lane.take<Packed>(FrameKind::packed_read).id;
  EXPECT_EQ(router.packer().on(PackedData{.id = id}, filled(packed_size, 'a')), nullptr);
  EXPECT_EQ(router.packer().on(PackedData{.id = id}, filled(10, 'b')), nullptr);
  EXPECT_TRUE(transfer.is_settled());
  EXPECT_EQ(copy_of(Bytes{local}.first(packed_size + 11)),
            join(filled(packed_size, 'a'), filled(10, 'b'), filled(1, 'l')));
  EXPECT_STREQ(router.packer().on(PackedData{.id = id}, {}), "answered a read that was not asked for");
}

TEST_F(Packing, OnALongLinkDoublesItsReadsWithEachRoundTrip) {
  lane.set_round_trip(std::chrono::years{100});
  std::vector<Future<void>> reads(1000);
  std::ranges::generate(reads, [&] { return read(8); });
  for (const std::size_t in_flight : {64U, 128U, 384U}) {
    turn();
    ASSERT_EQ(lane.sent.size(), in_flight);
    while (!lane.sent.empty())
      router.packer().on(PackedData{.id = lane.take<Packed>(FrameKind::packed_read).id}, filled(8, 'a'));
  }
}

TEST_F(Packing, AbortedBeforeItsFirstFrameSettlesAtOnce) {
  lane.has_room = false;
  start(Direction::write, 8);
  transfer.abort();
  EXPECT_TRUE(transfer.is_settled());
  give_room();
  EXPECT_TRUE(lane.sent.empty());
}

TEST_F(Packing, AnAbortedPutWaitsForItsAnswerWithoutTheBuffer) {
  start(Direction::write, 8);
  transfer.abort();
  EXPECT_FALSE(transfer.holds_buffer() || transfer.is_settled());
  answer({.id = lane.take<Packed>().id});
  EXPECT_TRUE(transfer.is_settled());
}

TEST_F(Packing, AnAbortedReadDropsItsAnswer) {
  start(Direction::read, 8);
  transfer.abort();
  EXPECT_TRUE(transfer.is_settled());
  EXPECT_EQ(router.packer().on(PackedData{.id = lane.take<Packed>(FrameKind::packed_read).id}, filled(8, 'x')),
            nullptr);
  EXPECT_EQ(local[0], std::byte{'l'});
}

TEST_F(Packing, APutWaitsForNoAnswerOnceThePeerIsLost) {
  start(Direction::write, 8);
  lose_peer_and_abort();
  EXPECT_TRUE(transfer.is_settled());
}

}  // namespace
}  // namespace weft::detail
