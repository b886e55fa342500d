// Short trials find the best two of each family. Those then take turns, each round in another order.
#include "service/row.hpp"

#include <iostream>

#include "service/pair.hpp"
#include "support/figures.hpp"

namespace weft::bench {
namespace {

struct Entrant {
  std::size_t contender;
  Family family;
  std::size_t count = 16;  ///< The pieces in its next run.
  double trial = 0;
  std::vector<double> rounds{};
};

/// Gives the speed, and fits the next run to `next_ms`.
double run_entrant(Entrant& entrant, const Work& work, double next_ms) {
  const Run run = run_pair(entrant.contender, work, entrant.count);
  entrant.count = std::max<std::size_t>(16, static_cast<std::size_t>(run.pieces * next_ms / 1e3 / run.seconds));
  return (work.shape == Shape::exchange ? run.pieces / 2.0 : static_cast<double>(run.bytes)) / run.seconds;
}

std::vector<Entrant> finalists(const Contenders& contenders, const Work& work, const Options& options) {
  std::vector<Entrant> all, best;
  for (std::size_t index = 0; index < contenders.size(); ++index) {
    const Family family = contenders[index].family;
    if (contenders[index].suits(work) && is_chosen(options.families, family_names.at(static_cast<std::size_t>(family))))
      all.push_back({index, family});
  }
  const double trial_ms = options.run_ms / 3.0;
  for (Entrant& entrant : all) {
    // These connect, fault the buffers in, and find how much fits a trial.
    for (const double next_ms : {trial_ms / 4, trial_ms / 2, trial_ms}) run_entrant(entrant, work, next_ms);
  }
  for (std::size_t trial = 0; trial < options.trials; ++trial) {
    for (Entrant& entrant : all) entrant.trial = std::max(entrant.trial, run_entrant(entrant, work, trial_ms));
  }
  std::ranges::sort(all, std::greater{}, &Entrant::trial);
  for (Entrant& entrant : all) {
    if (options.lists_all)
      std::cerr << work.name << ", trial: " << figure_text(work, entrant.trial) << "  "
                << contenders[entrant.contender].name << '\n';
    entrant.count *= 3;
    if (std::ranges::count(best, entrant.family, &Entrant::family) < 2) best.push_back(entrant);
  }
  return best;
}

}  // namespace

Row measure_row(const Contenders& contenders, const Work& work, const Options& options) {
  std::vector<Entrant> entrants = finalists(contenders, work, options);
  std::mt19937_64 random{options.seed};
  for (std::size_t round = 0; round < options.rounds; ++round) {
    std::ranges::shuffle(entrants, random);
    for (Entrant& entrant : entrants)
      entrant.rounds.push_back(run_entrant(entrant, work, static_cast<double>(options.run_ms)));
  }
  Row row;
  for (const Entrant& entrant : entrants) {
    std::optional<Speeds>& best = row.at(static_cast<std::size_t>(entrant.family));
    if (!best || median(entrant.rounds) > median(best->rounds))
      best = {contenders[entrant.contender].name, entrant.rounds};
  }
  return row;
}

}  // namespace weft::bench
