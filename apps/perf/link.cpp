// Setting a link up, and what its two sides say to each other between measurements.
#include "perf/link.hpp"

#include <sched.h>

#include <stdexcept>
#include <thread>

#include "common/conversation.hpp"

namespace weft::apps::perf {
namespace {

WorkerOptions worker_options(const Plan& plan, std::optional<int> cpu) {
  return {.mode = plan.threaded ? Mode::threaded : Mode::inline_progress,
          .cpu = plan.threaded ? cpu : std::nullopt,
          .spin = plan.sleep ? std::chrono::nanoseconds::zero() : std::chrono::nanoseconds::max()};
}

/// The measuring thread borrows a threaded worker too, unless that sleeps, has a handler or serves a kernel.
bool drives_worker(const Plan& plan) {
  return !plan.threaded || !(plan.sleep || plan.from_kernel || plan.test().operation == Operation::active);
}

}  // namespace

Link::Link(const Context& context, const Plan& plan, Role role, std::optional<int> cpu)
    : role_(role),
      threaded_(plan.threaded),
      sleep_(plan.sleep),
      cpu_(drives_worker(plan) ? cpu : std::nullopt),
      context_(context),
      worker_(context, worker_options(plan, cpu)) {}

void Link::take_over() const {
  worker_.progress();
  if (!cpu_) return;
  cpu_set_t only{};
  CPU_SET(*cpu_, &only);
  if (sched_setaffinity(0, sizeof only, &only) != 0) {
    throw std::system_error{errno, std::generic_category(), "cannot run on CPU " + std::to_string(*cpu_)};
  }
}

void Link::attach(Endpoint peer) {
  peer_ = std::move(peer);
  closed_ = peer_.closed();
}

void Link::close() {
  if (role_ == Role::client) peer_.close().get();
  closed_.get();
}

std::string Link::exchange(const std::string& text) const {
  if (role_ == Role::client) tell(peer_, text);
  std::string theirs = hear(worker_, peer_);
  if (role_ == Role::server) tell(peer_, text);
  return theirs;
}

void Link::agree(const std::string& fault) const {
  const std::string theirs = exchange(fault);
  if (!fault.empty()) throw std::runtime_error{fault};
  if (!theirs.empty())
    throw std::runtime_error{(role_ == Role::client ? "at the server: " : "at the client: ") + theirs};
}

void Link::report_gone() {
  closed_.get();
  Error{Errc::closed, peer_.name() + " closed the connection in the middle of the test"}.raise();
}

void Link::poll() const {
  if (threaded_) {
    std::this_thread::yield();
  } else {
    worker_.progress();
  }
}

void Link::rest() const {
  if (threaded_) {
    std::this_thread::yield();
  } else {
    worker_.progress(patience);
  }
}

}  // namespace weft::apps::perf
