// An operation: a future's state that is also a task for a worker, and can be cancelled or given a deadline there.
#pragma once

#include <weft/future.hpp>

#include "engine/runtime/executor.hpp"
#include "engine/support/error_internals.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {

/// The part of an operation that does not depend on its value's type. Apart from `reject`, all of it runs on the
/// worker.
class OperationBase : public Task {
 protected:
  explicit OperationBase(Executor& executor) noexcept : executor_(executor) {}
  [[gnu::always_inline]] ~OperationBase() {
    if (posted_as_ == 0) return;
    if (Mailbox::Producer* producer = executor_.recent_producer()) producer->on_taken(posted_as_);
  }

  virtual void start() = 0;
  /// Ends the operation with `reason` as soon as its buffers are safe. Called at most once, after `start`.
  virtual void stop(Errc reason) = 0;
  /// How an error message begins: "put to 127.0.0.1:7400".
  [[nodiscard]] virtual std::string describe() const = 0;
  /// Completes the future with an error.
  virtual void finish_with(Error error) noexcept = 0;

  /// What `make` gives, or an error that needs no memory. An operation that is about to fail has often left every list,
  /// so nothing would complete it after an exception.
  template <class Make>
  [[nodiscard]] static Error or_out_of_memory(Make make) {
    try {
      return make();
    } catch (const std::bad_alloc&) {
      return out_of_memory();
    }
  }
  /// "put to 127.0.0.1:7400: `parts`".
  template <class... Parts>
  [[nodiscard]] Error error(Errc code, const Parts&... parts) const {
    return or_out_of_memory([&] { return make_error(code, describe(), ": ", parts...); });
  }
  /// The same for a cause that has a message of its own.
  [[nodiscard]] Error error(const Error& cause) const {
    Error named = error(code_of(cause), cause.message());
    if (!cause.is_outcome_unknown()) return named;
    return or_out_of_memory([&] { return ErrorInternals::with_unknown_outcome(named); });
  }
  /// The same for the failure of another operation, which this one reports after `preface`.
  [[nodiscard]] Error error_quoting(Errc code, const char* preface, const Error& earlier) const {
    return or_out_of_memory([&] { return ErrorInternals::quoting(error(code, preface, earlier.message()), earlier); });
  }
  /// `cause`, for an operation that may take effect all the same. `sentence` says what may happen.
  [[nodiscard]] static Error in_doubt(const Error& cause, const char* sentence) {
    return or_out_of_memory([&] {
      return ErrorInternals::with_unknown_outcome(
          make_error(code_of(cause), cause.message(), cause.message().ends_with('.') ? " " : ". ", sentence));
    });
  }
  /// The cause for a cancellation or a deadline.
  [[nodiscard]] static Error stopped(Errc reason, std::string_view aftermath = {});

  /// If `failure` is that of a cancel, it counts as seen from the moment that the program called for that.
  void mark_if_foreseen(const Error& failure) const noexcept;

  /// If so, its worker is gone, and `finish_with` runs on whichever thread found that out.
  [[nodiscard]] bool is_rejected() const noexcept { return is_rejected_; }

  void request_stop(StateBase& state, Errc reason, Clock::time_point when);
  void drop_deadline() noexcept {
    if (deadline_ != nullptr) [[unlikely]]
      delete_deadline();
  }

  Executor& executor_;

 public:
  void run() noexcept final {
    if (stop_reason_) [[unlikely]]
      return finish_with(error(stopped(*stop_reason_)));
    mark_started();
    Executor& executor = executor_;  // `this` may be gone once it has started.
    try {
      start();
    } catch (const std::exception&) {
      executor.loop().break_down();
    }
  }
  void post(Mailbox::Producer& me) {
    if (Executor& executor = executor_; executor.is_vacant() && executor.run_on_loan(*this, me)) [[unlikely]]
      return;
    posted_as_ = me.note(*this);
    if (posted_as_ % LoanTerms::posts_in_stream == 0) [[unlikely]]
      executor_.ask_if_streaming(me);
    executor_.post(*this, me);
  }
  void mark_started() noexcept { started_ = true; }
  void reject() noexcept final;

 private:
  class Interruption;
  static Error out_of_memory() noexcept;
  void delete_deadline() noexcept;

  Interruption* deadline_ = nullptr;  // Or the interruption that has stopped it.
  std::uint32_t posted_as_ = 0;
  std::optional<Errc> stop_reason_;
  bool started_ = false;
  bool is_rejected_ = false;
};

template <class T>
class Operation : public OperationBase, public State<T> {
 public:
  using Value = T;

  /// Exactly one `finish` or `finish_with` ends an operation. `this` may be gone on return.
  void finish(Stored<T> outcome = {}) noexcept {
    drop_deadline();
    this->succeed(std::move(outcome));
  }
  void finish_with(Error cause) noexcept override {
    drop_deadline();
    this->fail(std::move(cause));
  }

 protected:
  using OperationBase::OperationBase;

 private:
  void interrupt(Errc reason, Clock::time_point when) final { request_stop(*this, reason, when); }
  Executor* driver() noexcept final { return &executor_; }
  [[nodiscard]] bool has_fixed_driver() const noexcept final { return true; }
};

/// Makes an operation and hands it to its worker, for a caller that has tried to enter it.
template <class Kind, class... Arguments>
Future<typename Kind::Value> launch(const Executor::Entry& entry, Arguments&&... arguments) {
  auto* operation = new Kind{std::forward<Arguments>(arguments)...};
  Future<typename Kind::Value> future{operation};
  if (!entry) {
    operation->post(entry.producer());
  } else if constexpr (requires { operation->start(); }) {
    operation->mark_started();  // What `run` does, for a kind that lets its start be inlined.
    operation->start();
  } else {
    operation->run();
  }
  return future;
}

template <class Kind, class... Arguments>
Future<typename Kind::Value> launch(Executor& executor, Arguments&&... arguments) {
  return launch<Kind>(Executor::Entry{executor}, std::forward<Arguments>(arguments)...);
}

/// Has the worker call `function` at the end of a turn, after everything that any thread posted before.
/// If the worker is gone, `function` is only destroyed.
template <class Function>
void run_after_earlier_posts(Executor& executor, Function function) {
  struct Call final : Task, Pooled {
    Call(Executor& owner, Function&& body) : executor(owner), function(std::move(body)) {}
    void run() noexcept override { executor.loop().defer(later); }
    void reject() noexcept override { delete this; }
    void call() {
      executor.drain_mailbox();
      function();
      delete this;
    }
    Executor& executor;
    Function function;
    Deferred later{Callback::to<&Call::call>(this)};
  };
  executor.submit(*new Call{executor, std::move(function)});
}

}  // namespace weft::detail
