// Keeps new puts behind earlier puts that have failed and may still land.
//
// A put that succeeds has landed. One that is cancelled, times out or is refused ends its future as soon as its source
// is free, so that a stopped peer cannot hold the caller. Its last bytes may then still be in a socket, a ring or a
// card, and a new put could overtake them on another path. So such a put blocks the fence until the peer has answered
// for all of it, and puts that start meanwhile wait. The fence is empty otherwise, and costs no trip.
#pragma once

#include "engine/runtime/event_loop.hpp"

namespace weft::detail {

class FailedPutFence : Immovable {
 public:
  class Entry : public Link<Entry> {
   public:
    /// No failed put that was ahead of it can still land.
    virtual void on_fence_passed() = 0;

   protected:
    ~Entry() = default;

   private:
    friend FailedPutFence;
    bool is_blocking_ = false;
  };

  explicit FailedPutFence(EventLoop& loop) noexcept : loop_(loop) {}

  [[nodiscard]] bool is_open() const noexcept { return is_empty(entries_); }

  /// For a new put, while the fence is not open.
  void wait(Entry& put) noexcept { entries_.push_back(put); }
  /// For a failed put. The puts that wait already were issued before it failed, and do not wait for it.
  void block(Entry& put) noexcept {
    put.is_blocking_ = true;
    entries_.push_back(put);
  }
  void remove(Entry& put) noexcept {
    if (!put.is_linked()) return;
    put.unlink();
    loop_.defer(release_);
  }

 private:
  void release() {
    while (!entries_.empty() && !entries_.front().is_blocking_) pop_front(entries_)->on_fence_passed();
  }

  EventLoop& loop_;
  List<Entry> entries_;
  Deferred release_{Callback::to<&FailedPutFence::release>(this)};
};

}  // namespace weft::detail
