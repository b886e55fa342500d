// Waits that name no peer, while peers die or stand still.
#include "processes/party.hpp"

#include <thread>

namespace weft::test {
namespace {

constexpr auto idle_visitor = [](const Channel& parent) {
  const Visitor visitor{parent};
  parent.await_finish();
};

class UnnamedWaits : public Processes {
 protected:
  struct Waits {
    Future<OwnedMessage> receive;
    Future<Note> note;
    Future<std::uint64_t> counter;
  };
  [[nodiscard]] Waits post() const {
    Waits waits{host.worker.receive(Tag{1}), host.worker.next_note(), host.worker.wait_counter(word, 1)};
    catch_up(host.worker);
    return waits;
  }
  void expect_waiting(const Waits& waits) const {
    catch_up(host.worker);
    EXPECT_FALSE(waits.receive.ready() || waits.note.ready() || waits.counter.ready());
  }
  static void expect_told(Waits waits, const Endpoint& lost, Errc code = Errc::peer_lost) {
    EXPECT_TRUE(fails(waits.receive, code, lost.name()));
    EXPECT_TRUE(fails(waits.note, code, lost.name()));
    EXPECT_TRUE(fails(waits.counter, code, lost.name()));
  }
  static void kill(Child& child, const Endpoint& peer) {
    child.kill();
    EXPECT_TRUE(fails(peer.closed(), Errc::peer_lost));
  }
  void use(OnPeerLoss policy) {
    host.worker = Worker{host.context, WorkerOptions{.on_peer_loss = policy}};
    host.listener = host.worker.listen();
  }

