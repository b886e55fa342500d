// A card's memory windows, each of which opens some memory to one queue pair of one peer. Opening or closing one costs
// no system call and pins nothing, whatever its size. Any thread may call.
//
// They are of type 2: the card lets only the queue pair that bound a window use it, and only that one close it. So the
// peer's requests on a path arrive at a queue pair of their own, a `Gate`, whose send queue holds nothing but binds.
// Any thread can then close a window and know it closed, with no worker's help, and behind no transfer. It holds
// no lock while it waits for the card, so binds on different gates overlap.
#pragma once

#include <mutex>
#include <thread>

#include "transports/verbs/objects.hpp"

namespace weft::detail::verbs {

class Gate;
class KeyExport;
class WindowPool;

/// Waits for a request that the card serves by itself, which takes microseconds. False after a second.
template <class HasEnded>
bool await_card(HasEnded has_ended) {
  const Clock::time_point start = Clock::now();
  for (Clock::duration waited{}; !has_ended(); waited = Clock::now() - start) {
    if (waited > std::chrono::seconds{1}) return false;
    waited < std::chrono::microseconds{20} ? cpu_relax() : std::this_thread::yield();
  }
  return true;
}

/// Destroying it closes it, and frees it for other memory. A window's rkeys repeat after 256 uses, so by then its peer
/// must have forgotten this one.
class Window : public Link<Gate>, public Link<KeyExport>, public Pooled, Immovable {
 public:
  explicit Window(WindowPool& pool) noexcept : pool_(pool) {}
  ~Window();

  RkeyRange range;

 private:
  friend Gate;
  friend WindowPool;
  /// False if its gate is busy, perhaps with this very window.
  bool try_close(std::unique_lock<std::mutex>& lock) noexcept;

  WindowPool& pool_;
  Owned<ibv_mw> window_;
  Gate* gate_ = nullptr;  // Null unless it is open.
};

/// The open windows of one key.
using KeyWindows = List<Window, KeyExport>;

class WindowPool : Immovable {
 public:
  /// The most that ConnectX cards take. No attribute of a device gives it.
  static constexpr std::uint64_t max_window = std::uint64_t{1} << 31U;

  /// Throws.
  WindowPool(ibv_pd* domain, const ibv_device_attr& limits);

  /// False on a card that has no such windows.
  [[nodiscard]] bool has_windows() const noexcept { return has_windows_; }
  void close(KeyWindows& windows) noexcept;

 private:
  friend Gate;
  friend Window;
  /// Hands one completion to its gate, which may be another thread's.
  void collect() noexcept;

  ibv_pd* domain_;
  Owned<ibv_cq> completions_;
  bool has_windows_ = false;
  std::mutex mutex_;  // Also guards the gates' send queues, and the windows with their lists.
  std::vector<Owned<ibv_mw>> spare_;
  std::vector<Gate*> busy_;  // Each has one request out.
  std::uint64_t requests_ = 0;
  bool refuses_binds_ = false;
};

/// The queue pair at which the peer's writes, reads and atomics on one path arrive. Its windows end with it.
class Gate : Immovable {
 public:
  enum class Outcome : std::uint8_t {
    done,
    refused,  ///< The card has no window to give.
    failed,   ///< The gate takes nothing more.
  };

  /// `context` becomes the queue pair's. It takes that many writes with immediate, which complete on `arrivals`.
  /// Throws.
  Gate(WindowPool& pool, void* context, ibv_cq* arrivals, unsigned receives);
  ~Gate();

  [[nodiscard]] ibv_qp* get() const noexcept { return pair_.get(); }
  /// Once it is connected: binds a new `window`, and sets its rkey.
  Outcome open(Window& window, const ibv_mw_bind_info& memory, KeyWindows& of_key);

 private:
  friend Window;
  friend WindowPool;
  [[nodiscard]] bool can_run() const noexcept;
  /// Lets go of `lock` while it waits.
  Outcome run(std::unique_lock<std::mutex>& lock, ibv_send_wr request) noexcept;

  WindowPool& pool_;
  Owned<ibv_qp> pair_;
  List<Window, Gate> windows_;
  std::uint64_t request_ = 0;   // The one that is out, or 0.
  std::atomic<int> status_{0};  // Its `ibv_wc_status`, or -1 until that is known.
};

}  // namespace weft::detail::verbs
