// A connection to the second process that lasts for one case, and payloads that are verified across it.
#pragma once

#include <weft/cuda.hpp>

#include <functional>
#include <stdexcept>

#include "gpu.hpp"
#include "support/cpus.hpp"

namespace weft::bench {

/// Waits with a limit, and without the cost of a timer.
template <class T>
T await(Future<T> future) {
  if (!future.wait_for(std::chrono::nanoseconds{kernels::limit_ns})) throw std::runtime_error{"an operation hangs"};
  return future.get();
}

enum class Kind : std::uint8_t { gpu, host };

/// Plain, so that it can go to the second process.
struct Setup {
  const char* transports = "shm,tcp,cuda_ipc";
  const char* setting = nullptr;  ///< One more, which gets `value`.
  std::int64_t value = 0;
  Mode mode = Mode::inline_progress;
  Mode peer_mode = Mode::threaded;
  std::size_t host_size = 4 * kib;
};

/// One end of a connection, with a region of each kind.
class Side {
 public:
  /// `role` is that of the worker's thread, if it has one.
  Side(const Setup& setup, Mode mode, Role role, std::byte* gpu_memory);

  [[nodiscard]] std::uint16_t port() const { return listener_.port(); }
  /// One side calls each. They send the keys, which `receive_keys` takes.
  void connect(std::uint16_t port);
  void accept();
  void receive_keys();
  /// Returns once both sides have called.
  void meet() const;

  [[nodiscard]] const Worker& worker() const { return worker_; }
  [[nodiscard]] const Endpoint& peer() const { return peer_; }
  [[nodiscard]] const Region& local(Kind kind) const { return local_.at(static_cast<std::size_t>(kind)); }
  [[nodiscard]] const RemoteRegion& remote(Kind kind) const { return remote_.at(static_cast<std::size_t>(kind)); }
  /// One element, from the GPU's memory to the peer's of that kind.
  [[nodiscard]] DeviceList device_list(Kind kind) const;

 private:
  void send_keys() const;

  Context context_;
  std::array<Region, 2> local_;
  std::array<RemoteRegion, 2> remote_;
  Worker worker_;
  Listener listener_ = worker_.listen();
  Endpoint peer_;
};

/// Connects to a new side in the second process, which replaces the last.
Side open_session(const Setup& setup);
/// For functions that run in the second process.
Side& child_side();

/// An address in either process.
struct Place {
  std::byte* address;
  bool is_in_child;
};
Place here(const Side& side, Kind kind, std::size_t offset = 0);
Place there(Kind kind, std::size_t offset = 0);

/// Fills both places with new random bytes, calls `move`, checks that the pieces have arrived, and gives what it gave.
double verified(Place from, Place to, const Layout& layout, const std::function<double()>& move);

}  // namespace weft::bench
