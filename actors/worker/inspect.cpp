// The reader looks for itself while an inline worker's thread is outside, and otherwise asks that thread.
#include "actors/worker/inspect.hpp"

#include "actors/worker/worker_core.hpp"

namespace weft::detail {
namespace {

/// Runs `read` once, on whichever thread gets to it first: the reader's, or the worker's.
class Inspection final : public Task, public Counted {
 public:
  explicit Inspection(const std::function<void()>& read) noexcept : read_(read) {}

  void answer() noexcept {
    if (is_taken_.exchange(true)) return;  // The reader, and its function, may be long gone.
    failure = attempt(read_).failure();
    is_answered = true;
  }
  void run() noexcept override {
    answer();
    release();
  }
  void reject() noexcept override { run(); }  // A stopped worker's state no longer changes.

  Error failure;
  std::atomic<bool> is_answered{false};

 private:
  const std::function<void()>& read_;
  std::atomic<bool> is_taken_{false};
};

}  // namespace

void inspect(WorkerCore& worker, const std::function<void()>& read) {
  Executor& executor = *worker.executor;
  const bool is_own = bool{Executor::Entry{executor}};
  if (is_own || !worker.is_inline || ThisThread::is_held()) return worker.call(read);

  const Ref<Inspection> inspection{new Inspection{read}};
  const std::function<void()> answer = [&] { inspection->answer(); };
  if (!executor.look_inside(answer)) {
    inspection->add_ref();
    executor.post(*inspection);
  }
  // The thread may leave the worker without having seen the question, and stay away.
  while (!inspection->is_answered && !executor.look_inside(answer))
    std::this_thread::sleep_for(std::chrono::microseconds{50});
  if (inspection->failure) inspection->failure.raise();
}

}  // namespace weft::detail
