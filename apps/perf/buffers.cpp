// Lays out and allocates a side's memory.
#include "perf/buffers.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>

#include "common/pattern.hpp"

namespace weft::apps::perf {
namespace {

constexpr std::size_t cache_line = 64;
constexpr std::size_t huge_page = std::size_t{2} << 20;

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }
std::size_t page_size() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

void* allocate_heap(std::size_t size) {
  const std::size_t alignment = size >= huge_page ? huge_page : page_size();
  size = round_up(size, alignment);
  void* memory = std::aligned_alloc(alignment, size);
  if (memory == nullptr) throw std::runtime_error{"cannot allocate " + std::to_string(size) + " bytes of heap memory"};
  if (alignment == huge_page) madvise(memory, size, MADV_HUGEPAGE);  // A bonus: small pages work too.
  return memory;
}

}  // namespace

Layout::Layout(const Plan& run, Role owner) : slots(run.verify ? run.window : 1), element_offsets(run.sizes.size()) {
  const std::size_t gap = run.list ? 1 : 0;  // Elements that touched could be merged.
  for (const std::uint32_t element : shuffled(run.sizes.size(), static_cast<std::uint64_t>(owner))) {
    element_offsets[element] = slot_size;
    slot_size += round_up(run.sizes[element] + gap, cache_line);
  }
}

Buffers::Buffers(const Context& context, const Plan& run, Role owner) : sizes_(run.sizes), layout_(run, owner) {
  const std::size_t size = layout_.counter_offset() + cache_line;
  // The kernel may promise more than it has, and then kill a process when the pages are written.
  if (size / page_size() * run.pairs > static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES))) {
    throw std::runtime_error{"a buffer of " + std::to_string(size) +
                             " bytes for each pair is more memory than the machine has; lower -s, -O or -T"};
  }
  if (run.heap) heap_.reset(allocate_heap(size));
  region_ = run.heap ? context.register_memory({heap_.get(), size}) : context.allocate(size);
  write_pattern(region_.bytes(), size);
  std::ranges::fill(counter().bytes(), std::byte{0});

  for (std::size_t slot = 0; slot < layout_.slots; ++slot) {
    const Slice slice = region_.slice(layout_.offset(slot, 0), sizes_[0]);
    // A payload goes to Weft as a bare pointer, as it does to UCX.
    payloads_.emplace_back(slice.bytes());
  }
}

std::span<std::byte> Buffers::element(std::uint64_t iteration, std::size_t element) const {
  return region_.bytes().subspan(layout_.offset(layout_.slot_of(iteration), element), sizes_[element]);
}

}  // namespace weft::apps::perf
