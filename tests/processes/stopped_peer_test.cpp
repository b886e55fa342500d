// A peer that is alive but stands still, as under a debugger or SIGSTOP.
#include "processes/party.hpp"
#include "processes/tripwire.hpp"

namespace weft::test {
namespace {

constexpr auto soon = 30ms;
/// More than fits between the two processes, so that a transfer is stuck half way.
const std::size_t stuck_size = (emulated ? 4 : 16) * MiB;

class StoppedPeer : public Processes {
 protected:
  /// `extra`, with the data going by a way that needs the peer's worker. Pulling and a card's own access do not.
  static Settings needing_the_peer(Settings extra = {}) {
    return on_lane(lane() == "verbs" ? extra.set("packing", "always") : extra.set("shm_copy", "ring"));
  }

  /// Meets a child that offers memory with the pattern for seed 1, uses the memory once, and stops the child.
  RemoteRegion meet_and_stop(Host& host, Memory kind) {
    host.admit(child);
    tell_choice(child, kind);
    RemoteRegion remote = hear_key(child, host);
    must(host.peer.read(host.memory(Memory::heap, large_size), remote.slice(0, large_size)));
    child.stop();
    return remote;
  }

  Child child{[](const Channel& parent) {
    Visitor visitor{parent};
    const Region memory = visitor.filled(hear_choice<Memory>(parent), stuck_size, 1);
    tell_key(parent, visitor, memory.key());
    parent.await_finish();
  }};
};

TEST_P(StoppedPeer, DoesNotKeepDeadlinesFromFiringAndIsUsableAfterwards) {
  Host host{needing_the_peer()};
  const RemoteRegion remote = meet_and_stop(host, Memory::heap);
  const Region source = host.filled(Memory::heap, stuck_size, 1);
  const Region room = host.memory(Memory::heap, stuck_size);

  EXPECT_TRUE(fails(host.peer.receive(Tag{1}, room).timeout(soon), Errc::timed_out));
  EXPECT_TRUE(fails(host.peer.send_sync(Tag{1}, ConstBuffer{}).timeout(soon), Errc::outcome_unknown));
  // A card, or libfabric, can read the whole message without a word from its process.
  const Errc stopped_send = lane() == "verbs" || lane() == "fabric" ? Errc::outcome_unknown : Errc::timed_out;
  EXPECT_TRUE(fails(host.peer.send(Tag{1}, source).timeout(soon), stopped_send));
  EXPECT_TRUE(fails(host.peer.fetch_add(remote.slice(0, 8), 0).timeout(soon), Errc::timed_out));
  EXPECT_TRUE(fails(host.peer.read(room, remote).timeout(soon), Errc::timed_out));
  EXPECT_TRUE(fails(host.peer.put(source, remote).timeout(soon), Errc::timed_out));
  EXPECT_TRUE(fails(host.peer.flush().timeout(soon), Errc::timed_out));

  // Both buffers are the caller's again.
  fill(source.bytes(), 2);
  clear(room.bytes());
  child.resume();
  const Region fresh = host.memory(Memory::heap, stuck_size);
  must(host.peer.flush());
  must(host.peer.read(fresh, remote));
  for (std::size_t at = 0; at < stuck_size; at += 4 * KiB) {
    ASSERT_FALSE(holds(fresh.bytes().subspan(at, 64), 2, at)) << "the put read its source late, at byte " << at;
  }
  must(host.peer.put(source, remote, {}, Completion::visible_at_target));
  must(host.peer.read(fresh, remote));
  EXPECT_TRUE(holds(fresh.bytes(), 2));
  EXPECT_TRUE(untouched(room.bytes())) << "the read landed late";
}

TEST_P(StoppedPeer, IsWaitedForByOperationsWithoutADeadline) {
  // Silence on every socket is no reason to give up on any of them.
  const auto path_timeout = emulated ? 400ms : 50ms;
  Host host{needing_the_peer({{"path_timeout", std::to_string(path_timeout.count()) + "ms"}})};
  const RemoteRegion remote = meet_and_stop(host, Memory::heap);
  const Region room = host.memory(Memory::heap, stuck_size);
  Future<void> read = host.peer.read(room, remote);
  EXPECT_FALSE(read.wait_for(6 * path_timeout));
  child.resume();
  ASSERT_TRUE(succeeds(read));
  EXPECT_TRUE(holds(room.bytes(), 1));
}

TEST_P(StoppedPeer, IsCutOffWhenACloseTimesOut) {
  Host host{on_lane({{"close_timeout", "50ms"}})};
  meet_and_stop(host, Memory::heap);
  EXPECT_TRUE(fails(host.peer.close(), Errc::timed_out));
}

TEST_P(StoppedPeer, DoesNotHoldUpTheWorkersDestructor) {
  Future<void> put;
  {
    Host host{lane() == "verbs" ? needing_the_peer() : on_lane()};
    const RemoteRegion remote = meet_and_stop(host, Memory::heap);
    put = host.peer.put(host.memory(Memory::heap, stuck_size).bytes(), remote);
    EXPECT_FALSE(put.wait_for(soon));
  }
  EXPECT_TRUE(fails(put, Errc::closed));
}

WEFT_ON_EVERY_LANE(StoppedPeer);

using StoppedPeerWithinReach = StoppedPeer;

TEST_P(StoppedPeerWithinReach, IsNotNeededForMemoryThatIsMappedOrRegisteredAlready) {
  Host host{on_lane()};
  const RemoteRegion remote = meet_and_stop(host, Memory::allocated);
  // Large, and mappable by the peer, whose core would help with these copies if it ran.
  const Region local = host.filled(Memory::allocated, stuck_size, 2);
  ASSERT_TRUE(succeeds(host.peer.put(local, remote, {}, Completion::visible_at_target)));
  clear(local.bytes());
  ASSERT_TRUE(succeeds(host.peer.read(local, remote)));
  EXPECT_TRUE(holds(local.bytes(), 2));
}

INSTANTIATE_TEST_SUITE_P(Lanes, StoppedPeerWithinReach, ::testing::ValuesIn(and_verbs({"shm"})), lane_name);

using StoppedListener = Processes;

TEST_P(StoppedListener, MakesAConnectTimeOut) {
  Child child{[](const Channel& parent) {
    const Host host{{}};
    parent.tell(host.listener.address());
    parent.await_finish();
  }};
  const std::string address = child.hear();
  child.stop();
  const Side side{on_lane({{"connect_timeout", "50ms"}}), Mode::threaded};
  EXPECT_TRUE(fails(side.worker.connect(address), Errc::timed_out, address));
}

WEFT_ON_EVERY_LANE(StoppedListener);

class StoppedInMidCopy : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!has_rseq()) GTEST_SKIP() << "without rseq, a peer makes no copy that it would have to stop";
  }

  /// Returns the memory of a child whose core will stop when it next helps with a copy.
  RemoteRegion meet_helper() {
    helper.emplace([](const Channel& parent) {
      Visitor visitor{parent};
      const Region pages = visitor.memory(Memory::allocated, long_size);
      tell_key(parent, visitor, pages.key());
      parent.await("mapped");
      lay_tripwire_over(pages.bytes());
      parent.tell("laid");
      parent.await_finish();
    });
    host.admit(*helper);
    RemoteRegion remote = hear_key(*helper, host);
    must(host.peer.put(local, remote));
    helper->tell("mapped");
    helper->await("laid");
    return remote;
  }

  // While this worker is not driven, it cannot take back the chunks that it has asked the peer's core to copy.
  Host host{{{"transports", "shm"}, {"paths", "2"}, {"rendezvous_protocol", "direct"}}, Mode::inline_progress};
  Region local = host.filled(Memory::allocated, long_size, 1);
  std::optional<Child> helper;
};

