// The part of `Gpus` that RDMA cards need. What the driver cannot be asked, it is taken not to have.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include "device/cuda/device.hpp"
#include "device/cuda/pointers.hpp"
#include "engine/support/text.hpp"

namespace weft::detail::cuda {

class GpuDirect : public Gpus {
 public:
  std::string pci_address(std::uint8_t device) override {
    CUdevice handle = 0;
    std::array<char, 32> text{};
    if (driver().cuDeviceGetPCIBusId == nullptr || driver().cuDeviceGet(&handle, device) != CUDA_SUCCESS ||
        driver().cuDeviceGetPCIBusId(text.data(), text.size() - 1, handle) != CUDA_SUCCESS) {
      return {};
    }
    // The driver writes capitals, and sysfs does not.
    for (char& digit : text) {
      if (digit >= 'A' && digit <= 'F') digit = static_cast<char>(digit - 'A' + 'a');
    }
    return text.data();
  }

  bool allows_rdma(std::uint8_t device) override {
    // Where a card's writes cannot be made visible, a kernel could see a signal before its data.
    return (has_dma_buf(device) || attribute_of_gpu(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0) &&
           (orders_writes(device) || can_flush(device));
  }

  Result<DmaBuf> export_dma_buf(const GpuAllocation& allocation, std::byte* data, std::size_t size) override {
    constexpr const char* what = "export GPU memory as a dma-buf";
    if (!has_dma_buf(allocation.device)) return failure_of(CUDA_ERROR_NOT_SUPPORTED, what);
    // Its address may be another allocation's by now.
    if (!is_intact(allocation)) return make_error(Errc::invalid_argument, "cannot ", what, ": it has been freed");
    const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    const std::size_t offset = address_of(data) % page;
    return attempt([&] {
      const InContext in{Device::get(allocation.device).context()};
      int number = -1;
      check(driver().cuMemGetHandleForAddressRange(&number, address_of(data) - offset, round_up(offset + size, page),
                                                   CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
            what);
      ::fcntl(number, F_SETFD, FD_CLOEXEC);
      return DmaBuf{Fd{number}, offset};
    });
  }

  bool needs_rdma_flush(std::uint8_t device) override { return !orders_writes(device) && allows_rdma(device); }

  Error flush_rdma_writes(std::uint8_t device) override {
    constexpr const char* what = "make an RDMA card's writes visible to the GPU";
    if (orders_writes(device)) return {};
    if (!can_flush(device)) return failure_of(CUDA_ERROR_NOT_SUPPORTED, what);
    const auto flush = [&] {
      const InContext in{Device::get(device).context()};
      check(driver().cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                                CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER),
            what);
    };
    return attempt(flush).failure();
  }

 protected:
  ~GpuDirect() = default;

 private:
  static int attribute_of_gpu(std::uint8_t ordinal, CUdevice_attribute attribute) noexcept {
    CUdevice device = 0;
    return driver().cuDeviceGet(&device, ordinal) == CUDA_SUCCESS ? attribute_of(device, attribute) : 0;
  }

  static bool has_dma_buf(std::uint8_t device) noexcept {
    return driver().cuMemGetHandleForAddressRange != nullptr &&
           attribute_of_gpu(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0;
  }

  static bool orders_writes(std::uint8_t device) noexcept {
    return attribute_of_gpu(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >=
           CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
  }

  static bool can_flush(std::uint8_t device) noexcept {
    return driver().cuFlushGPUDirectRDMAWrites != nullptr &&
           (attribute_of_gpu(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
            CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) != 0;
  }
};

}  // namespace weft::detail::cuda
