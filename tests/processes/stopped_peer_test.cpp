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
  EXPECT_TRUE(fails(host.peer.send(Tag{1}, source).timeout(soon), Errc::timed_out));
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

/// The sender of a direct rendezvous has stopped in the middle of copying into the receiver's mapped buffer.
class SenderStoppedInMidCopy : public ::testing::Test {
 protected:
  void SetUp() override {
    host.admit(child);
    receive = host.peer.receive(Tag{1}, room);
    child.await_stop();
    receive.timeout(soon);
    EXPECT_FALSE(receive.wait_for(soon + a_while)) << "the buffer was handed back while it could still be written";
  }

  Host host{{{"transports", "shm"}, {"rendezvous_protocol", "direct"}, {"paths", "1"}}};
  Region room = host.memory(Memory::allocated, long_size);
  Child child{[](const Channel& parent) {
    const Visitor visitor{parent, Mode::inline_progress};
    must(visitor.peer.send(Tag{1}, lay_tripwire(long_size, 1)));
    must(visitor.peer.close());
  }};
  Future<Message> receive;
};

TEST_F(SenderStoppedInMidCopy, HoldsTheReceivePastItsDeadlineUntilItGoesOn) {
  child.resume();
  const Result<Message> outcome = wait(receive);
  EXPECT_TRUE(outcome ? holds(room.bytes(), 1) : fails(outcome, Errc::timed_out));
  clear(room.bytes());
  // A receive that timed out leaves the message for the next.
  if (!outcome) {
    EXPECT_TRUE(receives(host.worker, Tag{1}, long_size, 1));
  }
  child.finish();
  EXPECT_TRUE(untouched(room.bytes()));
}

TEST_F(SenderStoppedInMidCopy, HoldsTheReceivePastItsDeadlineUntilItDies) {
  child.kill();
  EXPECT_TRUE(fails(receive, {Errc::timed_out, Errc::peer_lost}));
}

}  // namespace
}  // namespace weft::test
