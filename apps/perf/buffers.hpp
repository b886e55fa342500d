// The memory that one side sends from or receives into.
#pragma once

#include <weft/weft.hpp>

#include <vector>

#include "perf/link.hpp"
#include "perf/memory.hpp"
#include "perf/plan.hpp"

namespace weft::apps::perf {

/// Where things lie in one side's region: a slot for each payload that must be kept apart, then a counter.
/// Every operation uses the same slot, as in UCX's tool, unless payloads are verified.
/// A slot has a place for each poster of a kernel, side by side.
struct Layout {
  Layout(const Plan& run, Role owner);

  [[nodiscard]] std::size_t slot_of(std::uint64_t iteration) const { return slots == 1 ? 0 : iteration % slots; }
  [[nodiscard]] std::size_t offset(std::size_t slot, std::size_t element, std::size_t poster = 0) const {
    return slot * slot_size + poster * place_size + element_offsets[element];
  }
  [[nodiscard]] std::size_t counter_offset() const { return slots * slot_size; }

  std::size_t slots;
  std::size_t slot_size = 0;
  std::size_t place_size = 0;
  std::vector<std::size_t> element_offsets;  ///< Apart from each other, and in an order of this side's own.
};

class Buffers {
 public:
  /// Writes all of the memory, so that no page is first touched while the clock runs. A null `gpu` means host memory.
  Buffers(const Context& context, const Plan& run, Role owner, GpuMemory* gpu);

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const Memory& memory() const { return memory_; }
  [[nodiscard]] const Region& region() const { return memory_.region(); }
  [[nodiscard]] Slice counter() const { return region().slice(layout_.counter_offset(), sizeof(std::uint64_t)); }
  /// The payload of an operation that is not a list.
  [[nodiscard]] const MutableBuffer& payload(std::uint64_t iteration) const {
    return payloads_[layout_.slot_of(iteration)];
  }

  /// For verifying. Of GPU memory it is a copy on the host, which `store` and `load` bring up to date.
  [[nodiscard]] std::span<std::byte> element(std::uint64_t iteration, std::size_t element, std::size_t poster) const;
  void store(std::uint64_t iteration) const;
  void load(std::uint64_t iteration) const;

 private:
  void fill() const;

  std::vector<std::uint64_t> sizes_;
  Layout layout_;
  Memory memory_;
  std::vector<std::byte> mirror_;
  std::span<std::byte> on_host_;  // The memory itself, or its mirror.
  std::vector<MutableBuffer> payloads_;
};

}  // namespace weft::apps::perf
