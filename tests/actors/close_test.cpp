// Ending a connection gracefully, from either side, and cutting it when that takes too long.
#include "support/freeze.hpp"
#include "support/traffic.hpp"

namespace weft::test {
namespace {

class Closing : public Pair {
 protected:
  /// Runs `check(closer, other)` on a fresh connection with each side as the one that closes.
  void from_each_side(const std::function<void(Side&, Side&)>& check) {
    {
      SCOPED_TRACE("the connecting side closes");
      check(*a, *b);
    }
    connect({});
    SCOPED_TRACE("the accepting side closes");
    check(*b, *a);
  }

  static void expect_refusals(Side& side, Side& other) {
    const Region local = side.memory(Memory::allocated, 8);
    const Region target = other.memory(Memory::allocated, 8);
    const RemoteRegion remote = side.import(target);
    EXPECT_TRUE(fails(side.peer.send(Tag{1}, local), Errc::closed));
    EXPECT_TRUE(fails(side.peer.send_sync(Tag{1}, local), Errc::closed));
    EXPECT_TRUE(fails(side.peer.send_active(1, local), Errc::closed));
    EXPECT_TRUE(fails(side.peer.put(local, remote), Errc::closed));
    EXPECT_TRUE(fails(side.peer.read(local, remote), Errc::closed));
    EXPECT_TRUE(fails(side.peer.fetch_add(remote, 1), Errc::closed));
  }
};

/// A put with a signal, a read and a large message, from one side to the other and all unfinished.
class InFlight {
 public:
  InFlight(Side& from, Side& to, Memory kind)
      : source_(from.filled(kind, large_size, 1)),
        copy_(from.memory(kind, large_size)),
        written_(to.memory(kind, large_size)),
        readable_(to.filled(kind, large_size, 2)),
        received_(to.memory(kind, large_size)),
        counter_(to.memory(kind, 8)),
        receive_(to.worker.receive(Tag{1}, received_)) {
    operations_.push_back(from.peer.put(source_, from.import(written_), Signal::add(from.import(counter_))));
    operations_.push_back(from.peer.read(copy_, from.import(readable_)));
    operations_.push_back(from.peer.send(Tag{1}, source_));
    catch_up(from.worker);
  }

  void expect_finished() {
    EXPECT_TRUE(all_succeed(operations_));
    EXPECT_TRUE(succeeds(receive_));
    EXPECT_EQ(load_word(counter_.bytes()), 1U);
    EXPECT_TRUE(holds(written_.bytes(), 1));
    EXPECT_TRUE(holds(copy_.bytes(), 2));
    EXPECT_TRUE(holds(received_.bytes(), 1));
  }

