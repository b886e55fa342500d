// Remembers the rails that suit two sites, for as long as no rail comes or goes.
#pragma once

#include "transports/verbs/rails.hpp"
#include "transports/verbs/sites.hpp"
#include "transports/verbs/wire.hpp"

namespace weft::detail::verbs {

/// A *pair* is a number in the `RailMap`. It gets a rail's number when it is first dialled.
class RailChooser {
 public:
  explicit RailChooser(RailMap map) : map_(std::move(map)), states_(map_.rails().size()), pairs_(states_.size()) {}

  [[nodiscard]] const RailMap& map() const noexcept { return map_; }
  [[nodiscard]] bool has_rail(std::size_t pair) const noexcept { return pairs_[pair].rail != no_rail; }
  [[nodiscard]] bool has_untried() const noexcept {
    return std::ranges::find(states_, RailState::untried) != states_.end();
  }
  /// Whether some work waits for a rail that is being dialled.
  [[nodiscard]] bool is_waiting() const noexcept {
    return std::ranges::find(choices_, RailSet{0}, &Choice::rails) != choices_.end();
  }
  /// The most rails that it has ever wanted for one transfer.
  [[nodiscard]] int widest() const noexcept { return widest_; }

  void on_added(std::size_t pair, std::size_t rail) {
    pairs_[pair].rail = static_cast<std::uint8_t>(rail);
    for (std::size_t other = 0; rail + 1 == most_rails && other < pairs_.size(); ++other) {
      if (!has_rail(other)) set(other, RailState::unanswered);
    }
  }
  void set(std::size_t pair, RailState state) noexcept {
    if (std::exchange(states_[pair], state) != state) choices_.clear();
  }

  /// The best rails between the two sites, as far as they are up. Calls `want(pair)` once for each that has not been
  /// dialled, among the `most` best.
  template <class Want>
  RailSet choose(Site here, Site there, std::size_t most, Want want) {
    for (const Choice& known : choices_) {
      if (known.here == here && known.there == there && known.most == most) return known.rails;
    }
    RailRanking ranking = map_.rank(here, there, states_);
    widest_ = std::max(widest_, static_cast<int>(ranking.used));
    ranking.order.resize(std::min(ranking.used, most));
    RailSet rails = 0;
    const auto take = [&](std::size_t pair) {
      if (states_[pair] == RailState::up) rails |= rail_bit(pairs_[pair].rail);
      if (!has_rail(pair) && states_[pair] == RailState::untried && !std::exchange(pairs_[pair].is_wanted, true))
        want(pair);
    };
    std::ranges::for_each(ranking.order, take);
    if (ranking.stand_in && rails == 0) take(*ranking.stand_in);
    if (choices_.size() == most_sites) choices_.clear();
    choices_.push_back({here, there, most, rails});
    return rails;
  }

 private:
  static constexpr std::uint8_t no_rail = 0xff;
  struct Pair {
    std::uint8_t rail = no_rail;
    bool is_wanted = false;
  };
  struct Choice {
    Site here;
    Site there;
    std::size_t most;
    RailSet rails;
  };

  RailMap map_;
  std::vector<RailState> states_;
  std::vector<Pair> pairs_;
  std::vector<Choice> choices_;
  int widest_ = 1;
};

}  // namespace weft::detail::verbs
