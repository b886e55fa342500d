// The tests of active messages: ucp_am_lat and ucp_am_bw. As in UCX's tool, a handler only counts what arrives, and
// has a large payload, or any that is bound for a GPU, land in the test's own buffer; answers come from the measuring
// loop.
#include <atomic>
#include <condition_variable>
#include <mutex>

#include "perf/workload.hpp"

namespace weft::apps::perf {
namespace {

constexpr std::uint16_t handler_id = 1;
constexpr std::uint64_t large_payload = std::uint64_t{32} << 10;

class Active final : public Workload {
 public:
  Active(Link& link, const Plan& run)
      : Workload(link, run), has_sleeper_(run.threaded && run.sleep), landings_(run.window) {}

  void open() override {
    if (run_.bytes() < large_payload && !run_.target_on_gpu) {
      link_.worker().on_active_message(handler_id, [this](const ActiveMessage& message) { on_message(message); });
    } else {
      link_.worker().on_active_header(
          handler_id, [this](std::span<const std::byte> /*header*/, Claim claim) { on_header(std::move(claim)); });
    }
    link_.agree({});  // Until both handlers are set, a message could reach the one from the size before.
  }

  void drive(Iterations iterations, Meter& meter) override {
    if (ping_pong_) return ping(*this, iterations, meter);
    stream_messages(iterations, meter, [this](std::uint64_t iteration) { return send(iteration); });
  }

  void serve(Iterations iterations) override {
    if (ping_pong_) return pong(*this, iterations);
    await_arrivals(iterations.end);
    pass_turn();
  }

  Future<void> send(std::uint64_t iteration) {
    prepare(iteration);
    return link_.peer().send_active(handler_id, {}, source_->payload(iteration));
  }
  void expect(std::uint64_t /*iteration*/) {}
  void take(std::uint64_t iteration) { await_arrivals(iteration + 1); }

 private:
  void on_message(const ActiveMessage& message) {
    if (run_.verify) {
      verify_number(announced_, "the size", message.payload.size(), run_.sizes.front());
      verify_element(announced_++, 0, message.payload);
    }
    count_arrival();
  }

  void on_header(Claim claim) {
    const std::uint64_t iteration = announced_++;
    Future<void>& landing = landings_[iteration % landings_.size()];
    landing = land(iteration, std::move(claim), std::move(landing));
  }

  /// A handler cannot wait for its place in the window to be free, but a coroutine can.
  Future<void> land(std::uint64_t iteration, Claim claim, Future<void> before) {
    if (before.valid()) co_await before;
    if (failure_) co_return;
    Future<Message> receiving = link_.worker().receive(std::move(claim), target_->payload(iteration));
    const Result<Message> message = co_await receiving.as_result();
    if (failure_) co_return;
    // Verifying GPU memory can fail too, and nobody would look at this coroutine's own error.
    failure_ = message && run_.verify ? attempt([&] { verify(iteration, *message); }).failure() : message.failure();
    if (failure_) {
      failed_.store(true, std::memory_order_release);  // Publishes `failure_` to `await_arrivals`.
      co_return;
    }
    count_arrival();
  }

  void verify(std::uint64_t iteration, const Message& message) {
    verify_number(iteration, "the size", message.size, run_.sizes.front());
    verify_target(iteration);
  }

  void count_arrival() {
    // Relaxed: only the worker's thread writes. Release: publishes any fault to the acquire in `await_arrivals`.
    arrivals_.store(arrivals_.load(std::memory_order_relaxed) + 1, std::memory_order_release);
    if (!has_sleeper_) return;
    const std::lock_guard lock{mutex_};
    arrived_.notify_one();
  }

  void await_arrivals(std::uint64_t count) {
    const auto reached = [&] { return arrivals_.load(std::memory_order_acquire) >= count; };
    while (!reached()) {
      if (failed_.load(std::memory_order_acquire)) failure_.raise();
      if (has_sleeper_) {
        link_.throw_if_gone();
        std::unique_lock lock{mutex_};
        arrived_.wait_for(lock, Link::patience, reached);
      } else {
        link_.idle();
      }
    }
  }

  const bool has_sleeper_;  // The measuring thread neither drives the worker nor polls.
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::atomic<std::uint64_t> arrivals_{0};
  std::atomic<bool> failed_{false};

  // Written on the worker's thread alone.
  Error failure_;
  std::uint64_t announced_ = 0;
  std::vector<Future<void>> landings_;
};

}  // namespace

std::unique_ptr<Workload> make_active(Link& link, const Plan& run) { return std::make_unique<Active>(link, run); }

}  // namespace weft::apps::perf
