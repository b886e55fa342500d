// Weft shares a process with other CUDA code: it leaves that code's context and graph captures alone.
#include "gpu/support/gpu_pair.hpp"

namespace weft::test {
namespace {

CUcontext current_context() {
  CUcontext context = nullptr;
  WEFT_CUDA_CALL(cuCtxGetCurrent, &context);
  return context;
}

class GpuNeighbours : public GpuPair {
 protected:
  /// Calls `enter`, uses GPU memory in each way without any CUDA call of the test's own, and calls `leave`.
  void with_traffic_between(const std::function<void()>& enter, const std::function<void()>& leave) {
    constexpr std::size_t size = 200 * KiB;
    std::vector<Move> moves;
    for_each_way(main_pairings,
                 [&](Verb verb, Pairing pairing) { moves.push_back(prepare(verb, pairing, scattered(4, {20'000}))); });
    const Block source = near->make(Kind::gpu, size, 1), target = far->make(Kind::gpu, size);
    const RemoteRegion word = import(far->make(Kind::gpu, 8));
    const Stream stream;

    enter();
    for (const Move& move : moves) EXPECT_TRUE(succeeds(start(move, Signal::add(word))));
    for (const std::size_t length : {small_size, size}) {
      const Started receive =
          far->start([=](Party& party) { return party.worker.receive(Tag{1}, party[target].span()); });
      EXPECT_TRUE(succeeds(here->peer.send(Tag{1}, (*here)[source].span().first(length))));
      EXPECT_TRUE(succeeds(outcome(receive)));
    }
    EXPECT_TRUE(succeeds(here->peer.fetch_add(word, 1)));
    EXPECT_TRUE(succeeds(after(here->worker, stream.handle())));
    (*here)[moves[0].local].region() = {};
    here->destroy_worker();
    leave();

    for (const Move& move : moves) EXPECT_TRUE(arrived(move));
    EXPECT_TRUE(holds(far->contents(target), 1));
  }
};

TEST_P(GpuNeighbours, AThreadWithoutAContextIsLeftWithoutOneAndKeepsItsCaptureMode) {
  const auto check = [] {
    EXPECT_EQ(current_context(), nullptr);
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    WEFT_CUDA_CALL(cuThreadExchangeStreamCaptureMode, &mode);
    EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
  };
  with_traffic_between(check, check);
}

TEST_P(GpuNeighbours, ACaptureInGlobalModeSurvives) {
  if (is_simulated()) GTEST_SKIP() << "the simulated driver has no graphs";
  const Stream captured;
  const std::span<std::byte> bytes = (*here)[near->make(Kind::gpu, 64)].span();
  const OnGpu scope;
  with_traffic_between(
      [&] {
        WEFT_CUDA_CALL(cuStreamBeginCapture, captured.handle(), CU_STREAM_CAPTURE_MODE_GLOBAL);
        captured.set(bytes, std::byte{7});
        EXPECT_TRUE(fails(after(here->worker, captured.handle()), Errc::invalid_argument, "captur"));
      },
      [&] {
        CUgraph graph = nullptr;
        ASSERT_EQ(WEFT_TRY_CUDA(cuStreamEndCapture, captured.handle(), &graph), CUDA_SUCCESS);
        std::size_t nodes = 0;
        WEFT_CUDA_CALL(cuGraphGetNodes, graph, nullptr, &nodes);
        EXPECT_EQ(nodes, 1U);
        WEFT_CUDA_CALL(cuGraphDestroy, graph);
      });
}

WEFT_ON_ROUTES(GpuNeighbours, main_routes());

using GpuForeignContext = GpuNeighbours;

TEST_P(GpuForeignContext, StaysCurrentAndItsMemoryIsRefused) {
  const RemoteRegion remote = import(far->make(Kind::gpu, 64));
  CUcontext foreign = nullptr;
  with_traffic_between(
      [&] {
        CUctxCreateParams parameters{};
        WEFT_CUDA_CALL(cuCtxCreate, &foreign, &parameters, 0, 0);
        CUdeviceptr address = 0;
        WEFT_CUDA_CALL(cuMemAlloc, &address, 64);
        const MutableBuffer buffer{reinterpret_cast<void*>(address), 64};
        EXPECT_TRUE(fails(here->peer.send(Tag{2}, buffer), Errc::invalid_argument, "context"));
        EXPECT_TRUE(fails(here->peer.read(buffer, remote), Errc::invalid_argument, "context"));
        WEFT_CUDA_CALL(cuMemFree, address);
      },
      [&] {
        EXPECT_EQ(current_context(), foreign);
        WEFT_CUDA_CALL(cuCtxDestroy, foreign);
      });
}

WEFT_ON_ROUTES(GpuForeignContext, (std::vector<Route>{{"shm,cuda_ipc", Mode::inline_progress, Place::other_process}}));

TEST(GpuStart, HostTrafficDoesNotStartCudaAndAskingForTheLanesDoes) {
  if (!why_no_gpu().empty()) GTEST_SKIP() << why_no_gpu();
  const Child child{[](const Channel&) {
    CUcontext context = nullptr;
    const Side side{{}, Mode::threaded};
    const Listener listener = side.worker.listen();
    EXPECT_TRUE(delivers(must(side.worker.connect(listener.address())), side.worker));
    EXPECT_EQ(WEFT_TRY_CUDA(cuCtxGetCurrent, &context), CUDA_ERROR_NOT_INITIALIZED);
    const std::vector<TransportInfo> lanes = side.context.transports();
    const auto lane = std::ranges::find(lanes, "cuda_ipc", &TransportInfo::name);
    ASSERT_NE(lane, lanes.end());
    EXPECT_TRUE(lane->usable) << ::testing::PrintToString(lane->details);
    EXPECT_EQ(WEFT_TRY_CUDA(cuCtxGetCurrent, &context), CUDA_SUCCESS);
  }};
}

}  // namespace
}  // namespace weft::test
