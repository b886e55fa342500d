// Ordering an operation after a stream's work.
#include "gpu/support/gpu_pair.hpp"

#include <thread>

namespace weft::test {
namespace {

class AfterAStream : public GpuPair {
 protected:
  void SetUp() override {
    GpuPair::SetUp();
    if (IsSkipped()) return;
    stream.emplace();
    // First uses load kernels and allocate, and a driver may wait for a held stream before it does either.
    expect_still_working();
    must(after(here->worker, stream->handle()));
  }
  void TearDown() override {
    stream.reset();
    GpuPair::TearDown();
  }

  std::optional<Stream> stream;
};

TEST_P(AfterAStream, APutTakesWhatTheStreamWrote) {
  constexpr std::size_t size = 200 * KiB;
  const Block source = near->make(Kind::gpu, size), target = far->make(Kind::gpu, size);
  const std::span<std::byte> bytes = (*here)[source].span();
  const RemoteRegion remote = import(target);
  stream->set(bytes, std::byte{1});
  must(after(here->worker, stream->handle()));

  stream->hold();
  stream->set(bytes, std::byte{7});
  Future<void> put = after(here->worker, stream->handle()).then([&] {
    return here->peer.put(bytes, remote, {}, Completion::visible_at_target);
  });
  EXPECT_FALSE(put.wait_for(20ms));
  stream->release();
  ASSERT_TRUE(succeeds(put));
  EXPECT_TRUE(equal(far->contents(target), Bytes(size, std::byte{7})));
}

TEST_P(AfterAStream, NeitherTheWorkerNorAnotherStreamWaitsForIt) {
  const Move move = prepare(Verb::put, gpu_to_gpu, scattered(3, {1000}));
  must(start(move));
  const Stream other;
  stream->hold();
  Future<void> held = after(here->worker, stream->handle());
  EXPECT_TRUE(succeeds(after(here->worker, other.handle())));
  EXPECT_TRUE(succeeds(start(move)));
  EXPECT_FALSE(held.ready());
  stream->release();
  EXPECT_TRUE(succeeds(held));
}

TEST_P(AfterAStream, LaterWorkDoesNotCount) {
  Future<void> earlier = after(here->worker, stream->handle());
  stream->hold();
  Future<void> later = after(here->worker, stream->handle());
  EXPECT_TRUE(succeeds(earlier));
  EXPECT_FALSE(later.wait_for(5ms));
}

TEST_P(AfterAStream, ACancelOrADeadlineEndsOnlyItsOwnWait) {
  stream->hold();
  std::vector<Future<void>> others(100);
  for (Future<void>& other : others) other = after(here->worker, stream->handle());
  Future<void> cancelled = after(here->worker, stream->handle());
  cancelled.cancel();
  EXPECT_TRUE(fails(cancelled, Errc::cancelled));
  EXPECT_TRUE(fails(after(here->worker, stream->handle()).timeout(2ms), Errc::timed_out));
  for (const Future<void>& other : others) ASSERT_FALSE(other.ready());
  stream->release();
  EXPECT_TRUE(all_succeed(others));
}

TEST_P(AfterAStream, DestroyingTheWorkerEndsTheWait) {
  std::optional<Worker> worker{std::in_place, here->context, GetParam().mode};
  must(after(*worker, stream->handle()));
  stream->hold();
  Future<void> held = after(*worker, stream->handle());
  EXPECT_FALSE(held.wait_for(2ms));
  worker.reset();
  EXPECT_TRUE(fails(held, Errc::closed));
  const OnGpu scope;
  EXPECT_EQ(WEFT_TRY_CUDA(cuStreamQuery, stream->handle()), CUDA_ERROR_NOT_READY) << "the worker waited for the stream";
}

TEST_P(AfterAStream, TheDefaultStreamIsThatOfTheCurrentGpu) {
  const Block block = near->make(Kind::gpu, MiB), copy = near->make(Kind::pinned, MiB, 1);
  const OnGpu scope;
  const CUdeviceptr address = address_of((*here)[block].span().data());
  WEFT_CUDA_CALL(cuMemsetD8Async, address, 7, MiB, nullptr);
  WEFT_CUDA_CALL(cuMemcpyAsync, address_of((*here)[copy].span().data()), address, MiB, nullptr);
  must(after(here->worker, nullptr));
  EXPECT_TRUE(equal((*here)[copy].span(), Bytes(MiB, std::byte{7})));
}

TEST_P(AfterAStream, TheDefaultStreamOfAThreadWithoutAGpuIsRefused) {
  EXPECT_TRUE(fails(after(here->worker, nullptr), {Errc::invalid_argument, Errc::gpu_failure}));
}

TEST_P(AfterAStream, AThreadWithoutAGpuCanNameTheOneWhoseDefaultStreamItMeans) {
  const Block block = near->make(Kind::gpu, MiB), copy = near->make(Kind::pinned, MiB, 1);
  const std::byte* on_gpu = (*here)[block].span().data();
  {
    const OnGpu scope;
    WEFT_CUDA_CALL(cuMemsetD8Async, address_of(on_gpu), 7, MiB, nullptr);
    WEFT_CUDA_CALL(cuMemcpyAsync, address_of((*here)[copy].span().data()), address_of(on_gpu), MiB, nullptr);
  }
  EXPECT_EQ(gpu_of((*here)[copy].span().data()), -1);
  must(after(here->worker, nullptr, gpu_of(on_gpu)));
  EXPECT_TRUE(equal((*here)[copy].span(), Bytes(MiB, std::byte{7})));
  EXPECT_TRUE(is_idle(nullptr, gpu_of(on_gpu)));
}

using InAHostFunction = AfterAStream;

// CUDA allows no launch or copy there, so the put must not run on that thread, though the worker is asleep.
TEST_P(InAHostFunction, APutFromHostMemoryMayStart) {
  const Region source = here->context.allocate(256 * KiB);
  const Block target = far->make(Kind::gpu, source.size());
  const RemoteRegion remote = import(target);
  must(here->peer.put(source, remote));
  fill(source.bytes(), 7);
  std::promise<Future<void>> started;
  std::function<void()> put = [&] {
    std::this_thread::sleep_for(20ms);
    Future<void> future = here->peer.put(source, remote, {}, Completion::visible_at_target);
    future.wait_for(5ms);
    started.set_value(std::move(future));
  };
  const auto run = [](void* function) { (*static_cast<std::function<void()>*>(function))(); };
  const OnGpu scope;
  WEFT_CUDA_CALL(cuLaunchHostFunc, stream->handle(), run, &put);
  WEFT_CUDA_CALL(cuStreamSynchronize, stream->handle());
  ASSERT_TRUE(succeeds(started.get_future().get()));
  EXPECT_TRUE(holds(far->contents(target), 7));
}

WEFT_ON_ROUTES(InAHostFunction, (std::vector<Route>{{"shm,cuda_ipc", Mode::threaded, Place::same_process}}));
WEFT_ON_ROUTES(AfterAStream, (std::vector<Route>{{"shm,cuda_ipc", Mode::inline_progress, Place::same_process},
                                                 {"tcp", Mode::threaded, Place::same_process}}));

}  // namespace
}  // namespace weft::test
