// Ordering after a stream. An event is polled: a host function would never run once the context has failed.
#include <weft/cuda.hpp>

#include "actors/worker/worker_core.hpp"
#include "device/cuda/driver.hpp"
#include "engine/gpu/vigil.hpp"

namespace weft {
namespace detail::cuda {
namespace {

using namespace std::chrono_literals;

/// An event, recorded in a stream.
class Event : Immovable {
 public:
  explicit Event(CUstream stream) {
    require_driver();
    check(driver().cuStreamGetCtx(stream, &context_), "find the stream's context");
    const InContext in{context_};
    CUstreamCaptureStatus capture{};
    check(driver().cuStreamIsCapturing(stream, &capture), "look at the stream");
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
      Error{Errc::invalid_argument, "the stream is being captured, so its work does not run now"}.raise();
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
  CUcontext context_ = nullptr;
  CUevent event_ = nullptr;
};

class After final : public Operation<void>, WorkerCore::Tenant {
 public:
  After(WorkerCore& worker, std::unique_ptr<Event> event)
      : Operation(*worker.executor), worker_(worker), event_(std::move(event)) {}

 private:
  class Watcher final : Vigil {
   public:
    explicit Watcher(After& owner) : Vigil(owner.worker_.loop()), owner_(owner) { keep_vigil(); }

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
    if (worker_.is_stopping()) return evict();
    worker_.tenants.push_back(*this);
    watcher_.emplace(*this);
  }
  void stop(Errc reason) override { end(stopped(reason)); }
  void evict() override { end(WorkerCore::destroyed()); }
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

Future<void> after(const Worker& worker, CUstream_st* stream) {
  using namespace detail;
  const std::shared_ptr<WorkerCore>& core = Internals::core(worker);
  if (!core) return Future<void>{make_error(Errc::invalid_argument, "after: the worker was moved from")};
  auto event = attempt([&] { return std::make_unique<cuda::Event>(stream); });
  if (!event) return Future<void>{make_error(code_of(event.failure()), "after: ", event.message())};
  return launch<cuda::After>(*core->executor, *core, std::move(*event));
}

}  // namespace weft
