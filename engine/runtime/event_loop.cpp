// The event loop. This is the only file of the library that sees Asio.
#include "engine/runtime/event_loop.hpp"

#include <boost/asio/bind_allocator.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/basic_stream_descriptor.hpp>

#include "engine/memory/mapping.hpp"
#include "engine/runtime/time_share.hpp"
#include "engine/support/pool_trim.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

namespace asio = boost::asio;
using namespace std::chrono_literals;

/// Polling again costs far less than entering and leaving the worker, and so notices a message sooner.
constexpr unsigned tries_per_turn = 32;
constexpr unsigned polls_before_unwatching = 64;
constexpr auto idle_before_arming = 2ms;
constexpr auto polling_after_arming = 1us;
constexpr auto armed_before_parking = 1ms;
/// A few stray messages are no reason to slow bulk data down for long, so the hurry lasts longer with each repeat.
constexpr std::chrono::milliseconds shortest_hurry{2}, longest_hurry{1000};
constexpr int hurry_growth = 8;

/// Turns what Asio throws into Weft's own error.
template <class Function>
auto with_asio(const char* what, Function function) {
  try {
    return function();
  } catch (const boost::system::system_error& failure) {
    errno = failure.code().value();
    throw_system_error(what, errno == ENOSPC ? "Raise sysctl fs.epoll.max_user_watches." : "");
  }
}

}  // namespace

// Asio has no accessor for its epoll descriptor, but an explicit instantiation may name a private member.
int asio::detail::epoll_reactor::* epoll_member() noexcept;
template <auto Member>
struct EpollMember {
  friend int asio::detail::epoll_reactor::* epoll_member() noexcept { return Member; }
};
template struct EpollMember<&asio::detail::epoll_reactor::epoll_fd_>;

struct EventLoop::Reactor {
  asio::io_context context{BOOST_ASIO_CONCURRENCY_HINT_UNSAFE};  // One thread at a time drives a worker.
  asio::executor_work_guard<asio::io_context::executor_type> guard{context.get_executor()};
  Mapping spare_memory;  // Never touched, so it counts only against limits on address space and overcommit.

  void watch_pool(EventLoop& loop) {
    if (pool_has_surplus() && !trim_timer.is_set()) loop.set(trim_timer, 1s);
  }
  void trim() { trim_pool(); }  // NOLINT(readability-convert-member-functions-to-static): a timer calls a member.
  Timer trim_timer{Callback::to<&Reactor::trim>(this), Timer::Kind::quiet};
};

/// Outlives its Watch until Asio has handed back the waits that were pending.
class Watch::Registration final : public Counted {
 public:
  using Descriptor = asio::posix::basic_stream_descriptor<asio::io_context::executor_type>;

  Registration(EventLoop& loop, int fd, Callback on_ready)
      : loop_(loop), descriptor_(loop.reactor_->context, fd), on_ready_(on_ready), fd_(fd) {}

  void await(Descriptor::wait_type type) {
    polls_ = 0;
    if (!descriptor_.is_open()) with_asio("watch a descriptor", [&] { descriptor_.assign(fd_); });
    bool& pending = type == Descriptor::wait_read ? reading_ : writing_;
    if (std::exchange(pending, true)) return;
    auto handler = [self = Ref<Registration>{this}, &pending](const boost::system::error_code& /*ignored*/) {
      pending = false;
      if (!self->descriptor_.is_open()) return;
      self->loop_.woken_ = true;
      self->on_ready_();
    };
    descriptor_.async_wait(type, asio::bind_allocator(PoolAllocator<std::byte>{}, std::move(handler)));
  }
  void note_polled() noexcept {
    if (descriptor_.is_open() && !reading_ && !writing_ && ++polls_ == polls_before_unwatching) end();
  }
  void end() noexcept { descriptor_.release(); }

 private:
  EventLoop& loop_;
  Descriptor descriptor_;
  Callback on_ready_;
  int fd_;
  unsigned polls_ = 0;
  bool reading_ = false;
  bool writing_ = false;
};

Watch::Watch(EventLoop& loop, int fd, Callback on_ready)
    : registration_(with_asio("watch a descriptor", [&] { return new Registration{loop, fd, on_ready}; })) {
  registration_->add_ref();
}

Watch::~Watch() {
  registration_->end();
  registration_->release();
}

