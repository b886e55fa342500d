// Plugs CUDA into the rooms below.
#include "device/api/backend.hpp"

#include "device/cuda/atomics.hpp"
#include "device/cuda/gpu_direct.hpp"
#include "device/cuda/pointers.hpp"
#include "device/cuda/queue.hpp"
#include "device/cuda/shareable.hpp"
#include "device/ipc/export_table.hpp"
#include "engine/gpu/own_ranges.hpp"

namespace weft::detail {
namespace {

using cuda::Device;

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
  void prepare(std::uint8_t device) override { cuda::Atomics::get(device); }
  void on_registered(const GpuAllocation& allocation) override { cuda::ExportTable::on_registered(allocation.id); }
  void on_released(const GpuAllocation& allocation) noexcept override { cuda::ExportTable::on_released(allocation.id); }
  std::shared_ptr<const GpuAllocation> allocate_shareable(std::uint8_t device, std::size_t size) override {
    return cuda::allocate_shareable(Device::get(device), size);
  }
  PinnedBlock pin(std::uint8_t device, std::size_t size) override {
    return {Device::get(device).take_pinned(size), size};
  }
  void unpin(std::byte* data, std::size_t size) noexcept override { cuda::pinned_pool().give(data, size); }

  std::string pci_address(std::uint8_t device) override { return cuda::pci_address(device); }
  bool allows_rdma(std::uint8_t device) override { return cuda::allows_rdma(device); }
  Result<DmaBuf> export_dma_buf(const GpuAllocation& allocation, std::byte* data, std::size_t size) override {
    return attempt([&] { return cuda::export_dma_buf(allocation, data, size); });
  }
  bool needs_rdma_flush(std::uint8_t device) override { return cuda::needs_rdma_flush(device); }
  Error flush_rdma_writes(std::uint8_t device) override {
    return attempt([&] { cuda::flush_rdma_writes(device); }).failure();
  }

  std::unique_ptr<GpuQueue> open_queue(EventLoop& loop, const Config& config, Callback on_idle) const override {
    return cuda::open_queue(loop, config, on_idle);
  }
  [[nodiscard]] const CompletionBoard& board() const noexcept override { return *cuda::shared_board().board; }
};

constinit Cuda support;

}  // namespace

const GpuSupport* find_gpu_support() {
  if (!cuda::why_no_driver().empty()) return nullptr;
  Gpus::install(support);
  return &support;
}

}  // namespace weft::detail
