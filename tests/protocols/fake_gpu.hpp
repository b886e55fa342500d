// A GPU whose memory is a host array, and whose work is done only when a test says so.
#pragma once

#include <deque>
#include <functional>
#include <stdexcept>

#include "transports/api/gpu.hpp"

namespace weft::detail {

class FakeGpus final : public Gpus {
 public:
  /// Installs the one instance, which has to last as long as the process.
  static FakeGpus& instance() {
    static FakeGpus gpus;
    install(gpus);
    return gpus;
  }

  alignas(cache_line) std::array<std::byte, 64 * kib> memory{};
  GpuAllocation allocation{.base = memory.data(), .size = memory.size(), .id = 1, .sharing = Sharing::ipc};
  bool is_freed = false;

 private:
  bool is_host(const void* pointer) noexcept override {
    return reinterpret_cast<std::uintptr_t>(pointer) - reinterpret_cast<std::uintptr_t>(memory.data()) >= memory.size();
  }
  Result<GpuAllocation> identify(const std::byte* /*data*/, std::size_t /*size*/) override { return allocation; }
  bool is_intact(const GpuAllocation& /*allocation*/) noexcept override { return !is_freed; }
  std::optional<PinnedRange> find_pinned(const void* /*pointer*/) noexcept override { return {}; }
  void prepare(std::uint8_t /*device*/) override {}
  void on_registered(const GpuAllocation& /*allocation*/) override {}
  void on_released(const GpuAllocation& /*allocation*/) noexcept override {}
  std::shared_ptr<const GpuAllocation> allocate_shareable(std::uint8_t /*device*/, std::size_t /*size*/) override {
    return std::make_shared<const GpuAllocation>(
        GpuAllocation{.base = bounce_.data(), .size = bounce_.size(), .id = 2});
  }
  PinnedBlock pin(std::uint8_t /*device*/, std::size_t size) override { return {new std::byte[size], size}; }
  void unpin(std::byte* data, std::size_t /*size*/) noexcept override { delete[] data; }
  std::string pci_address(std::uint8_t /*device*/) override { return {}; }
  bool allows_rdma(std::uint8_t /*device*/) override { return false; }
  Result<DmaBuf> export_dma_buf(const GpuAllocation& /*allocation*/, std::byte* /*data*/, std::size_t /*size*/,
                                DmaBuf::Way /*way*/) override {
    return Error{Errc::gpu_failure, "there is no card"};
  }
  bool needs_rdma_flush(std::uint8_t /*device*/) override { return false; }
  Error flush_rdma_writes(std::uint8_t /*device*/) override { return {}; }

  std::array<std::byte, 64 * kib> bounce_{};
};

class RecordingGpuQueue final : public GpuQueue {
 public:
  /// Does the oldest job, or fails it, and calls its owner back.
  void finish_job(const Error& failure = {}) {
    GpuJob* job = pop_front(jobs_);
    if (job == nullptr) throw std::logic_error{"the GPU has no job"};
    if (!failure) work_.front()();
    work_.pop_front();
    job->failure = failure;
    Callback{job->on_done}();
  }
  [[nodiscard]] bool is_idle() const noexcept override { return jobs_.empty(); }

 private:
  void copy(GpuJob& job, std::uint8_t /*device*/, GpuMove /*move*/, std::span<const GpuCopy> copies,
            CopyWay /*way*/) override {
    jobs_.push_back(job);
    work_.emplace_back([all = std::vector(copies.begin(), copies.end())] {
      for (const GpuCopy& each : all) copy_bytes(each.to, each.from, each.size);
    });
  }
  void copy(GpuJob& /*job*/, std::uint8_t /*device*/, GpuMove /*move*/, Direction /*direction*/,
            const PagePlan& /*plan*/, std::span<std::byte* const> /*mapped*/) override {
    throw std::logic_error{"only the cuda_ipc lane copies pages"};
  }
  void apply(GpuJob& job, std::uint8_t /*device*/, std::byte* word, const AtomicRequest& request) override {
    jobs_.push_back(job);
    work_.emplace_back([&job, word, request] { job.result = request.apply(word); });
  }

  List<GpuJob> jobs_;
  std::deque<std::function<void()>> work_;
};

}  // namespace weft::detail
