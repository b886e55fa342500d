// Cancelling a receive or a send while the two are matching.
#include "support/freeze.hpp"
#include "support/traffic.hpp"

#include <future>

namespace weft::test {
namespace {

constexpr std::array protocols{"direct", "read", "fragments"};

class CancellingAReceive : public Pair {
 protected:
  /// Whichever way the race goes, the message is received once, and before the one sent after it.
  void race(std::size_t size, Memory kind, int steps) {
    SCOPED_TRACE(::testing::Message{} << size << " bytes of " << kind << " after " << steps << " steps");
    const Region source = a->filled(kind, size, 1);
    const Region target = b->memory(kind, size);
    auto receive = b->worker.receive(Tag{1}, target);
    auto send = a->peer.send(Tag{1}, source);
    Sends later;
    later.add(a->peer, Tag{1}, 8, 2);
    advance(steps);
    receive.cancel();

    const Result<Message> result = wait(receive);
    EXPECT_TRUE(result ? holds(target.bytes(), 1) : fails(result, Errc::cancelled));
    clear(target.bytes());
    if (!result) {
      EXPECT_TRUE(receives(b->worker, Tag{1}, size, 1));
    }
    EXPECT_TRUE(receives(b->worker, Tag{1}, 8, 2));
    EXPECT_TRUE(succeeds(send));
    settle();
    EXPECT_TRUE(untouched(target.bytes()));
    EXPECT_TRUE(nothing_waits(b->worker));
  }
};

TEST_P(CancellingAReceive, LetsTheOnesAroundItMatchInOrder) {
  auto first = b->worker.receive(Tag{1});
  auto cancelled = b->worker.receive(Tag{1});
  auto last = b->worker.receive(Tag{1});
  cancelled.cancel();
  EXPECT_TRUE(fails(cancelled, Errc::cancelled));
  Sends sends;
  sends.add(a->peer, Tag{1}, small_size, 1);
  sends.add(a->peer, Tag{1}, small_size, 2);
  EXPECT_TRUE(holds(must(first).bytes, 1));
  EXPECT_TRUE(holds(must(last).bytes, 2));
}

TEST_P(CancellingAReceive, GetsAnEagerMessageOrLeavesIt) {
  for (const int steps : race_steps) race(small_size, Memory::heap, steps);
}

TEST_P(CancellingAReceive, GetsALargeMessageOrLeavesIt) {
  for (const char* protocol : protocols) {
    SCOPED_TRACE(protocol);
    connect({{"rendezvous_protocol", protocol}});
    for (const Memory kind : all_memory) {
      for (const int steps : race_steps) race(large_size, kind, steps);
    }
  }
}

TEST_P(CancellingAReceive, AfterItsMatchHandsTheMessageToAReceiveThatWaits) {
  connect({{"rendezvous_protocol", "fragments"}});
  Sends sends;
  sends.add(a->peer, Tag{1}, large_size, 1);
  settle();
  Bytes abandoned(large_size);
  Future<OwnedMessage> next;
  {
    // Fragments come only from the sender's worker, so the first receive matches but cannot finish.
    const Freeze freeze{a->worker};
    auto matched = b->worker.receive(Tag{1}, abandoned);
    next = b->worker.receive(Tag{1});
    EXPECT_TRUE(fails(matched.timeout(5ms), Errc::timed_out));
  }
  EXPECT_TRUE(holds(must(next).bytes, 1));
  EXPECT_TRUE(sends.finish());
  EXPECT_TRUE(untouched(abandoned));
}

WEFT_ON_EVERY_LINK(CancellingAReceive);

class CancellingASend : public Pair {
 protected:
  /// The receive gets the whole message, hears that it was withdrawn, or goes on to the next one.
  void race(Memory kind, int steps) {
    SCOPED_TRACE(::testing::Message{} << kind << " after " << steps << " steps");
    const Region source = a->filled(kind, large_size, 1);
    const Region target = b->memory(kind, large_size);
    auto send = a->peer.send(Tag{1}, source);
    auto receive = b->worker.receive(Tag{1}, target);
    advance(steps);
    send.cancel();
    const Result<void> sent = wait(send);
    clear(source.bytes());
    must(a->peer.send(Tag{1}, {}));

    const Result<Message> received = wait(receive);
    const bool got_payload = received && received->size != 0;
    const bool got_next = received && received->size == 0;
    EXPECT_TRUE(sent ? ::testing::AssertionResult{got_payload} : fails(sent, Errc::cancelled));
    if (got_payload) {
      EXPECT_TRUE(holds(target.bytes(), 1));
    } else if (!got_next) {
      EXPECT_TRUE(fails(received, Errc::withdrawn));
    }
    if (!got_next) {
      EXPECT_TRUE(receives(b->worker, Tag{1}, 0, 0));
    }
    EXPECT_TRUE(nothing_waits(b->worker));
  }
};

TEST_P(CancellingASend, BeforeItsMatchWithdrawsItAtTheReceiver) {
  Sends sends;
  sends.add(a->peer, Tag{1}, large_size, 1);
  Future<void>& withdrawn = sends.add(a->peer, Tag{1}, large_size, 2);
  sends.add(a->peer, Tag{1}, large_size, 3);
  settle();
  withdrawn.cancel();
  EXPECT_TRUE(fails(withdrawn, Errc::cancelled));
  settle();

  EXPECT_EQ(b->worker.metrics().unexpected_messages, 2U);
  EXPECT_TRUE(receives(b->worker, Tag{1}, large_size, 1));
  EXPECT_TRUE(receives(b->worker, Tag{1}, large_size, 3));
  EXPECT_TRUE(sends.finish());
}

TEST_P(CancellingASend, AfterItWasClaimedFailsTheReceiveAsWithdrawn) {
  Sends sends;
  Future<void>& send = sends.add(a->peer, Tag{1}, large_size, 1);
  Claim claim = must(b->worker.claim(Tag{1}));
  send.cancel();
  EXPECT_TRUE(fails(send, Errc::cancelled));
  settle();
  Bytes buffer(large_size);
  EXPECT_TRUE(fails(b->worker.receive(std::move(claim), buffer), Errc::withdrawn));
  EXPECT_TRUE(delivers(a->peer, b->worker));
}

TEST_P(CancellingASend, NeverDeliversBytesWrittenAfterItCompleted) {
  for (const char* protocol : protocols) {
    connect({{"rendezvous_protocol", protocol}});
    for (const Memory kind : all_memory) {
      SCOPED_TRACE(::testing::Message{} << protocol << ", " << kind);
      const Region source = a->filled(kind, large_size, 1);
      // Has the receiver map the source, where it can.
      must(when_all(a->peer.send(Tag{1}, source), b->worker.receive(Tag{1})));

      auto receive = b->worker.receive(Tag{1});
      catch_up(b->worker);
      {
        // The receiver wakes to an announcement that is already void.
        const Freeze freeze{b->worker};
        Future<void> send = a->peer.send(Tag{1}, source).timeout(1ms);
        // A card can read the whole message without a word from its worker.
        EXPECT_TRUE(fails(send, {Errc::timed_out, lane() == "verbs" ? Errc::outcome_unknown : Errc::timed_out}));
        clear(source.bytes());
      }
      settle();
      receive.cancel();
      EXPECT_TRUE(fails(receive, {Errc::withdrawn, Errc::cancelled}));
      EXPECT_TRUE(nothing_waits(b->worker));
    }
  }
}

TEST_P(CancellingASend, RacesCleanlyWithItsMatch) {
  for (const char* protocol : protocols) {
    SCOPED_TRACE(protocol);
    connect({{"rendezvous_protocol", protocol}});
    for (const Memory kind : all_memory) {
      for (const int steps : race_steps) race(kind, steps);
    }
  }
}

WEFT_ON_EVERY_LINK(CancellingASend);

using CancellingOnBothSides = Pair;

TEST_P(CancellingOnBothSides, KeepsTheConnectionWhenAFailedSendIsMatchedAgain) {
  connect({{"rendezvous_protocol", "fragments"}});
  Sends sends;
  Future<void>& send = sends.add(a->peer, Tag{1}, large_size, 1);
  settle();

  Bytes buffer(large_size);
  Future<Message> first;
  Future<Message> second;
  std::promise<void> matched;
  std::promise<void> send_failed;
  const std::future<void> has_matched = matched.get_future();
  const std::future<void> has_failed = send_failed.get_future();
  // All in one call, so that the receiver cannot read the withdrawal in between.
  auto frozen = b->worker.run([&] {
    first = b->worker.receive(Tag{1}, buffer);
    matched.set_value();
    has_failed.wait();
    first.cancel();
    second = b->worker.receive(Tag{1}, buffer);
  });
  has_matched.wait();
  send.cancel();
  EXPECT_TRUE(fails(send, Errc::cancelled));
  send_failed.set_value();
  must(frozen);

  EXPECT_TRUE(fails(first, Errc::cancelled));
  settle();
  second.cancel();
  EXPECT_TRUE(fails(second, {Errc::withdrawn, Errc::cancelled}));
  EXPECT_TRUE(delivers(a->peer, b->worker));
}

WEFT_ON_LINKS(CancellingOnBothSides, links(Mode::threaded));

}  // namespace
}  // namespace weft::test
