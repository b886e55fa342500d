// What a future promises: one outcome, a buffer that is the caller's again, and no harm if it is dropped.
#include "support/traffic.hpp"

#include <atomic>
#include <memory>

namespace weft::test {
namespace {

using Completing = Pair;

TEST_P(Completing, HappensOnceWithAValueAnErrorOrCancelled) {
  const auto calls = std::make_shared<std::atomic<int>>(0);
  const auto counted = [calls](Future<Message> receive) {
    return receive.then([calls](const Result<Message>& result) {
      ++*calls;
      return result.error();
    });
  };
  Bytes enough(small_size);
  Bytes too_little(1);
  Bytes unused(small_size);
  auto with_value = counted(b->worker.receive(Tag{1}, enough));
  auto with_error = counted(b->worker.receive(Tag{2}, too_little));
  auto cancelled = counted(b->worker.receive(Tag{3}, unused));
  cancelled.cancel();
  cancelled.cancel();
  EXPECT_EQ(must(cancelled), Errc::cancelled);

  // Each tag comes twice, and then the worker goes: every chance to complete a second time.
  Sends sends;
  for (const std::uint64_t tag : {1, 2, 3, 1, 2, 3}) sends.add(a->peer, Tag{tag}, small_size, tag);
  EXPECT_EQ(must(with_value), std::error_code{});
  EXPECT_EQ(must(with_error), Errc::truncated);
  EXPECT_TRUE(sends.finish());
  settle();
  b.reset();
  EXPECT_EQ(calls->load(), 3);
  EXPECT_TRUE(untouched(unused));
}

TEST_P(Completing, LetsASenderOverwriteItsPayload) {
  for (const Memory kind : all_memory) {
    for (const std::size_t size : {small_size, 16 * KiB, large_size}) {
      const Region source = a->filled(kind, size, 1);
      Bytes received(size);
      auto receive = b->worker.receive(Tag{1}, received);
      must(a->peer.send(Tag{1}, source));
      clear(source.bytes());
      must(receive);
      EXPECT_TRUE(holds(received, 1)) << kind;
    }
  }
}

TEST_P(Completing, LetsAPutsSourceBeOverwritten) {
  for (const Memory from : all_memory) {
    for (const Memory to : all_memory) {
      for (const std::size_t size : small_and_large) {
        const Region source = a->filled(from, size, 1);
        const Region target = b->memory(to, size);
        must(a->peer.put(source, a->import(target)));
        clear(source.bytes());
        must(a->peer.flush());
        EXPECT_TRUE(holds(target.bytes(), 1)) << from << " to " << to;
      }
    }
  }
}

TEST_P(Completing, MeansThatAReadsDataIsHereAndNoMoreWillCome) {
  for (const Memory from : all_memory) {
    for (const Memory to : all_memory) {
      for (const std::size_t size : small_and_large) {
        const Region source = b->filled(from, size, 1);
        const Region target = a->memory(to, size);
        must(a->peer.read(target, a->import(source)));
        EXPECT_TRUE(holds(target.bytes(), 1)) << from << " to " << to;
        clear(target.bytes());
        settle();
        EXPECT_TRUE(untouched(target.bytes())) << from << " to " << to;
      }
    }
  }
}

TEST_P(Completing, CannotBeUndoneByALateCancelOrDeadline) {
  auto receive = b->worker.receive(Tag{1});
  Sends sends;
  sends.add(a->peer, Tag{1}, small_size, 1);
  ASSERT_TRUE(receive.wait_for(patience));
  receive.cancel();
  receive.timeout(0s);
  EXPECT_TRUE(holds(must(receive).bytes, 1));
}

WEFT_ON_EVERY_LINK(Completing);

using DroppedFuture = Pair;

TEST_P(DroppedFuture, DoesNotCancelASendOrAReceive) {
  for (const std::size_t size : small_and_large) {
    // The operation alone keeps this region alive.
    a->peer.send(Tag{1}, a->filled(Memory::allocated, size, 1));
    EXPECT_TRUE(receives(b->worker, Tag{1}, size, 1));

    const Region target = b->memory(Memory::heap, size);
    b->worker.receive(Tag{2}, target);
    const Bytes payload = pattern(size, 2);
    must(a->peer.send_sync(Tag{2}, payload));
    settle();
    catch_up(b->worker);
    EXPECT_TRUE(holds(target.bytes(), 2));
  }
}

TEST_P(DroppedFuture, DoesNotCancelAPutAReadOrAnAtomic) {
  for (const Memory kind : all_memory) {
    const Region source = a->filled(kind, large_size, 1);
    const Region written = b->memory(kind, large_size);
    const Region readable = b->filled(kind, large_size, 2);
    const Region copy = a->memory(kind, large_size);
    const Region word = b->memory(kind, 8);
    a->peer.put(source, a->import(written));
    a->peer.read(copy, a->import(readable));
    a->peer.fetch_add(a->import(word), 5);
    must(a->peer.flush());
    EXPECT_TRUE(holds(written.bytes(), 1));
    EXPECT_TRUE(holds(copy.bytes(), 2));
    EXPECT_EQ(load_word(word.bytes()), 5U);
  }
}

TEST_P(DroppedFuture, FreesItsContinuationWhenTheOperationEnds) {
  const auto held = std::make_shared<int>();
  b->worker.receive(Tag{1}).then([held](const OwnedMessage& /*message*/) {});
  EXPECT_EQ(held.use_count(), 2);
  must(a->peer.send(Tag{1}, {}));
  EXPECT_TRUE(eventually([&] { return held.use_count() == 1; }));

  b->worker.receive(Tag{2}).then([held](const OwnedMessage& /*message*/) {});
  b.reset();
  EXPECT_TRUE(eventually([&] { return held.use_count() == 1; }));
}

WEFT_ON_EVERY_LINK(DroppedFuture);

using ReleasingARegion = Pair;

TEST_P(ReleasingARegion, DoesNotDisturbALocalOperationThatUsesIt) {
  const Region target = b->memory(Memory::heap, long_size);
  for (const int steps : race_steps) {
    Region source = a->filled(Memory::allocated, long_size, steps);
    auto put = a->peer.put(source, a->import(target), {}, Completion::visible_at_target);
    advance(steps);
    source.release();
    ASSERT_TRUE(succeeds(put));
    EXPECT_TRUE(holds(target.bytes(), steps));

    Region copy = a->memory(Memory::allocated, long_size);
    const Slice kept = copy;
    auto read = a->peer.read(copy, a->import(target));
    advance(steps);
    copy.release();
    ASSERT_TRUE(succeeds(read));
    EXPECT_TRUE(holds(kept.bytes(), steps));
  }
}

TEST_P(ReleasingARegion, DoesNotDisturbAMessageThatUsesIt) {
  Region source = a->filled(Memory::allocated, large_size, 1);
  Region target = b->memory(Memory::allocated, large_size);
  const Slice kept = target;
  auto send = a->peer.send(Tag{1}, source);
  source.release();
  auto receive = b->worker.receive(Tag{1}, target);
  target.release();
  EXPECT_TRUE(succeeds(send));
  ASSERT_TRUE(succeeds(receive));
  EXPECT_TRUE(holds(kept.bytes(), 1));
}

TEST_P(ReleasingARegion, StopsAPeersPutFromLandingInIt) {
  const Region source = a->filled(Memory::allocated, long_size, 1);
  for (const int steps : race_steps) {
    Bytes memory(long_size);
    Region target = b->context.register_memory(memory);
    auto put = a->peer.put(source, a->import(target), {}, Completion::visible_at_target);
    advance(steps);
    target.release();
    const bool landed = holds(memory, 1);
    clear(memory);

    const Result<void> result = wait(put);
    EXPECT_TRUE(result ? ::testing::AssertionResult{landed} : fails(result, Errc::stale_key));
    settle();
    EXPECT_TRUE(untouched(memory));
  }
}

TEST_P(ReleasingARegion, GivesAPeersReadAllOfItOrAStaleKey) {
  const Region copy = a->memory(Memory::heap, long_size);
  for (const Memory kind : all_memory) {
    for (const int steps : race_steps) {
      Region source = b->filled(kind, long_size, steps);
      const std::span<std::byte> bytes = source.bytes();
      auto read = a->peer.read(copy, a->import(source));
      advance(steps);
      source.release();
      if (kind == Memory::heap) clear(bytes);

      const Result<void> result = wait(read);
      EXPECT_TRUE(result ? holds(copy.bytes(), steps) : fails(result, Errc::stale_key)) << kind;
    }
  }
}

WEFT_ON_EVERY_LINK(ReleasingARegion);

using WhenAll = Pair;

TEST_P(WhenAll, WaitsForEveryOperationAlsoAfterOneFails) {
  const Region target = b->memory(Memory::heap, 8);
  const Bytes payload = pattern(large_size, 1);
  std::vector<Future<void>> operations;
  operations.push_back(a->peer.put(ConstBuffer{payload.data(), 8}, a->import(target).slice(1, 8)));
  operations.push_back(a->peer.send(Tag{1}, payload));
  auto all = when_all(std::move(operations));
  settle();
  EXPECT_FALSE(all.ready());

  EXPECT_TRUE(receives(b->worker, Tag{1}, large_size, 1));
  EXPECT_TRUE(fails(all, Errc::out_of_bounds));
}

TEST_P(WhenAll, JoinsOperationsOfTwoWorkers) {
  const Bytes payload = pattern(large_size, 1);
  const auto outcomes = must(when_all(a->peer.send(Tag{1}, payload), b->worker.receive(Tag{1})));
  EXPECT_TRUE(holds(std::get<1>(outcomes).bytes, 1));
}

TEST_P(WhenAll, PassesACancelToEveryOperation) {
  auto all = when_all(b->worker.receive(Tag{1}), b->worker.receive(Tag{2}));
  all.cancel();
  EXPECT_TRUE(fails(all, Errc::cancelled));

  Sends sends;
  for (const std::uint64_t tag : {1, 2}) {
    sends.add(a->peer, Tag{tag}, small_size, tag);
    EXPECT_TRUE(receives(b->worker, Tag{tag}, small_size, tag));
  }
}

WEFT_ON_EVERY_LINK(WhenAll);

}  // namespace
}  // namespace weft::test
