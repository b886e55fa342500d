// Keeps a bare note, one on a put or read of no bytes, from arriving after a failure that its sender did not know of.
//
// Such a note follows all earlier transfers, so its receiver takes it to mean that they have landed. It is refused if
// one of them fails while it waits, or had failed and the program had not looked at that error when it issued the note.
// A note from `notify` is never bare. Nor is one on a transfer of pages, even of none, so that the failure of one
// request cannot refuse the note of another.
// A program that has cancelled a transfer, or seen its error, can go on to say so in a note. What counts is which call
// came first, since the worker may get to the calls of two threads in either order.
#pragma once

#include "engine/runtime/event_loop.hpp"
#include "engine/support/error_internals.hpp"

namespace weft::detail {

class EarlierFailureCheck : Immovable {
 public:
  class BareNote : public Link<BareNote> {
   public:
    virtual void on_earlier_failure(const Error& failure) = 0;

   protected:
    ~BareNote() = default;
    /// It has started ahead of a cancel that was issued before it, so it has yet to wait for that transfer to settle.
    bool has_overtaken_cancel_ = false;

   private:
    friend EarlierFailureCheck;
    std::uint64_t number_ = 0;
    std::uint64_t seen_ = 0;
    std::uint64_t reported_before_ = 0;  // The program knew that a transfer before that number had failed.
  };

  explicit EarlierFailureCheck(EventLoop& loop) noexcept : loop_(loop) {}

  /// Numbers the transfers in the order that they start.
  std::uint64_t next_number() noexcept { return ++started_; }

  /// Watches `note` until it unlinks itself, or refuses it inside this call and returns false. `seen` is what
  /// `ErrorInternals::count_seen` gave when the note was issued.
  bool admit(BareNote& note, std::uint64_t number, std::uint64_t seen) {
    note.number_ = number;
    note.seen_ = seen;
    prune();
    if (unseen_.empty() && ErrorInternals::seen_as(last_seen_) <= seen) {
      note.reported_before_ = last_refused_;
      waiting_.push_back(note);
      return true;
    }
    const Error failure = unseen_.empty() ? last_seen_ : unseen_.front().error;
    refuse(note, failure);
    return false;
  }

  /// Records a transfer that has failed. `failure` is the very error that the transfer's future gets.
  void on_failure(std::uint64_t number, const Error& failure) {
    const std::uint64_t cancelled_as = failure.code() == Errc::cancelled ? ErrorInternals::seen_as(failure) : 0;
    if (number > last_refused_) remember(number, failure);
    for (auto after = waiting_.end(); after != waiting_.begin() && std::prev(after)->number_ > number;) {
      BareNote& note = *std::prev(after);
      if (cancelled_as != 0 && cancelled_as <= note.seen_) {
        note.has_overtaken_cancel_ = true;
        --after;
      } else if (number > note.reported_before_) {
        refuse(note, failure);
      } else {
        --after;
      }
    }
  }

  /// Records a transfer that never started.
  void on_unstarted(const Error& failure) { remember(next_number(), failure); }

 private:
  struct Failure {
    Error error;
    std::uint64_t number;
  };

  void remember(std::uint64_t number, const Error& failure) {
    // A breakdown ends the connection, so no note gets past a failure that could not be remembered.
    loop_.or_break_down([&] { unseen_.push_back({failure, number}); });
    if (unseen_.size() >= prune_at_) prune();
  }

  void refuse(BareNote& note, const Error& failure) {
    note.unlink();
    if (failure.code() != Errc::cancelled) {
      // The one failure that the note's error quotes stands for all before the note, until either error is seen.
      last_refused_ = std::max(last_refused_, note.number_);
      std::erase_if(unseen_, [&](const Failure& each) { return each.number <= note.number_; });
      remember(note.number_, failure);
    }
    note.on_earlier_failure(failure);
  }

  /// Forgets the failures that have been seen. Of those whose futures were dropped unseen, the latest is enough.
  void prune() {
    std::uint64_t last_dropped = 0;
    for (const Failure& each : unseen_) {
      if (ErrorInternals::is_dropped_unseen(each.error)) last_dropped = std::max(last_dropped, each.number);
    }
    std::erase_if(unseen_, [&](const Failure& each) {
      const std::uint64_t seen_as = ErrorInternals::seen_as(each.error);
      if (seen_as > ErrorInternals::seen_as(last_seen_)) last_seen_ = each.error;
      return seen_as != 0 || (each.number < last_dropped && ErrorInternals::is_dropped_unseen(each.error));
    });
    prune_at_ = 2 * unseen_.size() + 8;
  }

  EventLoop& loop_;
  std::uint64_t started_ = 0;
  std::uint64_t last_refused_ = 0;  // That note's error has reported the failures of all transfers before it.
  List<BareNote> waiting_;
  PoolVector<Failure> unseen_;
  Error last_seen_;  // Kept for a note that was issued before this was seen, and is still in the mailbox.
  std::size_t prune_at_ = 0;
};

}  // namespace weft::detail
