// The memory that one side sends from or receives into.
#pragma once

#include <weft/weft.hpp>

#include <cstdlib>
#include <memory>
#include <optional>
#include <vector>

#include "perf/link.hpp"
#include "perf/plan.hpp"

namespace weft::apps::perf {

/// Where things lie in one side's region: a slot for each payload that must be kept apart, then a counter.
/// Every operation uses the same slot, as in UCX's tool, unless payloads are verified.
struct Layout {
  Layout(const Plan& run, Role owner);

  [[nodiscard]] std::size_t slot_of(std::uint64_t iteration) const { return slots == 1 ? 0 : iteration % slots; }
  [[nodiscard]] std::size_t offset(std::size_t slot, std::size_t element) const {
    return slot * slot_size + element_offsets[element];
  }
  [[nodiscard]] std::size_t counter_offset() const { return slots * slot_size; }

  std::size_t slots;
  std::size_t slot_size = 0;
  std::vector<std::size_t> element_offsets;  ///< Apart from each other, and in an order of this side's own.
};

class Buffers {
 public:
  /// Writes all of the memory, so that no page is first touched while the clock runs.
  Buffers(const Context& context, const Plan& run, Role owner);

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const Region& region() const { return region_; }
  [[nodiscard]] Slice counter() const { return region_.slice(layout_.counter_offset(), sizeof(std::uint64_t)); }
  /// The payload of an operation that is not a list.
  [[nodiscard]] const MutableBuffer& payload(std::uint64_t iteration) const {
    return payloads_[layout_.slot_of(iteration)];
  }
  [[nodiscard]] std::span<std::byte> element(std::uint64_t iteration, std::size_t element) const;

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  std::vector<std::uint64_t> sizes_;
  Layout layout_;
  std::unique_ptr<void, Free> heap_;
  Region region_;
  std::vector<MutableBuffer> payloads_;
};

}  // namespace weft::apps::perf
