// Loading the driver, and the tests' contexts and streams.
#include "gpu/support/cuda.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string_view>
#include <utility>

namespace weft::test {
namespace {

void* symbol_in_driver(const char* name) {
  static void* const library = [] {
    // A held stream holds up those that share its hardware queue, and by default there are only eight queues.
    ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);  // NOLINT(concurrency-mt-unsafe)
    return ::dlopen("libcuda.so.1", RTLD_NOW);
  }();
  return library != nullptr ? ::dlsym(library, name) : nullptr;
}

std::string name_of(CUresult result) {
  const char* name = nullptr;
  WEFT_TRY_CUDA(cuGetErrorName, result, &name);
  return name != nullptr ? name : "error " + std::to_string(result);
}

constexpr const char* widest_grid_symbol = "simulated_cuda_take_widest_copy_grid";

}  // namespace

void* find_in_driver(const char* name) {
  static const auto find = reinterpret_cast<decltype(&cuGetProcAddress)>(symbol_in_driver("cuGetProcAddress_v2"));
  // The versions at which the driver gives the signatures that cuda.h declares under the plain names.
  const int version = std::string_view{name} == "cuCtxCreate" ? 12050 : 12000;
  void* function = nullptr;
  if (find != nullptr) find(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  return function;
}

void throw_unless_success(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) throw std::runtime_error(std::string{call} + " gave " + name_of(result));
}

const std::string& why_no_gpu() {
  static const std::string why = []() -> std::string {
    if (find_in_driver("cuInit") == nullptr) return "no usable GPU: there is no libcuda.so.1 for CUDA 12 or later";
    const CUresult result = WEFT_TRY_CUDA(cuInit, 0);
    return result == CUDA_SUCCESS ? "" : "no usable GPU: cuInit gave " + name_of(result);
  }();
  return why;
}

int gpu_count() {
  int count = 0;
  if (why_no_gpu().empty()) WEFT_CUDA_CALL(cuDeviceGetCount, &count);
  return count;
}

bool is_simulated() { return symbol_in_driver(widest_grid_symbol) != nullptr; }
unsigned take_widest_copy_grid() { return reinterpret_cast<unsigned (*)()>(symbol_in_driver(widest_grid_symbol))(); }
unsigned imported_pools() {
  return reinterpret_cast<unsigned (*)()>(symbol_in_driver("simulated_cuda_imported_pools"))();
}

int highest_stream_priority() {
  return reinterpret_cast<int (*)()>(symbol_in_driver("simulated_cuda_highest_stream_priority"))();
}
void hide_second_gpu(bool is_hidden) {
  reinterpret_cast<void (*)(bool)>(symbol_in_driver("simulated_cuda_hide_second_gpu"))(is_hidden);
}
void refuse_virtual_memory(bool is_refused) {
  reinterpret_cast<void (*)(bool)>(symbol_in_driver("simulated_cuda_refuse_virtual_memory"))(is_refused);
}
void stop_before_next_copy() {
  reinterpret_cast<void (*)()>(symbol_in_driver("simulated_cuda_stop_before_next_copy"))();
}
void stop_between_kernels() { reinterpret_cast<void (*)()>(symbol_in_driver("simulated_cuda_stop"))(); }

OnGpu::OnGpu(int gpu) {
  if (!why_no_gpu().empty()) throw std::runtime_error(why_no_gpu());
  static std::map<int, CUcontext> primary;
  if (primary[gpu] == nullptr) WEFT_CUDA_CALL(cuDevicePrimaryCtxRetain, &primary[gpu], gpu);
  WEFT_CUDA_CALL(cuCtxPushCurrent, primary[gpu]);
}

OnGpu::~OnGpu() {
  CUcontext popped = nullptr;
  EXPECT_EQ(WEFT_TRY_CUDA(cuCtxPopCurrent, &popped), CUDA_SUCCESS);
}

void require_healthy_gpu() {
  const OnGpu scope;
  WEFT_CUDA_CALL(cuCtxSynchronize, );
}

std::size_t free_gpu_memory() {
  const OnGpu scope;
  std::size_t free = 0, total = 0;
  WEFT_CUDA_CALL(cuMemGetInfo, &free, &total);
  return free;
}

Stream::Stream() {
  const OnGpu scope;
  WEFT_CUDA_CALL(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
}

Stream::~Stream() {
  release();
  const OnGpu scope;
  EXPECT_EQ(WEFT_TRY_CUDA(cuStreamSynchronize, stream_), CUDA_SUCCESS);
  EXPECT_EQ(WEFT_TRY_CUDA(cuStreamDestroy, stream_), CUDA_SUCCESS);
}

void Stream::set(std::span<std::byte> bytes, std::byte value) const {
  const OnGpu scope;
  WEFT_CUDA_CALL(cuMemsetD8Async, address_of(bytes.data()), std::to_integer<unsigned char>(value), bytes.size(),
                 stream_);
}

void Stream::hold() {
  const OnGpu scope;
  const auto block = [](void* released) {
    static_cast<std::future<void>*>(released)->wait_for(std::chrono::seconds{10});
  };
  WEFT_CUDA_CALL(cuLaunchHostFunc, stream_, block, &released_);
  is_held_ = true;
}

bool Stream::is_still_held() const {
  const OnGpu scope;
  return WEFT_TRY_CUDA(cuStreamQuery, stream_) == CUDA_ERROR_NOT_READY;
}

void Stream::release() {
  if (std::exchange(is_held_, false)) release_.set_value();
}

}  // namespace weft::test
