// `Worker::wait_counter`, for a word on the host or on a GPU.
#include "actors/worker/peer.hpp"
#include "actors/worker/worker_core.hpp"
#include "engine/memory/race_hints.hpp"

namespace weft {
namespace detail {
namespace {

class CounterWait : public Operation<std::uint64_t>, WorkerCore::StopListener, CloseWaiter {
 public:
  CounterWait(WorkerCore& worker, const LocalBytes& counter, std::uint64_t target, Endpoint source)
      : Operation(*worker.executor), worker_(worker), counter_(counter), target_(target), source_(std::move(source)) {}

 protected:
  /// Has the wait told of the worker's stop, and of the loss of its peers. It may have ended on return.
  void listen_for_ends() {
    worker_.stop_listeners.push_back(*this);
    source_ ? Peer::of(source_)->lifecycle().wait_until_gone(*this) : worker_.losses.add_counter_wait(*this);
  }
  /// The peer may have moved the counter just before it went, so this fails only after another look.
  virtual void look_once_more(const Error& loss) = 0;
  virtual void give_up(const Error& cause) = 0;
  /// Succeeds with `seen`, unless there is a `cause`.
  void end(std::uint64_t seen, const Error& cause = {}) {
    StopListener::unlink();
    CloseWaiter::unlink();
    counter_ = {};
    source_ = {};
    cause ? finish_with(error(cause)) : finish(seen);
  }

  WorkerCore& worker_;
  HeldBytes counter_;
  std::uint64_t target_;

 private:
  void on_worker_stop() override { give_up(WorkerCore::destroyed()); }
  void on_gone(const Error& outcome) override {
    if (!source_) return look_once_more(outcome);
    const Peer& peer = *Peer::of(source_);
    look_once_more(or_out_of_memory([&] {
      const Error cause = peer.why_not_open();
      return make_error(code_of(cause), "connection to ", peer.name, ": ", cause.message());
    }));
  }
  [[nodiscard]] std::string describe() const override { return concat("wait for a counter to reach ", target_); }

  Endpoint source_;
};

class HostCounterWait final : public CounterWait, CounterWatch::Wait {
 public:
  HostCounterWait(WorkerCore& worker, const LocalBytes& counter, std::uint64_t goal, const Endpoint& source)
      : CounterWait(worker, counter, goal, source), Wait(reinterpret_cast<std::uint64_t*>(counter.data), goal) {}

 private:
  void start() override {
    if (const std::uint64_t now = Wait::value(); now >= target) return on_reached(now);
    if (worker_.is_stopping()) return give_up(WorkerCore::destroyed());
    worker_.counters().add(*this);
    listen_for_ends();
  }
  void look_once_more(const Error& loss) override {
    const std::uint64_t now = Wait::value();
    now >= target ? on_reached(now) : give_up(loss);
  }
  void stop(Errc reason) override { give_up(stopped(reason, concat("The counter stands at ", Wait::value(), "."))); }
  void on_reached(std::uint64_t reached) override {
    hint_acquire(word);
    Wait::unlink();
    end(reached);
  }
  void give_up(const Error& cause) override {
    Wait::unlink();
    end(0, cause);
  }
};

/// Kernels move a counter in GPU memory unseen, so it is fetched again and again.
class GpuCounterWait final : public CounterWait {
 public:
  using CounterWait::CounterWait;

 private:
  /// A fetch takes about 8 us. They follow each other at first, and then thin out.
  static constexpr std::chrono::milliseconds eager_for{2};
  static constexpr std::chrono::milliseconds longest_pause{10};

  void start() override {
    if (worker_.is_stopping()) return give_up(WorkerCore::destroyed());
    Result<PinnedBlock> copy = try_pin(counter_.gpu()->device, sizeof seen_);
    if (!copy) return give_up(copy.failure());
    copy_ = std::move(*copy);
    since_ = Clock::now();
    listen_for_ends();
    fetch();
  }

  void look_once_more(const Error& loss) override {
    loss_ = loss;
    if (timer_.is_set()) worker_.loop().set(timer_, std::chrono::nanoseconds{});
  }

  void fetch() {
    cause_ = loss_;
    if (counter_.is_freed()) return give_up({Errc::invalid_argument, "the counter " + freed_gpu_memory().message()});
    const GpuCopy copy{copy_.data(), counter_.data, sizeof seen_};
    worker_.gpu().copy(job_, counter_.gpu()->device, GpuMove::to_host, {&copy, 1});
  }

  void on_fetched() {
    if (job_.failure) return give_up(job_.failure);
    std::memcpy(&seen_, copy_.data(), sizeof seen_);
    if (seen_ >= target_) return conclude({});
    if (cause_) return conclude(cause_);
    const Clock::duration age = Clock::now() - since_;
    if (age < eager_for || loss_) return fetch();
    worker_.loop().set(timer_, std::min<Clock::duration>(age / 8, longest_pause));
  }

  void stop(Errc reason) override { give_up(stopped(reason, concat("The counter stood at ", seen_, "."))); }
  void give_up(const Error& cause) override {
    cause_ = cause;
    if (!job_.is_running()) conclude(cause_);
  }
  void conclude(const Error& cause) {
    timer_.cancel();
    copy_ = {};
    end(seen_, cause);
  }

  std::uint64_t seen_ = 0;
  PinnedBlock copy_;
  Error loss_;
  Error cause_;  // It fails with this, unless the fetch that is running finds the target reached.
  Clock::time_point since_;
  GpuJob job_{Callback::to<&GpuCounterWait::on_fetched>(this)};
  Timer timer_{Callback::to<&GpuCounterWait::fetch>(this), Timer::Kind::quiet};
};

Error check_counter(const Slice& counter, const Domain& domain, LocalBytes& bytes) {
  if (!resolve(counter, false, bytes)) return why_unusable(counter);
  if (bytes.size != 8)
    return make_error(Errc::invalid_argument, "is a slice of ", bytes.size, " bytes, but must have 8.");
  if (reinterpret_cast<std::uintptr_t>(bytes.data) % 8 != 0)
    return make_error(Errc::misaligned, "at offset ", counter.offset(), " is not 8-byte aligned.");
  if (&bytes.region->domain() != &domain) return {Errc::invalid_argument, "lies in a region of another context."};
  return {};
}

}  // namespace
}  // namespace detail

Future<std::uint64_t> Worker::wait_counter(const Slice& counter, std::uint64_t target, const Endpoint& source) const {
  using namespace detail;
  if (!core_) return Future<std::uint64_t>{worker_moved_from()};
  LocalBytes bytes;
  if (const Error error = check_counter(counter, core_->domain, bytes))
    return Future<std::uint64_t>{blame("wait_counter", "the counter", error)};
  if (source && &Peer::of(source)->worker() != core_.get())
    return Future<std::uint64_t>{
        Error{Errc::invalid_argument, "wait_counter: the source is an endpoint of another worker"}};
  if (!is_on_host(bytes)) return launch<GpuCounterWait>(*core_->executor, *core_, bytes, target, source);
  return launch<HostCounterWait>(*core_->executor, *core_, bytes, target, source);
}

}  // namespace weft
