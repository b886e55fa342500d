// The reference model of one-sided operations: what each byte and word may hold, and by when it must.
#pragma once

#include <deque>

#include "simulation/arena.hpp"
#include "simulation/history.hpp"

namespace weft::simulation {

/// One element of a put or a read.
struct Cargo {
  Plot source;
  Plot destination;
  std::size_t pattern = 0;
  bool is_granted = false;  ///< It goes through its operation's grant, and not the region's key.
  bool is_sealed = false;   ///< Its destination may no longer change, and has been reused.
  bool was_whole = false;
};

/// A put or a read.
struct Move : Call {
  enum class Signal : std::uint8_t { none, counter, note };

  bool is_put = true;
  bool must_be_visible = false;
  bool is_dropped = false;  ///< Nobody will see its future complete.
  bool is_revoked = false;
  std::vector<Cargo> cargo;
  Signal signal = Signal::none;  ///< It adds its number to a counter of its own, or sends it as a note.
  Plot counter;
  bool is_signalled = false;
  bool stands_alone = false;  ///< It is a call of `notify`.

  [[nodiscard]] bool is_bare_note() const {
    const auto is_empty = [](const Cargo& each) { return each.source.size == 0; };
    return signal == Signal::note && !stands_alone && std::ranges::all_of(cargo, is_empty);
  }
};

/// On each worker, one word takes additions and another takes swaps. No two operands are alike.
struct WordChange : Call {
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

  explicit MemoryModel(History& history) noexcept : history_(history), stage_(history.stage) {}

  void add_words(NodeIndex node, Arena& arena);
  [[nodiscard]] const Plot& word_of(const WordChange& change) const;
  Move& add_move(NodeIndex node, NodeIndex peer);
  /// Null if there have been enough.
  WordChange* add_word_change(NodeIndex node, NodeIndex peer, WordChange::Kind kind);
  Call& add_flush(NodeIndex node, NodeIndex peer);

  void on_moved(Move& move);
  void on_word_changed(WordChange& change, std::uint64_t before);
  void on_flushed(const Call& flush);
  void on_revoked(Move& move);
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
  [[nodiscard]] static bool is_whole(const Move& move);
  /// Whether the program has given it cause to move less than all.
  [[nodiscard]] static bool may_fall_short(const Move& move) noexcept { return move.stop || move.is_revoked; }
  [[nodiscard]] static bool has_begun_to_land(const Move& move);
  /// Whether the program knew that `earlier` would fall short when it issued the bare `note`.
  [[nodiscard]] bool is_known_to(const Move& note, const Move& earlier) const;
  [[nodiscard]] bool is_refused_with_reason(const Move& note) const;
  void check_outcome_against_signal(const Move& move) const;
  void seal(const Move& move, Cargo& cargo) const;
  void seal(Move& move) const;
  void on_signal(Move& move);
  void check_additions(NodeIndex node) const;
  void check_swaps(NodeIndex node) const;

  History& history_;
  Stage& stage_;
  std::deque<Move> moves_;
  std::deque<WordChange> changes_;
  std::deque<Call> flushes_;
  std::vector<Move*> awaited_counters_;
  std::vector<Move*> ended_puts_;  // Those that have not been sealed for a later put yet.
  std::array<std::deque<const Move*>, node_count> notes_;
  std::array<Plot, node_count> sums_;
  std::array<Plot, node_count> swapped_;
};

}  // namespace weft::simulation
