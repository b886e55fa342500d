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

HeapMemory::HeapMemory(std::size_t size, std::uint64_t seed, bool wants_huge_pages) : size_(size) {
  constexpr std::size_t huge_page = std::size_t{2} << 20U;
  const bool is_huge = wants_huge_pages && size >= huge_page;
  const std::size_t alignment = is_huge ? huge_page : static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t whole_pages = (size + alignment - 1) / alignment * alignment;
  memory_.reset(static_cast<std::byte*>(std::aligned_alloc(alignment, whole_pages)));
  if (!memory_) throw std::bad_alloc{};
  if (is_huge) madvise(data(), whole_pages, MADV_HUGEPAGE);  // A bonus: small pages work too.
  write_pattern(bytes(), seed);
}

void write_pattern(std::span<std::byte> bytes, std::uint64_t seed) {
  std::size_t at = 0;
  for (; at + sizeof seed <= bytes.size(); at += sizeof seed) {
    const std::uint64_t word = pattern_word(at, seed);
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  const std::uint64_t last = pattern_word(at, seed);
  if (at != bytes.size()) std::memcpy(&bytes[at], &last, bytes.size() - at);
}

void verify_pattern(std::span<const std::byte> bytes, std::uint64_t seed, std::size_t origin) {
  std::uint64_t wrong_bits = 0;
  std::size_t at = 0;
  for (; at + sizeof seed <= bytes.size(); at += sizeof seed) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[at], sizeof word);
    wrong_bits |= word ^ pattern_word(origin + at, seed);
  }
  const std::uint64_t last = pattern_word(origin + at, seed);
  verify(wrong_bits == 0 && (at == bytes.size() || std::memcmp(&bytes[at], &last, bytes.size() - at) == 0),
         "a payload");
}

}  // namespace weft::bench
