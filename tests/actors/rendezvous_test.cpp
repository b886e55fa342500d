// Eager and rendezvous messages: which is used when, and what an unmatched one costs.
#include "support/freeze.hpp"
#include "support/traffic.hpp"

namespace weft::test {
namespace {

class Rendezvous : public Pair {
 protected:
  /// Sends one message, and says whether the sender's metrics count it as eager.
  bool goes_eagerly(std::size_t size) {
    const Metrics before = a->peer.metrics();
    Sends sends;
    sends.add(a->peer, Tag{1}, size, size);
    EXPECT_TRUE(receives(b->worker, Tag{1}, size, size));
    EXPECT_TRUE(sends.finish());
    const Metrics after = a->peer.metrics();
    const std::uint64_t eager = used(after, "eager").operations - used(before, "eager").operations;
    const std::uint64_t rendezvous = used(after, "rendezvous").operations - used(before, "rendezvous").operations;
    EXPECT_EQ(eager + rendezvous, 1U) << describe(after);
    return eager == 1;
  }
};

TEST_P(Rendezvous, IsForLargeMessagesOnly) {
  EXPECT_TRUE(goes_eagerly(small_size));
  EXPECT_FALSE(goes_eagerly(large_size));
}

TEST_P(Rendezvous, StartsExactlyAtTheThresholdThatIsSet) {
  connect({{"rendezvous_threshold", "1024"}});
  EXPECT_TRUE(goes_eagerly(1023));
  EXPECT_FALSE(goes_eagerly(1024));

  connect({{"rendezvous_threshold", "0"}});
  EXPECT_FALSE(goes_eagerly(1));
  EXPECT_FALSE(goes_eagerly(0));
}

TEST_P(Rendezvous, WithoutAThresholdStillTakesWhatFitsNoFrame) {
  connect({{"rendezvous_threshold", "inf"}});
  EXPECT_TRUE(goes_eagerly(lane() == "verbs" ? verbs_eager_limit : 60 * KiB));
  EXPECT_FALSE(goes_eagerly(large_size));
}

TEST_P(Rendezvous, IsNotNeededForASmallSendToComplete) {
  const Bytes payload = pattern(small_size, 1);
  {
    const Freeze freeze{b->worker};
    EXPECT_TRUE(succeeds(a->peer.send(Tag{1}, payload)));
  }
  settle();
  EXPECT_EQ(b->worker.metrics().unexpected_bytes, small_size);
  EXPECT_TRUE(receives(b->worker, Tag{1}, small_size, 1));
}

TEST_P(Rendezvous, CostsTheReceiverOnlyAHeaderUntilItsMatch) {
  Sends sends;
  Future<void>& send = sends.add(a->peer, Tag{1}, large_size, 1);
  settle();
  EXPECT_FALSE(send.ready());
  EXPECT_EQ(b->worker.metrics().unexpected_messages, 1U);
  EXPECT_EQ(b->worker.metrics().unexpected_bytes, 0U);
  EXPECT_EQ(paths_used(a->peer.metrics()) + paths_used(b->peer.metrics()), 0U);

  EXPECT_TRUE(receives(b->worker, Tag{1}, large_size, 1));
  EXPECT_TRUE(sends.finish());
  EXPECT_EQ(b->worker.metrics().unexpected_messages, 0U);
}

TEST_P(Rendezvous, OrNotASynchronousSendCompletesOnlyAfterItsMatch) {
  for (const std::size_t size : {std::size_t{0}, small_size, 32 * KiB, large_size}) {
    const Bytes payload = pattern(size, 1);
    auto send = a->peer.send_sync(Tag{1}, payload);
    settle();
    EXPECT_FALSE(nothing_waits(b->worker, Tag{1}));
    settle();
    EXPECT_FALSE(send.ready()) << size;

    EXPECT_TRUE(receives(b->worker, Tag{1}, size, 1));
    EXPECT_TRUE(succeeds(send));
  }
}

TEST_P(Rendezvous, NeedsNoBounceBufferWhereTheLaneReachesTheMemory) {
  const Region source = a->filled(Memory::allocated, long_size, 1);
  const Region target = b->memory(Memory::allocated, long_size);
  must(when_all(a->peer.send(Tag{1}, source), b->worker.receive(Tag{1}, target)));
  EXPECT_TRUE(holds(target.bytes(), 1));
  for (const Metrics& metrics : {a->peer.metrics(), b->peer.metrics()}) {
    EXPECT_EQ(used(metrics, "rendezvous").bytes, long_size);
    EXPECT_EQ(used(metrics, "rendezvous fragments").bytes, 0U) << describe(metrics);
    EXPECT_EQ(used(metrics, "rendezvous", frames_route(lane())).bytes, 0U) << describe(metrics);
    EXPECT_EQ(metrics.rdma.bytes_copied, 0U);
  }
}

TEST_P(Rendezvous, LandsWhereNoTagOrWildcardCanMatchIt) {
  connect({{"rendezvous_protocol", "direct"}});
  constexpr std::size_t count = 8;
  constexpr std::size_t size = 256 * KiB;
  Sends sends;
  for (std::size_t i = 0; i < count; ++i) sends.add(a->peer, Tag{i}, size, i);
  settle();

  // All are in flight at once, in the reverse order, with a receive open that takes anything.
  std::array<Future<OwnedMessage>, count> messages;
  for (std::size_t i = count; i-- > 0;) messages[i] = b->worker.receive(Tag{i});
  auto wildcard = b->worker.receive(Match::any());
  for (std::size_t i = 0; i < count; ++i) EXPECT_TRUE(holds(must(messages[i]).bytes, i));
  EXPECT_TRUE(sends.finish());
  settle();
  EXPECT_FALSE(wildcard.ready());

  a->peer.send(Tag{99}, {});
  EXPECT_EQ(must(wildcard).tag.value, 99U);
}

TEST_P(Rendezvous, UsesEachLandingPlaceOnce) {
  connect({{"rendezvous_protocol", "direct"}, {"rendezvous_threshold", "1"}});
  std::vector<Bytes> buffers(20, Bytes(small_size));
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const Bytes payload = pattern(small_size, i);
    must(when_all(a->peer.send(Tag{1}, payload), b->worker.receive(Tag{1}, buffers[i])));
  }
  for (std::size_t i = 0; i < buffers.size(); ++i) EXPECT_TRUE(holds(buffers[i], i));
}

WEFT_ON_EVERY_LINK(Rendezvous);

}  // namespace
}  // namespace weft::test
