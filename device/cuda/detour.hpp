// Keeping Weft's work out of the primary contexts while a stream there waits for that very work. Any thread may call.
//
// On an H200, work in a primary context stays behind a waiting stream if the two share a hardware queue, or once the
// program frees memory or first launches a kernel. So does a copy by the driver from any context. A thread that is
// blocked behind that stream, as in a copy to pageable memory, also blocks whoever makes or destroys an event or pins
// memory in its context. Only kernels and calls in the auxiliary context always get through.
#pragma once

#include "device/cuda/driver_thread.hpp"

namespace weft::detail::cuda {

class Device;

/// Leave to give work to a primary context. No detour begins while one is granted, so that work is ahead of any wait.
class PrimaryTurn : Immovable {
 public:
  PrimaryTurn() noexcept;
  ~PrimaryTurn();
  explicit operator bool() const noexcept { return is_granted_; }

 private:
  bool is_granted_;
};

/// While one lives no turn is granted, for any GPU: one's streams may wait for another's.
class Detour : Immovable {
 public:
  explicit Detour(Device& device);
  ~Detour();

 private:
  UnmapPause pause_;  // Unmapping would wait for the stream, with the auxiliary context locked.
};

}  // namespace weft::detail::cuda