void Watch::await_readable() { registration_->await(Registration::Descriptor::wait_read); }
void Watch::await_writable() { registration_->await(Registration::Descriptor::wait_write); }
void Watch::note_polled() noexcept { registration_->note_polled(); }

void Poller::wake() {
  if (state_ == State::parked) {
    index_ = loop_.pollers_.size();
    loop_.pollers_.push_back(this);
  }
  state_ = State::awake;
  disarm();
}

void Poller::park() noexcept {
  if (std::exchange(state_, State::parked) != State::parked) loop_.pollers_[index_] = nullptr;
}

EventLoop::EventLoop() : reactor_(with_asio("start an event loop", [] { return std::make_unique<Reactor>(); })) {
  pollers_.reserve(64);
  keep_spare_memory();
}

EventLoop::~EventLoop() = default;

[[gnu::always_inline]] inline bool EventLoop::poll_all() {
  bool worked = false;
  for (std::size_t index = 0; index < pollers_.size(); ++index) {  // NOLINT(modernize-loop-convert): it may grow.
    Poller* poller = pollers_[index];
    if (poller == nullptr || !poller->poll()) continue;
    is_busy_ |= std::exchange(worked, true);
    if (pollers_[index] != nullptr) poller->activate();
  }
  return worked;
}

void EventLoop::keep_spare_memory() noexcept {
  if (reactor_->spare_memory.size() == 0)
    static_cast<void>(attempt([&] { reactor_->spare_memory = Mapping::anonymous(16 * mib); }));
}

void EventLoop::break_down() noexcept {
  reactor_->spare_memory = {};
  try {
    breakdown_ = Error::from_current_exception();
    defer(recovery_);
  } catch (const std::bad_alloc&) {  // Not even an error can be made. What failed is tried again in the next turn.
  }
}

void EventLoop::recover() noexcept {
  recovery_.unlink();
  try {
    if (breakdown_ && recover_) recover_(std::exchange(breakdown_, {}));
  } catch (const std::exception&) {  // The next exception brings another try.
  }
}

template <class Step>
[[gnu::always_inline]] inline bool EventLoop::as_turn(Step step) {
  ++turns_;
  in_turn_ = true;
  bool worked = true;
  try {
    worked = step();
    if (!is_empty(deferred_)) worked |= run_deferred();
  } catch (const std::exception&) {
    is_about_to_sleep_ = false;
    break_down();
    recover();  // Before what has thrown is polled again.
    worked = true;
  }
  in_turn_ = false;
  return worked;
}

void EventLoop::call_next_in_line() noexcept {
  TimeShare* next = pop_front(line_);
  for (; !is_empty(line_) && next->debt_ns_ >= slice_ns(); next = pop_front(line_)) {
    next->debt_ns_ -= slice_ns();
    line_.push_back(*next);
  }
  if (is_empty(line_)) next->debt_ns_ = 0;
  if (next->resume_ != nullptr) defer(*next->resume_);
}

bool EventLoop::turn() {
  return as_turn([this] {
    if (!is_empty(line_)) call_next_in_line();
    tries_left_ = tries_per_turn;
    bool worked = false;
    const auto may_try_again = [&] { return std::exchange(has_pause_, false) || tries_left_-- > 1; };
    while (!(worked = poll_all()) && may_try_again() && is_empty(deferred_)) is_spinning_ = true;
    // Whoever waited for that work should not wait for the clock as well.
    const std::uint64_t skips = std::exchange(is_spinning_, !worked) ? 15 : 3;
    if ((std::exchange(is_busy_, false) || !worked || (turns_ & skips) == 0) && is_housekeeping_due()) [[unlikely]] {
      if (!is_empty(deferred_)) worked |= run_deferred();  // Answers go out before the system call.
      worked |= do_housekeeping(Clock::now());
    }
    return worked;
  });
}

bool EventLoop::run_deferred() {
  while (const Deferred* call = pop_front(deferred_)) Callback{call->callback_}();
  return true;
}

void EventLoop::set(Timer& timer, Clock::time_point when) {
  timer.cancel();
  timer.when_ = when;
  timers_.insert(timer);
}

