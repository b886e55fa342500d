// Waiting on the host for a counter in GPU memory. Kernels move it unseen, so it is fetched again and again.
#include "actors/worker/gpu_counter_wait.hpp"

#include "actors/worker/worker_core.hpp"

namespace weft::detail {
namespace {

using namespace std::chrono_literals;

/// A fetch takes about 8 us. They follow each other at first, and then thin out.
constexpr auto eager_for = 2ms;
constexpr auto longest_pause = 10ms;

class GpuCounterWait final : public Operation<std::uint64_t>, WorkerCore::StopListener {
 public:
  GpuCounterWait(WorkerCore& worker, const LocalBytes& counter, std::uint64_t target)
      : Operation(*worker.executor), worker_(worker), counter_(counter), target_(target) {}

 private:
  void start() override {
    if (worker_.is_stopping()) return give_up(WorkerCore::destroyed());
    Result<PinnedBlock> copy = try_pin(counter_.gpu()->device, sizeof seen_);
    if (!copy) return give_up(copy.failure());
    copy_ = std::move(*copy);
    worker_.stop_listeners.push_back(*this);
    since_ = Clock::now();
    fetch();
  }

  void fetch() {
    if (counter_.is_freed()) return give_up({Errc::invalid_argument, "the counter " + freed_gpu_memory().message()});
    const GpuCopy copy{copy_.data(), counter_.data, sizeof seen_};
    worker_.gpu().copy(job_, counter_.gpu()->device, GpuMove::to_host, {&copy, 1});
  }

  void on_fetched() {
    if (job_.failure) return give_up(job_.failure);
    std::memcpy(&seen_, copy_.data(), sizeof seen_);
    if (seen_ >= target_) {
      leave();
      return finish(seen_);
    }
    if (cause_) return give_up(cause_);
    const Clock::duration age = Clock::now() - since_;
    if (age < eager_for) return fetch();
    worker_.loop().set(timer_, std::min<Clock::duration>(age / 8, longest_pause));
  }

  void stop(Errc reason) override { give_up(stopped(reason, concat("The counter stood at ", seen_, "."))); }
  void on_worker_stop() override { give_up(WorkerCore::destroyed()); }
  void give_up(const Error& cause) {
    cause_ = cause;
    if (job_.is_running()) return;
    leave();
    finish_with(error(cause_));
  }
  void leave() noexcept {
    unlink();
    timer_.cancel();
    counter_ = {};
    copy_ = {};
  }
  [[nodiscard]] std::string describe() const override { return concat("wait for a counter to reach ", target_); }

  WorkerCore& worker_;
  HeldBytes counter_;
  std::uint64_t target_;
  std::uint64_t seen_ = 0;
  PinnedBlock copy_;
  Error cause_;
  Clock::time_point since_;
  GpuJob job_{Callback::to<&GpuCounterWait::on_fetched>(this)};
  Timer timer_{Callback::to<&GpuCounterWait::fetch>(this), Timer::Kind::quiet};
};

}  // namespace

Future<std::uint64_t> wait_gpu_counter(WorkerCore& worker, const LocalBytes& counter, std::uint64_t target) {
  return launch<GpuCounterWait>(*worker.executor, worker, counter, target);
}

}  // namespace weft::detail
