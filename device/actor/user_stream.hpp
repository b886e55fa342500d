// A stream that the program names.
#pragma once

#include "device/cuda/device.hpp"
#include "engine/support/text.hpp"

namespace weft::detail::cuda {

/// The handle of a default stream names a different stream in each context, and none in a thread that has no context.
inline CUcontext context_of(CUstream stream, int gpu) {
  require_driver();
  if (gpu < -1 || gpu > UINT8_MAX) make_error(Errc::invalid_argument, "there is no GPU ", gpu).raise();
  CUcontext context = nullptr;
  if (stream != nullptr && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) {
    check(driver().cuStreamGetCtx(stream, &context), "find the stream's context");
    return context;
  }
  if (gpu != -1) return Device::get(static_cast<std::uint8_t>(gpu)).context();
  if (driver().cuCtxGetCurrent(&context) == CUDA_SUCCESS && context != nullptr) return context;
  make_error(Errc::invalid_argument, "this thread has chosen no GPU, so it has no default stream").raise();
}

/// To query such a stream, or to record an event in it, would end the capture with an error. Asking this does not.
inline void refuse_if_captured(CUstream stream, const char* advice) {
  CUstreamCaptureStatus capture{};
  const CUresult result = driver().cuStreamIsCapturing(stream, &capture);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
    make_error(Errc::invalid_argument, "the default stream cannot be used while a blocking stream is being captured. ",
               "Capture a non-blocking stream, or name another stream.")
        .raise();
  }
  check(result, "look at the stream");
  if (capture == CU_STREAM_CAPTURE_STATUS_NONE) return;
  make_error(Errc::invalid_argument, "the stream is being captured, so its work does not run now. ", advice).raise();
}

}  // namespace weft::detail::cuda
