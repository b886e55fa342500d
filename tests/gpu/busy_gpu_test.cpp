// While a stream of the program's is busy, neither the worker nor the program's other streams wait for it.
//
// Each case holds a stream until its end. A call that waits for that stream makes the hold run out, which is checked.
#include "gpu/support/gpu_pair.hpp"

namespace weft::test {
namespace {

void expect_idle_stream_to_run(const Stream& idle, std::span<std::byte> bytes) {
  idle.set(bytes, std::byte{1});
  const OnGpu scope;
  WEFT_CUDA_CALL(cuStreamSynchronize, idle.handle());
}

class GpuBusy : public GpuPair {};

TEST_P(GpuBusy, UnmappingHoldsNobodyUp) {
  const std::span<std::byte> bytes = (*here)[near->make(Kind::gpu, 64)].span();
  const Move freed = prepare(Verb::put, gpu_to_gpu, one_block(2 * MiB));
  const Move released = prepare(Verb::put, {Kind::gpu, Kind::allocated}, one_block(2 * MiB));
  const Move mapped = prepare(Verb::put, gpu_to_gpu, scattered(3, {1000}));
  const Move unmapped = prepare(Verb::put, gpu_to_gpu, scattered(3, {1000}));
  for (const Move* move : {&freed, &released, &mapped}) must(start(*move));
  (*here)[unmapped.local].region();

  const Stream idle;
  Stream busy;
  busy.hold();
  far->discard(released.remote);
  far->run([block = freed.remote](Party& party) { party[block].free(); });
  EXPECT_TRUE(fails(start(freed), Errc::stale_key));
  Future<void> waiting = start(unmapped);
  // The sweep that finds the allocated memory gone comes within this time.
  for (const auto end = std::chrono::steady_clock::now() + 300ms; std::chrono::steady_clock::now() < end;) {
    must(start(mapped));
    expect_idle_stream_to_run(idle, bytes);
    std::this_thread::sleep_for(10ms);
  }
  EXPECT_TRUE(busy.is_still_held());
  busy.release();
  EXPECT_TRUE(succeeds(waiting));
  EXPECT_TRUE(arrived(unmapped));
}

WEFT_ON_ROUTES(GpuBusy, (std::vector<Route>{{"shm,cuda_ipc", Mode::threaded, Place::other_process}}));

/// For a new process, in which nothing has been loaded yet.
void put_while_busy(bool is_registered) {
  constexpr std::size_t size = 2 * MiB;
  End far{Place::other_process, {}, Mode::threaded};
  Party here{Settings{}, Mode::threaded};
  here.peer = must(here.worker.connect(far.run([](Party& party) {
    party.listener = party.worker.listen();
    return party.listener.address();
  })));
  const Block target = far.make(Kind::gpu, size + 64);
  const RemoteRegion remote = here.context.import_key(far.key(target));
  Allocation source{here.context, Kind::gpu, size, 0};
  const Allocation other{here.context, Kind::gpu, 64, 0};
  source.assign(pattern(size, 1));
  if (is_registered) source.region();

  const Stream idle;
  Stream busy;
  busy.hold();
  busy.set(other.span(), std::byte{2});
  must(here.peer.put(source.span().first(size - 100), remote.slice(0, size - 100)));
  must(here.peer.put(source.span().last(100), remote.slice(size - 100, 100)));
  if (std::getenv("CUDA_DEVICE_MAX_CONNECTIONS") != std::string_view{"1"})  // NOLINT(concurrency-mt-unsafe)
    expect_idle_stream_to_run(idle, other.span());
  EXPECT_TRUE(busy.is_still_held());
  busy.release();
  EXPECT_TRUE(equal(far.contents(target), image_after(Verb::put, {{0, 0, size}}, 1, target.size)));
}

TEST(GpuBusyStart, TheFirstPutOfABareBufferWaitsForNoKernel) {
  if (!why_no_gpu().empty()) GTEST_SKIP() << why_no_gpu();
  const Child child{[](const Channel&) { put_while_busy(false); }};
}

TEST(GpuBusyStart, APutWaitsForNoKernelWhereAllStreamsShareOneWorkQueue) {
  if (!why_no_gpu().empty()) GTEST_SKIP() << why_no_gpu();
  const std::vector<std::string> launcher{"env", "CUDA_DEVICE_MAX_CONNECTIONS=1"};
  {
    const Child child{[](const Channel&) { put_while_busy(false); }, launcher};
  }
  const Child child{[](const Channel&) { put_while_busy(true); }, launcher};
}

TEST(GpuBusyStart, AGpuOnWhichTheKernelsDoNotLoadIsNotCalledUsable) {
  if (!why_no_gpu().empty()) GTEST_SKIP() << why_no_gpu();
  // A real driver then takes neither the machine code nor the PTX.
  const Child child{[](const Channel&) {
                      const std::vector<TransportInfo> lanes = Context{}.transports();
                      const auto lane = std::ranges::find(lanes, "cuda_ipc", &TransportInfo::name);
                      ASSERT_NE(lane, lanes.end());
                      EXPECT_FALSE(lane->usable);
                      EXPECT_THAT(lane->details.at(0), ::testing::HasSubstr("kernels for compute capability"));
                    },
                    {"env", "CUDA_FORCE_PTX_JIT=1", "CUDA_DISABLE_PTX_JIT=1"}};
}

}  // namespace
}  // namespace weft::test