 private:
  Region source_, copy_, written_, readable_, received_, counter_;
  Future<Message> receive_;
  std::vector<Future<void>> operations_;
};

TEST_P(Closing, EndsTheConnectionForBothSidesAndRefusesNewOperations) {
  from_each_side([&](Side& closer, Side& other) {
    auto seen_by_closer = closer.peer.closed();
    auto seen_by_other = other.peer.closed();
    settle();
    EXPECT_FALSE(seen_by_closer.ready() || seen_by_other.ready());

    auto close = closer.peer.close();
    expect_refusals(closer, other);
    EXPECT_TRUE(succeeds(close));
    EXPECT_TRUE(succeeds(seen_by_closer));
    EXPECT_TRUE(succeeds(seen_by_other));
    expect_refusals(other, closer);
  });
}

TEST_P(Closing, MayBeRepeatedOrDoneByBothSidesAtOnce) {
  EXPECT_TRUE(succeeds(when_all(a->peer.close(), b->peer.close(), a->peer.close())));
  EXPECT_TRUE(succeeds(a->peer.close()));
  EXPECT_TRUE(succeeds(b->peer.closed()));
}

TEST_P(Closing, LetsOperationsInFlightFinishOnBothSides) {
  for (const Memory kind : all_memory) {
    connect({});
    from_each_side([&](Side& closer, Side& other) {
      InFlight theirs{other, closer, kind};
      InFlight ours{closer, other, kind};
      EXPECT_TRUE(succeeds(closer.peer.close()));
      EXPECT_TRUE(succeeds(other.peer.closed()));
      ours.expect_finished();
      theirs.expect_finished();
    });
  }
}

TEST_P(Closing, WaitsForALargeMessageToBeReceived) {
  Sends sends;
  sends.add(a->peer, Tag{1}, large_size, 1);
  auto close = a->peer.close();
  EXPECT_FALSE(close.wait_for(20ms));
  EXPECT_TRUE(receives(b->worker, Tag{1}, large_size, 1));
  EXPECT_TRUE(sends.finish());
  EXPECT_TRUE(succeeds(close));
}

TEST_P(Closing, LeavesMessagesThatHadArrivedToBeReceived) {
  from_each_side([&](Side& closer, Side& other) {
    Sends sends;
    for (std::size_t i = 0; i < 3; ++i) {
      sends.add(closer.peer, Tag{1}, small_size, i);
      sends.add(other.peer, Tag{1}, small_size, i);
    }
    EXPECT_TRUE(sends.finish());
    must(closer.peer.close());
    must(other.peer.closed());

    for (const Side* side : {&closer, &other}) {
      const Match from_peer = Match{Tag{1}}.from(side->peer);
      EXPECT_TRUE(receives(side->worker, from_peer, small_size, 0));
      EXPECT_TRUE(receives(side->worker, Match::any(), small_size, 1));
      EXPECT_TRUE(receives(side->worker, from_peer, small_size, 2));
      EXPECT_TRUE(fails(side->worker.receive(from_peer), Errc::closed));
    }
  });
}

TEST_P(Closing, LetsThePeersEagerSendsLeaveFirst) {
  // Far more than a socket or a ring holds, and all within the credit.
  constexpr std::size_t count = 512;
  const std::size_t size = lane() == "verbs" ? verbs_eager_limit : 32 * KiB;
  connect({{"eager_credit", std::to_string(2 * count * size)}, {"rendezvous_threshold", "inf"}});
  Sends sends;
  Future<void> close;
  {
    const Freeze freeze{b->worker};
    for (std::size_t i = 0; i < count; ++i) sends.add(a->peer, Tag{1}, size, i);
    catch_up(a->worker);
    close = b->peer.close();
  }
  EXPECT_TRUE(sends.finish());
  EXPECT_TRUE(succeeds(close));
  for (std::size_t i = 0; i < count; ++i) ASSERT_TRUE(receives(b->worker, Tag{1}, size, i)) << i;
}

TEST_P(Closing, FailsReceivesThatOnlyThatPeerCouldMatch) {
  from_each_side([&](Side& closer, Side& other) {
    auto at_closer = closer.peer.receive(Tag{1}, {});
    auto at_other = other.worker.claim(Match::any().from(other.peer));
    must(closer.peer.close());
    EXPECT_TRUE(fails(at_closer, Errc::closed));
    EXPECT_TRUE(fails(at_other, Errc::closed));
  });
}

TEST_P(Closing, HappensWhenTheConnectingSideDropsItsLastHandleAndNoSooner) {
  auto ended = b->peer.closed();
  Endpoint copy = std::exchange(a->peer, {});
  EXPECT_TRUE(delivers(copy, b->worker));
  EXPECT_FALSE(ended.ready());
  copy = {};
  EXPECT_TRUE(succeeds(ended));
}

TEST_P(Closing, ByDroppingTheHandleLetsOperationsInFlightFinish) {
  InFlight ours{*a, *b, Memory::heap};
  a->peer = {};
  EXPECT_TRUE(succeeds(b->peer.closed()));
  ours.expect_finished();
}

TEST_P(Closing, CutsTheConnectionWhenCancelledOrTimedOut) {
  for (const Errc reason : {Errc::cancelled, Errc::timed_out}) {
    connect({{"close_timeout", reason == Errc::timed_out ? "20ms" : "1h"}}, {});
    Sends sends;
    {
      const Freeze freeze{b->worker};
      Future<void>& send = sends.add(a->peer, Tag{1}, large_size, 1);
      auto close = a->peer.close();
      if (reason == Errc::cancelled) close.cancel();
      EXPECT_TRUE(fails(close, reason));
      EXPECT_TRUE(fails(send, {Errc::closed, reason}));
    }
    EXPECT_TRUE(b->peer.closed().wait_for(patience));
    // Its payload is gone, so the message must be too.
    EXPECT_TRUE(nothing_waits(b->worker));
  }
}

TEST_P(Closing, DoesNotDisturbOtherConnections) {
  const Guest& guest = add_peer();
  must(b->peer.close());
  EXPECT_TRUE(delivers(guest.peer, b->worker));
  EXPECT_TRUE(delivers(guest.at_b, guest.worker));
}

WEFT_ON_EVERY_LINK(Closing);

using LeavingPeer = Pair;

TEST_P(LeavingPeer, DoesNotFailTheSendsThatItHasReceived) {
  // The second send waits for company and leaves with the flush, while `a` gets no turn in which to notice.
  const auto first = a->peer.send(Tag{1}, {});
  auto second = a->peer.send(Tag{2}, {});
  a->peer.flush();
  std::thread{[&] {
    must(b->worker.receive(Tag{2}));
    b.reset();
  }}.join();
  EXPECT_TRUE(succeeds(second));
}

WEFT_ON_LINKS(LeavingPeer, links(Mode::inline_progress));

}  // namespace
}  // namespace weft::test
