// What the pool may hold, which signals may come, and why a call may fail: the manual's rules, and no more.
//
// The model hears of an order before its node does, and of a report after the fact. So an end that it heard of before
// it heard of another order's start did come first, and it draws conclusions from nothing else.
#pragma once

#include "checker/orders.hpp"

#include <deque>
#include <map>
#include <stdexcept>
#include <string_view>

namespace weft::checker {

/// Thrown when Weft has broken a rule.
struct Violation : std::runtime_error {
  using runtime_error::runtime_error;
};

/// How often a run has met each of the cases that make it worth running.
using Tally = std::map<std::string_view, std::size_t>;

/// Counts the orders and reports.
using Time = std::uint32_t;
inline constexpr Time not_yet = UINT32_MAX;

/// An order, and what has become of it.
struct Call : Order {
  explicit Call(const Order& order) : Order(order) {}

  [[nodiscard]] bool has_ended() const { return ended != not_yet; }
  [[nodiscard]] bool has_failed() const { return failure != no_failure; }
  [[nodiscard]] bool has_succeeded() const { return has_ended() && !has_failed(); }
  [[nodiscard]] bool is_open() const { return !has_ended() && !is_orphan; }
  [[nodiscard]] bool is_move() const { return verb == Verb::put || verb == Verb::read; }
  [[nodiscard]] bool is_bare_note() const { return verb == Verb::put && blocks.empty(); }
  [[nodiscard]] bool may_be_stopped() const { return cancelled_by != 0 || timeout != Duration{}; }
  /// The sender has been told that its signal is at the owner.
  [[nodiscard]] bool is_signal_due() const {
    return signal != SignalKind::none && has_succeeded() && (must_be_visible || is_flushed);
  }

  NodeIndex node = owner;
  Number connection = 0;  ///< The order that made it.
  Number cancelled_by = 0;
  bool is_orphan = false;  ///< Its node was killed first.
  bool is_flushed = false;
  Errc failure = no_failure;
  bool is_outcome_unknown = false;
  std::array<Stamps, pool_blocks> seen{};  ///< By a look.
  Number ended_after = 0;                  ///< The last order that its node had begun when it took the outcome.

  Time issued = 0;
  Time ended = not_yet;
  Time signalled = not_yet;
  Time whole = not_yet;    ///< All of it had landed.
  Time settled = not_yet;  ///< Nothing more of it could land.

  // Of an order that made a key or a connection.
  bool is_ending = false;    ///< An order to withdraw it, or to break it, has been given.
  Time withdrawn = not_yet;  ///< The key opened nothing any more.
};

class Model {
 public:
  explicit Model(Tally& tally) : tally_(tally) { calls_.emplace_back(Order{}).ended = 0; }

  /// Numbers the order.
  const Call& on_order(NodeIndex node, const Order& order);
  void on_report(const Report& report);
  void on_killed(NodeIndex node);

  /// By number. The first stands for none.
  [[nodiscard]] const std::deque<Call>& calls() const { return calls_; }
  [[nodiscard]] const Call& connection_of(NodeIndex node) const { return calls_[connections_.at(node)]; }
  [[nodiscard]] const Call& pool_of(const Call& key) const {
    // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): the model owns every call.
    return key.verb == Verb::grant ? calls_[key.subject] : key;
  }
  [[nodiscard]] bool is_ending(const Call& key) const { return key.is_ending || pool_of(key).is_ending; }

 private:
  void break_connections();
  void on_ended(Call& call, const Report& report);
  void on_signal(Call& move, const Report& report);
  void note_whole(Call& write) const;
  void relate_to_others(Call& call);
  void relate(Call& earlier, const Call& later);

  // Outcomes.
  [[nodiscard]] bool has_cause_to_fail(const Call& call) const;
  [[nodiscard]] bool was_failure_known(const Call& earlier, const Call& note) const;
  void check_signal_against_outcome(const Call& move) const;

  // Bytes.
  [[nodiscard]] Time withdrawal_of(const Call& move) const;
  [[nodiscard]] bool lands_before(const Call& first, const Call& second) const;
  void check_seen(const Call& witness, const Report& report, Time horizon);

  Tally& tally_;
  Time now_ = 0;
  std::deque<Call> calls_;
  std::array<Number, most_nodes> connections_{};
  std::array<std::vector<const Call*>, pool_blocks> writes_;  // To each block.
};

}  // namespace weft::checker
