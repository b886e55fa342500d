// When a put is visible: at a flush, or at its own future if the caller asks.
#include "support/freeze.hpp"
#include "support/traffic.hpp"

namespace weft::test {
namespace {

using Flush = Pair;

TEST_P(Flush, SucceedsWithNothingToWaitFor) { EXPECT_TRUE(succeeds(a->peer.flush())); }

TEST_P(Flush, MakesAllEarlierPutsVisible) {
  for (const Memory kind : all_memory) {
    const Region source = a->filled(kind, long_size, 1);
    const Region target = b->memory(kind, long_size);
    const RemoteRegion remote = a->import(target);
    // Halving sizes, from a striped put down to one byte.
    for (std::size_t size = long_size / 2; size > 0; size /= 2) {
      a->peer.put(source.slice(size, size), remote.slice(size, size));
    }
    must(a->peer.flush());
    EXPECT_TRUE(holds(target.bytes().subspan(1), 1, 1)) << kind;
  }
}

TEST_P(Flush, OrdersPutsToTheSamePlace) {
  for (const Memory kind : all_memory) {
    const Region first = a->filled(kind, long_size, 1);
    const Region second = a->filled(kind, small_size, 2);
    const Region target = b->memory(kind, long_size);
    const RemoteRegion remote = a->import(target);
    a->peer.put(first, remote);
    must(a->peer.flush());
    a->peer.put(second, remote.slice(long_size - small_size, small_size));
    must(a->peer.flush());
    EXPECT_TRUE(holds(target.bytes().first(long_size - small_size), 1));
    EXPECT_TRUE(holds(target.bytes().last(small_size), 2));
  }
}

TEST_P(Flush, CoversReadsSignalsAndAtomics) {
  for (const Memory kind : all_memory) {
    const Region source = b->filled(kind, long_size, 1);
    const Region copy = a->memory(kind, long_size);
    const Region word = b->memory(kind, 8);
    a->peer.read(copy, a->import(source), Signal::add(a->import(word), 10));
    a->peer.fetch_add(a->import(word), 1);
    must(a->peer.flush());
    EXPECT_EQ(load_word(word.bytes()), 11U);
    EXPECT_TRUE(holds(copy.bytes(), 1));
  }
}

TEST_P(Flush, BringsMessagesToThePeerWithoutWaitingForAReceive) {
  Sends sends;
  for (const std::size_t size : small_and_large) sends.add(a->peer, Tag{size}, size, 1);
  must(a->peer.flush());
  EXPECT_EQ(b->worker.metrics().unexpected_messages, 2U);
  for (const std::size_t size : small_and_large) EXPECT_TRUE(receives(b->worker, Tag{size}, size, 1));
  EXPECT_TRUE(sends.finish());
}

TEST_P(Flush, WaitsForThePeersWorker) {
  Freeze freeze{b->worker};
  a->peer.send(Tag{1}, {});
  auto flush = a->peer.flush();
  EXPECT_FALSE(flush.wait_for(20ms));
  freeze.thaw();
  EXPECT_TRUE(succeeds(flush));
}

TEST_P(Flush, FailsIfAnOperationFailedWithItsFutureDropped) {
  const Region source = a->filled(Memory::heap, small_size, 1);
  const RemoteRegion released = a->import(b->memory(Memory::heap, small_size));
  {
    // The put must not fail before its future is dropped.
    const Freeze freeze{a->worker};
    a->peer.put(source, released);
  }
  EXPECT_TRUE(fails(a->peer.flush(), Errc::stale_key));
}

TEST_P(Flush, LeavesTheFailureOfALaterPutToTheNextFlush) {
  const Region source = a->filled(Memory::heap, small_size, 1);
  const RemoteRegion released = a->import(b->memory(Memory::heap, small_size));
  Freeze peer{b->worker};
  a->peer.send(Tag{1}, {});
  auto before = a->peer.flush();  // It waits for the peer's word on the message.
  {
    const Freeze freeze{a->worker};
    a->peer.put(source, released).timeout(1ms);
  }
  while (a->peer.metrics().errors == 0) ASSERT_FALSE(before.wait_for(1ms));
  peer.thaw();
  EXPECT_TRUE(succeeds(before));
  EXPECT_TRUE(fails(a->peer.flush(), {Errc::stale_key, Errc::timed_out}, "future was dropped"));
}

TEST_P(Flush, DoesNotRepeatAFailureThatTheCallerSaw) {
  const Region source = a->filled(Memory::heap, small_size, 1);
  const RemoteRegion released = a->import(b->memory(Memory::heap, small_size));
  EXPECT_TRUE(fails(a->peer.put(source, released), Errc::stale_key));
  EXPECT_TRUE(succeeds(a->peer.flush()));
}

TEST_P(Flush, ReportsAFailedPutWithADeadlineOnlyIfNobodyReadIt) {
  const Region source = a->filled(Memory::heap, small_size, 1);
  const Region target = b->memory(Memory::heap, small_size);
  Grant grant = target.grant();
  const RemoteRegion revoked = a->import(grant);
  must(grant.revoke());

  a->peer.put(source, revoked).timeout(1h);
  EXPECT_TRUE(fails(a->peer.flush(), Errc::revoked));
  EXPECT_TRUE(fails(a->peer.put(source, revoked).timeout(1h), Errc::revoked));
  EXPECT_TRUE(succeeds(a->peer.flush()));
}

TEST_P(Flush, WaitsForTheNoteOfALargePut) {
  for (const Memory kind : all_memory) {
    const Region source = a->filled(kind, long_size, 1);
    const Region target = b->memory(kind, long_size);
    auto note = b->worker.next_note();
    catch_up(b->worker);
    a->peer.put(source, a->import(target), Signal::note(7));
    must(a->peer.flush());
    EXPECT_TRUE(note.ready()) << kind;
    EXPECT_EQ(must(note).id(), 7U);
  }
}

WEFT_ON_EVERY_LINK(Flush);

using VisibleAtTarget = Pair;

TEST_P(VisibleAtTarget, MeansThatTheDataAndTheSignalAreThere) {
  for (const Memory kind : all_memory) {
    for (const std::size_t size : small_and_large) {
      const Region source = a->filled(kind, size, 1);
      const Region target = b->memory(kind, size);
      const Region counter = b->memory(kind, 8);
      must(a->peer.put(source, a->import(target), Signal::add(a->import(counter)), Completion::visible_at_target));
      EXPECT_EQ(load_word(counter.bytes()), 1U);
      EXPECT_TRUE(holds(target.bytes(), 1)) << kind;
    }
  }
}

TEST_P(VisibleAtTarget, WaitsForThePeersWorker) {
  const Region source = a->filled(Memory::heap, small_size, 1);
  const Region target = b->memory(Memory::heap, small_size);
  Freeze freeze{b->worker};
  auto put = a->peer.put(source, a->import(target), {}, Completion::visible_at_target);
  EXPECT_FALSE(put.wait_for(20ms));
  freeze.thaw();
  ASSERT_TRUE(succeeds(put));
  EXPECT_TRUE(holds(target.bytes(), 1));
}

WEFT_ON_EVERY_LINK(VisibleAtTarget);

}  // namespace
}  // namespace weft::test