/// Everything that is not worth doing on each turn: descriptors, timers, and putting idle pollers away.
bool EventLoop::do_housekeeping(Clock::time_point now) {
  is_spinning_ = false;
  if (std::exchange(was_hurried_anew_, false)) {
    const bool is_repeat = now < hurried_until_ + longest_hurry;
    hurry_ = is_repeat ? std::clamp(hurry_growth * hurry_, shortest_hurry, longest_hurry) : shortest_hurry;
    hurried_until_ = now + hurry_;
  }
  is_hurried_ = now < hurried_until_;
  reactor_->context.poll();
  while (!timers_.empty() && timers_.begin()->when_ <= now) {
    Timer& timer = *timers_.begin();
    timer.cancel();
    woken_ |= timer.kind_ == Timer::Kind::plain;
    Callback{timer.callback_}();
  }
  for (std::size_t index = 0; index < pollers_.size(); ++index) {  // NOLINT(modernize-loop-convert): it may grow.
    if (pollers_[index] != nullptr) age_poller(*pollers_[index], now);
  }
  reactor_->watch_pool(*this);
  std::erase(pollers_, nullptr);
  for (std::size_t index = 0; index < pollers_.size(); ++index) pollers_[index]->index_ = index;
  housekept_at_ns_ = rough_time_ns();
  return std::exchange(woken_, false);
}

void EventLoop::age_poller(Poller& poller, Clock::time_point now) {
  const bool awake = poller.state_ == Poller::State::awake;
  if (awake && std::exchange(poller.worked_, false)) {
    poller.since_ = now;
  } else if (awake) {
    if (now - poller.since_ > idle_before_arming) poller.go_idle(now);
  } else if (now - poller.since_ >= armed_before_parking) {
    const std::size_t index = poller.index_;
    const bool worked = poller.poll();
    woken_ |= worked;
    if (pollers_[index] == nullptr) return;
    if (worked) poller.activate();
    if (poller.state_ == Poller::State::armed) poller.park();
  }
}

void Poller::go_idle(Clock::time_point now) {
  state_ = State::armed;
  since_ = now;
  if (arm() == WakeUp::certain && state_ == State::armed) park();
}

/// Arms every poller. False if work turned up meanwhile.
bool EventLoop::prepare_to_sleep() {
  if (poll_all() || !is_empty(deferred_) || !is_empty(line_)) return false;
  const Clock::time_point now = Clock::now();
  bool racy = false;
  for (std::size_t index = 0; index < pollers_.size(); ++index) {  // NOLINT(modernize-loop-convert): it may grow.
    if (pollers_[index] == nullptr || pollers_[index]->state_ != Poller::State::awake) continue;
    pollers_[index]->go_idle(now);
    racy |= pollers_[index] != nullptr;
  }
  const Clock::time_point enough = Clock::now() + polling_after_arming;
  while (racy) {
    racy = Clock::now() < enough;
    if (poll_all()) return false;
  }
  const auto is_awake = [](const Poller* poller) {
    return poller != nullptr && poller->state_ == Poller::State::awake;
  };
  return is_empty(deferred_) && std::none_of(pollers_.begin(), pollers_.end(), is_awake);
}

/// Nothing if there is work.
std::optional<Clock::time_point> EventLoop::end_of_sleep() {
  is_about_to_sleep_ = true;
  const bool may_sleep = prepare_to_sleep();
  is_about_to_sleep_ = false;
  if (!may_sleep) return std::nullopt;
  reactor_->watch_pool(*this);
  Clock::time_point end = timers_.empty() ? Clock::time_point::max() : timers_.begin()->when_;
  for (const Poller* poller : pollers_) {
    if (poller != nullptr) end = std::min(end, poller->since_ + armed_before_parking);
  }
  return end;
}

bool EventLoop::sleep(Clock::time_point deadline) {
  return as_turn([&] {
    const std::optional<Clock::time_point> end = end_of_sleep();
    if (!end) return true;
    reactor_->context.run_one_until(std::min(deadline, *end));
    // What woke the loop is served before the next system call.
    return (woken_ && poll_all()) || do_housekeeping(Clock::now());
  });
}

std::optional<Clock::time_point> EventLoop::prepare_to_sleep_outside() {
  std::optional<Clock::time_point> end;
  const bool worked = as_turn([&] {
    end = end_of_sleep();
    // Asio may hold calls that the descriptor does not tell of.
    if (end) reactor_->context.poll();
    return std::exchange(woken_, false);
  });
  return worked ? std::nullopt : end;
}

int EventLoop::descriptor() const noexcept {
  return asio::use_service<asio::detail::epoll_reactor>(reactor_->context).*epoll_member();
}

}  // namespace weft::detail
