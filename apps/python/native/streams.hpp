// The CUDA streams that operations wait for, and keeping out of the way of graph captures.
#pragma once

#include <weft/cuda.hpp>

#include <optional>

#include "interpreter.hpp"

namespace weft::python {

struct CudaStream {
  CUstream_st* handle = nullptr;
  int gpu = -1;  ///< Whose default stream a default handle means. With -1, the calling thread's current GPU.
};
using Stream = std::optional<CudaStream>;

/// From a number, or None.
Stream stream_from(nb::handle number, int gpu);

/// From a framework's stream, or its handle.
Stream named_stream(nb::handle after, int gpu_of_tensor = -1);

void bind_streams(nb::module_& module);

/// The stream that an operation has to wait for: the one that `after` names, or else its tensor's, unless it is idle.
Stream stream_for(nb::handle after, Stream of_tensor = {});

/// While it lives, what this thread asks of CUDA cannot ruin a graph capture in another thread. Weft's own calls take
/// that care themselves, so this is for calls into a framework.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() noexcept { exchange(); }
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  RelaxedCaptureMode& operator=(const RelaxedCaptureMode&) = delete;
  ~RelaxedCaptureMode() { exchange(); }

 private:
  using Exchange = int (*)(int* mode);
  static Exchange find_exchange() noexcept;
  void exchange() noexcept {
    if (exchange_ != nullptr) exchange_(&mode_);
  }

  Exchange exchange_ = find_exchange();
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED
};

}  // namespace weft::python
