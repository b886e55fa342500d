// What a sender can make a receiver hold: payload up to its credit, headers up to a limit, and then it waits.
#include "support/freeze.hpp"
#include "support/traffic.hpp"

namespace weft::test {
namespace {

class FlowControl : public Pair {
 protected:
  static constexpr std::size_t size = KiB;

  /// Returns the last send.
  Future<void>& flood(Sends& sends, std::size_t count) const {
    for (std::size_t i = 0; i + 1 < count; ++i) sends.add(a->peer, Tag{1}, size, i);
    return sends.add(a->peer, Tag{1}, size, count - 1);
  }
  void expect_all_in_order(Sends& sends, std::size_t count) const {
    for (std::size_t i = 0; i < count; ++i) ASSERT_TRUE(receives(b->worker, Tag{1}, size, i)) << "message " << i;
    EXPECT_TRUE(sends.finish());
    EXPECT_EQ(b->peer.metrics().unexpected_messages, 0U);
    EXPECT_EQ(b->peer.metrics().unexpected_bytes, 0U);
  }
};

TEST_P(FlowControl, SendsOnlyHeadersPastTheReceiversCredit) {
  for (const std::size_t credit : {std::size_t{0}, 32 * KiB}) {
    connect({}, {{"eager_credit", std::to_string(credit)}});
    Sends sends;
    const Future<void>& last = flood(sends, 200);
    must(a->peer.flush());
    const Metrics held = b->peer.metrics();
    EXPECT_EQ(held.unexpected_messages, 200U);
    EXPECT_LE(held.unexpected_bytes, credit);
    EXPECT_GE(held.unexpected_bytes, credit / 2);
    EXPECT_FALSE(last.ready());

    EXPECT_TRUE(delivers(a->peer, b->worker));
    expect_all_in_order(sends, 200);
  }
}

TEST_P(FlowControl, GivesCreditBackAsMessagesAreReceivedOrDiscarded) {
  connect({}, {{"eager_credit", std::to_string(32 * KiB)}});
  constexpr std::size_t count = 300;
  const Bytes payload = pattern(size, 1);
  for (std::size_t i = 0; i < count; ++i) {
    auto send = a->peer.send(Tag{1}, payload);
    settle();
    if (i % 3 == 0) {
      ASSERT_TRUE(receives(b->worker, Tag{1}, size, 1));
    } else if (i % 3 == 1) {
      ASSERT_TRUE(fails(b->worker.receive(Tag{1}, {}), Errc::truncated));
    } else {
      must(b->worker.claim(Tag{1}));
    }
    ASSERT_TRUE(send.wait_for(patience));
  }
  EXPECT_EQ(used(a->peer.metrics(), "eager").operations, count) << describe(a->peer.metrics());
}

TEST_P(FlowControl, MakesOnlyThatSenderWaitPastTheLimitOfHeaders) {
  constexpr std::size_t limit = 16;
  connect({}, {{"max_unexpected", std::to_string(limit)}});
  const Guest& guest = add_peer();
  Sends sends;
  const Future<void>& last = flood(sends, 10 * limit);
  ASSERT_TRUE(eventually([&] { return b->peer.metrics().unexpected_messages >= limit; }));

  EXPECT_TRUE(delivers(guest.peer, b->worker));
  // The answers to these are control frames from the waiting sender.
  const Region word = a->memory(Memory::heap, 8);
  EXPECT_TRUE(succeeds(b->peer.fetch_add(b->import(word), 1)));
  EXPECT_TRUE(delivers(b->peer, a->worker));

  EXPECT_EQ(b->peer.metrics().unexpected_messages, limit);
  EXPECT_FALSE(last.ready());
  expect_all_in_order(sends, 10 * limit);
}

TEST_P(FlowControl, LetsAWaitingSendBeCancelled) {
  connect({}, {{"max_unexpected", "16"}});
  Sends sends;
  Future<void>& last = flood(sends, 41);
  last.cancel();
  EXPECT_TRUE(fails(last, Errc::cancelled));
  expect_all_in_order(sends, 40);
  settle();
  EXPECT_TRUE(nothing_waits(b->worker));
}

TEST_P(FlowControl, DropsNothingWhileTheReceiverIsNotRunning) {
  // More than a ring or a socket's buffers hold.
  constexpr std::size_t count = 12'000;
  connect({}, {{"eager_credit", std::to_string(GiB)}});
  Sends sends;
  {
    const Freeze freeze{b->worker};
    flood(sends, count);
    catch_up(a->worker);
  }
  expect_all_in_order(sends, count);
}

TEST_P(FlowControl, DoesNotDeadlockWhenBothSidesFlood) {
  constexpr std::size_t count = 300;
  connect({{"eager_credit", "4096"}, {"max_unexpected", "16"}});
  Sends there;
  Sends back;
  flood(there, count);
  for (std::size_t i = 0; i < count; ++i) back.add(b->peer, Tag{1}, size, i);
  for (std::size_t i = 0; i < count; ++i) ASSERT_TRUE(receives(a->worker, Tag{1}, size, i));
  EXPECT_TRUE(back.finish());
  expect_all_in_order(there, count);
}

WEFT_ON_EVERY_LINK(FlowControl);

}  // namespace
}  // namespace weft::test
