// Drawing sizes and orders from the seed.
#include "service/plan.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace weft::bench {
namespace {

std::size_t rounded_up(std::size_t size, std::size_t step) { return (size + step - 1) / step * step; }

/// The same order in every run, so that the walk still comes to each page once in a lap.
void scatter(std::vector<Piece>& pieces, std::uint32_t Piece::* end, std::size_t half, std::uint64_t seed) {
  const std::size_t size = pieces.front().size;
  std::vector<std::size_t> order(half / size);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937_64{seed});
  for (Piece& piece : pieces) piece.*end = static_cast<std::uint32_t>(order[piece.*end / size] * size);
}

}  // namespace

Walk::Walk(std::size_t pool_size, std::uint64_t seed) : half_(pool_size / 2), seed_(seed), random_(seed) {}

std::vector<Piece> Walk::draw(const Work& work, std::size_t count) {
  constexpr std::size_t as_malloc_aligns = 16;
  const std::size_t step = work.shape == Shape::pages ? work.most : cache_line;
  // The two ends drift apart, so what an earlier run left in a target is not what this one should bring.
  from_ = rounded_up(from_, step) + step * (1 + random_() % 64);
  to_ = rounded_up(to_, step);
  const auto take = [&](std::size_t& next, std::size_t size) {
    if (next + size > half_) next = 0;
    next += size;
    return static_cast<std::uint32_t>(next - size);
  };

  std::vector<Piece> pieces;
  std::uniform_real_distribution<double> logarithm{std::log(work.least), std::log(work.most)};
  for (std::size_t total = 0; pieces.size() < count && total + 2 * work.most <= half_;) {
    std::size_t size = pieces.size() % 2 == 0 ? work.least : work.most;
    if (work.shape != Shape::exchange && work.least != work.most)
      size = static_cast<std::size_t>(std::exp(logarithm(random_)));
    const std::size_t room = rounded_up(size, as_malloc_aligns);
    pieces.push_back({take(from_, room), take(to_, room), static_cast<std::uint32_t>(size)});
    total += room;
  }
  pieces.resize(pieces.size() / 2 * 2);
  if (work.shape == Shape::pages) {
    scatter(pieces, &Piece::from, half_, seed_);
    scatter(pieces, &Piece::to, half_, ~seed_);
  }
  for (Piece& piece : pieces) piece.to += static_cast<std::uint32_t>(half_);
  return pieces;
}

}  // namespace weft::bench
