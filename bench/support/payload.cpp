// The pattern is cheap enough to write and check a gigabyte between two runs.
#include "support/payload.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <new>

#include "support/figures.hpp"

namespace weft::bench {
namespace {

std::uint64_t pattern_word(std::size_t offset, std::uint64_t seed) {
  return (offset + (seed << 40U) + 1) * 0x9e37'79b9'7f4a'7c15;
}

}  // namespace

HeapMemory::HeapMemory(std::size_t size, std::uint64_t seed) : size_(size) {
  constexpr std::size_t huge_page = std::size_t{2} << 20U;
  const std::size_t alignment = size >= huge_page ? huge_page : static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t whole_pages = (size + alignment - 1) / alignment * alignment;
  memory_.reset(static_cast<std::byte*>(std::aligned_alloc(alignment, whole_pages)));
  if (!memory_) throw std::bad_alloc{};
  if (alignment == huge_page) madvise(data(), whole_pages, MADV_HUGEPAGE);  // A bonus: small pages work too.
  write_pattern(bytes(), seed);
}

void write_pattern(std::span<std::byte> bytes, std::uint64_t seed) {
  for (std::size_t at = 0; at + sizeof seed <= bytes.size(); at += sizeof seed) {
    const std::uint64_t word = pattern_word(at, seed);
    std::memcpy(&bytes[at], &word, sizeof word);
  }
}

void verify_pattern(std::span<const std::byte> bytes, std::uint64_t seed) {
  std::uint64_t wrong_bits = 0;
  for (std::size_t at = 0; at + sizeof seed <= bytes.size(); at += sizeof seed) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[at], sizeof word);
    wrong_bits |= word ^ pattern_word(at, seed);
  }
  verify(wrong_bits == 0, "a payload");
}

}  // namespace weft::bench
