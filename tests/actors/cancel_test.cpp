// Cancels and deadlines: every operation takes them, and gives its buffer back for good.
#include "support/freeze.hpp"
#include "support/traffic.hpp"

namespace weft::test {
namespace {

class Interrupting : public Pair {
 protected:
  /// Starts an operation that cannot finish, twice: to cancel it, and to let its deadline pass.
  static void expect_both_ways_to_stop(const auto& start) {
    auto cancelled = start();
    EXPECT_FALSE(cancelled.wait_for(2ms));
    cancelled.cancel();
    EXPECT_TRUE(fails(cancelled, Errc::cancelled));
    EXPECT_TRUE(fails(start().timeout(2ms), Errc::timed_out));
  }

  /// An interrupted put leaves its target undefined, but its signal vouches for all of the data.
  void expect_signal_only_after_all_data(const Region& counter, const Region& target, std::uint64_t seed) const {
    settle();
    const std::uint64_t count = load_word(counter.bytes());
    EXPECT_LE(count, 1U);
    if (count != 0) {
      EXPECT_TRUE(holds(target.bytes(), seed));
    }
  }
};

TEST_P(Interrupting, StopsEveryKindOfWait) {
  Bytes buffer(small_size);
  const Region counter = b->memory(Memory::allocated, 8);
  expect_both_ways_to_stop([&] { return b->worker.receive(Tag{1}, buffer); });
  expect_both_ways_to_stop([&] { return b->peer.receive(Tag{1}, buffer); });
  expect_both_ways_to_stop([&] { return b->worker.receive(Match::any()); });
  expect_both_ways_to_stop([&] { return b->worker.claim(Match::any()); });
  expect_both_ways_to_stop([&] { return b->worker.next_note(); });
  expect_both_ways_to_stop([&] { return b->worker.wait_counter(counter, 1); });
  expect_both_ways_to_stop([&] { return b->peer.closed(); });
  expect_both_ways_to_stop([&] { return listener.accept(); });
  EXPECT_TRUE(delivers(a->peer, b->worker));
  EXPECT_TRUE(untouched(buffer));
}

TEST_P(Interrupting, StopsSendsThatNobodyReceives) {
  const Bytes payload = pattern(large_size, 1);
  expect_both_ways_to_stop([&] { return a->peer.send(Tag{1}, payload); });
  expect_both_ways_to_stop([&] { return a->peer.send_sync(Tag{1}, ConstBuffer{payload.data(), small_size}); });
  expect_both_ways_to_stop([&] { return a->peer.send_active(1, {}, payload); });
  EXPECT_TRUE(delivers(a->peer, b->worker));
}

TEST_P(Interrupting, NeedsNoAnswerFromThePeer) {
  // A read that pulls could finish without the peer.
  connect({{"shm_copy", "ring"}});
  const Region local = a->filled(Memory::heap, large_size, 1);
  const Region target = b->memory(Memory::heap, large_size);
  const RemoteRegion remote = a->import(target);
  {
    const Freeze freeze{b->worker};
    if (lane() == "verbs") {
      // A card can read the whole message without a word from its worker.
      EXPECT_TRUE(fails(a->peer.send(Tag{1}, local).timeout(2ms), {Errc::timed_out, Errc::outcome_unknown}));
    } else {
      expect_both_ways_to_stop([&] { return a->peer.send(Tag{1}, local); });
    }
    expect_both_ways_to_stop([&] { return a->peer.put(local, remote, {}, Completion::visible_at_target); });
    expect_both_ways_to_stop([&] { return a->peer.read(local, remote); });
    a->peer.send(Tag{2}, {});
    expect_both_ways_to_stop([&] { return a->peer.flush(); });
  }
  EXPECT_TRUE(delivers(a->peer, b->worker));
}

TEST_P(Interrupting, KeepsALateAnswerOutOfAReadsBuffer) {
  for (const Memory kind : all_memory) {
    for (const std::size_t size : small_and_large) {
      const Region source = b->filled(Memory::heap, size, 1);
      const Region copy = a->memory(kind, size);
      const RemoteRegion remote = a->import(source);
      // After a first read the paths are up, and the peer has mapped what it can.
      must(a->peer.read(copy, remote));
      {
        const Freeze freeze{b->worker};
        const Result<void> result = wait(a->peer.read(copy, remote).timeout(5ms));
        // Shared memory and a card may have no need of the peer's worker.
        EXPECT_TRUE(result && lane() != "tcp" ? holds(copy.bytes(), 1) : fails(result, Errc::timed_out));
        clear(copy.bytes());
      }
      settle();
      EXPECT_TRUE(untouched(copy.bytes())) << kind;
      must(a->peer.read(copy, remote));
      EXPECT_TRUE(holds(copy.bytes(), 1)) << kind;
    }
  }
}

TEST_P(Interrupting, NeverSignalsDataTakenFromASourceThatWasHandedBack) {
  for (const Memory kind : all_memory) {
    for (const std::size_t size : small_and_large) {
      const Region source = a->filled(kind, size, 1);
      const Region target = b->memory(Memory::heap, size);
      const Region counter = b->memory(Memory::heap, 8);
      {
        const Freeze freeze{b->worker};
        auto put =
            a->peer.put(source, a->import(target), Signal::add(a->import(counter)), Completion::visible_at_target);
        EXPECT_TRUE(fails(put.timeout(5ms), Errc::timed_out));
        clear(source.bytes());
      }
      expect_signal_only_after_all_data(counter, target, 1);
    }
  }
}

TEST_P(Interrupting, RacesCleanlyWithAPut) {
  for (const Memory kind : all_memory) {
    const Region source = a->memory(kind, long_size);
    for (const int steps : race_steps) {
      fill(source.bytes(), steps);
      const Region target = b->memory(kind, long_size);
      const Region counter = b->memory(kind, 8);
      auto put = a->peer.put(source, a->import(target), Signal::add(a->import(counter)), Completion::visible_at_target);
      advance(steps);
      put.cancel();
      const Result<void> result = wait(put);
      clear(source.bytes());

      if (result) {
        EXPECT_EQ(load_word(counter.bytes()), 1U);
      } else {
        EXPECT_TRUE(fails(result, Errc::cancelled));
      }
      expect_signal_only_after_all_data(counter, target, steps);
    }
  }
  EXPECT_TRUE(delivers(a->peer, b->worker));
}

TEST_P(Interrupting, RacesCleanlyWithARead) {
  for (const Memory from : all_memory) {
    const Region source = b->filled(from, long_size, 1);
    for (const Memory to : all_memory) {
      const Region copy = a->memory(to, long_size);
      for (const int steps : race_steps) {
        auto read = a->peer.read(copy, a->import(source));
        advance(steps);
        read.cancel();
        const Result<void> result = wait(read);
        EXPECT_TRUE(result ? holds(copy.bytes(), 1) : fails(result, Errc::cancelled));
        clear(copy.bytes());
        settle();
        EXPECT_TRUE(untouched(copy.bytes())) << from << " to " << to << " after " << steps << " steps";
      }
    }
  }
}

TEST_P(Interrupting, LeavesOtherTransfersUnharmed) {
  const Region source = b->filled(Memory::heap, long_size, 1);
  const Region abandoned = a->memory(Memory::heap, long_size);
  const Region wanted = a->memory(Memory::heap, long_size);
  for (const int steps : race_steps) {
    clear(wanted.bytes());
    auto cancelled = a->peer.read(abandoned, a->import(source));
    auto kept = a->peer.read(wanted, a->import(source));
    advance(steps);
    cancelled.cancel();
    EXPECT_TRUE(cancelled.wait_for(patience));
    ASSERT_TRUE(succeeds(kept));
    EXPECT_TRUE(holds(wanted.bytes(), 1));
  }
}

TEST_P(Interrupting, ByTheEarliestDeadlineAndNoSooner) {
  const auto start = std::chrono::steady_clock::now();
  EXPECT_TRUE(fails(b->worker.next_note().timeout(1h).timeout(20ms).timeout(1h), Errc::timed_out));
  EXPECT_GE(std::chrono::steady_clock::now() - start, 20ms);
}

TEST_P(Interrupting, DoesNotHappenBeforeADistantDeadline) {
  auto receive = b->worker.receive(Tag{1}).timeout(std::chrono::hours::max());
  settle();
  must(a->peer.send(Tag{1}, {}));
  EXPECT_TRUE(succeeds(receive));
}

TEST_P(Interrupting, ReachesWhatACoroutineAwaits) {
  const auto two_receives = [&]() -> Future<void> {
    co_await b->worker.receive(Tag{1});
    co_await b->worker.receive(Tag{2});
  };
  must(a->peer.send(Tag{1}, {}));
  expect_both_ways_to_stop(two_receives);
  must(a->peer.send(Tag{2}, {}));
  EXPECT_TRUE(succeeds(b->worker.receive(Tag{2})));
}

WEFT_ON_EVERY_LINK(Interrupting);

}  // namespace
}  // namespace weft::test
