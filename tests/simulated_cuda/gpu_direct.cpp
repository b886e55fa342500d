// GPUDirect RDMA by dma-buf, for the cards of tests/simulated_verbs.
#include <fcntl.h>
#include <unistd.h>

#include <string>

#include "address_space.hpp"
#include "tests/simulated_verbs/control.hpp"

using namespace weft::simulated;

bool weft::simulated::has_rdma() {
  static const bool has_it = number_in("SIMULATED_CUDA_RDMA") != 0;
  return has_it;
}

void weft::simulated::show_rdma_writes() {
  if (has_rdma() && simulated_verbs::is_present()) simulated_verbs::controls()->flush_gpu_writes();
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget /*target*/,
                                    CUflushGPUDirectRDMAWritesScope /*scope*/) {
  return call_in_context([](CUctx_st& /*context*/) {
    require(has_rdma(), CUDA_ERROR_NOT_SUPPORTED);
    show_rdma_writes();
  });
}

/// The file is the memory's own. Its position is where the range begins, and O_NONBLOCK marks the PCIe mapping type.
CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr address, std::size_t size,
                                       CUmemRangeHandleType /*type*/, unsigned long long flags) {
  return call_in_context([&](CUctx_st& /*context*/) {
    constexpr std::size_t page = 4096;
    require(has_rdma(), CUDA_ERROR_NOT_SUPPORTED);
    const std::shared_lock lock{the<AddressSpace>().mutex};
    const Mapping* mapping = the<AddressSpace>().find(address);
    require(mapping != nullptr && mapping->physical && address % page == 0 && size % page == 0 && flags <= 1);
    const std::size_t offset = address - mapping->address;
    require(offset + size <= mapping->physical->size, CUDA_ERROR_NOT_SUPPORTED);
    const std::string path = "/proc/self/fd/" + std::to_string(mapping->physical->descriptor);
    const int file = open(path.c_str(), O_RDWR | (flags != 0 ? O_NONBLOCK : 0));
    require(file >= 0, CUDA_ERROR_OUT_OF_MEMORY);
    lseek(file, static_cast<off_t>(offset), SEEK_SET);
    *static_cast<int*>(handle) = file;
  });
}

extern "C" bool simulated_cuda_is_on_gpu(std::uint64_t address) {
  const std::shared_lock lock{the<AddressSpace>().mutex};
  const Mapping* mapping = the<AddressSpace>().find(address);
  return mapping != nullptr && mapping->physical;
}
