// The device layer of a build that found no CUDA Toolkit. It can still reach a peer's GPU memory, by staging.
#include "device/api/backend.hpp"
#include "transports/api/absent_transport.hpp"

namespace weft {
namespace {
constexpr const char* reason = "Weft was built without the CUDA Toolkit";
}  // namespace

const detail::GpuSupport* detail::find_gpu_support() { return nullptr; }
std::unique_ptr<detail::Transport> detail::make_ipc_transport() {
  return std::make_unique<AbsentTransport>(
      ipc_traits, reason, "install the CUDA Toolkit 12.8 or newer, and build again with WEFT_USE_CUDA on");
}

Future<void> after(const Worker& /*worker*/, CUstream_st* /*stream*/, int /*gpu*/) {
  return Future<void>{Error{Errc::gpu_failure, reason}};
}

bool is_idle(CUstream_st* /*stream*/, int /*gpu*/) { Error{Errc::gpu_failure, reason}.raise(); }
OwnContext::OwnContext(int /*gpu*/) { Error{Errc::gpu_failure, reason}.raise(); }
StreamHold::StreamHold(CUstream_st* /*stream*/, std::chrono::duration<double> /*limit*/, int /*gpu*/) {
  Error{Errc::gpu_failure, reason}.raise();
}
Error StreamHold::end_limit() { return {}; }  // NOLINT(readability-convert-member-functions-to-static)
int gpu_of(const void* /*address*/) { return -1; }

Future<DeviceList> make_device_list(const Worker& /*worker*/, std::span<const Element> /*elements*/) {
  return Future<DeviceList>{Error{Errc::gpu_failure, reason}};
}

Future<DeviceCounters> make_device_counters(const Worker& /*worker*/, const Slice& /*words*/,
                                            std::span<const Endpoint> /*sources*/) {
  return Future<DeviceCounters>{Error{Errc::gpu_failure, reason}};
}

}  // namespace weft
