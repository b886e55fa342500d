// The cuda_ipc lane: this process's GPU copies straight to and from the peer's GPU memory, or its allocated host
// memory, on one host. All the chunks that are waiting start as one kernel. The lane carries no frames, and leaves it
// to the lane that does to report the peer's loss.
#pragma once

#include "device/ipc/gpu_access.hpp"
#include "transports/api/environment.hpp"
#include "transports/api/gpu_lane.hpp"
#include "transports/local/peer_link.hpp"

namespace weft::detail::cuda {

class IpcLane : public GpuLane {
 public:
  static std::unique_ptr<Lane> make(const Environment& environment, local::PeerLink link);

  /// Refuses a key that does not give `access` to its first `extent` bytes.
  virtual GpuAccess reach(const Handle& key, Access access, std::uint64_t extent, std::uint8_t device) = 0;
  [[nodiscard]] virtual bool is_live(const Handle& key) const noexcept = 0;
};

}  // namespace weft::detail::cuda
