// How every lane ends: by `close`, or by the loss of its peer. `RecordingSink` checks for every case that all chunks
// complete before `on_closed`, and that nothing follows that.
#include "conformance/lane_pair.hpp"

namespace weft::test {
namespace {

template <class Pair>
class Ending : public Pair {
 protected:
  /// Fills each path of each route that it can, and drives nothing, so that the chunks are all in flight.
  void post_chunks() {
    constexpr std::size_t size = 32 * KiB;
    std::map<std::uint32_t, unsigned> depths;
    this->for_each_way([&](const ChunkWay& way) {
      if (++depths[way.path] > this->limits().path_depth) return;
      const LaneBuffer& local = this->buffer(*this->a, way.local, size);
      this->a->post(way, local, this->buffer(*this->b, way.remote, size).key(), {{0, size}});
    });
  }
  void expect_closed(const LaneEnd& end, std::initializer_list<LaneEnd*> driven = {}) {
    ASSERT_TRUE(this->drive_until([&] { return end.sink.is_closed; }, driven));
    this->settle(driven);
    for (const TestChunk& chunk : end.chunks) {
      EXPECT_THAT(chunk.status,
                  ::testing::Optional(::testing::AnyOf(detail::ChunkStatus::done, detail::ChunkStatus::dropped,
                                                       detail::ChunkStatus::path_lost)));
    }
  }
};
using Close = Ending<LanePair>;
/// Only the lane that carries the frames watches the peer.
using PeerLoss = Ending<FrameLanePair>;
WEFT_ON_EVERY_TRANSPORT(Close);
WEFT_ON_EVERY_TRANSPORT(PeerLoss);

TEST_P(Close, CompletesTheChunksInFlightAtWhateverStage) {
  for (const unsigned head_start : {0U, 1U, 3U}) {
    SCOPED_TRACE(head_start);
    connect();
    post_chunks();
    unsigned turns = 0;
    ASSERT_TRUE(drive_until([&] { return turns++ == head_start; }));
    a->close();
    a->close();
    EXPECT_FALSE(a->sink.is_closed);
    expect_closed(*a);
    EXPECT_FALSE(a->sink.loss);
  }
}

TEST_P(Close, EndsThoughThePeerIsNeverDriven) {
  post_chunks();
  a->close();
  expect_closed(*a, {a.get()});
}

TEST_P(Close, MayBeCalledFromInsideACompletion) {
  a->sink.then = [&] { a->close(); };
  post_chunks();
  expect_closed(*a);
}

TEST_P(PeerLoss, ByACloseComesAfterTheFramesThatWereCommitted) {
  constexpr std::size_t count = 10;
  for (std::size_t number = 0; number < count; ++number)
    ASSERT_TRUE(b->try_send(100, number, detail::Urgency::may_wait));
  b->close();
  expect_closed(*a);
  EXPECT_THAT(a->sink.loss.code(), ::testing::AnyOf(Errc::closed, Errc::peer_lost));
  ASSERT_EQ(a->sink.frames.size(), count);
  for (std::size_t number = 0; number < count; ++number) EXPECT_TRUE(holds(a->sink.frames[number], number));
}

TEST_P(PeerLoss, WithoutAGoodbyeIsReportedAndCompletesTheChunksInFlight) {
  post_chunks();
  b->lane.reset();
  expect_closed(*a, {a.get()});
  EXPECT_THAT(a->sink.loss.code(), ::testing::AnyOf(Errc::closed, Errc::peer_lost));
}

TEST_P(PeerLoss, WakesALaneThatIsIdle) {
  settle();
  EXPECT_FALSE(a->lane->is_peer_gone());
  b->lane.reset();
  expect_closed(*a, {a.get()});
  EXPECT_TRUE(a->sink.loss);
}

TEST_P(PeerLoss, BeforeTheStartIsReportedAfterIt) {
  handshake();
  b->lane.reset();
  settle({a.get()});
  a->start();
  expect_closed(*a, {a.get()});
  EXPECT_TRUE(a->sink.loss);
}

TEST_P(PeerLoss, IsNoNewsToALaneThatTheSinkClosesBetweenTwoFrames) {
  for (std::size_t number = 0; number < 5; ++number) ASSERT_TRUE(b->try_send(100, number));
  b->close();
  a->sink.then = [&] { a->close(); };
  expect_closed(*a);
  EXPECT_EQ(a->sink.frames.size(), 1U);
  EXPECT_FALSE(a->sink.loss);
}

}  // namespace
}  // namespace weft::test
