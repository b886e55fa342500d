// What only a real wire shows: unequal cards, a peer that dies, and requests that are on their way when something ends.
#include "rdma/support/two_hosts.hpp"

namespace weft::test {
namespace {

TEST_F(TwoHosts, ALesserCardTalksToAFullOne) {
  limit_cards({.has_shared_receive_queues = false,
               .has_memory_windows = false,
               .max_scatter_entries = 1,
               .max_queue_depth = 16,
               .max_reads_in_flight = 1,
               .max_inline_bytes = 0,
               .max_message_bytes = 32 * KiB});
  connect();
  EXPECT_TRUE(puts_and_reads());
  EXPECT_TRUE(echoes());
  EXPECT_EQ(peer().metrics().fallbacks, 0U);
}

TEST_F(TwoHosts, AKilledPeerFailsEveryFuture) {
  connect({{"transports", "verbs,tcp"}});
  ASSERT_TRUE(puts_and_reads());
  expect_kill_to_fail_everything();
}

TEST_F(TwoHostsInRig, WritesOnTheWireDoNotLandAfterARevoke) {
  connect();
  Future<void> put;
  ASSERT_NO_FATAL_FAILURE(start_and_choke(Verb::put, 1, put));
  ASSERT_FALSE(is_complete(Verb::put));
  order("revoke");
  // The card sends again what the choke held back, without this worker.
  mend(Fault::choked, End::near, 1);

  EXPECT_TRUE(fails(put, Errc::revoked));
  EXPECT_TRUE(all_rails_come_up());
  EXPECT_TRUE(echoes());
  EXPECT_EQ(order("untouched"), "yes");
  EXPECT_EQ(order("word"), "0") << "a put that failed has raised its signal";
}

TEST_F(TwoHostsInRig, ACancelledPutFreesItsBufferButAFlushWaitsUntilNothingCanLand) {
  connect({{"path_timeout", "10s"}});
  ASSERT_TRUE(puts_and_reads());
  for (int rail = 0; rail < rig_rails; ++rail) begin(Fault::deaf, End::near, rail);
  Future<void> put = peer().put(local.slice(0, 64 * KiB), far_memory.slice(0, 64 * KiB));
  near->worker.progress();
  put.cancel();
  EXPECT_TRUE(fails(put, Errc::cancelled));

  Future<void> flush = peer().flush();
  EXPECT_FALSE(flush.wait_for(50ms)) << "the far end cannot have said that its queue pair is shut";
  mend_all_faults();
  EXPECT_TRUE(succeeds(flush));
  EXPECT_TRUE(puts_and_reads());
}

TEST_F(TwoHostsInRig, ACardsAtomicThatLosesItsAnswerIsInDoubtAndNotRepeated) {
  connect({{"transports", "verbs,tcp"}, {"rdma_atomics", "card"}, {"path_timeout", "2s"}});
  EXPECT_EQ(must(peer().fetch_add(far_word, 1)), 0U);
  for (int rail = 0; rail < rig_rails; ++rail) begin(Fault::deaf, End::near, rail);
  EXPECT_TRUE(fails(peer().fetch_add(far_word, 10), Errc::outcome_unknown));
  mend_all_faults();
  ASSERT_TRUE(all_rails_come_up());
  EXPECT_EQ(must(peer().fetch_add(far_word, 100)), 11U);
  EXPECT_EQ(order("word"), "111");
}

}  // namespace
}  // namespace weft::test
