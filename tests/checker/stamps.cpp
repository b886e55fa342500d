// A byte is its stamp, exclusive-or the noise for its place.
//
// The checker touches blocks while puts land in them, on purpose, so ThreadSanitizer is told to look away.
#include "checker/stamps.hpp"

#include "support/rng.hpp"

#include <vector>

namespace weft::checker {
namespace {

using Word [[gnu::may_alias, gnu::aligned(1)]] = std::uint64_t;
constexpr std::uint64_t each_byte = 0x0101010101010101U;

const std::byte* noise_for(std::size_t block) {
  constexpr std::size_t shift = 101;
  static const std::vector<std::byte> noise = [] {
    std::vector<std::byte> bytes(largest_block + pool_blocks * shift);
    test::Rng rng{0};
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(rng.below(256));
    return bytes;
  }();
  return &noise[block * shift];
}

}  // namespace

[[gnu::no_sanitize("thread")]] void stamp(std::span<std::byte> bytes, std::size_t block, Number number) {
  const std::byte* noise = noise_for(block);
  std::byte* to = bytes.data();
  std::size_t at = 0;
  for (; at + sizeof(Word) <= bytes.size(); at += sizeof(Word))
    *reinterpret_cast<Word*>(to + at) = *reinterpret_cast<const Word*>(noise + at) ^ (number * each_byte);
  for (; at < bytes.size(); ++at) to[at] = noise[at] ^ std::byte{number};
}

[[gnu::no_sanitize("thread")]] Stamps stamps_in(std::span<const std::byte> bytes, std::size_t block,
                                                bool skips_zeroes) {
  const std::byte* noise = noise_for(block);
  const std::byte* from = bytes.data();
  Stamps found;
  Stamps of_zeroes;
  bool has_run_of_zeroes = false;
  for (std::size_t at = 0; at < bytes.size();) {
    const std::byte byte = from[at];
    const auto number = static_cast<Number>(byte ^ noise[at++]);
    const bool is_blank = byte == std::byte{0};
    (is_blank ? of_zeroes : found).set(number);
    // What follows is usually the same.
    for (; at + sizeof(Word) <= bytes.size(); at += sizeof(Word)) {
      const std::uint64_t same = is_blank ? 0 : *reinterpret_cast<const Word*>(noise + at) ^ (number * each_byte);
      if (*reinterpret_cast<const Word*>(from + at) != same) break;
      has_run_of_zeroes |= is_blank;
    }
  }
  if (skips_zeroes) return found;
  return has_run_of_zeroes ? found.set(wiped) : found | of_zeroes;
}

}  // namespace weft::checker
