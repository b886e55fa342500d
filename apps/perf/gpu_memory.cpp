// GPU memory through the driver alone, which is found at run time. So `-m cuda` also works in a build without the
// toolkit, and with a driver that is older than the toolkit's runtime.
#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "perf/gpu.hpp"

namespace weft::apps::perf {
namespace {

class DriverGpu final : public GpuMemory {
 public:
  explicit DriverGpu(int id) : id_(id) {
    const std::string refusal = "cannot use GPU " + std::to_string(id);
    if (driver_ == nullptr) throw std::runtime_error{refusal + ": no CUDA driver is installed"};
    int count = 0;
    check(call("cuInit", 0U), refusal);
    check(call("cuDeviceGetCount", &count), refusal);
    if (id >= count) throw std::runtime_error{refusal + ": CUDA sees only " + std::to_string(count)};
    int device = 0;
    check(call("cuDeviceGet", &device, id), refusal);
    check(call("cuDevicePrimaryCtxRetain", &context_, device), refusal);
  }

  Allocation allocate(std::size_t size) override {
    std::byte* memory = nullptr;
    check(call("cuMemAlloc_v2", &memory, size),
          "cannot allocate " + std::to_string(size) + " bytes on GPU " + std::to_string(id_));
    return {memory, [this](std::byte* unused) { call("cuMemFree_v2", unused); }};
  }

  void copy(std::byte* to, const std::byte* from, std::size_t size) override {
    if (size == 0) return;
    check(call("cuMemcpy", to, from, size), "cannot copy between host and GPU");
    // A copy from pageable memory may return before it has landed. Weft's streams do not wait for the default one.
    check(call("cuStreamSynchronize", static_cast<void*>(nullptr)), "a copy between host and GPU failed");
  }

 private:
  template <class... Arguments>
  int call_plainly(const char* function, Arguments... arguments) const {
    constexpr int not_found = 500;
    const auto address = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver_, function));
    return address != nullptr ? address(arguments...) : not_found;
  }
  /// A worker's thread may call too, and has no context of its own.
  template <class... Arguments>
  int call(const char* function, Arguments... arguments) const {
    if (context_ != nullptr) call_plainly("cuCtxSetCurrent", context_);
    return call_plainly(function, arguments...);
  }

  void check(int error, const std::string& what) const {
    if (error == 0) return;
    const char* name = nullptr;
    call_plainly("cuGetErrorName", error, &name);
    throw std::runtime_error{what + ": " + (name != nullptr ? name : "CUDA error " + std::to_string(error))};
  }

  int id_;
  void* driver_ = dlopen("libcuda.so.1", RTLD_NOW);
  void* context_ = nullptr;
};

}  // namespace

std::unique_ptr<GpuMemory> open_gpu_memory(int id) { return std::make_unique<DriverGpu>(id); }

}  // namespace weft::apps::perf
