// Where a context's log lines go. Lines for a callback wait in a queue until their thread has left protocol code.
#pragma once

#include <weft/settings.hpp>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace weft::detail {

/// Writes a line to standard error.
void print_log_line(std::string_view text);

class LogSink : public std::enable_shared_from_this<LogSink> {
 public:
  using Function = std::function<void(LogLevel, std::string_view)>;

  // Any thread may call these.
  void set_callback(Function callback);
  // Relaxed: a line that races with `set_callback` may go either way.
  [[nodiscard]] bool has_callback() const noexcept { return has_callback_.load(std::memory_order_relaxed); }
  void write(LogLevel level, std::string text);

 private:
  struct Line {
    LogLevel level;
    std::string text;
    bool is_echo = false;  // The callback itself brought it about.
  };
  void deliver();

  std::atomic<bool> has_callback_{false};
  std::mutex mutex_;
  std::condition_variable call_ended_;
  std::shared_ptr<const Function> callback_;
  std::deque<Line> waiting_;
  std::uint64_t dropped_ = 0;
  std::thread::id deliverer_;  // The thread that empties the queue, if one does.
  std::uint64_t calls_ended_ = 0;
  bool is_delivering_echo_ = false;
};

}  // namespace weft::detail
