// The base of operations on one peer.
#pragma once

#include "actors/worker/peer.hpp"
#include "engine/runtime/operation.hpp"

namespace weft::detail {

/// The peer outlives it: a dropped handle is dealt with only after everything that was posted before.
template <class T>
class PeerOperation : public Operation<T> {
 protected:
  /// `verb` goes before the peer's name in messages: "put to".
  PeerOperation(Peer& peer, const char* verb) noexcept : Operation<T>(peer.executor), peer_(peer), verb_(verb) {}

  [[nodiscard]] std::string describe() const override { return concat(verb_, " ", peer_.name); }

  /// Fails the operation, and returns true, if the peer takes no new ones.
  bool is_turned_away() {
    if (peer_.is_open()) return false;
    this->finish_with(this->error(peer_.why_not_open()));
    return true;
  }
  /// For one that is in no inflight yet, where the end of the connection would not find it. If `step` runs out of
  /// memory, this fails the operation. `step` may also finish it.
  template <class Step>
  void or_fail_for_memory(Step step) {
    try {
      step();
    } catch (const std::bad_alloc&) {
      peer_.loop.break_down();
      this->finish_with(this->error(Error::from_current_exception()));
    }
  }
  /// For a failure after the start.
  void fail_late(const Error& cause) {
    ++peer_.metrics.errors;
    this->finish_with(this->error(cause));
  }
  /// The same for an operation that a flush vouches for. `outcome` names the operation already.
  void fail_for_flush(const InflightOps::Entry& entry, const Error& outcome) {
    Ref<StateBase> state{this};
    ++peer_.metrics.errors;
    this->finish_with(outcome);
    if (code_of(outcome) != Errc::cancelled) peer_.inflight.failures.add(std::move(state), entry.round());
  }

  Peer& peer_;

 private:
  const char* verb_;
};

}  // namespace weft::detail
