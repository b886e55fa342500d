// The fork handlers, and the count of threads that a fork has to wait for.
#include "engine/support/fork.hpp"

#include <unistd.h>

#include <cerrno>

#include "engine/support/own_sockets.hpp"

namespace weft::detail {
namespace {

/// Not a yield, which would starve a thread of lower priority on the same core.
constexpr std::chrono::microseconds between_looks{20};
constexpr unsigned is_forking = 1U << 31U;
/// How many threads hold a `ProcessMutex`, and whether one waits to fork. Leaving releases, and only a fork acquires,
/// so that it orders no other threads.
constinit std::atomic<unsigned> fork_gate{0};
constinit thread_local unsigned process_mutexes_held = 0;
constinit pid_t forking_process = 0, forking_session = 0;

void before_fork() noexcept {
  const unsigned own = process_mutexes_held != 0 ? 1 : 0;  // A signal handler may fork.
  while ((fork_gate.fetch_or(is_forking) & is_forking) != 0) std::this_thread::sleep_for(between_looks);
  while (fork_gate != (is_forking | own)) std::this_thread::sleep_for(between_looks);
  ++process_mutexes_held;  // The handlers that follow may call Weft.
  forking_process = ::getpid();
  forking_session = ::getsid(0);
}

void after_fork() noexcept {
  --process_mutexes_held;
  fork_gate &= ~is_forking;
}

void after_fork_in_child() noexcept {
  const int saved = errno;
  ++forks_so_far;
  after_fork();
  if (process_mutexes_held == 0) disown_sockets_in_child(forking_process, forking_session);
  errno = saved;
}

[[maybe_unused]] const int fork_handlers = ::pthread_atfork(before_fork, after_fork, after_fork_in_child);

}  // namespace

constinit std::atomic<unsigned> forks_so_far{0};

void ProcessMutex::lock() {
  if (process_mutexes_held == 0) {
    for (unsigned seen = 0; !fork_gate.compare_exchange_weak(seen, seen + 1, std::memory_order_relaxed);
         seen &= ~is_forking) {
      if ((seen & is_forking) != 0) std::this_thread::sleep_for(between_looks);
    }
  }
  ++process_mutexes_held;
  mutex_.lock();
}

void ProcessMutex::unlock() noexcept {
  mutex_.unlock();
  if (--process_mutexes_held == 0) fork_gate.fetch_sub(1, std::memory_order_release);
}

}  // namespace weft::detail
