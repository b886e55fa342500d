// The CUDA driver, found at run time, so that one build runs with and without it.
#pragma once

#include <cuda.h>
#include <weft/error.hpp>

#include <algorithm>
#include <cstddef>
#include <string>

#include "engine/support/fork.hpp"

namespace weft::detail::cuda {

// Many of these names are macros for versioned ones. A field takes the expanded name, and so does a call of it.
// clang-format off
#define WEFT_DRIVER_FUNCTIONS(X)                                                                                    \
  X(cuInit) X(cuGetErrorName) X(cuDeviceGet) X(cuDeviceGetCount) X(cuDeviceGetName) X(cuDeviceGetUuid)              \
  X(cuDeviceGetP2PAttribute) X(cuDevicePrimaryCtxRetain) X(cuCtxGetCurrent) X(cuCtxGetDevice) X(cuCtxPushCurrent)   \
  X(cuCtxPopCurrent) X(cuCtxEnablePeerAccess)                                X(cuThreadExchangeStreamCaptureMode)   \
  X(cuModuleLoadData) X(cuModuleGetFunction) X(cuLaunchKernel) X(cuStreamCreateWithPriority) X(cuStreamQuery)       \
  X(cuStreamSynchronize) X(cuStreamGetCtx) X(cuStreamIsCapturing) X(cuStreamWriteValue64) X(cuEventCreate)          \
  X(cuEventRecord) X(cuEventQuery) X(cuEventDestroy) X(cuMemAlloc) X(cuMemHostAlloc) X(cuMemHostRegister)           \
  X(cuMemHostGetDevicePointer) X(cuMemcpyAsync) X(cuMemcpy2DAsync) X(cuPointerGetAttributes) X(cuIpcGetMemHandle)   \
  X(cuIpcOpenMemHandle) X(cuIpcCloseMemHandle) X(cuMemRetainAllocationHandle) X(cuMemExportToShareableHandle)       \
  X(cuMemImportFromShareableHandle) X(cuMemRelease) X(cuMemAddressReserve) X(cuMemAddressFree) X(cuMemMap)          \
  X(cuMemUnmap) X(cuMemSetAccess) X(cuMemPoolExportToShareableHandle) X(cuMemPoolImportFromShareableHandle)         \
  X(cuMemPoolExportPointer) X(cuMemPoolImportPointer) X(cuMemPoolSetAccess) X(cuMemPoolDestroy) X(cuMemFree)   \
  X(cuDeviceGetAttribute) X(cuDevicePrimaryCtxGetState) X(cuDevicePrimaryCtxRelease) X(cuModuleUnload)              \
  X(cuMemsetD8Async) X(cuMemHostUnregister) X(cuMemCreate) X(cuMemGetAllocationGranularity) X(cuStreamWaitValue32)
/// Weft works without these, so they are null where the driver lacks them.
#define WEFT_OPTIONAL_DRIVER_FUNCTIONS(X)                                                                           \
  X(cuDeviceGetPCIBusId) X(cuMemGetHandleForAddressRange) X(cuFlushGPUDirectRDMAWrites) X(cuCtxSetLimit)            \
  X(cuPointerSetAttribute) X(cuCtxGetFlags) X(cuCtxSetFlags)
// clang-format on

struct Driver {
#define WEFT_DRIVER_FIELD(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  WEFT_DRIVER_FUNCTIONS(WEFT_DRIVER_FIELD)  // NOLINT(readability-identifier-naming): they are the driver's names.
  WEFT_OPTIONAL_DRIVER_FUNCTIONS(WEFT_DRIVER_FIELD)  // NOLINT(readability-identifier-naming)
#undef WEFT_DRIVER_FIELD
  /// cuCtxCreate as of CUDA 12.5, or null. Toolkits differ in which signature that name has.
  CUresult (*create_context)(CUcontext*, CUctxCreateParams*, unsigned flags, CUdevice);
};

/// Loads libcuda.so.1 at the first call. That does not initialise CUDA, so the process may still fork.
/// Empty if there is a driver, and otherwise why not.
const std::string& why_no_driver();
inline void require_driver() {
  if (!why_no_driver().empty()) Error{Errc::gpu_failure, why_no_driver()}.raise();
}
/// Only if there is one.
const Driver& driver() noexcept;

/// "cannot WHAT: CUDA_ERROR_...", as `Errc::gpu_failure`, or `Errc::out_of_resources` for lack of memory.
Error failure_of(CUresult result, const char* what);
inline void check(CUresult result, const char* what) {
  if (result != CUDA_SUCCESS) failure_of(result, what).raise();
}

/// 0 if the driver does not say. It needs no context, so asking opens none.
inline int attribute_of(CUdevice device, CUdevice_attribute attribute) noexcept {
  int value = 0;
  return driver().cuDeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS ? value : 0;
}

inline CUdeviceptr address_of(const void* pointer) noexcept { return reinterpret_cast<CUdeviceptr>(pointer); }
inline std::byte* pointer_to(CUdeviceptr address) noexcept { return reinterpret_cast<std::byte*>(address); }

/// The process's one `T`, which is never destroyed: workers may outlive `main`.
template <class T>
T& process_wide() {
  return made_once([] { return T(); });
}

inline bool is_same(const CUuuid& left, const CUuuid& right) noexcept {
  return std::ranges::equal(left.bytes, right.bytes);
}

/// Makes a context current for a while, and leaves the thread as it was. Meanwhile its calls cannot break a stream
/// capture that another thread has begun.
class InContext {
 public:
  explicit InContext(CUcontext context) noexcept : is_pushed_(driver().cuCtxPushCurrent(context) == CUDA_SUCCESS) {
    driver().cuThreadExchangeStreamCaptureMode(&mode_);
  }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    driver().cuThreadExchangeStreamCaptureMode(&mode_);
    if (CUcontext popped = nullptr; is_pushed_) driver().cuCtxPopCurrent(&popped);
  }

 private:
  bool is_pushed_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace weft::detail::cuda
