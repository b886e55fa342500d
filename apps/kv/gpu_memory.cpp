// The CUDA driver is found at run time, so the sample builds without the toolkit and starts without a GPU.
#include "kv/gpu_memory.hpp"

#include <weft/weft.hpp>

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace weft::apps::kv {

template <class... Arguments>
void GpuMemory::call(const char* function, Arguments... arguments) const {
  const auto address = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver_, function));
  if (address == nullptr) throw std::runtime_error{std::string{"the CUDA driver lacks "} + function};
  constexpr int out_of_memory = 2;
  const int error = address(arguments...);
  if (error == out_of_memory) throw std::runtime_error{"the GPU has too little free memory: ask for fewer --tokens"};
  if (error != 0) throw std::runtime_error{function + (" failed with CUDA error " + std::to_string(error))};
}

GpuMemory::GpuMemory(std::size_t size) {
  for (const TransportInfo& transport : Context{Settings{{"transports", "all"}}}.transports()) {
    if (transport.name != "cuda_ipc" || transport.usable) continue;
    throw std::runtime_error{"--memory cuda needs a GPU: " + transport.details.at(0)};
  }
  driver_ = dlopen("libcuda.so.1", RTLD_NOW);
  if (driver_ == nullptr) throw std::runtime_error{"--memory cuda needs a GPU: there is no CUDA driver"};
  int device = 0;
  void* context = nullptr;
  call("cuInit", 0U);
  call("cuDeviceGet", &device, 0);
  call("cuDevicePrimaryCtxRetain", &context, device);
  call("cuCtxSetCurrent", context);
  call("cuMemAlloc_v2", &data_, size);
}

GpuMemory::~GpuMemory() {
  std::ignore = attempt([this] { call("cuMemFree_v2", data_); });
}

void GpuMemory::copy(std::byte* to, const std::byte* from, std::size_t size) const { call("cuMemcpy", to, from, size); }

void GpuMemory::finish_copies() const { call("cuCtxSynchronize"); }

}  // namespace weft::apps::kv
