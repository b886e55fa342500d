// One row of the table: one kind of work on one link, done by all contenders in turns.
#pragma once

#include <optional>

#include "service/options.hpp"

namespace weft::bench {

/// A contender's figure in each round: round trips or bytes in a second.
struct Speeds {
  std::string name;
  std::vector<double> rounds;
};

/// The best contender of each family that ran.
using Row = std::array<std::optional<Speeds>, family_names.size()>;

Row measure_row(const Contenders& contenders, const Work& work, const Options& options);

void print_heading();
/// Says whether the row meets the goals that its figures can show.
bool print_row(Link link, const Work& work, const Row& row);
/// In the work's unit.
std::string figure_text(const Work& work, double speed);

}  // namespace weft::bench
