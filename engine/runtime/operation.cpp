// Cancellation and deadlines, which reach an operation as tasks of their own.
#include "engine/runtime/operation.hpp"

namespace weft::detail {
namespace {

// Never destroyed, since a worker's thread may outlast the static destructors.
const Error* const spare_error = new Error{Errc::out_of_resources, "out of memory"};

}  // namespace

Error OperationBase::out_of_memory() noexcept { return *spare_error; }

class OperationBase::Interruption final : public Task, public Pooled {
 public:
  Interruption(OperationBase& operation, StateBase& state, Errc reason, Clock::time_point when)
      : foreseen_as(reason == Errc::cancelled ? ErrorInternals::foresee() : 0),
        operation_(operation),
        state_(&state),
        reason_(reason),
        when_(when) {}

  const std::uint64_t foreseen_as;

  void reject() noexcept override { delete this; }
  void run() noexcept override {
    if (state_->ready() || operation_.stop_reason_) return reject();
    if (reason_ != Errc::timed_out) return fire();
    if (operation_.deadline_ != nullptr && operation_.deadline_->when_ <= when_) return reject();
    operation_.drop_deadline();
    operation_.deadline_ = this;
    operation_.executor_.loop().set(timer_, when_);
  }

 private:
  void fire() {
    OperationBase& operation = operation_;
    const Ref<StateBase> keep_alive = state_;
    if (operation.deadline_ != this) operation.drop_deadline();
    operation.deadline_ = this;  // The operation deletes it when it ends, which may be inside `stop`.
    operation.stop_reason_ = reason_;
    // If it has not started, this overtook the operation, which another thread posted.
    if (operation.started_) operation.stop(reason_);
  }

  OperationBase& operation_;
  Ref<StateBase> state_;
  Errc reason_;
  Clock::time_point when_;
  Timer timer_{Callback::to<&Interruption::fire>(this)};
};

void OperationBase::request_stop(StateBase& state, Errc reason, Clock::time_point when) {
  if (when != Clock::time_point::max()) executor_.submit(*new Interruption{*this, state, reason, when});
}

void OperationBase::mark_if_foreseen(const Error& failure) const noexcept {
  if (deadline_ != nullptr && code_of(failure) == Errc::cancelled)
    ErrorInternals::mark_foreseen(failure, deadline_->foreseen_as);
}

void OperationBase::delete_deadline() noexcept { delete std::exchange(deadline_, nullptr); }

void OperationBase::reject() noexcept {
  is_rejected_ = true;
  finish_with(error(Errc::closed, "the worker was destroyed"));
}

Error OperationBase::stopped(Errc reason, std::string_view aftermath) {
  return or_out_of_memory([&] {
    return make_error(reason, reason == Errc::timed_out ? "the deadline passed" : "cancelled",
                      aftermath.empty() ? "" : ". ", aftermath);
  });
}

}  // namespace weft::detail
