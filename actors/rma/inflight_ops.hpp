// The one-sided operations in flight to one peer, in the order that they started. Signals and flushes wait on it.
#pragma once

#include <weft/error.hpp>

#include "actors/rma/unseen_failures.hpp"
#include "engine/runtime/event_loop.hpp"

namespace weft::detail {

class InflightOps : Immovable {
  struct InFlight;
  struct Moving;

 public:
  class Entry : public Link<InFlight>, public Link<Moving> {
   public:
    /// The connection has ended. The entry must leave the inflight, now or when its lane hands its chunks back.
    virtual void on_end(const Error& cause) = 0;
    /// All earlier data has moved.
    virtual void on_first_to_signal() {}
    /// For a barrier: all earlier entries have left.
    virtual void on_first() {}

    /// Which flush answers for it: see `UnseenFailures`.
    [[nodiscard]] std::uint64_t round() const noexcept { return round_; }

   protected:
    ~Entry() = default;

   private:
    friend InflightOps;
    std::uint64_t round_ = 0;
    bool is_barrier_ = false;
  };

  InflightOps(EventLoop& loop, Callback on_empty) noexcept : loop_(loop), on_empty_(on_empty) {}

  /// An entry that `moves_data` holds later signals back until it calls `stop_moving`.
  void add(Entry& entry, bool moves_data) noexcept {
    entry.round_ = failures.round();
    in_flight_.push_back(entry);
    if (moves_data) moving_.push_back(entry);
  }
  void add_barrier(Entry& entry) noexcept {
    entry.is_barrier_ = true;
    in_flight_.push_back(entry);
  }
  void stop_moving(Entry& entry) noexcept {
    entry.Link<Moving>::unlink();
    if (!moving_.empty()) loop_.defer(review_);
  }
  void remove(Entry& entry) noexcept {
    entry.Link<Moving>::unlink();
    entry.Link<InFlight>::unlink();
    loop_.defer(review_);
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

  UnseenFailures failures;
  /// Atomics that the peer's worker has yet to answer. Later ones go the same way, so that they keep their order.
  unsigned served_atomics = 0;

 private:
  void review() {
    // An entry that takes its turn stops moving, which brings this back for the next.
    if (!moving_.empty()) moving_.front().on_first_to_signal();
    while (!in_flight_.empty() && std::exchange(in_flight_.front().is_barrier_, false)) in_flight_.front().on_first();
    if (in_flight_.empty()) on_empty_();
  }

  EventLoop& loop_;
  Callback on_empty_;
  List<Entry, InFlight> in_flight_;
  List<Entry, Moving> moving_;
  Deferred review_{Callback::to<&InflightOps::review>(this)};
};

}  // namespace weft::detail
