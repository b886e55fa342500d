// Where each kind of memory comes from.
#include "perf/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

namespace weft::apps::perf {
namespace {

std::shared_ptr<std::byte> allocate_heap(std::size_t size) {
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  const std::size_t alignment = size >= huge_page ? huge_page : static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  size = round_up(size, alignment);
  void* memory = std::aligned_alloc(alignment, size);
  if (memory == nullptr) throw std::runtime_error{"cannot allocate " + std::to_string(size) + " bytes of heap memory"};
  if (alignment == huge_page) madvise(memory, size, MADV_HUGEPAGE);  // A bonus: small pages work too.
  return {static_cast<std::byte*>(memory), [](std::byte* unused) { std::free(unused); }};
}

}  // namespace

Memory::Memory(const Context& context, std::size_t size, GpuMemory* gpu, bool heap) : gpu_(gpu) {
  if (is_on_gpu() || heap) owned_ = is_on_gpu() ? gpu_->allocate(size) : allocate_heap(size);
  region_ = owned_ ? context.register_memory({owned_.get(), size}) : context.allocate(size);
}

void Memory::write(std::size_t offset, std::span<const std::byte> bytes) const {
  copy(region_.data() + offset, bytes.data(), bytes.size());
}

void Memory::read(std::size_t offset, std::span<std::byte> bytes) const {
  copy(bytes.data(), region_.data() + offset, bytes.size());
}

void Memory::copy(std::byte* to, const std::byte* from, std::size_t size) const {
  if (is_on_gpu()) return gpu_->copy(to, from, size);
  std::copy_n(from, size, to);
}

}  // namespace weft::apps::perf
