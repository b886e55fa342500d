// GPU memory of Weft's own that peers can map. It is virtual memory, because freeing any other kind waits for running
// kernels.
#include "device/cuda/device.hpp"
#include "device/cuda/pointers.hpp"

namespace weft::detail::cuda {
namespace {

struct ShareableMemory : GpuAllocation, Immovable {
  explicit ShareableMemory(CUcontext owner) noexcept : context(owner) {}
  ~ShareableMemory() {
    const InContext in{context};
    if (is_mapped) driver().cuMemUnmap(address, reserved);
    if (address != 0) driver().cuMemAddressFree(address, reserved);
  }

  CUcontext context;
  CUdeviceptr address = 0;
  std::size_t reserved = 0;
  bool is_mapped = false;
};

}  // namespace

CUmemAccessDesc Device::access() const noexcept {
  CUmemAccessDesc rights{};
  rights.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  rights.location.id = ordinal_;
  rights.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return rights;
}

std::shared_ptr<const GpuAllocation> Device::allocate_shareable(std::size_t size) {
  constexpr const char* what = "allocate a buffer of Weft's own on the GPU";
  const Driver& cuda = driver();
  const InContext in{context_};
  const CUmemAccessDesc rights = access();
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location = rights.location;
  CUdevice handle = 0;
  check(cuda.cuDeviceGet(&handle, ordinal_), what);
  properties.allocFlags.gpuDirectRDMACapable =
      attribute_of(handle, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0 ? 1 : 0;
  std::size_t granule = 0;
  check(cuda.cuMemGetAllocationGranularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM), what);

  auto memory = std::make_shared<ShareableMemory>(context_);
  memory->reserved = round_up(size, granule);
  check(cuda.cuMemAddressReserve(&memory->address, memory->reserved, 0, 0, 0), what);
  CUmemGenericAllocationHandle physical = 0;
  check(cuda.cuMemCreate(&physical, memory->reserved, &properties, 0), what);
  const CUresult mapped = cuda.cuMemMap(memory->address, memory->reserved, 0, physical, 0);
  cuda.cuMemRelease(physical);  // The mapping keeps it.
  check(mapped, what);
  memory->is_mapped = true;
  check(cuda.cuMemSetAccess(memory->address, memory->reserved, &rights, 1), what);
  static_cast<GpuAllocation&>(*memory) = identify(pointer_to(memory->address), memory->reserved).value();
  return memory;
}

}  // namespace weft::detail::cuda
