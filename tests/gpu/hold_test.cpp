// Having a stream wait for an operation.
#include "gpu/support/gpu_pair.hpp"

#include "support/comes_true.hpp"

namespace weft::test {
namespace {

class HoldingUp : public GpuPair {
 protected:
  void SetUp() override {
    GpuPair::SetUp();
    if (IsSkipped()) return;
    stream.emplace();
    counter = here->context.allocate(8);
  }
  void TearDown() override {
    stream.reset();
    GpuPair::TearDown();
  }

  void copy_in_stream(Block to, Block from) {
    const OnGpu scope;
    WEFT_CUDA_CALL(cuMemcpyAsync, address_of((*here)[to].span().data()), address_of((*here)[from].span().data()),
                   from.size, stream->handle());
  }
  bool goes_on() {
    return eventually([&] { return is_idle(stream->handle()); });
  }
  Future<std::uint64_t> hold_for_counter(std::chrono::duration<double> limit = StreamHold::default_limit) {
    Future<std::uint64_t> reached = here->worker.wait_counter(counter, 1, here->peer);
    hold_up(stream->handle(), reached, limit);
    return reached;
  }

  std::optional<Stream> stream;
  Region counter;
};

TEST_P(HoldingUp, AStreamUsesEachLayerThatIsRead) {
  constexpr std::size_t layers = 4, size = 100 * KiB;
  std::vector<Block> sources, targets, copies;
  std::vector<RemoteRegion> keys;
  for (std::size_t layer = 0; layer < layers; ++layer) {
    sources.push_back(far->make(layer % 2 == 0 ? Kind::gpu : Kind::heap, size, layer + 1));
    targets.push_back(near->make(Kind::gpu, size));
    copies.push_back(near->make(Kind::gpu, size));
    keys.push_back(import(sources.back()));
  }
  std::vector<Future<void>> reads;
  for (std::size_t layer = 0; layer < layers; ++layer) {
    reads.push_back(here->peer.read((*here)[targets[layer]].span(), keys[layer]));
    hold_up(stream->handle(), reads.back());
    copy_in_stream(copies[layer], targets[layer]);
  }
  ASSERT_TRUE(goes_on());
  for (std::size_t layer = 0; layer < layers; ++layer) {
    EXPECT_TRUE(succeeds(reads[layer]));
    EXPECT_TRUE(equal(near->contents(copies[layer]), far->contents(sources[layer])));
  }
}

TEST_P(HoldingUp, AStreamOverwritesASourceOnlyOnceItHasBeenPut) {
  constexpr std::size_t size = 200 * KiB;
  const Block source = near->make(Kind::gpu, size), target = far->make(Kind::gpu, size);
  const std::span<std::byte> bytes = (*here)[source].span();
  const RemoteRegion remote = import(target);
  stream->set(bytes, std::byte{7});
  Future<void> put = after(here->worker, stream->handle()).then([&] { return here->peer.put(bytes, remote); });
  hold_up(stream->handle(), put);
  stream->set(bytes, std::byte{9});
  ASSERT_TRUE(goes_on());
  ASSERT_TRUE(succeeds(put));
  settle();
  EXPECT_TRUE(equal(far->contents(target), Bytes(size, std::byte{7})));
}

TEST_P(HoldingUp, EveryKindOfWorkGetsPastTheStream) {
  std::vector<Move> moves;
  for_each_way(all_pairings,
               [&](Verb verb, Pairing pairing) { moves.push_back(prepare(verb, pairing, scattered(3, {30'000}))); });
  const Block words = far->make(Kind::gpu, 8), own = near->make(Kind::gpu, 8);
  const RemoteRegion word = import(words);
  {
    const StreamHold hold{stream->handle(), 1h};
    stream->set((*here)[own].span(), std::byte{1});
    for (const Move& move : moves) EXPECT_TRUE(succeeds(start(move)));
    EXPECT_TRUE(succeeds(here->peer.fetch_add(word, 5)));
    EXPECT_FALSE(is_idle(stream->handle()));
  }
  ASSERT_TRUE(goes_on());
  for (const Move& move : moves) EXPECT_TRUE(arrived(move));
  EXPECT_EQ(far->word(words), 5U);
}

TEST_P(HoldingUp, APeersCounterLetsTheStreamGo) {
  Future<std::uint64_t> reached = hold_for_counter();
  advance(3);
  EXPECT_FALSE(is_idle(stream->handle()));
  far->start([key = counter.key()](Party& party) { return party.peer.fetch_add(party.context.import_key(key), 1); });
  EXPECT_TRUE(goes_on());
  EXPECT_EQ(must(reached), 1U);
}

TEST_P(HoldingUp, EveryFailureLetsTheStreamGoAndReachesTheFuture) {
  Future<std::uint64_t> cancelled = hold_for_counter();
  cancelled.cancel();
  EXPECT_TRUE(fails(cancelled, Errc::cancelled));
  EXPECT_TRUE(fails(hold_for_counter(1ms), Errc::timed_out));
  EXPECT_TRUE(goes_on());
  Future<std::uint64_t> ended = hold_for_counter();
  is_apart() ? far->kill() : here->destroy_worker();
  EXPECT_TRUE(fails(ended, is_apart() ? Errc::peer_lost : Errc::closed));
  EXPECT_TRUE(comes_true([&] { return is_idle(stream->handle()); }));
}

TEST_P(HoldingUp, TheLimitNeedsNoWorker) {
  StreamHold hold{stream->handle(), 1ms};
  EXPECT_TRUE(comes_true([&] { return is_idle(stream->handle()); }));
  EXPECT_EQ(hold.end_limit().code(), Errc::timed_out);
}

TEST_P(HoldingUp, ARefusalLeavesTheFutureAndTheCaptureWhole) {
  Future<std::uint64_t> reached = here->worker.wait_counter(counter, 1);
  const auto refusal = [&](std::chrono::duration<double> limit) {
    return attempt([&] { hold_up(stream->handle(), reached, limit); });
  };
  EXPECT_TRUE(fails(refusal(0s), Errc::invalid_argument, "above 0"));
  const OnGpu scope;
  WEFT_CUDA_CALL(cuStreamBeginCapture, stream->handle(), CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_TRUE(fails(refusal(1s), Errc::invalid_argument, "being captured"));
  CUgraph graph = nullptr;
  WEFT_CUDA_CALL(cuStreamEndCapture, stream->handle(), &graph);
  reached.cancel();
  EXPECT_TRUE(fails(reached, Errc::cancelled));
}

WEFT_ON_ROUTES(HoldingUp, (std::vector<Route>{{"shm,cuda_ipc", Mode::inline_progress, Place::same_process},
                                              {"shm,cuda_ipc", Mode::threaded, Place::other_process},
                                              {"tcp", Mode::threaded, Place::same_process}}));

}  // namespace
}  // namespace weft::test
