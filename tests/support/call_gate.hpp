// Holds a program's system call at the kernel's door, to fail it or to do something at that very moment.
#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace weft::test {

/// Declare it before the program, which cannot make the watched calls without it.
class CallGate {
 public:
  explicit CallGate(std::vector<long> watched) : watched_(std::move(watched)) {}
  CallGate(const CallGate&) = delete;
  CallGate& operator=(const CallGate&) = delete;
  ~CallGate();

  /// Whether the kernel lets one process answer for another's calls.
  static bool is_available();

  /// Puts the gate before the program or the threads that `start` starts.
  void guard(const std::function<void()>& start);
  /// The next such call waits for `release`. All others pass.
  void hold(long call);
  void await_held();
  /// Lets the call that is held go ahead, or fails it.
  void release(int error = 0);
  /// The watched calls so far, in order.
  std::vector<long> calls();

 private:
  void answer(std::uint64_t id, int error) const;
  void watch();

  std::vector<long> watched_;
  int notices_ = -1;
  std::mutex mutex_;
  std::optional<long> wanted_;
  std::optional<std::uint64_t> held_;
  std::vector<long> calls_;
  std::atomic<bool> ending_{false};
  std::thread watcher_;
};

class GatedTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!CallGate::is_available()) GTEST_SKIP() << "this system has no seccomp notifications";
  }
};

}  // namespace weft::test
