// The pattern is an arithmetic sequence of 64-bit words, which is as quick to write as memory is.
#include "common/pattern.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace weft::apps {
namespace {

constexpr std::uint64_t step = 0x9e3779b97f4a7c15;  // Odd, so no word repeats within a pattern.
constexpr std::size_t word_size = sizeof(std::uint64_t);

}  // namespace

std::uint64_t scramble(std::uint64_t value) {
  for (int round = 0; round < 3; ++round) {
    value = (value + 1) * step;
    value ^= value >> 32;
  }
  return value;
}

void write_pattern(std::span<std::byte> bytes, std::uint64_t seed) {
  std::uint64_t word = scramble(seed);
  std::size_t at = 0;
  for (; at + word_size <= bytes.size(); at += word_size, word += step) std::memcpy(&bytes[at], &word, word_size);
  if (at < bytes.size()) std::memcpy(&bytes[at], &word, bytes.size() - at);
}

std::optional<std::size_t> first_wrong_byte(std::span<const std::byte> bytes, std::uint64_t seed) {
  std::uint64_t word = scramble(seed);
  std::size_t at = 0;
  for (; at + word_size <= bytes.size(); at += word_size, word += step) {
    std::uint64_t found = 0;
    std::memcpy(&found, &bytes[at], word_size);
    if (found != word) break;
  }
  // What is left begins with the wrong word, or is the tail.
  const auto rest = bytes.subspan(at, std::min(word_size, bytes.size() - at));
  const auto wrong = std::ranges::mismatch(rest, std::as_bytes(std::span{&word, 1})).in1;
  if (wrong == rest.end()) return std::nullopt;
  return at + static_cast<std::size_t>(wrong - rest.begin());
}

std::vector<std::uint32_t> shuffled(std::size_t count, std::uint64_t seed) {
  std::vector<std::uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (std::size_t left = count; left > 1; --left) {
    seed = scramble(seed);
    std::swap(order[left - 1], order[seed % left]);
  }
  return order;
}

}  // namespace weft::apps
