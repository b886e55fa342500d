// GPU memory, as an inference engine would get it from `cudaMalloc`.
#pragma once

#include <cstddef>

namespace weft::apps::kv {

/// On the first GPU, for the thread that made it. Each call throws, saying why, if it fails or there is no GPU.
class GpuMemory {
 public:
  explicit GpuMemory(std::size_t size);
  GpuMemory(const GpuMemory&) = delete;
  GpuMemory& operator=(const GpuMemory&) = delete;
  ~GpuMemory();

  [[nodiscard]] std::byte* data() const { return data_; }
  /// Either way between host and GPU. What goes to the GPU is there only after `finish_copies`.
  void copy(std::byte* to, const std::byte* from, std::size_t size) const;
  void finish_copies() const;

 private:
  template <class... Arguments>
  void call(const char* function, Arguments... arguments) const;

  void* driver_ = nullptr;
  std::byte* data_ = nullptr;
};

}  // namespace weft::apps::kv
