// Starting the driver, finding its functions, and its devices and contexts.
#include <dlfcn.h>
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <mutex>
#include <string>
#include <utility>

#include "calls.hpp"

namespace weft::simulated {
namespace {

enum class Life { unborn, initialised, forked };
std::atomic<Life> life{Life::unborn};

struct Contexts {
  std::array<CUctx_st, device_count> primary{{{0}, {1}, {2}, {3}}};
  std::mutex mutex;
  std::list<CUctx_st> others;
};

// Plain data, so that a call from a static destructor still finds it.
thread_local std::array<CUcontext, 64> stack{};
thread_local std::size_t depth = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

int installed_devices() {
  const int wanted = number_in("SIMULATED_CUDA_GPUS");
  return wanted > 0 && wanted <= device_count ? wanted : 2;
}
std::atomic<int> visible_devices{installed_devices()};

CUcontext top() { return depth == 0 ? nullptr : stack[depth - 1]; }

void push(CUcontext context) {
  require(context != nullptr && depth < stack.size(), CUDA_ERROR_INVALID_CONTEXT);
  stack[depth++] = context;
}

template <class Body>
CUresult call_for(CUdevice device, Body body) {
  return call([&] {
    require(device >= 0 && device < visible_devices, CUDA_ERROR_INVALID_DEVICE);
    body();
  });
}

}  // namespace

int number_in(const char* variable) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? std::stoi(value) : 0;
}

bool is_initialised() { return life == Life::initialised; }

bool is_memory_open() {
  static const bool is_open = number_in("SIMULATED_CUDA_OPEN") != 0;
  return is_open;
}

std::chrono::microseconds lag() {
  static const std::chrono::microseconds delay{number_in("SIMULATED_CUDA_LAG_US")};
  return delay;
}

CUctx_st& current() {
  require(top() != nullptr, CUDA_ERROR_INVALID_CONTEXT);
  top()->require_healthy();
  return *top();
}

}  // namespace weft::simulated

using namespace weft::simulated;

/// Each function exists in one version only: the one that cuda.h declares under that name.
CUresult cuGetProcAddress(const char* name, void** function, int /*version*/, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* status) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = nullptr;
  for (const char* suffix : {"", "_v2", "_v4"}) {
    if (*function == nullptr) *function = dlsym(self, (std::string{name} + suffix).c_str());
  }
  if (status != nullptr) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned /*flags*/) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
  if (visible != nullptr && *visible == '\0') return CUDA_ERROR_NO_DEVICE;
  Life before = Life::unborn;
  if (life.compare_exchange_strong(before, Life::initialised)) {
    pthread_atfork(nullptr, nullptr, [] { life = Life::forked; });
  }
  return call([] {});
}

CUresult cuGetErrorName(CUresult result, const char** name) {
#define WEFT_NAMED(error) std::pair<CUresult, const char*>(CUDA_##error, "CUDA_" #error)
  for (const auto& [known, text] :
       {WEFT_NAMED(SUCCESS), WEFT_NAMED(ERROR_INVALID_VALUE), WEFT_NAMED(ERROR_OUT_OF_MEMORY),
        WEFT_NAMED(ERROR_NOT_INITIALIZED), WEFT_NAMED(ERROR_NO_DEVICE), WEFT_NAMED(ERROR_INVALID_DEVICE),
        WEFT_NAMED(ERROR_INVALID_CONTEXT), WEFT_NAMED(ERROR_INVALID_HANDLE), WEFT_NAMED(ERROR_NOT_FOUND),
        WEFT_NAMED(ERROR_NOT_READY), WEFT_NAMED(ERROR_ILLEGAL_ADDRESS), WEFT_NAMED(ERROR_MISALIGNED_ADDRESS),
        WEFT_NAMED(ERROR_PEER_ACCESS_ALREADY_ENABLED), WEFT_NAMED(ERROR_HOST_MEMORY_ALREADY_REGISTERED),
        WEFT_NAMED(ERROR_NOT_SUPPORTED), WEFT_NAMED(ERROR_NO_BINARY_FOR_GPU)}) {
    *name = text;
    if (known == result) return CUDA_SUCCESS;
  }
#undef WEFT_NAMED
  *name = nullptr;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int* count) {
  return call([&] { *count = visible_devices; });
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call_for(ordinal, [&] { *device = ordinal; });
}
CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return call_for(device, [&] { std::snprintf(name, static_cast<std::size_t>(size), "Simulated GPU"); });
}
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return call_for(device, [&] { std::memset(uuid->bytes, 'a' + device, sizeof uuid->bytes); });
}
CUresult cuDeviceGetPCIBusId(char* address, int size, CUdevice device) {
  return call_for(device,
                  [&] { std::snprintf(address, static_cast<std::size_t>(size), "0000:%02X:00.0", 0xfa + device); });
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call_for(device, [&] {
    *value = attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT       ? 8
             : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9
                                                                         : 0;
    require(*value != 0 || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ||
            attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED ||
            attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS ||
            attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING ||
            attribute == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
    if (has_rdma() && (attribute == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED ||
                       attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)) {
      *value = 1;
    }
  });
}
CUresult cuDeviceGetP2PAttribute(int* value, CUdevice_P2PAttribute /*attribute*/, CUdevice from, CUdevice to) {
  return call([&] {
    require(bit_of(from) != bit_of(to), CUDA_ERROR_INVALID_DEVICE);
    *value = 1;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call_for(device, [&] { *context = &the<Contexts>().primary[static_cast<std::size_t>(device)]; });
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return call_for(device, [] {});
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  return call_for(device, [&] {
    *flags = 0;
    *is_active = 1;
  });
}
CUresult cuCtxCreate(CUcontext* context, CUctxCreateParams* /*parameters*/, unsigned /*flags*/, CUdevice device) {
  return call_for(device, [&] {
    const std::lock_guard lock{the<Contexts>().mutex};
    *context = &the<Contexts>().others.emplace_back();
    (*context)->device = device;
    push(*context);
  });
}
CUresult cuCtxDestroy(CUcontext context) {
  return call([&] {
    context->poison = CUDA_ERROR_INVALID_CONTEXT;
    if (top() == context) --depth;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return call([&] { *context = top(); });
}
CUresult cuCtxPushCurrent(CUcontext context) {
  return call([&] { push(context); });
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  return call([&] {
    require(depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (context != nullptr) *context = top();
    --depth;
  });
}
CUresult cuCtxSetCurrent(CUcontext context) {
  return call([&] {
    if (depth > 0) --depth;
    if (context != nullptr) push(context);
  });
}
CUresult cuCtxGetDevice(CUdevice* device) {
  return call_in_context([&](CUctx_st& context) { *device = context.device; });
}
CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned /*flags*/) {
  return call_in_context([&](CUctx_st& context) {
    require(peer->device != context.device, CUDA_ERROR_INVALID_DEVICE);
    const unsigned bit = bit_of(peer->device);
    require((context.peers.fetch_or(bit) & bit) == 0, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  });
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call([&] { std::swap(*mode, capture_mode); });
}

/// For tests: does to the second GPU what CUDA_VISIBLE_DEVICES=0 would have.
extern "C" void simulated_cuda_hide_second_gpu(bool is_hidden) {
  visible_devices = is_hidden ? 1 : installed_devices();
}