TEST_F(StoppedInMidCopy, ASenderDoesNotKeepAReceiveFromItsDeadlineAndWritesNoMore) {
  Host receiver{{{"transports", "shm"}, {"rendezvous_protocol", "direct"}, {"paths", "1"}}};
  const Region room = receiver.memory(Memory::allocated, long_size);
  Child child{[](const Channel& parent) {
    const Visitor visitor{parent, Mode::inline_progress};
    must(visitor.peer.send(Tag{1}, lay_tripwire(long_size, 1)));
    must(visitor.peer.close());
  }};
  receiver.admit(child);
  Future<Message> receive = receiver.peer.receive(Tag{1}, room);
  child.await_stop();
  ASSERT_TRUE(fails(receive.timeout(soon), Errc::timed_out));
  clear(room.bytes());
  child.resume();
  EXPECT_TRUE(receives(receiver.worker, Tag{1}, long_size, 1));
  child.finish();
  EXPECT_TRUE(untouched(room.bytes()));
}

TEST_F(StoppedInMidCopy, ATargetThatHelpsWithAReadDoesNotHoldItsCancelAndWritesNoMore) {
  Future<void> read = host.peer.read(local, meet_helper());
  helper->await_stop();
  read.cancel();
  ASSERT_TRUE(fails(read, Errc::cancelled));
  clear(local.bytes());
  helper->resume();
  must(host.peer.close());
  EXPECT_TRUE(untouched(local.bytes()));
}

TEST_F(StoppedInMidCopy, ATargetThatHelpsWithAReadDoesNotHoldTheWorkersDestructor) {
  Future<void> read = host.peer.read(local, meet_helper());
  helper->await_stop();
  {
    const Worker ending = std::move(host.worker);
  }
  ASSERT_TRUE(fails(read, Errc::closed));
  clear(local.bytes());
  helper->finish();
  EXPECT_TRUE(untouched(local.bytes()));
}

TEST_F(StoppedInMidCopy, ATargetThatHelpsWithACancelledPutTakesNothingLate) {
  const RemoteRegion remote = meet_helper();
  Future<void> put = host.peer.put(local, remote);
  helper->await_stop();
  put.cancel();
  ASSERT_TRUE(fails(put, Errc::cancelled));
  fill(local.bytes(), 3);
  Future<void> later = host.peer.put(host.filled(Memory::heap, long_size, 2), remote);
  later.wait_for(a_while);
  helper->resume();
  must(later);
  must(host.peer.flush());
  const Region copy = host.memory(Memory::heap, long_size);
  must(host.peer.read(copy, remote));
  EXPECT_TRUE(holds(copy.bytes(), 2));
}

}  // namespace
}  // namespace weft::test
