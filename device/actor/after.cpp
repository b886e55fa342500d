// Ordering after a stream. An event is polled: a host function would never run once the context has failed.
#include <weft/cuda.hpp>

#include "device/actor/handle_setup.hpp"
#include "device/cuda/pointers.hpp"

namespace weft {
namespace detail::cuda {
namespace {

using namespace std::chrono_literals;

/// The handle of a default stream names a different stream in each context, and none in a thread that has no context.
CUcontext context_of(CUstream stream, int gpu) {
  require_driver();
  if (gpu < -1 || gpu > UINT8_MAX) make_error(Errc::invalid_argument, "there is no GPU ", gpu).raise();
  CUcontext context = nullptr;
  if (stream != nullptr && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) {
    check(driver().cuStreamGetCtx(stream, &context), "find the stream's context");
    return context;
  }
  if (gpu != -1) return Device::get(static_cast<std::uint8_t>(gpu)).context();
  if (driver().cuCtxGetCurrent(&context) == CUDA_SUCCESS && context != nullptr) return context;
  make_error(Errc::invalid_argument, "this thread has chosen no GPU, so it has no default stream").raise();
}

/// To query such a stream, or to record an event in it, would end the capture with an error. Asking this does not.
void refuse_if_captured(CUstream stream) {
  CUstreamCaptureStatus capture{};
  const CUresult result = driver().cuStreamIsCapturing(stream, &capture);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
    make_error(Errc::invalid_argument, "the default stream cannot be used while a blocking stream is being captured. ",
               "Capture a non-blocking stream, or name another stream to wait for.")
        .raise();
  }
  check(result, "look at the stream");
  if (capture == CU_STREAM_CAPTURE_STATUS_NONE) return;
  make_error(Errc::invalid_argument, "the stream is being captured, so its work does not run now. ",
             "Post after the graph's launch, or name another stream to wait for.")
      .raise();
}

/// An event, recorded in a stream.
class Event : Immovable {
 public:
  Event(CUstream stream, int gpu) : context_(context_of(stream, gpu)) {
    const InContext in{context_};
    refuse_if_captured(stream);
    check(driver().cuEventCreate(&event_, CU_EVENT_DISABLE_TIMING), "make an event");
    const CUresult result = driver().cuEventRecord(event_, stream);
    if (result != CUDA_SUCCESS) driver().cuEventDestroy(event_);
    check(result, "record an event");
  }
  ~Event() {
    const InContext in{context_};
    driver().cuEventDestroy(event_);
  }

  [[nodiscard]] CUresult query() const noexcept {
    const InContext in{context_};
    return driver().cuEventQuery(event_);
  }

 private:
  CUcontext context_;
  CUevent event_ = nullptr;
};

class After final : public Operation<void>, WorkerCore::StopListener {
 public:
  After(WorkerCore& worker, std::unique_ptr<Event> event)
      : Operation(*worker.executor), worker_(worker), event_(std::move(event)) {}

 private:
  class Watcher final : TimedPoller {
   public:
    explicit Watcher(After& owner) : TimedPoller(owner.worker_.loop()), owner_(owner) { keep_polling(); }

   private:
    bool poll() override {
      const Clock::time_point now = Clock::now();
      if (now < next_query_) return false;
      // A query takes a microsecond of the worker's time, and many may be waiting.
      next_query_ = now + std::clamp<Clock::duration>((now - since_) / 32, 2us, 200us);
      const CUresult result = owner_.event_->query();
      if (result == CUDA_ERROR_NOT_READY) return false;
      owner_.end(result == CUDA_SUCCESS ? Error{} : failure_of(result, "finish the stream's work"));
      return true;
    }

    After& owner_;
    Clock::time_point since_ = Clock::now();
    Clock::time_point next_query_;
  };

  void start() override {
    if (worker_.is_stopping()) return on_worker_stop();
    worker_.stop_listeners.push_back(*this);
    watcher_.emplace(*this);
  }
  void stop(Errc reason) override { end(stopped(reason)); }
  void on_worker_stop() override { end(WorkerCore::destroyed()); }
  void end(const Error& cause) {
    unlink();
    watcher_.reset();
    event_.reset();
    if (cause) return finish_with(error(cause));
    finish();
  }
  [[nodiscard]] std::string describe() const override { return "after"; }

  WorkerCore& worker_;
  std::unique_ptr<Event> event_;
  std::optional<Watcher> watcher_;
};

}  // namespace
}  // namespace detail::cuda

Future<void> after(const Worker& worker, CUstream_st* stream, int gpu) {
  using namespace detail;
  return cuda::start_setup<void>("after", worker, [&](WorkerCore& core) {
    return launch<cuda::After>(*core.executor, core, std::make_unique<cuda::Event>(stream, gpu));
  });
}

bool is_idle(CUstream_st* stream, int gpu) {
  using namespace detail::cuda;
  const InContext in{context_of(stream, gpu)};
  refuse_if_captured(stream);
  const CUresult result = driver().cuStreamQuery(stream);
  if (result != CUDA_ERROR_NOT_READY) check(result, "finish the stream's work");
  return result == CUDA_SUCCESS;
}

int gpu_of(const void* address) {
  using namespace detail::cuda;
  if (!why_no_driver().empty() || is_host(address)) return -1;
  const PointerFacts facts = PointerFacts::of(address);
  return facts.memory_type == CU_MEMORYTYPE_DEVICE ? facts.ordinal : -1;
}

}  // namespace weft
