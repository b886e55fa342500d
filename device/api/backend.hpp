// What differs between a build with CUDA and one without.
#pragma once

#include <weft/cuda.hpp>

#include "transports/api/gpu.hpp"
#include "transports/api/transport.hpp"

namespace weft::detail {

/// Null without a driver. It does not initialise CUDA.
const GpuSupport* find_gpu_support();

inline constexpr Transport::Traits ipc_traits{
    .name = "cuda_ipc", .role = Transport::Role::gpu_only, .is_host_local = true, .hardware = "CUDA driver"};
std::unique_ptr<Transport> make_ipc_transport();

/// What the copies of a `DeviceList` share.
class ListCore : Immovable {
 public:
  virtual ~ListCore() = default;
  virtual Future<void> flush() = 0;

  device::List handle;
  std::vector<GpuAllocation> allocations;  ///< Those of this process that kernels would touch.
  int gpu = -1;
  std::string explanation;
};

class CountersCore : Immovable {
 public:
  virtual ~CountersCore() = default;
  virtual void launch_wait(CUstream_st* stream, std::uint32_t index, std::uint64_t target, device::Status* status,
                           std::uint64_t limit_ns) = 0;

  device::Counters handle;
  GpuAllocation allocation;
};

}  // namespace weft::detail
