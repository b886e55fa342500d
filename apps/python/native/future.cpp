// Waiting for an operation, giving its outcome to Python, and seeing it out when its future is dropped.
#include "future.hpp"

#include <nanobind/stl/optional.h>

#include <thread>

#include "awaiting.hpp"
#include "streams.hpp"
#include "worker.hpp"

namespace weft::python {
namespace {
/// A round is a run of fruitless polls, between which the program has had no time for work of its own.
constexpr std::chrono::microseconds pause_that_ends_a_round{20};
constinit std::uint64_t round_of_polls = 1;
constinit Clock::time_point latest_poll_at;
}  // namespace

void Outcome::hold(std::shared_ptr<Subscription> subscription) {
  const std::scoped_lock lock{mutex_};
  if (!is_finished()) subscriptions_.push_back(std::move(subscription));
}

void Outcome::hold(StreamHold stream) {
  const std::scoped_lock lock{mutex_};
  if (!is_finished()) streams_.push_back(std::move(stream));
}

/// Streams go on last, so whoever has waited for one finds the outcome.
void Outcome::publish() {
  const std::scoped_lock lock{mutex_};
  for (StreamHold& stream : streams_) {
    // The exit closes what is left, which is no news. That a stream has gone on before is.
    if (const Error lapse = stream.end_limit(); lapse && (!error || error.code() == Errc::closed)) error = lapse;
  }
  // Release: publishes the outcome to the acquire load in `is_finished`.
  is_finished_.store(true, std::memory_order_release);
  streams_.clear();
  subscriptions_.clear();
}

void Unseen::add(std::shared_ptr<Outcome> outcome) {
  undecided_.push_back(std::move(outcome));
  if (undecided_.size() >= sift_at_) sift();
}

/// The earlier operations have ended, but their outcomes may take a few more steps to get here than the flush's did.
Error Unseen::failure(const Outcome& flush) {
  constexpr std::chrono::seconds patience{1};  // An inline worker takes no step meanwhile.
  std::optional<Clock::time_point> deadline;
  for (const std::shared_ptr<Outcome>& outcome : undecided_) {
    while (outcome->serial < flush.serial && !outcome->is_finished()) {
      if (!deadline) deadline = Clock::now() + patience;
      if (Clock::now() > *deadline) break;
      std::this_thread::yield();
    }
  }
  sift();
  return first_;
}

Error Unseen::take_failure(const Outcome& flush) {
  first_ = failure(flush);
  return std::exchange(first_, {});
}

void Unseen::sift() {
  std::erase_if(undecided_, [&](const std::shared_ptr<Outcome>& outcome) {
    if (!outcome->is_finished()) return false;
    if (!first_ && outcome->error.code() != Errc::cancelled) first_ = outcome->error;
    return true;
  });
  sift_at_ = 2 * undecided_.size() + 8;
}

bool Polled::has_come_round() noexcept {
  const Clock::time_point now = Clock::now();
  if (now - std::exchange(latest_poll_at, now) > pause_that_ends_a_round) ++round_of_polls;
  return std::exchange(round_, round_of_polls) == round_of_polls;
}

void Polled::start_round() noexcept {
  latest_poll_at = Clock::now();
  round_ = ++round_of_polls;
}

PyFuture::~PyFuture() {
  if (!outcome_) return;  // It was moved from.
  if (birth_.is_inherited()) {
    leak(std::pair{std::move(outcome_), std::move(finished_)});
    return;
  }
  if (role_ == Role::one_sided && !is_seen_ && owner_.is_valid()) endpoint_of(owner_).unseen.add(outcome_);
  if (holds_stream_ && !is_seen_) warn_if_it_fails();
  if (outcome_->is_finished()) return;
  if (role_ == Role::wait && !holds_stream_) finished_.cancel();
  if (keep_) outcome_->hold(Queue::for_callbacks().subscribe({}, std::move(keep_)));
}

Future<void>& PyFuture::own() {
  birth_.refuse_if_inherited();
  return finished_;
}

void PyFuture::raise_if_misused() const {
  if (!outcome_->error) return;
  for (const Errc code : {Errc::invalid_argument, Errc::out_of_bounds, Errc::length_mismatch, Errc::misaligned,
                          Errc::access_denied, Errc::mixed_memory, Errc::wrong_peer, Errc::limit_exceeded}) {
    if (outcome_->error.code() == code) throw Exception{outcome_->error};
  }
}

bool PyFuture::done(double seconds) {
  if (!outcome_->is_finished()) {
    Future<void>& finished = own();
    if (seconds == 0) return false;
    if (!wait_interruptibly(seconds_of(seconds), [&](Seconds slice) { return finished.wait_for(slice); })) return false;
  }
  if (!is_settled_) settle();
  return true;
}

bool PyFuture::poll(double seconds) {
  if (done(seconds)) return true;
  return seconds == 0 && owner_.is_valid() && !worker_of(owner_).is_inline && polled_.try_harder(finished_) && done();
}

/// Lets go of what the operation needed. Another thread may get the GIL whenever Python code runs or an object goes, so
/// the fields are set first.
void PyFuture::settle() {
  const nb::object owner = owner_;
  error_ = outcome_->error;
  if (role_ == Role::flush && !error_) error_ = endpoint_of(owner).unseen.take_failure(*outcome_);
  is_settled_ = true;
  if (!error_ && (called_at_ || std::holds_alternative<std::monostate>(outcome_->value))) {
    value_ = nb::none();
    owner_.reset();
  }
  keep_.reset();
}

void PyFuture::mark_seen() {
  is_seen_ = true;
  if (error_ && ticket_ && !birth_.is_inherited()) endpoint_of(owner_).line->forgive(*ticket_);
}

nb::object PyFuture::wait(std::optional<double> seconds) {
  if (seconds) set_timeout(*seconds);
  done(for_ever.count());
  mark_seen();
  if (error_) throw Exception{error_};
  if (!value_.is_valid()) {
    nb::object value = worker_of(owner_).to_python(outcome_);
    if (!value_.is_valid()) value_ = std::move(value);
  }
  return value_;
}

nb::object PyFuture::error() {
  if (!poll(0)) return nb::none();
  mark_seen();
  return error_ ? exception_for(error_) : nb::none();
}

nb::object PyFuture::unseen_error() { return is_seen_ || birth_.is_inherited() ? nb::none() : error(); }

nb::object PyFuture::timing() {
  static constinit FromPackage make{"weft.records", "Timing"};
  if (!called_at_) refuse(Errc::invalid_argument, "only a put or a read has a timing");
  const auto [bytes, finished_at] = transferred();
  return make(bytes, Seconds{finished_at - called_at_.value_or(finished_at)}.count());
}

Transferred PyFuture::transferred() {
  wait({});
  return std::get<Transferred>(outcome_->value);
}

void PyFuture::await_verdict() {
  constexpr double longest_turn_seconds = 0.1;
  done(longest_turn_seconds);
}

void PyFuture::notify(Queue& queue, nb::object listener) {
  birth_.refuse_if_inherited();
  std::shared_ptr<Subscription> subscription = queue.subscribe(std::move(listener));
  subscription->last_words = [] { return nb::make_tuple(); };
  outcome_->hold(std::move(subscription));
}

void PyFuture::hold_up(nb::handle stream, double limit_seconds) {
  birth_.refuse_if_inherited();
  refuse_if_undriven("hold_up");
  const Seconds limit = seconds_of(limit_seconds);
  const CudaStream named = named_stream(stream).value_or(CudaStream{});
  // What the worker starts before the hold is ahead of it on the GPU, and so can run beside the program's kernels.
  std::shared_ptr<Worker> worker;
  if (!has_finished() && owner_.is_valid()) static_cast<void>(attempt([&] { worker = worker_of(owner_).open(); }));
  outcome_->hold(without_gil([&] {
    if (worker) std::exchange(worker, nullptr)->run(detail::Anywhere{[] {}}).wait_for(std::chrono::milliseconds{1});
    return StreamHold{named.handle, limit.count() > 0 ? limit + StreamHold::grace : limit, named.gpu};
  }));
  holds_stream_ = true;
  finished_.timeout(limit);
}

/// A stream would compute with the wrong bytes, and nobody is left to ask. The worker stays for as long as it is
/// needed.
void PyFuture::warn_if_it_fails() {
  static constinit FromPackage warn{"weft._callbacks", "warn_of_released_stream"};
  if (Py_IsInitialized() == 0) return;
  Unseen* const flushed = role_ == Role::flush && !is_settled_ ? &endpoint_of(owner_).unseen : nullptr;
  if (outcome_->is_finished() && !outcome_->error && !error_ && flushed == nullptr) return;
  const nb::error_scope earlier_exception;
  static_cast<void>(attempt([&] {
    auto subscription =
        Queue::for_callbacks().subscribe(nb::borrow(warn.get()), std::make_shared<const nb::object>(owner_));
    // The outcome holds the subscription only until it has finished, which it always does.
    subscription->last_words = [outcome = outcome_, known = error_, flushed] {
      Error failure = known ? known : outcome->error;
      if (!failure && flushed != nullptr) failure = flushed->failure(*outcome);
      const bool is_news = failure && failure.code() != Errc::cancelled;
      return is_news ? nb::object{nb::make_tuple(exception_for(failure))} : nb::object{};
    };
    outcome_->hold(std::move(subscription));
  }));
}

void PyFuture::refuse_if_undriven(const char* what) const {
  if (!owner_.is_valid() || !worker_of(owner_).is_inline) return;
  refuse(Errc::invalid_argument,
         std::string{what} + " needs a threaded worker: nothing would drive an inline one. Call wait().");
}

void bind_future(nb::module_& module) {
  static constinit FromPackage bound_to{"functools", "partial"};
  static constinit FromPackage checked{"weft._callbacks", "checked"};
  static constinit FromPackage ask_at_exit{"weft._callbacks", "ask_at_exit"};
  using Self = nb::pointer_and_handle<PyFuture>;
  nb::class_<PyFuture> future{module, "Future", nb::is_generic(), nb::is_weak_referenceable()};
  future.def("wait", &PyFuture::wait, "timeout"_a = nb::none())
      .def("done", &PyFuture::poll, "within"_a = 0.0)
      .def("error", &PyFuture::error)
      .def("timing", &PyFuture::timing)
      .def("cancel", &PyFuture::cancel)
      .def(
          "timeout",
          [](Self self, double seconds) {
            self.p->set_timeout(seconds);
            return nb::borrow(self.h);
          },
          "seconds"_a)
      .def(
          "hold_up",
          [](Self self, nb::handle stream, double limit) {
            self.p->hold_up(stream, limit);
            ask_at_exit(self.h);
            return nb::borrow(self.h);
          },
          "stream"_a, "limit"_a = Seconds{StreamHold::default_limit}.count())
      .def(
          "add_done_callback",
          [](Self self, nb::handle callback) {
            self.p->notify(Queue::for_callbacks(), bound_to(checked(callback), self.h));
          },
          "callback"_a)
      .def("_unseen_error", &PyFuture::unseen_error)
      .def("_notify", &PyFuture::notify, "queue"_a, "listener"_a);
  bind_awaiting(module, future);
}

}  // namespace weft::python
