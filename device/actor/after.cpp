// Ordering after a stream. An event is polled: a host function would never run once the context has failed.
#include <weft/cuda.hpp>

#include "device/actor/handle_setup.hpp"
#include "device/actor/user_stream.hpp"
#include "device/cuda/detour.hpp"
#include "device/cuda/pointers.hpp"

namespace weft {
namespace detail::cuda {
namespace {

using namespace std::chrono_literals;

constexpr const char* instead_of_after = "Post after the graph's launch, or name another stream to wait for.";

/// Events that are no longer needed. During a detour a worker leaves them to the next thread that makes one.
class SpentEvents {
 public:
  void add(CUcontext context, CUevent event) {
    const std::scoped_lock lock{mutex_};
    events_.emplace_back(context, event);
  }
  void destroy_all() {
    std::unique_lock lock{mutex_};
    const auto spent = std::exchange(events_, {});
    lock.unlock();
    for (const auto& [context, event] : spent) {
      const InContext in{context};
      driver().cuEventDestroy(event);
    }
  }

 private:
  std::mutex mutex_;
  std::vector<std::pair<CUcontext, CUevent>> events_;
};

/// An event, recorded in a stream.
class Event : Immovable {
 public:
  Event(CUstream stream, int gpu) : context_(context_of(stream, gpu)) {
    const InContext in{context_};
    refuse_if_captured(stream, instead_of_after);
    process_wide<SpentEvents>().destroy_all();
    check(driver().cuEventCreate(&event_, CU_EVENT_DISABLE_TIMING), "make an event");
    const CUresult result = driver().cuEventRecord(event_, stream);
    if (result != CUDA_SUCCESS) driver().cuEventDestroy(event_);
    check(result, "record an event");
  }
  ~Event() {
    static_cast<void>(attempt([&] { process_wide<SpentEvents>().add(context_, event_); }));
    if (const PrimaryTurn turn; turn) process_wide<SpentEvents>().destroy_all();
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
  refuse_if_captured(stream, instead_of_after);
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
