// Random numbers that a seed repeats on every machine.
#pragma once

#include <chrono>
#include <cstdint>
#include <initializer_list>

namespace weft::test {

/// SplitMix64, since the standard distributions differ between libraries. So does the order in which compilers work
/// out arguments: draw only one number in an expression.
class Rng {
 public:
  explicit Rng(std::uint64_t seed) noexcept : state_(seed) {}

  std::uint64_t below(std::uint64_t limit) noexcept {
    std::uint64_t mixed = state_ += 0x9e3779b97f4a7c15U;
    mixed = (mixed ^ (mixed >> 30U)) * 0xbf58476d1ce4e5b9U;
    mixed = (mixed ^ (mixed >> 27U)) * 0x94d049bb133111ebU;
    return (mixed ^ (mixed >> 31U)) % limit;
  }
  /// Never, for 0.
  bool one_in(unsigned count) noexcept { return count != 0 && below(count) == 0; }
  std::chrono::nanoseconds up_to(std::chrono::nanoseconds most) noexcept {
    return std::chrono::nanoseconds{below(static_cast<std::uint64_t>(most.count()) + 1)};
  }
  template <class T>
  T pick(std::initializer_list<T> choices) noexcept {
    return choices.begin()[below(choices.size())];
  }

 private:
  std::uint64_t state_;
};

}  // namespace weft::test
