// Turning a framework's stream into a handle, and asking whether it is busy.
#include "streams.hpp"

#include <dlfcn.h>

namespace weft::python {

Stream named_stream(nb::handle after, int gpu_of_tensor) {
  static constinit FromPackage describe{"weft._tensors", "describe_stream"};
  const nb::object described = describe(after, gpu_of_tensor);
  return stream_from(nb::object{described[0]}, nb::cast<int>(described[1]));
}

Stream stream_from(nb::handle number, int gpu) {
  if (number.is_none()) return {};
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python knows a stream as a number.
  return CudaStream{reinterpret_cast<CUstream_st*>(nb::cast<std::uintptr_t>(number)), gpu};
}

Stream stream_for(nb::handle after, Stream of_tensor) {
  const Stream stream = after.is_none() ? of_tensor : named_stream(after, of_tensor ? of_tensor->gpu : -1);
  if (!stream) return {};
  // A stream that cannot be asked counts as busy, so that the wait for it reports why.
  const Result<bool> idle = attempt([&] { return is_idle(stream->handle, stream->gpu); });
  return idle && *idle ? Stream{} : stream;
}

void bind_streams(nb::module_& module) {
  struct PyOwnContext {
    Owned<OwnContext> context;
  };
  nb::class_<PyOwnContext>(module, "OwnContext")
      .def(
          "__init__",
          [](PyOwnContext* self, int gpu) {
            std::construct_at(self, PyOwnContext{Owned{without_gil([&] { return OwnContext{gpu}; })}});
          },
          "gpu"_a)
      .def("close", [](PyOwnContext& self) { self.context.reset(); })
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](PyOwnContext& self, const nb::args&) { self.context.reset(); });
}

/// A process that has not loaded the driver has no capture to ruin.
RelaxedCaptureMode::Exchange RelaxedCaptureMode::find_exchange() noexcept {
  static constinit Exchange found = nullptr;  // The GIL guards it.
  if (found != nullptr) return found;
  if (void* driver = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD))
    found = reinterpret_cast<Exchange>(::dlsym(driver, "cuThreadExchangeStreamCaptureMode"));
  return found;
}

}  // namespace weft::python
