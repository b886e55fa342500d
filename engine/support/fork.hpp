// Process-wide state that a forked child can go on using, whatever the parent's other threads were doing.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <mutex>
#include <new>

namespace weft::detail {

/// How many forks lie between the process that loaded Weft and this one.
extern constinit std::atomic<unsigned> forks_so_far;

/// A mutex for state that belongs to no context. A fork waits until no thread holds any such mutex, so a child finds
/// them all free. Do not wait for another thread or call a device's driver while holding one.
class ProcessMutex {
 public:
  void lock();
  void unlock() noexcept;

 private:
  std::mutex mutex_;
};

/// What `make` returned at the first call from this place in the code. It is never destroyed, as workers may outlive
/// `main`. A child would wait for ever for a plain `static` that was being made at the fork, but it makes this again.
template <class Make>
auto& made_once(Make make) {
  using T = decltype(make());
  static constinit std::once_flag once;
  static constinit std::atomic<T*> made{nullptr};
  alignas(T) static constinit std::array<std::byte, sizeof(T)> place{};
  // Acquire: sees the object that the store published.
  if (made.load(std::memory_order_acquire) == nullptr) [[unlikely]]
    std::call_once(once, [&] { made = new (place.data()) T(make()); });
  return *made.load(std::memory_order_relaxed);
}

}  // namespace weft::detail
