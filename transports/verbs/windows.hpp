// A card's memory windows, each of which opens some memory to one queue pair of one peer. Opening or closing one costs
// no system call and pins nothing, whatever its size. Any thread may call.
//
// They are of type 2: the card lets only the queue pair that bound a window use it, and only that one close it. So the
// peer's requests on a path arrive at a queue pair of their own, a `Gate`, whose send queue holds nothing but binds.
// Any thread can then close a window and know it closed, with no worker's help, and behind no transfer.
#pragma once

#include <mutex>

#include "transports/verbs/objects.hpp"

namespace weft::detail::verbs {

class Gate;
class KeyExport;
class WindowPool;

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
  void close() noexcept;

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

  ibv_pd* domain_;
  Owned<ibv_cq> completions_;
  bool has_windows_ = false;
  std::mutex mutex_;  // Also guards the gates' send queues, and the windows with their lists.
  std::vector<Owned<ibv_mw>> spare_;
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

  /// `context` becomes the queue pair's. Throws.
  Gate(WindowPool& pool, void* context);
  ~Gate();

  [[nodiscard]] ibv_qp* get() const noexcept { return pair_.get(); }
  /// Once it is connected: binds a new `window`, and sets its rkey.
  Outcome open(Window& window, const ibv_mw_bind_info& memory, KeyWindows& of_key);

 private:
  friend Window;
  Outcome run(ibv_send_wr request) noexcept;

  WindowPool& pool_;
  Owned<ibv_qp> pair_;
  List<Window, Gate> windows_;
};

}  // namespace weft::detail::verbs
