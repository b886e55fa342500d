// Reusing the blocks of an aborted put: nothing of it lands after a later put, or after the target was told.
#include "support/call_gate.hpp"
#include "support/forwarded.hpp"
#include "support/freeze.hpp"
#include "support/traffic.hpp"

#include <sys/syscall.h>

namespace weft::test {
namespace {

constexpr std::uint64_t aborted_seed = 1;
constexpr std::uint64_t later_seed = 2;

void abort_put(Future<void> put, Errc reason) {
  if (reason == Errc::cancelled) {
    EXPECT_FALSE(put.wait_for(2ms));
    put.cancel();
  } else {
    put.timeout(2ms);
  }
  EXPECT_TRUE(fails(put, reason));
}

/// The network holds back what was sent on some sockets, so a later put has every chance to overtake it.
class AbortedPutOnASlowSocket : public ForwardedPair {
 protected:
  void SetUp() override { start({}); }

  void start(const Settings& settings) {
    target = {};
    connect_through_proxy(settings);
    target = b->memory(Memory::heap, large_size);
    remote = a->import(target);
  }
  Future<void> put(std::size_t size, std::uint64_t seed) {
    return a->peer.put(sources.emplace_back(pattern(size, seed)), remote.slice(0, size));
  }
  /// Gives `next` time to get ahead, and then lets the held bytes arrive.
  template <class T>
  void release_after(Future<T>& next, const std::vector<std::size_t>& sockets) {
    next.wait_for(30ms);
    for (const std::size_t socket : sockets) proxy->release(socket);
  }
  void hold(const std::vector<std::size_t>& sockets) {
    for (const std::size_t socket : sockets) proxy->inject(socket, Fault::hold);
  }
  void expect_later_put_to_stay(std::size_t size, const std::vector<std::size_t>& held) {
    Future<void> later = put(size, later_seed);
    release_after(later, held);
    must(later);
    must(a->peer.flush());
    EXPECT_TRUE(holds(target.bytes().first(size), later_seed));
  }

