// The table, in Markdown, and the goals.
#include "service/row.hpp"

#include <iomanip>
#include <iostream>
#include <sstream>

#include "support/figures.hpp"

namespace weft::bench {
namespace {

constexpr double times_ucx = 2, share_of_limit = 0.9, threaded_bandwidth = 0.9, threaded_round_trips = 0.5;

/// The median over the rounds, so that a slow moment of the machine falls on both.
std::optional<double> ratio(const std::optional<Speeds>& one, const std::optional<Speeds>& other) {
  if (!one || !other) return std::nullopt;
  std::vector<double> ratios = one->rounds;
  for (std::size_t round = 0; round < ratios.size(); ++round) ratios[round] /= other->rounds[round];
  return median(ratios);
}

std::string number_text(std::optional<double> number, int decimals, double scale = 1, const char* unit = "") {
  std::ostringstream text;
  if (number) text << std::fixed << std::setprecision(decimals) << *number * scale << unit;
  return text.str();
}

void print_cells(std::initializer_list<std::string> cells) {
  for (const std::string& cell : cells) std::cout << "| " << cell << (cell.empty() ? "" : " ");
  std::cout << "|\n" << std::flush;
}

}  // namespace

std::string figure_text(const Work& work, double speed) {
  return work.shape == Shape::exchange ? number_text(1e6 / speed, 2, 1, " µs") : number_text(speed, 2, 1e-9, " GB/s");
}

void print_heading() {
  print_cells(
      {"link", "work", "Weft", "UCX", "times UCX", "limit", "share", "memcpy", "threaded", "over inline", "goals"});
  std::cout << "|---|---|---|---|---|---|---|---|---|---|---|\n" << std::flush;
}

bool print_row(Link link, const Work& work, const Row& row) {
  const auto& [weft, threaded, ucx, bare, memory] = row;
  // A limit that UCX has beaten is none, and would let a slow row pass.
  const std::optional<Speeds>& limit = ratio(ucx, bare) > 1.0 ? ucx : bare;
  const std::optional<double> lead = ratio(weft, ucx), share = ratio(weft, limit), kept = ratio(threaded, weft);

  std::string misses;
  const bool is_by_limit = lead < times_ucx && share >= share_of_limit;
  if (lead && *lead < 1) {
    misses = "behind";
  } else if (lead && *lead < times_ucx && !is_by_limit) {
    misses = "short";
  }
  if (kept && *kept < (work.shape == Shape::exchange ? threaded_round_trips : threaded_bandwidth))
    misses += misses.empty() ? "threaded short" : ", threaded short";
  const char* met = !lead ? "" : is_by_limit ? "met by the limit" : "met";

  const auto figure = [&](const std::optional<Speeds>& speeds) {
    return speeds ? figure_text(work, median(speeds->rounds)) : "";
  };
  print_cells({std::string{link_names.at(static_cast<std::size_t>(link))}, std::string{work.title}, figure(weft),
               figure(ucx), number_text(lead, 2), figure(limit), number_text(share, 0, 100, "%"), figure(memory),
               figure(threaded), number_text(kept, 2), misses.empty() ? met : "**" + misses + "**"});
  return misses.empty();
}

}  // namespace weft::bench
