// The checker on GPU memory: mapped over cuda_ipc, staged over shm and tcp, and by GPUDirect over verbs.
#include "checker/processes/process_stage.hpp"
#include "gpu/support/allocation.hpp"
#include "gpu/support/cuda.hpp"
#include "support/lanes.hpp"

namespace weft::checker {
namespace {

class GpuMemory final : public Memory {
 public:
  GpuMemory(const Context& context, test::Kind kind, std::size_t size)
      : allocation_(context, kind, size, 0), on_host_(size) {
    region = context.register_memory(allocation_.span());
  }
  ~GpuMemory() override { region.release(); }

 private:
  std::span<std::byte> view(std::size_t offset, std::size_t size) override {
    test::copy_now(0, &on_host_[offset], &allocation_.span()[offset], size);
    return std::span{on_host_}.subspan(offset, size);
  }
  void commit(std::size_t offset, std::size_t size) override {
    test::copy_now(0, &allocation_.span()[offset], &on_host_[offset], size);
  }

  test::Allocation allocation_;
  test::Bytes on_host_;
};

std::unique_ptr<Memory> any_memory(const Context& context, MemoryKind kind, std::size_t size) {
  switch (kind) {
    case MemoryKind::gpu:
      return std::make_unique<GpuMemory>(context, test::Kind::gpu, size);
    case MemoryKind::gpu_virtual:
      return std::make_unique<GpuMemory>(context, test::Kind::virtual_shared, size);
    case MemoryKind::gpu_pool:
      return std::make_unique<GpuMemory>(context, test::Kind::pool_shared, size);
    default:
      return host_memory(context, kind, size);
  }
}

std::unique_ptr<test::Child> spawn_on_gpu() {
  return std::make_unique<test::Child>([](const test::Channel& parent) {
    // CUDA takes long to start, which must not count as a hang of the first order.
    test::require_healthy_gpu();
    play_parts(parent, any_memory, test::is_simulated() ? test::stop_between_kernels : nullptr);
    test::require_healthy_gpu();
  });
}

using GpuMemoryChecker = ::testing::TestWithParam<std::string>;

TEST_P(GpuMemoryChecker, APoolHoldsOnlyWhatItMay) {
  if (!test::why_no_gpu().empty()) GTEST_SKIP() << test::why_no_gpu();
  using enum MemoryKind;
  const Scale scale = real_scale({gpu, gpu, gpu_virtual, gpu_pool}, {gpu, gpu, gpu_virtual, heap, allocated});
  check_processes(GetParam(), scale, spawn_on_gpu);
}

std::vector<std::string> lanes_for_gpus() {
  std::vector<std::string> lanes{"shm,cuda_ipc", "shm", "tcp"};
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (test::with_verbs && std::getenv("SIMULATED_CUDA_RDMA") != nullptr) lanes.emplace_back("verbs");
  return lanes;
}

INSTANTIATE_TEST_SUITE_P(Lanes, GpuMemoryChecker, ::testing::ValuesIn(lanes_for_gpus()),
                         [](const ::testing::TestParamInfo<std::string>& lanes) -> std::string {
                           if (lanes.param == "verbs") return lanes.param;
                           return lanes.param.ends_with("cuda_ipc") ? "cuda_ipc" : "staged_" + lanes.param;
                         });

}  // namespace
}  // namespace weft::checker
