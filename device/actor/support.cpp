// Plugs CUDA into the rooms below.
#include "device/support.hpp"

#include <cstdlib>

#include "device/cuda/device.hpp"
#include "device/cuda/gpu_direct.hpp"
#include "device/cuda/pointers.hpp"
#include "device/cuda/queue.hpp"
#include "device/ipc/ipc_lane.hpp"
#include "engine/gpu/own_ranges.hpp"
#include "engine/text.hpp"

namespace weft::detail {
namespace {

using cuda::check;
using cuda::Device;
using cuda::driver;

class Cuda final : public Gpus, public GpuSupport {
 public:
  bool is_host(const void* pointer) noexcept override { return OwnRanges::hold(pointer) || cuda::is_host(pointer); }
  Result<GpuAllocation> identify(const std::byte* data, std::size_t size) override {
    return cuda::identify(data, size);
  }
  bool is_intact(const GpuAllocation& allocation) noexcept override { return cuda::is_intact(allocation); }
  void prepare(std::uint8_t device) override { Device::get(device).load_kernels(); }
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
  [[nodiscard]] std::unique_ptr<Lane> make_lane(const Environment& environment,
                                                std::shared_ptr<shm::PeerLink> link) const override {
    return std::make_unique<cuda::IpcLane>(environment, std::move(link));
  }
  [[nodiscard]] const Board& board() const noexcept override { return *cuda::shared_board().board; }
};

constinit Cuda support;

std::vector<std::string> list_gpus() {
  cuda::require_driver();
  check(driver().cuInit(0), "start CUDA");
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "count the GPUs");
  if (count == 0) Error{Errc::gpu_failure, "the CUDA driver sees no GPU"}.raise();
  std::vector<std::string> lines;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    std::array<char, 128> name{};
    check(driver().cuDeviceGet(&device, ordinal), "find a GPU");
    check(driver().cuDeviceGetName(name.data(), name.size() - 1, device), "name a GPU");
    lines.push_back(concat("GPU ", ordinal, ": ", name.data()));
  }
  return lines;
}

std::string way_to_a_gpu() {
  if (!cuda::why_no_driver().empty())
    return "fix: install NVIDIA's driver for CUDA 12 or newer. A container needs `--gpus all`";
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES"))  // NOLINT(concurrency-mt-unsafe): Weft sets none.
    return concat("fix: unset CUDA_VISIBLE_DEVICES, which is \"", visible, "\", and see that `nvidia-smi` lists a GPU");
  return "fix: see that `nvidia-smi` lists a GPU, and that this user may open /dev/nvidia*";
}

}  // namespace

const GpuSupport* find_gpu_support() {
  if (!cuda::why_no_driver().empty()) return nullptr;
  Gpus::install(support);
  return &support;
}

TransportSurvey survey_gpus(const Config& config) {
  if (!config.transports.cuda_ipc) {
    return {"cuda_ipc",
            false,
            {"left out by WEFT_TRANSPORTS, so GPU memory is staged",
             "fix: add cuda_ipc to WEFT_TRANSPORTS, or unset that"}};
  }
  Result<std::vector<std::string>> gpus = attempt(list_gpus);
  if (!gpus) return {"cuda_ipc", false, {gpus.message(), way_to_a_gpu()}};
  gpus->emplace_back("a peer on this host maps this side's GPU memory. For other peers it goes by verbs, or is staged");
  return {"cuda_ipc", true, std::move(*gpus)};
}

}  // namespace weft::detail
