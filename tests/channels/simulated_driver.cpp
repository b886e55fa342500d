// GPU memory from the simulated driver, which host threads may touch.
#include "channels/machine.hpp"
#include "gpu/support/cuda.hpp"

#include <cstdlib>
#include <cstring>
#include <string_view>

namespace weft::test::machine {

std::optional<std::string> start() {
  if (!is_simulated()) return "the simulated CUDA driver is not in LD_LIBRARY_PATH; ctest puts it there";
  const char* is_open = std::getenv("SIMULATED_CUDA_OPEN");  // NOLINT(concurrency-mt-unsafe): there is one thread yet.
  if (is_open == nullptr || std::string_view{is_open} != "1") return "SIMULATED_CUDA_OPEN is not 1; ctest sets it";
  if (!why_no_gpu().empty()) return why_no_gpu();
  CUcontext context = nullptr;
  WEFT_CUDA_CALL(cuDevicePrimaryCtxRetain, &context, 0);
  WEFT_CUDA_CALL(cuCtxSetCurrent, context);
  return std::nullopt;
}

int gpu_count() { return test::gpu_count(); }

std::byte* allocate(std::size_t size, int gpu) {
  const OnGpu scope{gpu};
  CUdeviceptr address = 0;
  WEFT_CUDA_CALL(cuMemAlloc, &address, size);
  return reinterpret_cast<std::byte*>(address);
}

void release(std::byte* memory) { EXPECT_EQ(WEFT_TRY_CUDA(cuMemFree, address_of(memory)), CUDA_SUCCESS); }

void* allocate_shared(std::size_t size) { return ::operator new(size); }

void copy(void* to, const void* from, std::size_t size) { std::memcpy(to, from, size); }

}  // namespace weft::test::machine
