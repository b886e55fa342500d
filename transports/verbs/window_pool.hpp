// A card's memory windows. Opening or closing one costs no system call and pins nothing, whatever its size.
//
// Binding is a work request. The pool has a queue pair of its own for that, connected to itself, so that any thread
// can close a window and know it closed, with no worker's help.
#pragma once

#include <mutex>

#include "transports/verbs/objects.hpp"

namespace weft::detail::verbs {

class WindowPool : Immovable {
 public:
  /// The most that ConnectX cards take. No attribute of a device gives it.
  static constexpr std::uint64_t max_window = std::uint64_t{1} << 31U;

  explicit WindowPool(ibv_pd* domain) noexcept : domain_(domain) {}

  /// Binds a window to `range`, or returns null if the card refuses. `path` may start at any port that is up.
  Owned<ibv_mw> open(const PathRecord& path, const ibv_mw_bind_info& range);
  /// Invalidates the window's rkey. If the card refuses, the window is destroyed instead.
  void close(Owned<ibv_mw>& window, ibv_mr* region) noexcept;
  /// Takes a closed window back. A window's rkeys repeat after 128 uses, so no peer may still have its last one cached.
  void recycle(Owned<ibv_mw> window);

 private:
  void connect(PathRecord path);
  bool bind(ibv_mw* window, const ibv_mw_bind_info& range) noexcept;

  ibv_pd* domain_;
  std::mutex mutex_;
  Owned<ibv_cq> completions_;
  Owned<ibv_qp> pair_;
  std::vector<Owned<ibv_mw>> spare_;
};

}  // namespace weft::detail::verbs
