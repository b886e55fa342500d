// Plugs CUDA into the rooms below.
#include "device/api/backend.hpp"

#include <fcntl.h>

#include "device/cuda/atomics.hpp"
#include "device/cuda/pointers.hpp"
#include "device/cuda/queue.hpp"
#include "device/ipc/export_table.hpp"
#include "engine/gpu/own_ranges.hpp"
#include "engine/settings/words.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace cuda {
namespace {

class Cuda final : public Gpus, public GpuSupport {
 public:
  bool is_host(const void* pointer) noexcept override { return OwnRanges::hold(pointer) || cuda::is_host(pointer); }
  Result<GpuAllocation> identify(const std::byte* data, std::size_t size) override {
    Result<GpuAllocation> allocation = cuda::identify(data, size);
    // A bare buffer has no registration at which to do this. If it fails, the driver's own copies serve.
    if (allocation && Device::is_short_of_work_queues())
      static_cast<void>(attempt([&] { Device::get(allocation->device).load_auxiliary_kernels(); }));
    return allocation;
  }
  bool is_intact(const GpuAllocation& allocation) noexcept override { return cuda::is_intact(allocation); }
  std::optional<PinnedRange> find_pinned(const void* pointer) noexcept override { return cuda::find_pinned(pointer); }
  void prepare(std::uint8_t device) override { Atomics::get(device); }
  void on_registered(const GpuAllocation& allocation) override { ExportTable::on_registered(allocation.id); }
  void on_released(const GpuAllocation& allocation) noexcept override { ExportTable::on_released(allocation.id); }
  std::shared_ptr<const GpuAllocation> allocate_shareable(std::uint8_t device, std::size_t size) override {
    return Device::get(device).allocate_shareable(size);
  }
  PinnedBlock pin(std::uint8_t device, std::size_t size) override {
    return {Device::get(device).take_pinned(size), size};
  }
  void unpin(std::byte* data, std::size_t size) noexcept override { pinned_pool().give(data, size); }

  std::unique_ptr<GpuQueue> open_queue(EventLoop& loop, const Config& config, Callback on_idle) const override {
    return std::make_unique<WorkQueue>(loop, config, on_idle);
  }
  [[nodiscard]] const CompletionBoard& board() const noexcept override { return *shared_board().board; }

  // For RDMA cards. What the driver cannot be asked, it is taken not to have.

  std::string pci_address(std::uint8_t device) override {
    CUdevice handle = 0;
    std::array<char, 32> text{};
    if (driver().cuDeviceGetPCIBusId == nullptr || driver().cuDeviceGet(&handle, device) != CUDA_SUCCESS ||
        driver().cuDeviceGetPCIBusId(text.data(), text.size() - 1, handle) != CUDA_SUCCESS) {
      return {};
    }
    return folded(text.data());  // The driver writes capitals, and sysfs does not.
  }

  bool allows_rdma(std::uint8_t device) override {
    // Where a card's writes cannot be made visible, a kernel could see a signal before its data.
    return (has_dma_buf(device) || attribute_of_gpu(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0) &&
           (orders_writes(device) || can_flush(device));
  }

  void prepare_for_rdma(const GpuAllocation& allocation) override {
    const Driver& cuda = driver();
    const InContext in{Device::get(allocation.device).context()};
    const unsigned is_on = 1;
    if (cuda.cuPointerSetAttribute != nullptr &&
        cuda.cuPointerSetAttribute(&is_on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address_of(allocation.base)) !=
            CUDA_ERROR_NOT_SUPPORTED)
      return;
    // Virtual memory has no such attribute, but since CUDA 12.1 its context has.
    unsigned flags = 0;
    if (cuda.cuCtxSetFlags != nullptr && cuda.cuCtxGetFlags != nullptr && cuda.cuCtxGetFlags(&flags) == CUDA_SUCCESS &&
        (flags & CU_CTX_SYNC_MEMOPS) == 0)
      cuda.cuCtxSetFlags(flags | CU_CTX_SYNC_MEMOPS);
  }

  Result<DmaBuf> export_dma_buf(const GpuAllocation& allocation, std::byte* data, std::size_t size,
                                DmaBuf::Way way) override {
    constexpr const char* what = "export GPU memory as a dma-buf";
    if (!has_dma_buf(allocation.device)) return failure_of(CUDA_ERROR_NOT_SUPPORTED, what);
    // Its address may be another allocation's by now.
    if (!is_intact(allocation)) return make_error(Errc::invalid_argument, "cannot ", what, ": it has been freed");
    const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    const std::size_t offset = address_of(data) % page;
    return attempt([&] {
      const InContext in{Device::get(allocation.device).context()};
      int number = -1;
      check(driver().cuMemGetHandleForAddressRange(
                &number, address_of(data) - offset, round_up(offset + size, page), CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
                way == DmaBuf::Way::pcie ? CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE : 0),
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

constinit Cuda support;

}  // namespace
}  // namespace cuda

const GpuSupport* find_gpu_support() {
  if (!cuda::why_no_driver().empty()) return nullptr;
  Gpus::install(cuda::support);
  return &cuda::support;
}

}  // namespace weft::detail
