// A region of any of the kinds of memory that can be measured.
#pragma once

#include <weft/weft.hpp>

#include <memory>
#include <span>

#include "perf/gpu.hpp"

namespace weft::apps::perf {

constexpr std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

class Memory {
 public:
  /// On `gpu` if that is not null, and otherwise from the heap or from the library.
  Memory(const Context& context, std::size_t size, GpuMemory* gpu, bool heap);

  [[nodiscard]] const Region& region() const { return region_; }
  [[nodiscard]] bool is_on_gpu() const { return gpu_ != nullptr; }

  void write(std::size_t offset, std::span<const std::byte> bytes) const;
  void read(std::size_t offset, std::span<std::byte> bytes) const;

 private:
  void copy(std::byte* to, const std::byte* from, std::size_t size) const;

  GpuMemory* gpu_;
  std::shared_ptr<std::byte> owned_;  // Outlives the region.
  Region region_;
};

}  // namespace weft::apps::perf
