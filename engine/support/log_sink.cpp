// Handing log lines over, one at a time and with no lock held.
#include "engine/support/log_sink.hpp"

#include <cstdio>

#include "engine/support/system.hpp"
#include "engine/support/text.hpp"
#include "engine/support/this_thread.hpp"

namespace weft::detail {
namespace {

/// Behind a callback that is stuck, further lines are only counted.
constexpr std::size_t most_lines_waiting = 4096;

}  // namespace

void print_log_line(std::string_view text) {
  const QuietWrites quiet;
  static_cast<void>(std::fputs(concat("weft: ", text, "\n").c_str(), stderr));
}

void LogSink::set_callback(Function callback) {
  // Declared before the lock, so that what the old callback owns is destroyed without it.
  auto other = callback ? std::make_shared<const Function>(std::move(callback)) : nullptr;
  std::unique_lock lock{mutex_};
  callback_.swap(other);
  has_callback_ = callback_ != nullptr;
  // The running callback may be waiting for the very worker that this thread drives.
  if (deliverer_ == std::this_thread::get_id() || ThisThread::is_held() || ThisThread::is_resuming()) return;
  call_ended_.wait(lock,
                   [&, before = calls_ended_] { return deliverer_ == std::thread::id{} || calls_ended_ != before; });
}

void LogSink::write(LogLevel level, std::string text) {
  if (!has_callback()) return print_log_line(text);
  {
    const std::scoped_lock lock{mutex_};
    const bool is_echo = deliverer_ == std::this_thread::get_id();
    // A callback that causes a line whenever it gets one would otherwise never be done.
    if (is_echo && is_delivering_echo_) return;
    if (waiting_.size() == most_lines_waiting) {
      ++dropped_;
      return;
    }
    waiting_.push_back({level, std::move(text), is_echo});
  }
  when_safe([self = shared_from_this()] { self->deliver(); });
}

void LogSink::deliver() {
  std::unique_lock lock{mutex_};
  if (deliverer_ != std::thread::id{}) return;  // That thread takes this line too.
  deliverer_ = std::this_thread::get_id();
  while (!waiting_.empty()) {
    const Line line = std::move(waiting_.front());
    waiting_.pop_front();
    if (waiting_.empty() && dropped_ != 0) {
      waiting_.push_back({LogLevel::warning,
                          concat(std::exchange(dropped_, 0), " log lines were dropped: the callback did not keep up")});
    }
    is_delivering_echo_ = line.is_echo;
    std::shared_ptr<const Function> callback = callback_;
    lock.unlock();
    try {
      callback ? (*callback)(line.level, line.text) : print_log_line(line.text);
    } catch (...) {
      // The place to report it is the one that has just failed.
    }
    callback.reset();
    lock.lock();
    ++calls_ended_;
    call_ended_.notify_all();
  }
  deliverer_ = {};
}

}  // namespace weft::detail