  Host host{on_lane()};
  const Region word = host.context.allocate(8);
  Child first{idle_visitor};
  Child second{idle_visitor};
  Endpoint one;
  Endpoint two;
  void admit_both() {
    one = host.admit(first);
    two = host.admit(second);
  }
};

TEST_P(UnnamedWaits, FailOnceWhenTheLastPeerIsLost) {
  Waits waits = post();
  admit_both();
  kill(first, one);
  expect_waiting(waits);
  kill(second, two);
  expect_told(std::move(waits), two);
  expect_waiting(post());
}

TEST_P(UnnamedWaits, LearnOfALossFromBeforeTheirCall) {
  admit_both();
  kill(first, one);
  second.finish();
  must(two.closed());
  expect_told(post(), one);
}

TEST_P(UnnamedWaits, LearnOfALossOnceThoughAnotherClientHasComeSince) {
  one = host.admit(first);
  kill(first, one);
  two = host.admit(second);
  Waits waits = post();
  expect_waiting(waits);
  second.finish();
  expect_told(std::move(waits), one);
  expect_waiting(post());
}

TEST_P(UnnamedWaits, ForgetALossOnceTheProgramHasDialledAgain) {
  admit_both();
  must(two.close());
  kill(first, one);
  const Host other{on_lane()};
  must(must(host.worker.connect(other.listener.address())).close());
  expect_waiting(post());
}

TEST_P(UnnamedWaits, GoOnWhilePeersCloseOrAnAcceptWaits) {
  const Waits waits = post();
  one = host.admit(first);
  first.finish();
  must(one.closed());
  expect_waiting(waits);
  two = host.admit(second);
  const Future<Endpoint> next = host.listener.accept();
  catch_up(host.worker);
  kill(second, two);
  expect_waiting(waits);
}

TEST_P(UnnamedWaits, LearnOfALossOnceTheAcceptGivesUp) {
  admit_both();
  must(two.close());
  Future<Endpoint> next = host.listener.accept();
  Waits waits = post();
  kill(first, one);
  expect_waiting(waits);
  next.cancel();
  expect_told(std::move(waits), one);
  expect_waiting(post());
}

TEST_P(UnnamedWaits, LearnOfALossOnceAConnectFails) {
  admit_both();
  must(two.close());
  kill(first, one);
  EXPECT_FALSE(wait(host.worker.connect("no port")));
  expect_told(post(), one);
}

TEST_P(UnnamedWaits, FailWhenTheLastPeerLeavesAWorkerThatDoesNotListen) {
  admit_both();
  host.listener.close();
  Waits waits = post();
  first.finish();
  must(one.closed());
  expect_waiting(waits);
  second.finish();
  expect_told(std::move(waits), two, Errc::closed);
}

TEST_P(UnnamedWaits, FailWhenTheListenerClosesAfterTheLastPeerLeft) {
  admit_both();
  must(two.close());
  first.finish();
  must(one.closed());
  Waits waits = post();
  expect_waiting(waits);
  host.listener.close();
  expect_told(std::move(waits), one, Errc::closed);
}

TEST_P(UnnamedWaits, GoOnWhenThisSideCloses) {
  admit_both();
  second.finish();
  must(two.closed());
  host.listener.close();
  const Waits waits = post();
  must(one.close());
  expect_waiting(waits);
}

TEST_P(UnnamedWaits, CanBeToldOfEachLoss) {
  use(OnPeerLoss::fail_always);
  admit_both();
  kill(first, one);
  kill(second, two);
  expect_told(post(), one);
  expect_told(post(), two);
  expect_waiting(post());
}

TEST_P(UnnamedWaits, CanNameTheirPeer) {
  use(OnPeerLoss::keep_waiting);
  admit_both();
  const Waits unnamed = post();
  const auto post_for = [&](const Endpoint& peer) {
    return Waits{host.worker.receive(Match::any().from(peer)), host.worker.next_note(peer),
                 host.worker.wait_counter(word, 1, peer)};
  };
  Waits for_one = post_for(one);
  const Waits for_two = post_for(two);
  kill(first, one);
  expect_told(std::move(for_one), one);
  expect_waiting(for_two);
  kill(second, two);
  expect_told(post_for(two), two);
  expect_waiting(unnamed);
}

WEFT_ON_EVERY_LANE(UnnamedWaits);

/// A peer has announced a large message, sent a small one behind it, and stopped. Another peer's come after them.
class BehindAStoppedSender : public Processes {
 protected:
  void SetUp() override {
    host.admit(child);
    child.await("sent");
    child.stop();
    other = must(host.worker.connect(host.listener.address()));
    for (const std::uint64_t seed : {3U, 4U}) must(other.send(Tag{1}, pattern(small_size, seed)));
    must(other.flush());
  }
  void expect_the_rest_in_order() {
    EXPECT_TRUE(receives(host.worker, Tag{1}, small_size, 4));
    child.resume();
    EXPECT_TRUE(receives(host.worker, Tag{1}, large_size, 1));
    EXPECT_TRUE(receives(host.worker, Tag{1}, small_size, 2));
  }

