// The one-sided operations in flight to one peer, in the order that they started. Signals and flushes wait on it.
//
// A flush also reports the operations that failed and whose futures were dropped unread. Each flush ends a round, and
// reports the failures of that round and those before. An operation that starts after it may well fail before it
// completes, and is still the next flush's to report.
#pragma once

#include <map>

#include "actors/peer/peer_services.hpp"
#include "engine/runtime/operation.hpp"

namespace weft::detail {

class InflightOps : Immovable {
  struct InFlight;
  struct Moving;

 public:
  class Entry : public Link<InFlight>, public Link<Moving> {
   public:
    /// The connection has ended. The entry must be removed, at once or when its lane hands its chunks back.
    virtual void on_end(const Error& cause) = 0;
    /// The data of all earlier entries has moved.
    virtual void on_first_to_signal() {}
    /// All earlier entries have been removed. Only a barrier is told.
    virtual void on_first() {}

   protected:
    ~Entry() = default;

   private:
    friend InflightOps;
    std::uint64_t round_ = 0;
    bool is_barrier_ = false;
  };

  explicit InflightOps(PeerServices& peer) noexcept : peer_(peer) {}

  /// An entry that `moves_data` holds back later counter signals and notes on no bytes, until it calls `stop_moving`.
  void add(Entry& entry, bool moves_data) noexcept {
    entry.round_ = round_;
    in_flight_.push_back(entry);
    if (moves_data) moving_.push_back(entry);
  }
  void add_barrier(Entry& entry) noexcept {
    entry.is_barrier_ = true;
    in_flight_.push_back(entry);
  }
  void stop_moving(Entry& entry) noexcept {
    entry.Link<Moving>::unlink();
    if (!moving_.empty()) peer_.loop().defer(review_);
  }
  void remove(Entry& entry) noexcept {
    entry.Link<Moving>::unlink();
    entry.Link<InFlight>::unlink();
    peer_.loop().defer(review_);
  }

  /// Fails the entry's operation, and has a flush report that if nobody reads it. `outcome` names the operation.
  template <class T>
  void fail(const Entry& entry, Operation<T>& operation, const Error& outcome) {
    Ref<StateBase> state{&operation};
    ++peer_.metrics().errors;
    operation.finish_with(outcome);
    if (code_of(outcome) != Errc::cancelled) undecided_.push_back({std::move(state), entry.round_});
    if (undecided_.size() >= sift_at_) sift();
  }
  std::uint64_t end_round() noexcept { return round_++; }
  /// The first unseen failure up to the end of `last_round`, if there is one. The others until then are forgotten.
  Error take_failure(std::uint64_t last_round) {
    sift();
    const auto later = first_by_round_.upper_bound(last_round);
    Error first = later != first_by_round_.begin() ? first_by_round_.begin()->second : Error{};
    first_by_round_.erase(first_by_round_.begin(), later);
    return first;
  }

  [[nodiscard]] bool empty() const noexcept { return in_flight_.empty(); }
  [[nodiscard]] bool is_any_moving() const noexcept { return !moving_.empty(); }
  [[nodiscard]] bool may_signal(const Entry& entry) const noexcept { return &moving_.front() == &entry; }

  void end(const Error& cause) {
    List<Entry, InFlight> entries;
    entries.swap(in_flight_);
    while (Entry* entry = pop_front(entries)) {
      in_flight_.push_back(*entry);
      entry->on_end(cause);
    }
  }

 private:
  struct Failed {
    Ref<StateBase> state;
    std::uint64_t round;
  };

  /// Lets go of the futures that have been read or dropped, and keeps the first dropped failure of each round.
  void sift() {
    std::erase_if(undecided_, [&](const Failed& failed) {
      const StateBase& state = *failed.state;
      const bool is_dropped = state.is_sole_holder();
      if (is_dropped && !state.was_failure_read()) first_by_round_.try_emplace(failed.round, state.failure);
      return is_dropped || state.was_failure_read();
    });
    sift_at_ = 2 * undecided_.size() + 8;
  }

  void review() {
    // An entry that raises its signal calls `stop_moving`, which schedules another review for the next entry.
    if (!moving_.empty()) moving_.front().on_first_to_signal();
    while (!in_flight_.empty() && std::exchange(in_flight_.front().is_barrier_, false)) in_flight_.front().on_first();
    if (in_flight_.empty()) peer_.on_idle();
  }

  PeerServices& peer_;
  std::uint64_t round_ = 0;
  PoolVector<Failed> undecided_;
  std::size_t sift_at_ = 8;
  std::map<std::uint64_t, Error> first_by_round_;
  List<Entry, InFlight> in_flight_;
  List<Entry, Moving> moving_;
  Deferred review_{Callback::to<&InflightOps::review>(this)};
};

}  // namespace weft::detail
