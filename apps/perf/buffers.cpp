// Lays out and fills a side's memory.
#include "perf/buffers.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "common/pattern.hpp"

namespace weft::apps::perf {
namespace {

constexpr std::size_t cache_line = 64;
constexpr std::size_t gpu_cache_line = 128;

/// The kernel may promise more than it has, and then kill a process when the pages are written.
std::size_t size_that_fits(const Layout& layout, const Plan& run, bool is_on_host) {
  const std::size_t size = layout.counter_offset() + cache_line;
  const std::size_t pages = size / static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  if (is_on_host && pages * run.pairs > static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES))) {
    throw std::runtime_error{"a buffer of " + std::to_string(size) +
                             " bytes for each pair is more memory than the machine has; lower -s, -O or -T"};
  }
  return size;
}

}  // namespace

Layout::Layout(const Plan& run, Role owner) : slots(run.slots()), element_offsets(run.sizes.size()) {
  const std::size_t line = run.uses_gpu() ? gpu_cache_line : cache_line;
  for (const std::uint32_t element : shuffled(run.sizes.size(), static_cast<std::uint64_t>(owner))) {
    element_offsets[element] = place_size;
    // Elements that touched could be merged.
    place_size += run.list ? round_up(run.sizes[element] + 1, line) : run.sizes[element];
  }
  slot_size = round_up(place_size * run.posters(), line);
}

Buffers::Buffers(const Context& context, const Plan& run, Role owner, GpuMemory* gpu)
    : sizes_(run.sizes),
      layout_(run, owner),
      memory_(context, size_that_fits(layout_, run, gpu == nullptr || run.verify), gpu, run.heap),
      mirror_(memory_.is_on_gpu() && run.verify ? layout_.counter_offset() : 0),
      on_host_(memory_.is_on_gpu() ? std::span{mirror_} : region().bytes()) {
  fill();
  for (std::size_t slot = 0; slot < layout_.slots; ++slot) {
    const Slice slice = region().slice(layout_.offset(slot, 0), sizes_[0]);
    // A payload in host memory goes to Weft as a bare pointer, as it does to UCX.
    payloads_.push_back(memory_.is_on_gpu() ? MutableBuffer{slice} : MutableBuffer{slice.bytes()});
  }
}

void Buffers::fill() const {
  const std::size_t size = region().size();
  if (memory_.is_on_gpu()) {
    std::vector<std::byte> piece(std::min(size, std::size_t{4} << 20));
    for (std::size_t at = 0; at < size; at += piece.size()) {
      write_pattern(piece, size + at);
      memory_.write(at, std::span{piece}.first(std::min(piece.size(), size - at)));
    }
  } else {
    write_pattern(region().bytes(), size);
  }
  memory_.write(layout_.counter_offset(), std::array<std::byte, sizeof(std::uint64_t)>{});
}

std::span<std::byte> Buffers::element(std::uint64_t iteration, std::size_t element, std::size_t poster) const {
  return on_host_.subspan(layout_.offset(layout_.slot_of(iteration), element, poster), sizes_[element]);
}

void Buffers::store(std::uint64_t iteration) const {
  const std::size_t at = layout_.slot_of(iteration) * layout_.slot_size;
  if (memory_.is_on_gpu()) memory_.write(at, on_host_.subspan(at, layout_.slot_size));
}

void Buffers::load(std::uint64_t iteration) const {
  const std::size_t at = layout_.slot_of(iteration) * layout_.slot_size;
  if (memory_.is_on_gpu()) memory_.read(at, on_host_.subspan(at, layout_.slot_size));
}

}  // namespace weft::apps::perf
