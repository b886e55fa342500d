// What an endpoint says about itself: `explain()` and the metrics.
#include "support/traffic.hpp"

#include <gmock/gmock.h>

namespace weft::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

using Explain = Pair;

TEST_P(Explain, NamesThePeerTheLaneAndTheProtocols) {
  for (const Endpoint& peer : {a->peer, b->peer}) {
    const std::string text = peer.explain();
    EXPECT_THAT(text, HasSubstr(peer.name()));
    EXPECT_THAT(text, HasSubstr(lane()));
    for (const char* protocol : {"eager", "rendezvous", "put", "read"}) EXPECT_THAT(text, HasSubstr(protocol));
  }
}

TEST_P(Explain, ShowsOnlyTheRendezvousProtocolThatIsForced) {
  const std::array<std::string, 3> protocols{"direct", "read", "fragments"};
  for (const std::string& forced : protocols) {
    connect({{"rendezvous_protocol", forced}});
    const std::string text = a->peer.explain();
    for (const std::string& protocol : protocols) {
      EXPECT_EQ(text.find("rendezvous " + protocol) != std::string::npos, protocol == forced) << text;
    }
  }
}

TEST_P(Explain, ShowsTheThresholdThatIsSet) {
  connect({{"rendezvous_threshold", "777"}});
  EXPECT_THAT(a->peer.explain(), HasSubstr("777"));
}

TEST_P(Explain, AndTheMetricsStillAnswerAfterTheWorkerIsGone) {
  const Endpoint orphan = a->peer;
  const std::string name = orphan.name();
  a.reset();
  EXPECT_EQ(orphan.name(), name);
  EXPECT_THAT(orphan.explain(), HasSubstr(name));
  EXPECT_EQ(paths_used(orphan.metrics()), 0U);
}

WEFT_ON_EVERY_LINK(Explain);

using ExplainOnSharedMemory = Pair;

TEST_P(ExplainOnSharedMemory, SaysWhenHeapMemoryIsStagedThroughTheRing) {
  connect({{"shm_copy", "pull"}});
  EXPECT_THAT(a->peer.explain(), HasSubstr("shm pull"));
  connect({{"shm_copy", "ring"}});
  EXPECT_THAT(a->peer.explain(), HasSubstr("shm ring"));
  EXPECT_THAT(a->peer.explain(), Not(HasSubstr("shm pull")));
}

WEFT_ON_LINKS(ExplainOnSharedMemory, links("shm"));

using EndpointMetrics = Pair;

TEST_P(EndpointMetrics, CountMessagesAtTheSenderAndARendezvousAtBothEnds) {
  ASSERT_TRUE(delivers(a->peer, b->worker));
  const Metrics sender = a->peer.metrics();
  const Metrics receiver = b->peer.metrics();
  EXPECT_EQ(used(sender, "eager", lane()).operations, 1U) << describe(sender);
  EXPECT_EQ(used(sender, "eager").bytes, small_size);
  EXPECT_EQ(used(receiver, "eager").operations, 0U);
  EXPECT_EQ(used(sender, "rendezvous").bytes, large_size);
  EXPECT_EQ(used(receiver, "rendezvous").bytes, large_size);
  EXPECT_EQ(sender.messages_received, 0U);
  EXPECT_EQ(receiver.messages_received, 2U);
  EXPECT_EQ(receiver.bytes_received, small_size + large_size);
  EXPECT_EQ(sender.errors + sender.fallbacks + sender.paths_lost, 0U);
}

TEST_P(EndpointMetrics, CountAnErrorOnlyIfItsOperationHadStarted) {
  const Region source = a->memory(Memory::heap, small_size);
  const RemoteRegion released = a->import(b->memory(Memory::heap, small_size));
  EXPECT_TRUE(fails(a->peer.put(source, released.slice(1, small_size)), Errc::out_of_bounds));
  EXPECT_EQ(a->peer.metrics().errors, 0U);
  EXPECT_TRUE(fails(a->peer.put(source, released), Errc::stale_key));
  EXPECT_EQ(a->peer.metrics().errors, 1U);
}

TEST_P(EndpointMetrics, AreSummedByTheWorkerAlsoAfterAClose) {
  Guest& guest = add_peer();
  ASSERT_TRUE(delivers(b->peer, a->worker));
  ASSERT_TRUE(delivers(guest.at_b, guest.worker));
  must(guest.at_b.close());
  guest.at_b = {};
  settle();

  const Metrics sum = b->worker.metrics();
  EXPECT_EQ(used(sum, "eager").bytes, 2 * small_size);
  EXPECT_EQ(used(sum, "rendezvous").bytes, 2 * large_size);
  EXPECT_EQ(sum.paths.size(), b->peer.metrics().paths.size());
}

WEFT_ON_EVERY_LINK(EndpointMetrics);

}  // namespace
}  // namespace weft::test