  const std::vector<std::size_t> paths{1, 2};
  std::deque<Bytes> sources;
  Region target;
  RemoteRegion remote;
};

TEST_P(AbortedPutOnASlowSocket, DoesNotLandOnALaterPutInFrames) {
  for (const Errc reason : {Errc::cancelled, Errc::timed_out}) {
    hold(paths);
    abort_put(put(large_size, aborted_seed), reason);
    expect_later_put_to_stay(small_size, paths);
  }
}

TEST_P(AbortedPutOnASlowSocket, DoesNotLandOnALaterPutOnAnotherPath) {
  hold(paths);
  abort_put(put(large_size, aborted_seed), Errc::cancelled);
  proxy->release(2);
  EXPECT_FALSE(a->peer.flush().wait_for(20ms));
  expect_later_put_to_stay(large_size, {1});
}

TEST_P(AbortedPutOnASlowSocket, InFramesDoesNotLandOnALaterPutInChunks) {
  hold({message_socket});
  abort_put(put(small_size, aborted_seed), Errc::cancelled);
  expect_later_put_to_stay(large_size, {message_socket});
}

TEST_P(AbortedPutOnASlowSocket, ThatWasRefusedInPartDoesNotLandOnALaterPut) {
  const Region source = a->filled(Memory::heap, large_size, aborted_seed);
  const RemoteRegion released = a->import(b->memory(Memory::heap, small_size));
  const std::vector<Element> list{{source, remote}, {source.slice(0, small_size), released}};
  hold(paths);
  EXPECT_TRUE(fails(a->peer.put(list), Errc::stale_key));
  expect_later_put_to_stay(small_size, paths);
}

TEST_P(AbortedPutOnASlowSocket, HoldsALaterPutOnlyUntilItsPathIsGivenUp) {
  start({{"path_timeout", "50ms"}});
  hold(paths);
  abort_put(put(large_size, aborted_seed), Errc::cancelled);
  must(put(large_size, later_seed));
  for (const std::size_t socket : paths) proxy->release(socket);
  ASSERT_TRUE(heals());
  settle();
  EXPECT_TRUE(holds(target.bytes(), later_seed));
}

TEST_P(AbortedPutOnASlowSocket, HoldsUpNoReadAndNoMessageAndLetsWaitingPutsBeStopped) {
  hold(paths);
  abort_put(put(large_size, aborted_seed), Errc::cancelled);
  abort_put(put(small_size, later_seed), Errc::timed_out);
  Bytes copy(small_size);
  EXPECT_TRUE(succeeds(a->peer.read(copy, remote.slice(0, small_size))));
  EXPECT_TRUE(succeeds(a->peer.send(Tag{1}, copy)));
  EXPECT_TRUE(succeeds(b->worker.receive(Tag{1})));
  EXPECT_TRUE(untouched(target.bytes()));

  Future<void> waiting = put(small_size, later_seed);
  hold({message_socket});  // The sockets end one by one, and the put could pass once the paths have ended.
  proxy.reset();
  EXPECT_TRUE(fails(waiting, Errc::peer_lost));
}

TEST_P(AbortedPutOnASlowSocket, LandsNothingOnceTheTargetHasBeenTold) {
  const Region counter = b->memory(Memory::heap, 8);
  const std::vector<Element> none;
  const auto note = [&] { return b->worker.next_note().then([](const Note& /*note*/) {}); };
  const std::vector<std::function<Future<void>()>> ways_to_tell{
      [&] { return when_all(a->peer.notify(1), note()); },
      [&] { return when_all(a->peer.put(none, Signal::note(1)), note()); },
      [&] { return when_all(a->peer.read(none, Signal::note(1)), note()); },
      [&] { return a->peer.put(none, Signal::add(a->import(counter))); },
      [&] { return a->peer.flush(); },
  };
  for (const auto& tell : ways_to_tell) {
    for (const Errc reason : {Errc::cancelled, Errc::timed_out}) {
      hold(paths);
      abort_put(put(large_size, aborted_seed), reason);
      Future<void> told = tell();
      EXPECT_FALSE(told.wait_for(10ms)) << "way " << &tell - ways_to_tell.data();
      for (const std::size_t socket : paths) proxy->release(socket);
      must(told);
      clear(target.bytes());
      must(a->peer.flush());
      EXPECT_TRUE(untouched(target.bytes()));
    }
  }
}

TEST_P(AbortedPutOnASlowSocket, LandsNothingOnceItsGrantIsRevoked) {
  Grant grant = target.grant();
  remote = a->import(grant);
  hold(paths);
  abort_put(put(large_size, aborted_seed), Errc::cancelled);
  must(grant.revoke());
  for (const std::size_t socket : paths) proxy->release(socket);
  must(a->peer.flush());
  EXPECT_TRUE(untouched(target.bytes()));
}

WEFT_ON_LINKS(AbortedPutOnASlowSocket, links("tcp"));

using AbortedPut = Pair;

TEST_P(AbortedPut, ToAStoppedWorkerDoesNotLandOnALaterPutThatNeedsNoWorker) {
  // Under a second key the same bytes count as heap memory, which on shm only their owner writes.
  const Region target = b->memory(Memory::allocated, large_size);
  const Region alias = b->context.register_memory(target.bytes());
  const RemoteRegion remote = a->import(target);
  const Region aborted = a->filled(Memory::heap, large_size, aborted_seed);
  const Region source = a->filled(Memory::heap, large_size, later_seed);
  for (const std::size_t aborted_size : small_and_large) {
    for (const std::size_t size : small_and_large) {
      // These map the memory, and open the shortest way to it.
      for (int round = 0; round < 3; ++round) must(a->peer.put(source.slice(0, 8), remote.slice(0, 8)));
      Freeze freeze{b->worker};
      // A card needs no worker, so there it may succeed.
      const Result<void> outcome =
          wait(a->peer.put(aborted.slice(0, aborted_size), a->import(alias).slice(0, aborted_size)).timeout(2ms));
      EXPECT_TRUE((outcome && lane() == "verbs") || fails(outcome, Errc::timed_out));
      Future<void> later = a->peer.put(source.slice(0, size), remote.slice(0, size));
      later.wait_for(5ms);
      freeze.thaw();
      must(later);
      must(a->peer.flush());
      EXPECT_TRUE(holds(target.bytes().first(size), later_seed)) << aborted_size << " bytes, then " << size;
    }
  }
}

TEST_P(AbortedPut, DoesNotLandOnALaterPutWhereverItWasCutShort) {
  connect({{"paths", "4"}, {"min_chunk", "16384"}});
  for (const Memory kind : all_memory) {
    const Region aborted = a->filled(kind, long_size, aborted_seed);
    const Region source = a->filled(kind, long_size, later_seed);
    const Region target = b->memory(kind, long_size);
    const RemoteRegion remote = a->import(target);
    // Small puts go in frames or inside their call, and these are spread over all the chunks.
    constexpr std::size_t gap = 64 * KiB;
    for (const int steps : race_steps) {
      Future<void> put = a->peer.put(aborted, remote);
      advance(steps);
      put.cancel();
      EXPECT_TRUE(put.wait_for(patience));
      for (std::size_t at = 0; at < long_size; at += gap) a->peer.put(source.slice(at, 8), remote.slice(at, 8));
      must(a->peer.flush());
      for (std::size_t at = 0; at < long_size; at += gap)
        ASSERT_TRUE(holds(target.bytes().subspan(at, 8), later_seed, at)) << kind << " after " << steps << " steps";
    }
  }
}

WEFT_ON_EVERY_LINK(AbortedPut);

using APullThatTheKernelHolds = GatedTest;

TEST_F(APullThatTheKernelHolds, KeepsNoLateBytesAndHoldsLaterSignalsBack) {
  const Settings settings{{"transports", "shm"}, {"shm_copy", "pull"}};
  constexpr std::size_t size = 64 * KiB;
  CallGate gate{{SYS_process_vm_readv}};
  std::optional<Side> owner;
  gate.guard([&] { owner.emplace(settings, Mode::threaded); });
  Side sender{settings, Mode::threaded};
  const Endpoint peer = must(sender.worker.connect(owner->worker.listen().address()));
  const Region source = sender.filled(Memory::heap, size, aborted_seed);
  const Region target = owner->memory(Memory::heap, size);
  const Region counter = owner->memory(Memory::allocated, 8);
  const auto count = [&] { return peer.put(std::vector<Element>{}, Signal::add(sender.import(counter))); };
  must(peer.put(source.slice(0, 8), sender.import(counter)));  // That maps it.
  must(peer.put(source, sender.import(target)));
  if (used(peer.metrics(), "put", "shm pull").bytes == 0) GTEST_SKIP() << "the owner does not pull here";

  gate.hold(SYS_process_vm_readv);
  Future<void> put = peer.put(source, sender.import(target));
  gate.await_held();
  put.cancel();
  EXPECT_TRUE(fails(put, Errc::cancelled));
  fill(source.bytes(), later_seed);
  Future<void> counted = count();
  EXPECT_FALSE(counted.wait_for(30ms));
  gate.release();
  must(counted);
  catch_up(owner->worker);
  EXPECT_TRUE(std::ranges::all_of(target.bytes(), [](std::byte each) { return each == std::byte{0}; }));
}

}  // namespace
}  // namespace weft::test
