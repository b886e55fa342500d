// Running a caller's function on the worker.
#include "actors/worker/worker_core.hpp"

namespace weft {
namespace detail {
namespace {

/// Completes when the worker gets to it, so that its continuation runs there.
class Turn final : public Operation<void> {
 public:
  explicit Turn(Executor& executor) noexcept : Operation(executor) {}
  void request() { executor_.submit(*this); }

 private:
  void start() override { finish(); }
  void stop(Errc /*reason*/) override {}
  [[nodiscard]] std::string describe() const override { return "run"; }
};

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

void WorkerCore::call(const std::function<void()>& function) {
  class Call final : public Operation<void> {
   public:
    Call(Executor& executor, const std::function<void()>& body) : Operation(executor), body_(body) {}

   private:
    void start() override {
      const auto run_body = [this] {
        const Result<void> result = attempt(body_);
        if (result) return finish();
        Operation::finish_with(result.failure());
      };
      if (const auto placed = attempt([&] { executor_.at_home(run_body); }); !placed)
        Operation::finish_with(placed.failure());
    }
    void finish_with(Error /*rejection*/) noexcept override { start(); }
    void stop(Errc /*reason*/) override {}
    [[nodiscard]] std::string describe() const override { return "call"; }
    const std::function<void()>& body_;
  };
  if (ThisThread::is_held() && !stopped_->ready() && !Executor::Entry{*executor}) {
    make_error(Errc::would_deadlock,
               "an active-message handler made a call that waits for another worker. Make it "
               "through that worker's run().")
        .raise();
  }
  auto* task = new Call{*executor, function};
  Future<void> done{task};
  executor->submit(*task);
  done.detail_state()->drive_until(Clock::time_point::max());
  done.get();
}

/// The reader looks for itself while an inline worker's thread is outside, and otherwise asks that thread.
void WorkerCore::inspect(const std::function<void()>& read) {
  const bool is_own = bool{Executor::Entry{*executor}};
  if (is_own || !is_inline || ThisThread::is_held()) return call(read);

  const Ref<Inspection> inspection{new Inspection{read}};
  const std::function<void()> answer = [&] { inspection->answer(); };
  if (!executor->look_inside(answer)) {
    inspection->add_ref();
    executor->post(*inspection);
  }
  // The thread may leave the worker without having seen the question, and stay away.
  while (!inspection->is_answered && !executor->look_inside(answer))
    std::this_thread::sleep_for(std::chrono::microseconds{50});
  if (inspection->failure) inspection->failure.raise();
}

}  // namespace detail

Future<void> Worker::prepare_turn() const { return Future<void>{new detail::Turn{*checked(core_).executor}}; }
void Worker::request_turn(detail::StateBase* state) { static_cast<detail::Turn*>(state)->request(); }

}  // namespace weft
