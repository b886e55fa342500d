// Senders never overrun a receiver's queue, however long it leaves them waiting.
#include "rdma/support/verbs_pair.hpp"

namespace weft::test {
namespace {

class Credits : public VerbsPair {
 protected:
  /// Three peers flood `b` while it is not driven. Then it receives everything.
  void flood(bool with_shared_queue) {
    constexpr std::size_t messages = 400;
    const auto size_of = [](std::size_t i) { return i % 8 == 0 ? 2 * KiB : 8; };
    const std::optional<std::uint64_t> before = receivers_not_ready();
    if (!before) GTEST_SKIP() << "this driver does not count receiver-not-ready";
    limit_cards({.has_shared_receive_queues = with_shared_queue});
    const CardLog set_up = connect_rails({{"max_rails", "1"}}, 1);
    EXPECT_EQ(set_up.shared_receive_queues > 0, with_shared_queue && ports[0].limits.max_srq > 0);
    const std::array<const Side*, 3> senders{a.get(), &add_peer({{"max_rails", "1"}}), &add_peer({{"max_rails", "1"}})};

    take_card_log();
    Sends sends;
    for (std::size_t sender = 0; sender < senders.size(); ++sender) {
      for (std::size_t i = 0; i < messages; ++i) {
        sends.add(senders[sender]->peer, Tag{sender}, size_of(i), i);
        senders[sender]->worker.progress();
      }
    }
    for (int turn = 0; turn < 20; ++turn) {
      for (const Side* sender : senders) sender->worker.progress(1ms);
    }
    EXPECT_GT(take_card_log().bytes_sent, 0U);

    for (std::size_t sender = 0; sender < senders.size(); ++sender) {
      for (std::size_t i = 0; i < messages; ++i) ASSERT_TRUE(receives(b->worker, Tag{sender}, size_of(i), i)) << i;
    }
    EXPECT_TRUE(sends.finish());
    EXPECT_EQ(receivers_not_ready(), before);
    EXPECT_EQ(b->worker.metrics().paths_lost, 0U);
  }
};

TEST_P(Credits, AFloodNeverFindsTheSharedReceiveQueueEmpty) { flood(true); }
TEST_P(Credits, AFloodNeverFindsAQueuePairsOwnQueueEmpty) { flood(false); }

WEFT_ON_VERBS(Credits);

}  // namespace
}  // namespace weft::test