  Host host{on_lane({{"rendezvous_protocol", "fragments"}})};
  Endpoint other;
  Child child{[](const Channel& parent) {
    const Visitor visitor{parent};
    Sends sends;
    sends.add(visitor.peer, Tag{1}, large_size, 1);
    sends.add(visitor.peer, Tag{1}, small_size, 2);
    must(visitor.peer.flush());
    parent.tell("sent");
    EXPECT_TRUE(sends.finish());
    parent.await_finish();
  }};
};

TEST_P(BehindAStoppedSender, AReceiveFromAnySourceTakesAnotherPeersMessage) {
  EXPECT_TRUE(receives(host.worker, Tag{1}, small_size, 3));
  expect_the_rest_in_order();
}

TEST_P(BehindAStoppedSender, SoDoesOneOfManyWithShortDeadlines) {
  EXPECT_TRUE(comes_true([&] {
    const Result<OwnedMessage> got = wait(host.worker.receive(Tag{1}).timeout(20ms));
    return got && holds(got->bytes, 3);
  }));
  expect_the_rest_in_order();
}

WEFT_ON_EVERY_LANE(BehindAStoppedSender);

using AOneSidedRead = Processes;

TEST_P(AOneSidedRead, GoesOnThoughItsSenderIsNotDriven) {
  Host host{on_lane({{"rendezvous_protocol", "read"}})};
  Child child{[](const Channel& parent) {
    Visitor visitor{parent, Mode::inline_progress};
    const Region source = visitor.filled(Memory::allocated, 2 * long_size, 1);
    must(visitor.peer.send(Tag{1}, source));  // The receiver has the memory mapped from then on.
    std::vector<Future<void>> sends;
    sends.reserve(2);
    for (int count = 0; count < 2; ++count) sends.push_back(visitor.peer.send(Tag{1}, source));
    must(visitor.peer.flush());
    parent.tell("sent");
    parent.await("received");
    EXPECT_TRUE(all_succeed(sends));
    parent.await_finish();
  }};
  host.admit(child);
  EXPECT_TRUE(receives(host.worker, Tag{1}, 2 * long_size, 1));
  child.await("sent");
  const Endpoint other = must(host.worker.connect(host.listener.address()));
  must(other.send(Tag{1}, pattern(small_size, 2)));
  must(other.flush());
  EXPECT_TRUE(receives(host.worker, Tag{1}, 2 * long_size, 1));
  std::this_thread::sleep_for(7 * a_while);  // The sender now counts as silent.
  EXPECT_TRUE(receives(host.worker, Tag{1}, 2 * long_size, 1));
  EXPECT_TRUE(receives(host.worker, Tag{1}, small_size, 2));
  child.tell("received");
}

std::vector<std::string> one_sided_lanes() {
  std::vector<std::string> lanes = all_lanes();
  std::erase(lanes, "tcp");
  std::erase(lanes,
             "fabric");  // No provider that the tests have is a card, and software serves only when it is driven.
  return lanes;
}
INSTANTIATE_TEST_SUITE_P(Lanes, AOneSidedRead, ::testing::ValuesIn(one_sided_lanes()), lane_name);

using ASmallSend = Processes;

TEST_P(ASmallSend, ThatArrivesAfterItsConnectionWasCutIsNotCalledLost) {
  const Host host{on_lane()};
  const Endpoint peer = must(host.worker.connect(host.listener.address()));
  const Bytes payload = pattern(small_size, 1);
  Future<void> sending;
  must(host.worker.run([&] {
    sending = peer.send(Tag{1}, payload);
    peer.close().cancel();
  }));
  const Result<void> sent = wait(sending);
  EXPECT_TRUE(sent || sent.failure().is_outcome_unknown()) << sent.message();
  if (lane() != "verbs") {
    EXPECT_TRUE(receives(host.worker, Tag{1}, small_size, 1));
  }
}

WEFT_ON_EVERY_LANE(ASmallSend);

using ASendToAStoppedPeer = Processes;

TEST_P(ASendToAStoppedPeer, ThatTimesOutIsNeverReceived) {
  Host host{on_lane()};
  Child child{[](const Channel& parent) {
    const Visitor visitor{parent};
    Bytes room(large_size);
    Future<Message> posted = visitor.peer.receive(Tag{1}, room);
    catch_up(visitor.worker);
    parent.tell("posted");
    const Result<Message> got = wait(posted);
    EXPECT_TRUE(got ? ::testing::AssertionResult{got->size == 0} : fails(got, Errc::withdrawn));
    parent.tell("done");
    parent.await_finish();
  }};
  host.admit(child);
  child.await("posted");
  child.stop();
  const Region source = host.filled(Memory::allocated, large_size, 1);
  const Result<void> sent = wait(host.peer.send(Tag{1}, source).timeout(10ms));
  // A card, or libfabric, reads without the sender's knowledge.
  if ((lane() == "verbs" || lane() == "fabric") && sent.failure().is_outcome_unknown()) return child.kill();
  EXPECT_TRUE(fails(sent, Errc::timed_out));
  EXPECT_FALSE(sent.failure().is_outcome_unknown());
  must(host.peer.send(Tag{1}, {}));
  child.resume();
  child.await("done");
}

WEFT_ON_EVERY_LANE(ASendToAStoppedPeer);

}  // namespace
}  // namespace weft::test
