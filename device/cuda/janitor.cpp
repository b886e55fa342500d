// The janitor's thread exists only while there is something to do.
#include "device/cuda/janitor.hpp"

#include <unistd.h>
#include <weft/result.hpp>

#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "engine/system.hpp"

namespace weft::detail::cuda {
namespace {

class Chores {
 public:
  static Chores& get() {
    static Chores* const chores = new Chores;  // Workers may outlive `main`.
    return *chores;
  }

  void ban() {
    std::unique_lock lock{mutex_};
    ++bans_;
    has_stopped_.wait(lock, [&] { return !is_running_; });
  }
  bool is_banned() {
    const std::scoped_lock lock{mutex_};
    return bans_ != 0;
  }
  void allow() {
    const std::scoped_lock lock{mutex_};
    --bans_;
    start();
  }
  void add(std::function<void()> chore) {
    const std::scoped_lock lock{mutex_};
    waiting_.push_back(std::move(chore));
    start();
  }
  void await() {
    std::unique_lock lock{mutex_};
    has_stopped_.wait(lock, [&] { return !is_running_; });
  }

 private:
  /// CUDA has been started by now, so this runs before its own handlers tear it down under the thread.
  Chores() {
    static_cast<void>(std::atexit([] { get().on_exit(); }));
  }

  void on_exit() {
    if (process_ != ::getpid()) return;
    std::unique_lock lock{mutex_};
    ++bans_;
    has_stopped_.wait_for(lock, std::chrono::seconds{2}, [&] { return !is_running_; });
  }

  void start() {
    if (is_running_ || bans_ != 0 || waiting_.empty()) return;
    is_running_ = bool{attempt([&] { start_thread("weft-janitor", [this] { run(); }).detach(); })};
  }

  void run() {
    std::unique_lock lock{mutex_};
    while (bans_ == 0 && !waiting_.empty()) {
      const std::vector<std::function<void()>> chores = std::exchange(waiting_, {});
      lock.unlock();
      for (const auto& chore : chores) chore();
      lock.lock();
    }
    is_running_ = false;
    has_stopped_.notify_all();
  }

  const pid_t process_ = ::getpid();
  std::mutex mutex_;
  std::condition_variable has_stopped_;
  std::vector<std::function<void()>> waiting_;
  unsigned bans_ = 0;
  bool is_running_ = false;
};

}  // namespace

Janitor::Ban::Ban() { Chores::get().ban(); }
Janitor::Ban::~Ban() { Chores::get().allow(); }
bool Janitor::is_banned() { return Chores::get().is_banned(); }
void Janitor::add(std::function<void()> chore) { Chores::get().add(std::move(chore)); }
void Janitor::await() { Chores::get().await(); }

}  // namespace weft::detail::cuda
