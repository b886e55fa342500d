// Memory to move, and content by which to tell that it has moved.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>

namespace weft::bench {

/// Heap memory as `weft perf` takes it: page-aligned, with huge pages requested from 2 MiB.
/// It is written once, so that no page is still the kernel's zero page.
class HeapMemory {
 public:
  HeapMemory(std::size_t size, std::uint64_t seed, bool wants_huge_pages = true);

  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  [[nodiscard]] std::span<std::byte> bytes() const { return {data(), size_}; }

 private:
  struct Free {
    void operator()(std::byte* memory) const { std::free(memory); }
  };
  std::unique_ptr<std::byte, Free> memory_;
  std::size_t size_;
};

/// Each 8-byte word depends on its place and on the seed.
void write_pattern(std::span<std::byte> bytes, std::uint64_t seed);
/// Throws unless the bytes are as `write_pattern` leaves those from `origin` on, which is a multiple of 8.
void verify_pattern(std::span<const std::byte> bytes, std::uint64_t seed, std::size_t origin = 0);

}  // namespace weft::bench
