// Plugs CUDA into the rooms below.
#include "device/api/backend.hpp"

#include "device/cuda/atomics.hpp"
#include "device/cuda/gpu_direct.hpp"
#include "device/cuda/pointers.hpp"
#include "device/cuda/queue.hpp"
#include "device/ipc/export_table.hpp"
#include "engine/gpu/own_ranges.hpp"

namespace weft::detail {
namespace {

using cuda::Device;

class Cuda final : public cuda::GpuDirect, public GpuSupport {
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
    return Device::get(device).allocate_shareable(size);
  }
  PinnedBlock pin(std::uint8_t device, std::size_t size) override {
    return {Device::get(device).take_pinned(size), size};
  }
  void unpin(std::byte* data, std::size_t size) noexcept override { cuda::pinned_pool().give(data, size); }

  std::unique_ptr<GpuQueue> open_queue(EventLoop& loop, const Config& config, Callback on_idle) const override {
    return std::make_unique<cuda::WorkQueue>(loop, config, on_idle);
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
