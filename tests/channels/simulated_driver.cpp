// GPU memory from the simulated driver, which host threads may touch.
#include "channels/machine.hpp"

#include <cuda.h>
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string_view>

// Two steps, so that a name becomes the versioned one that cuda.h defines it as.
#define WEFT_QUOTE(name) #name
#define WEFT_DRIVER(name, ...) call_driver<decltype(name)>(WEFT_QUOTE(name), __VA_ARGS__)

namespace weft::test::machine {
namespace {

void* driver = nullptr;

template <class Function>
void call_driver(const char* name, auto... arguments) {
  auto* function = reinterpret_cast<Function*>(::dlsym(driver, name));
  if (function == nullptr) throw std::runtime_error(std::string{"the driver lacks "} + name);
  if (const CUresult result = function(arguments...); result != CUDA_SUCCESS)
    throw std::runtime_error(std::string{name} + " failed with error " + std::to_string(result));
}

void use_gpu(int gpu) {
  CUcontext context = nullptr;
  WEFT_DRIVER(cuDevicePrimaryCtxRetain, &context, gpu);
  WEFT_DRIVER(cuCtxSetCurrent, context);
}

}  // namespace

std::optional<std::string> start() {
  const char* is_open = std::getenv("SIMULATED_CUDA_OPEN");  // NOLINT(concurrency-mt-unsafe): nothing sets any.
  if (is_open == nullptr || std::string_view{is_open} != "1") return "SIMULATED_CUDA_OPEN is not 1; ctest sets it";
  const std::string elsewhere = "the simulated CUDA driver is not in LD_LIBRARY_PATH; ctest puts it there";
  driver = ::dlopen("libcuda.so.1", RTLD_NOW);
  if (driver == nullptr) return elsewhere;
  std::string name(64, '\0');
  try {
    WEFT_DRIVER(cuInit, 0U);
    WEFT_DRIVER(cuDeviceGetName, name.data(), static_cast<int>(name.size()), 0);
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  if (!name.starts_with("Simulated")) return elsewhere;
  use_gpu(0);
  return std::nullopt;
}

int gpu_count() {
  int count = 0;
  WEFT_DRIVER(cuDeviceGetCount, &count);
  return count;
}

std::byte* allocate(std::size_t size, int gpu) {
  CUdeviceptr address = 0;
  use_gpu(gpu);
  WEFT_DRIVER(cuMemAlloc, &address, size);
  use_gpu(0);
  return reinterpret_cast<std::byte*>(address);
}

void release(std::byte* memory) { EXPECT_NO_THROW(WEFT_DRIVER(cuMemFree, reinterpret_cast<CUdeviceptr>(memory))); }

void* allocate_shared(std::size_t size) { return ::operator new(size); }

void copy(void* to, const void* from, std::size_t size) { std::memcpy(to, from, size); }

}  // namespace weft::test::machine
