// The reference model of one-sided operations: what each byte and word may hold, and by when it must.
#pragma once

#include <deque>

#include "simulation/arena.hpp"
#include "simulation/history.hpp"

namespace weft::simulation {

/// One element of a put or a read.
struct RmaElement {
  ArenaRange source;
  ArenaRange destination;
  std::size_t pattern = 0;
  bool is_granted = false;  ///< It goes through its operation's grant, and not the region's key.
  bool is_sealed = false;   ///< Its destination may no longer change, and has been reused.
  bool was_whole = false;
};

/// A put or a read.
struct RmaCall : Call {
  enum class Signal : std::uint8_t { none, counter, note };

  bool is_put = true;
  bool must_be_visible = false;
  bool is_dropped = false;  ///< Nobody will see its future complete.
  bool is_revoked = false;
  std::vector<RmaElement> elements;
  Signal signal = Signal::none;  ///< It adds its number to a counter of its own, or sends it as a note.
  ArenaRange counter;
  bool is_signalled = false;
  bool stands_alone = false;  ///< It is a call of `notify`.

  [[nodiscard]] bool is_bare_note() const {
    const auto is_empty = [](const RmaElement& each) { return each.source.size == 0; };
    return signal == Signal::note && !stands_alone && std::ranges::all_of(elements, is_empty);
  }
};

/// On each worker, one word takes additions and another takes swaps. No two operands are alike.
struct AtomicCall : Call {
  enum class Kind : std::uint8_t { add, swap, compare_swap };

  Kind kind = Kind::add;
  std::uint64_t operand = 0;
  std::uint64_t expected = 0;
  std::uint64_t before = 0;
};

class MemoryModel {
 public:
  /// Each addition has two bits of the word, so that one which is applied twice shows.
  static constexpr std::size_t most_word_changes = 32;

  explicit MemoryModel(History& history) noexcept : history_(history), simulator_(history.simulator) {}

  void add_words(NodeIndex node, Arena& arena);
  [[nodiscard]] const ArenaRange& word_of(const AtomicCall& change) const;
  RmaCall& add_move(NodeIndex node, NodeIndex peer);
  /// Null if there have been enough.
  AtomicCall* add_word_change(NodeIndex node, NodeIndex peer, AtomicCall::Kind kind);
  Call& add_flush(NodeIndex node, NodeIndex peer);

  void on_moved(RmaCall& move);
  void on_word_changed(AtomicCall& change, std::uint64_t before);
  void on_flushed(const Call& flush);
  void on_revoked(RmaCall& move);
  /// After each step: a signal takes effect when its counter moves, or its note reaches the worker.
  void look_at_counters();
  /// After each step: a put that has ended lands no more once one that was issued later has begun to.
  void look_at_later_puts();
  void on_note_arrival(NodeIndex sender, NodeIndex receiver, std::uint64_t id);
  void on_note_taken(NodeIndex node, std::string_view source, std::uint64_t id);
  /// At most so many notes are there or may yet come.
  [[nodiscard]] std::size_t count_untaken_notes(NodeIndex node) const;

  void check_at_rest(bool is_drained) const;
  void check_at_end();

 private:
  [[nodiscard]] static bool is_whole(const RmaCall& move);
  /// Whether the program has given it cause to move less than all.
  [[nodiscard]] static bool may_fall_short(const RmaCall& move) noexcept { return move.stop || move.is_revoked; }
  [[nodiscard]] static bool has_begun_to_land(const RmaCall& move);
  /// Whether the program knew that `earlier` would fall short when it issued the bare `note`.
  [[nodiscard]] bool is_known_to(const RmaCall& note, const RmaCall& earlier) const;
  [[nodiscard]] bool is_refused_with_reason(const RmaCall& note) const;
  void check_outcome_against_signal(const RmaCall& move) const;
  void seal(const RmaCall& move, RmaElement& element) const;
  void seal(RmaCall& move) const;
  void on_signal(RmaCall& move);
  void check_additions(NodeIndex node) const;
  void check_swaps(NodeIndex node) const;

  History& history_;
  Simulator& simulator_;
  std::deque<RmaCall> moves_;
  std::deque<AtomicCall> changes_;
  std::deque<Call> flushes_;
  std::vector<RmaCall*> awaited_counters_;
  std::vector<RmaCall*> ended_puts_;  // Those that have not been sealed for a later put yet.
  std::array<std::deque<const RmaCall*>, node_count> notes_;
  std::array<ArenaRange, node_count> sums_;
  std::array<ArenaRange, node_count> swapped_;
};

}  // namespace weft::simulation
