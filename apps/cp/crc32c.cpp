// A CRC is a polynomial over bits, here with x^0 in the top bit.
#include "cp/crc32c.hpp"

#include <boost/crc.hpp>
#include <cstring>

#ifdef __x86_64__
#include <nmmintrin.h>
#endif

namespace weft::apps::cp {

std::uint32_t portable_crc32c(std::span<const std::byte> bytes, std::uint32_t so_far) {
  std::uint32_t remainder = 0;  // Boost takes it with its bits in the other order.
  for (unsigned bit = 0; bit < 32; ++bit) remainder = remainder << 1 | (~so_far >> bit & 1);
  boost::crc_optimal<32, 0x1edc6f41, 0xffffffff, 0xffffffff, true, true> crc{remainder};
  crc.process_bytes(bytes.data(), bytes.size());
  return static_cast<std::uint32_t>(crc.checksum());
}

#ifdef __x86_64__
namespace {

constexpr std::uint64_t polynomial_product(std::uint64_t left, std::uint64_t right) {
  std::uint64_t product = 0;
  for (unsigned power = 0; power < 32; ++power) {
    product ^= (left >> (31 - power) & 1) * right;
    right = right >> 1 ^ (right & 1) * 0x82f63b78;
  }
  return product;
}

constexpr std::size_t crc_stretch = std::size_t{32} << 10;
/// x to the power of the bits in a stretch: a remainder times this is what it has become a stretch later.
constexpr std::uint64_t past_a_stretch = [] {
  std::uint64_t factor = 1U << 30;
  for (std::size_t bits = 1; bits < 8 * crc_stretch; bits *= 2) factor = polynomial_product(factor, factor);
  return factor;
}();

std::uint64_t word_at(const std::byte* place) {
  std::uint64_t word = 0;
  std::memcpy(&word, place, sizeof word);
  return word;
}

[[gnu::target("sse4.2")]] std::uint32_t crc32c_by_instruction(std::span<const std::byte> bytes, std::uint32_t so_far) {
  std::uint64_t first = ~so_far;
  // The instruction takes three cycles, and one can start in each: so three stretches go side by side.
  for (; bytes.size() >= 3 * crc_stretch; bytes = bytes.subspan(3 * crc_stretch)) {
    std::uint64_t second = 0;
    std::uint64_t third = 0;
    for (const std::byte *at = bytes.data(), *end = at + crc_stretch; at != end; at += 8) {
      first = _mm_crc32_u64(first, word_at(at));
      second = _mm_crc32_u64(second, word_at(at + crc_stretch));
      third = _mm_crc32_u64(third, word_at(at + 2 * crc_stretch));
    }
    first = polynomial_product(polynomial_product(first, past_a_stretch) ^ second, past_a_stretch) ^ third;
  }
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) first = _mm_crc32_u64(first, word_at(bytes.data()));
  return portable_crc32c(bytes, ~static_cast<std::uint32_t>(first));
}

}  // namespace
#endif

std::uint32_t crc32c(std::span<const std::byte> bytes, std::uint32_t so_far) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) return crc32c_by_instruction(bytes, so_far);
#endif
  return portable_crc32c(bytes, so_far);
}

}  // namespace weft::apps::cp
