// Copies and stores, in a stream or at once.
#include <csignal>

#include "address_space.hpp"
#include "streams.hpp"

using namespace weft::simulated;

namespace {

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

CUdeviceptr side(CUmemorytype type, const void* on_host, CUdeviceptr on_device) {
  require(type == CU_MEMORYTYPE_HOST || type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED);
  return type == CU_MEMORYTYPE_HOST ? address_of(on_host) : on_device;
}

}  // namespace

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, std::size_t size) {
  return call_in_context([&](CUctx_st& context) {
    finish(CU_STREAM_LEGACY);
    show_rdma_writes();
    copy(context, Agent::caller, to, from, size);
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  if (is_in_host_function) return CUDA_ERROR_NOT_PERMITTED;
  stop_if_asked();
  return call([&] {
    follow_value_waits(stream, true);
    enqueue(stream, [=](auto& context) { copy(context, Agent::copy_engine, to, from, size); });
  });
}

namespace {
std::atomic<bool> is_to_stop{false};
}

std::shared_mutex& weft::simulated::stop_lock() { return the<std::shared_mutex>(); }

/// For tests: the process stops as soon as no copy kernel is running.
extern "C" void simulated_cuda_stop() {
  const std::lock_guard lock{stop_lock()};
  std::raise(SIGSTOP);
}

void weft::simulated::stop_if_asked() {
  if (is_to_stop.exchange(false)) simulated_cuda_stop();
}

/// For tests: the process stops just before its next launch or copy.
extern "C" void simulated_cuda_stop_before_next_copy() { is_to_stop = true; }

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* request, CUstream stream) {
  return call([&] {
    const CUDA_MEMCPY2D rows = *request;
    constexpr std::size_t max_pitch = 0x7fffffff;
    for (const std::size_t pitch : {rows.srcPitch, rows.dstPitch})
      require(pitch >= rows.WidthInBytes && pitch <= max_pitch);
    const CUdeviceptr to = side(rows.dstMemoryType, rows.dstHost, rows.dstDevice) + rows.dstXInBytes;
    const CUdeviceptr from = side(rows.srcMemoryType, rows.srcHost, rows.srcDevice) + rows.srcXInBytes;
    follow_value_waits(stream, true);
    enqueue(stream, [=](auto& context) {
      for (std::size_t row = 0; row < rows.Height; ++row) {
        copy(context, Agent::copy_engine, to + (rows.dstY + row) * rows.dstPitch,
             from + (rows.srcY + row) * rows.srcPitch, rows.WidthInBytes);
      }
    });
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t size, CUstream stream) {
  return call([&] { enqueue(stream, [=](auto& context) { fill(context, to, value, size); }); });
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned /*flags*/) {
  return call([&] {
    enqueue(stream, [=](auto& context) {
      // Release: publishes the stream's earlier work to whoever polls the word.
      __atomic_store_n(reach(context, reinterpret_cast<std::uint64_t*>(address)), value, __ATOMIC_RELEASE);
    });
  });
}
