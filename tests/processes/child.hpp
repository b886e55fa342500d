// Runs part of a test in another process.
//
// A child is this binary started afresh, because a bare fork of a process with threads is not safe. Its part is a
// lambda without captures, which has the same number in every process. It dies with its parent, and what fails in it
// fails the test.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace weft::test {

/// Short texts between a parent and its child, outside Weft. Waiting for one drives no worker.
class Channel {
 public:
  explicit Channel(int socket) : socket_(socket) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  /// Each of these throws if the other process is gone, or stays silent until the deadline.
  void tell(std::string_view text) const;
  [[nodiscard]] std::string hear() const;
  void await(std::string_view expected) const;
  /// Waits up to `longest` until one of them has a text, or has ended.
  static bool any_has_news(const std::vector<const Channel*>& channels, std::chrono::nanoseconds longest);

  /// In a child: the next text however long it takes, or nothing once the parent has called `finish`.
  [[nodiscard]] std::optional<std::string> next_command() const;
  /// In a child: returns once the parent has called `finish`.
  void await_finish() const;

 protected:
  int socket_;
};

using Role = void (*)(const Channel& parent);
std::size_t add_role(Role role) noexcept;
template <class Lambda>
inline const std::size_t role_number = add_role([](const Channel& parent) { Lambda{}(parent); });

/// If the arguments are those of a child, plays its role and returns its exit status.
std::optional<int> play_role(int argc, char** argv);

/// Runs a program, and returns what it printed if it failed.
std::optional<std::string> failure_of(const std::vector<std::string>& command);

class Child : public Channel {
 public:
  /// `launcher` is a command that sets the child up and then executes the rest of its arguments.
  /// Call it on the main thread: the child dies with the thread that started it.
  template <class Lambda>
  explicit Child(Lambda /*role*/, const std::vector<std::string>& launcher = {}) : Channel(-1) {
    start(role_number<Lambda>, launcher);
  }
  /// Calls `finish`, or `kill` if the test has failed already.
  ~Child();

  [[nodiscard]] pid_t pid() const { return pid_; }

  /// Lets the child come to its end, and fails the test unless it succeeded.
  void finish();
  /// Sends SIGKILL, and returns when the child is gone. Fails the test if it had ended by itself.
  void kill();

  /// Sends SIGSTOP, and returns when all its threads stand still.
  void stop();
  /// Returns when the child has stopped itself. Throws if it does not.
  void await_stop();
  void resume() const;

 private:
  void start(std::size_t role, const std::vector<std::string>& launcher);
  /// The status of the next change that `waitpid` reports with these options, or nothing at the deadline.
  std::optional<int> next_status(int options);

  pid_t pid_ = -1;  // Until it is reaped, so that no signal can reach a process that has taken over the number.
};

/// In a child: exits on the spot and destroys nothing, with a status that says whether it has failed so far.
[[noreturn]] void exit_abruptly();

}  // namespace weft::test
