// Patterns are made and checked a word at a time, which keeps gigabytes quick, also under a sanitizer.
#include "support/pattern.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

namespace weft::test {
namespace {

constexpr std::size_t word_size = sizeof(std::uint64_t);

std::uint64_t pattern_word(std::uint64_t seed, std::size_t index) {
  std::uint64_t word = (index + 1) * 0x9e3779b97f4a7c15 + (seed + 1) * 0xd1b54a32d192ed03;
  word ^= word >> 29;
  return word | 0x0101010101010101;
}

std::byte byte_of(std::uint64_t word, std::size_t position) {
  return std::as_bytes(std::span{&word, 1})[position % word_size];
}

template <class WordAt>
::testing::AssertionResult compare(std::span<const std::byte> bytes, std::size_t start, WordAt word_at) {
  for (std::size_t at = 0; at < bytes.size();) {
    const std::size_t position = start + at;
    const std::uint64_t word = word_at(position / word_size);
    if (position % word_size == 0 && bytes.size() - at >= word_size) {
      std::uint64_t found = 0;
      std::memcpy(&found, &bytes[at], word_size);
      if (found == word) {
        at += word_size;
        continue;
      }
    }
    if (bytes[at] != byte_of(word, position)) {
      return ::testing::AssertionFailure()
             << "byte " << at << " of " << bytes.size() << " is " << std::to_integer<int>(bytes[at]) << ", not "
             << std::to_integer<int>(byte_of(word, position));
    }
    ++at;
  }
  return ::testing::AssertionSuccess();
}

std::atomic_ref<std::uint64_t> word_in(std::span<std::byte> bytes, std::size_t offset) {
  return std::atomic_ref{*reinterpret_cast<std::uint64_t*>(&bytes[offset])};
}

}  // namespace

void fill(std::span<std::byte> bytes, std::uint64_t seed, std::size_t start) {
  for (std::size_t at = 0; at < bytes.size();) {
    const std::size_t position = start + at;
    const std::uint64_t word = pattern_word(seed, position / word_size);
    if (position % word_size == 0 && bytes.size() - at >= word_size) {
      std::memcpy(&bytes[at], &word, word_size);
      at += word_size;
    } else {
      bytes[at++] = byte_of(word, position);
    }
  }
}

Bytes pattern(std::size_t size, std::uint64_t seed) {
  Bytes bytes(size);
  fill(bytes, seed);
  return bytes;
}

void clear(std::span<std::byte> bytes) { std::ranges::fill(bytes, std::byte{0}); }

::testing::AssertionResult holds(std::span<const std::byte> bytes, std::uint64_t seed, std::size_t start) {
  return compare(bytes, start, [seed](std::size_t index) { return pattern_word(seed, index); });
}

::testing::AssertionResult untouched(std::span<const std::byte> bytes) {
  return compare(bytes, 0, [](std::size_t /*index*/) { return std::uint64_t{0}; });
}

std::uint64_t load_word(std::span<std::byte> bytes, std::size_t offset) { return word_in(bytes, offset).load(); }

void store_word(std::span<std::byte> bytes, std::size_t offset, std::uint64_t value) {
  word_in(bytes, offset).store(value);
}

}  // namespace weft::test
