// The base of a peer's operations that are counted, timed and traced. However one fails, it counts as an error.
#pragma once

#include "actors/transfer/peer_operation.hpp"

namespace weft::detail {

template <class T>
class MeteredOperation : public PeerOperation<T> {
 protected:
  MeteredOperation(Peer& peer, const char* verb, OperationKind kind) noexcept
      : PeerOperation<T>(peer, verb), kind_(kind) {}
  /// For one that began inside its call, and has moved its bytes under the usual row.
  MeteredOperation(Peer& peer, const char* verb, OperationKind kind, Stopwatch watch, std::uint64_t size) noexcept
      : PeerOperation<T>(peer, verb), row_(&peer.metrics.usual(kind)), size_(size), watch_(watch), kind_(kind) {}

  /// The first thing in `start`. One that began inside its call knows its size already.
  void begin_metering(std::uint64_t size) {
    if (row_ != nullptr) return this->peer_.metrics.resume(kind_, watch_, size_);
    size_ = size;
    watch_ = this->peer_.metrics.begin(kind_, size);
  }
  /// In place of `finish`. `row_` must be set.
  void finish_metered(Stored<T> outcome = {}) noexcept {
    row_->succeed(watch_, size_);
    this->finish(std::move(outcome));
  }
  void finish_with(Error cause) noexcept override {
    if (!this->is_rejected()) this->peer_.metrics.fail(kind_, row_, watch_, cause);
    PeerOperation<T>::finish_with(std::move(cause));
  }

  [[nodiscard]] OperationKind kind() const noexcept { return kind_; }

  MetricsRow* row_ = nullptr;  ///< Once it has taken a way.
  std::uint64_t size_ = 0;

 private:
  Stopwatch watch_;
  OperationKind kind_;
};

}  // namespace weft::detail
