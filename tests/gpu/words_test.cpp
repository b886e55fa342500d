// Signals after GPU data, and counters and atomics in GPU memory.
#include "gpu/support/gpu_pair.hpp"

#include <algorithm>

namespace weft::test {
namespace {

class GpuWords : public GpuPair {
 protected:
  Started far_waits_for(Block counter, std::uint64_t target) {
    return far->start(
        [=](Party& party) { return party.worker.wait_counter(party[counter].region().slice(0, 8), target); });
  }
};

TEST_P(GpuWords, EachAtomicGivesTheValueFromBeforeAndTouchesOneWord) {
  for (const Kind kind : {Kind::gpu, Kind::virtual_private, Kind::pool_shared}) {
    SCOPED_TRACE(kind);
    const Block words = far->make(kind, 24);
    const RemoteSlice word = import(words).slice(8, 8);
    constexpr std::uint64_t huge = ~std::uint64_t{0} - 1;
    EXPECT_EQ(must(here->peer.fetch_add(word, 5)), 0U);
    EXPECT_EQ(must(here->peer.swap(word, huge)), 5U);
    EXPECT_EQ(must(here->peer.compare_swap(word, 5, 6)), huge);
    EXPECT_EQ(must(here->peer.fetch_add(word, 9)), huge);
    EXPECT_EQ(must(here->peer.compare_swap(word, 7, 42)), 7U);
    Bytes wanted(24);
    store_word(wanted, 8, 42);
    EXPECT_TRUE(equal(far->contents(words), wanted));
  }
}

TEST_P(GpuWords, AdditionsFromTwoWorkersAreEachAppliedOnce) {
  constexpr std::size_t count = 600;
  const Block counter = far->make(Kind::gpu, 8);
  const RemoteRegion word = import(counter);
  const Worker second{here->context};
  Future<Endpoint> connected = second.connect(far->run([](Party& party) { return party.listener.address(); }));
  ASSERT_TRUE(eventually([&] { return connected.ready(); }));
  const std::array peers{here->peer, connected.get()};
  const Started reached = far_waits_for(counter, count);
  std::vector<Future<std::uint64_t>> additions(count);
  for (std::size_t i = 0; i < count; ++i) additions[i] = peers[i % 2].fetch_add(word, 1);
  std::vector<std::uint64_t> before = must(when_all(std::move(additions)));
  std::ranges::sort(before);
  for (std::size_t i = 0; i < count; ++i) ASSERT_EQ(before[i], i);
  EXPECT_EQ(outcome(reached).value(), count);
}

TEST_P(GpuWords, ACounterMovesOnceAndAfterTheDataOfEarlierPutsToo) {
  for (const Kind counter_kind : {Kind::gpu, Kind::allocated}) {
    for (const Pairing pairing :
         {main_pairings[0], main_pairings[1], main_pairings[2], Pairing{Kind::heap, Kind::heap}}) {
      SCOPED_TRACE(::testing::Message{} << "counter in " << counter_kind << ", data between " << pairing);
      const Move earlier = prepare(Verb::put, gpu_to_gpu, scattered(20, {20'000}));
      const Move own = prepare(Verb::put, pairing, scattered(2, {100}));
      const Block counter = far->make(counter_kind, 8);
      const Signal signal = Signal::add(import(counter), 3);
      const Started reached = far_waits_for(counter, 1);
      Future<void> first = start(earlier), second = start(own, signal);
      EXPECT_EQ(outcome(reached).value(), 3U);
      EXPECT_TRUE(arrived(earlier));
      EXPECT_TRUE(arrived(own));
      EXPECT_TRUE(succeeds(first));
      EXPECT_TRUE(succeeds(second));
      EXPECT_EQ(far->word(counter), 3U);
    }
  }
}

TEST_P(GpuWords, ANoteComesAfterAPutHasLandedOrAReadHasLeft) {
  for_each_way(main_pairings, [&](Verb verb, Pairing pairing) {
    const Move move = prepare(verb, pairing, scattered(20, {20'000}));
    const Started note = far->start([](Party& party) { return party.worker.next_note(); });
    Future<void> moved = start(move, Signal::note(move.seed));
    EXPECT_EQ(outcome(note).value(), move.seed);
    if (verb == Verb::read) {
      far->refill(move.remote, 0);
      must(moved);
    }
    EXPECT_TRUE(arrived(move));
    EXPECT_TRUE(verb == Verb::read || succeeds(moved));
  });
}

TEST_P(GpuWords, ACompletedPutOrAFlushMeansThatTheCounterHasMoved) {
  const Block counter = far->make(Kind::gpu, 8);
  const Signal signal = Signal::add(import(counter));
  const Move move = prepare(Verb::put, gpu_to_gpu, one_block(64));
  must(start(move, signal));
  EXPECT_EQ(far->word(counter), 1U);
  for (int i = 0; i < 50; ++i) here->peer.put(std::span<const Element>{}, signal);
  must(here->peer.flush());
  EXPECT_EQ(far->word(counter), 51U);
}

TEST_P(GpuWords, ASignalIsDroppedIfItsDataIsRefused) {
  const Block counter = far->make(Kind::gpu, 8);
  const Move move = prepare(Verb::put, gpu_to_gpu, one_block(1000));
  far->discard(move.remote);
  EXPECT_TRUE(fails(start(move, Signal::add(import(counter))), Errc::stale_key));
  settle();
  EXPECT_EQ(far->word(counter), 0U);
}

TEST_P(GpuWords, AWaitSeesWhatIsThereAlreadyAndEndsAtItsDeadlineOrACancel) {
  const Block counter = near->make(Kind::gpu, 16, 1);
  const Region& region = (*here)[counter].region();
  const std::uint64_t value = near->word(counter, 8);
  EXPECT_EQ(must(here->worker.wait_counter(region.slice(8, 8), 1)), value);
  EXPECT_TRUE(fails(here->worker.wait_counter(region.slice(8, 8), value + 1).timeout(3ms), Errc::timed_out));
  for (const int steps : gpu_race_steps) {
    Future<std::uint64_t> waiting = here->worker.wait_counter(region.slice(8, 8), value + 1);
    advance(steps);
    waiting.cancel();
    EXPECT_TRUE(fails(waiting, Errc::cancelled)) << steps;
  }
}

TEST_P(GpuWords, AMisalignedWordIsRefused) {
  const RemoteRegion aligned = import(far->make(Kind::gpu, 16));
  const RemoteRegion odd = import(far->make(Kind::gpu_sub_range, 8));
  for (const RemoteSlice& word : {aligned.slice(4, 8), odd.slice(0, 8)}) {
    EXPECT_TRUE(fails(here->peer.fetch_add(word, 1), Errc::misaligned));
    EXPECT_TRUE(fails(post(here->peer, Verb::put, {}, Signal::add(word)), Errc::misaligned));
  }
  EXPECT_TRUE(
      fails(here->worker.wait_counter((*here)[near->make(Kind::gpu_sub_range, 8)].region(), 1), Errc::misaligned));
  expect_still_working();
}

WEFT_ON_ROUTES(GpuWords, main_routes());

}  // namespace
}  // namespace weft::test
