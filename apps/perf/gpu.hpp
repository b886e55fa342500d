// All that `weft perf` asks of CUDA itself. The other files see no CUDA header, and build without the toolkit.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "perf/job.hpp"

namespace weft::apps::perf {

/// One GPU. A call that fails throws, with CUDA's words.
class GpuMemory {
 public:
  using Allocation = std::shared_ptr<std::byte>;

  GpuMemory() = default;
  GpuMemory(const GpuMemory&) = delete;
  GpuMemory& operator=(const GpuMemory&) = delete;
  virtual ~GpuMemory() = default;

  /// It must not outlive this object.
  [[nodiscard]] virtual Allocation allocate(std::size_t size) = 0;
  /// Between host and GPU memory, either way. The bytes are there when it returns.
  virtual void copy(std::byte* to, const std::byte* from, std::size_t size) = 0;
};

/// The same with the measuring kernel, which takes CUDA's runtime.
class Gpu : public GpuMemory {
 public:
  /// Loads the kernel, which could not be done later while another one waits. Returns how many of its blocks the GPU
  /// can run at once.
  virtual std::uint64_t load(const Posting& posting, Verb verb) = 0;
  virtual void launch(const Job& job) = 0;
  /// Does not wait, and seldom calls CUDA. Once the status is not `pending`, the kernel has ended.
  virtual Progress progress() = 0;
  /// Waits for the kernel, however it ends.
  virtual void settle() noexcept = 0;
};

/// These start CUDA, and make this GPU the calling thread's. They throw, saying why, if it cannot be used.
std::unique_ptr<GpuMemory> open_gpu_memory(int id);
std::unique_ptr<Gpu> open_gpu(int id);

}  // namespace weft::apps::perf
