// Cancels and deadlines at each point of a GPU operation: once its future is ready, its buffer is the caller's again.
#include "gpu/support/gpu_pair.hpp"

namespace weft::test {
namespace {

class GpuCancelling : public GpuPair {
 protected:
  static constexpr std::size_t bulk = 600 * KiB + 1;

  /// Cancels and deadlines take turns.
  template <class T>
  Result<T> interrupt(Future<T>& future, int steps) {
    advance(steps);
    by_deadline_ = !by_deadline_;
    by_deadline_ ? static_cast<void>(future.timeout(0ns)) : future.cancel();
    Result<T> result = wait(future);
    EXPECT_TRUE(result || fails(result, by_deadline_ ? Errc::timed_out : Errc::cancelled)) << result.message();
    return result;
  }

 private:
  bool by_deadline_ = false;
};

TEST_P(GpuCancelling, APutOrReadLetsGoOfItsBuffer) {
  for_each_way(main_pairings, [&](Verb verb, Pairing pairing) {
    const Move move = prepare(verb, pairing, scattered(12, {50 * KiB}));
    const Bytes wanted = image(move);
    for (const int steps : gpu_race_steps) {
      SCOPED_TRACE(::testing::Message{} << "after " << steps << " steps");
      if (verb == Verb::put) near->refill(move.local, move.seed);
      Future<void> transfer = start(move);
      if (interrupt(transfer, steps)) {
        EXPECT_TRUE(arrived(move));
      }
      near->refill(move.local, verb == Verb::put ? 1 : 0);
      settle();
      ASSERT_TRUE(verb == Verb::put ? partly_equal(destination(move), wanted) : untouched(destination(move)));
    }
  });
  expect_still_working();
}

TEST_P(GpuCancelling, APutDoesNotLandOnALaterOne) {
  for (const Pairing pairing : main_pairings) {
    SCOPED_TRACE(pairing);
    const Block aborted = near->make(pairing.first, bulk, 1), target = far->make(pairing.second, bulk);
    // From host memory and small, so that it takes another way, and a quicker one.
    const Bytes later = pattern(small_size, 2);
    const RemoteRegion remote = import(target);
    for (const int steps : gpu_race_steps) {
      Future<void> put = here->peer.put((*here)[aborted].span(), remote);
      static_cast<void>(interrupt(put, steps));
      must(here->peer.put(later, remote.slice(bulk - small_size, small_size)));
      settle();
      const Bytes contents = far->contents(target);
      ASSERT_TRUE(holds(std::span{contents}.last(small_size), 2)) << "after " << steps << " steps";
    }
  }
}

TEST_P(GpuCancelling, AReceiveGetsTheMessageOrLeavesItForTheNext) {
  for (const std::size_t size : {small_size, bulk}) {
    const Block source = far->make(Kind::gpu, size, 1);
    const Block first = near->make(Kind::gpu, size), second = near->make(Kind::gpu, size);
    for (const int steps : gpu_race_steps) {
      SCOPED_TRACE(::testing::Message{} << size << " bytes after " << steps << " steps");
      Future<Message> receive = here->worker.receive(Tag{1}, (*here)[first].span());
      const Started send = far->start([=](Party& party) { return party.peer.send(Tag{1}, party[source].span()); });
      const bool has_received = static_cast<bool>(interrupt(receive, steps));
      if (!has_received) {
        near->refill(first, 0);
        must(here->worker.receive(Tag{1}, (*here)[second].span()));
      }
      EXPECT_TRUE(succeeds(outcome(send)));
      settle();
      EXPECT_TRUE(holds(near->contents(has_received ? first : second), 1));
      EXPECT_TRUE(untouched(near->contents(has_received ? second : first)));
      ASSERT_TRUE(nothing_waits(here->worker));
      for (const Block block : {first, second}) near->refill(block, 0);
    }
  }
}

TEST_P(GpuCancelling, ACancelledReceiveLetsNoMessageOvertakeAnother) {
  const std::array sources{far->make(Kind::heap, small_size, 1), far->make(Kind::heap, small_size, 2)};
  for (const int steps : gpu_race_steps) {
    SCOPED_TRACE(::testing::Message{} << "after " << steps << " steps");
    const Block first = near->make(Kind::gpu, small_size), second = near->make(Kind::gpu, small_size);
    for (const Block source : sources)
      outcome(far->start([=](Party& party) { return party.peer.send(Tag{1}, party[source].span()); })).value();
    outcome(far->start([](Party& party) { return party.peer.flush(); })).value();
    Future<Message> earlier = here->worker.receive(Tag{1}, (*here)[first].span());
    Future<Message> later = here->worker.receive(Tag{1}, (*here)[second].span());
    const bool has_received = static_cast<bool>(interrupt(earlier, steps));
    ASSERT_TRUE(succeeds(later));
    if (!has_received) must(here->worker.receive(Tag{1}, (*here)[first].span()));
    EXPECT_TRUE(holds(near->contents(first), has_received ? 1 : 2));
    EXPECT_TRUE(holds(near->contents(second), has_received ? 2 : 1));
  }
}

TEST_P(GpuCancelling, ASendArrivesWholeOrNotAtAll) {
  std::uint64_t tag = 0;
  for (const std::size_t size : {small_size, bulk}) {
    const Block source = near->make(Kind::gpu, size), target = far->make(Kind::gpu, size);
    for (const int steps : gpu_race_steps) {
      SCOPED_TRACE(::testing::Message{} << size << " bytes after " << steps << " steps");
      near->refill(source, ++tag);
      const Started receive =
          far->start([=](Party& party) { return party.worker.receive(Tag{tag}, party[target].span()); });
      Future<void> send = here->peer.send(Tag{tag}, (*here)[source].span());
      const bool was_sent = static_cast<bool>(interrupt(send, steps));
      near->refill(source, 0);
      if (!was_sent) {
        settle();
        far->run([index = receive.index](Party& party) { party.started[index].cancel(); });
      }
      const Result<std::uint64_t> received = outcome(receive);
      EXPECT_TRUE(received || !was_sent) << received.message();
      EXPECT_TRUE(received ? holds(far->contents(target), tag) : fails(received, {Errc::cancelled, Errc::withdrawn}));
    }
  }
  expect_message(*near, *far, gpu_to_gpu, small_size);
}

TEST_P(GpuCancelling, AnAtomicIsAppliedAtMostOnce) {
  const Block counter = far->make(Kind::gpu, 8);
  const RemoteRegion word = import(counter);
  std::uint64_t succeeded = 0;
  for (const int steps : gpu_race_steps) {
    Future<std::uint64_t> addition = here->peer.fetch_add(word, 1);
    if (interrupt(addition, steps)) ++succeeded;
  }
  EXPECT_THAT(must(here->peer.fetch_add(word, 0)),
              ::testing::AllOf(::testing::Ge(succeeded), ::testing::Le(gpu_race_steps.size())));
}

TEST_P(GpuCancelling, ADeadlineEndsAWaitForAPeerThatStandsStill) {
  // Within one process, mapped memory needs nothing from its owner.
  const bool may_succeed = has_cuda_ipc() && !is_apart();
  for_each_way(std::array{gpu_to_gpu}, [&](Verb verb, Pairing pairing) {
    const Move move = prepare(verb, pairing, scattered(4, {50 * KiB}));
    far->pause();
    const Result<void> result = wait(start(move).timeout(3ms));
    far->resume();
    EXPECT_TRUE((result && may_succeed) || fails(result, Errc::timed_out)) << result.message();
    ASSERT_TRUE(succeeds(start(move)));
    EXPECT_TRUE(arrived(move));
  });
}

WEFT_ON_ROUTES(GpuCancelling, main_routes());

}  // namespace
}  // namespace weft::test
