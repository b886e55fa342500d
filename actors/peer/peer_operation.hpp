// The base of the queued form of an operation on one peer. It names the peer in errors, and keeps the metrics.
#pragma once

#include "actors/peer/peer_services.hpp"
#include "engine/runtime/operation.hpp"

namespace weft::detail {

/// How the errors of an operation begin: "put to 127.0.0.1:7400".
inline std::string describe_operation(OperationKind kind, const PeerServices& peer) {
  using enum OperationKind;
  const char* verb = kind == send          ? "send to "
                     : kind == active_send ? "active message to "
                     : kind == put         ? "put to "
                     : kind == read        ? "read from "
                     : kind == atomic      ? "atomic on "
                                           : "flush to ";
  return verb + peer.name;
}

/// The peer outlives the operation: the worker handles a dropped endpoint only after all that was posted before.
template <class T>
class PeerOperation : public Operation<T> {
 protected:
  PeerOperation(PeerServices& peer, OperationKind kind) noexcept
      : Operation<T>(peer.executor), peer_(peer), kind_(kind) {}
  /// Continues an operation whose immediate path has moved its `size` bytes, but could not finish it.
  PeerOperation(PeerServices& peer, OperationKind kind, Stopwatch watch, std::uint64_t size) noexcept
      : Operation<T>(peer.executor),
        peer_(peer),
        row_(&peer.metrics().immediate_row(kind)),
        size_(size),
        watch_(watch),
        kind_(kind) {}

  [[nodiscard]] std::string describe() const override { return describe_operation(kind_, peer_); }
  [[nodiscard]] OperationKind kind() const noexcept { return kind_; }

  /// `start` calls this first. An operation that continues an immediate path ignores `size`.
  void begin_metering(std::uint64_t size) {
    if (row_ != nullptr) return peer_.metrics().resume(kind_, watch_, size_);
    size_ = size;
    watch_ = peer_.metrics().begin(kind_, size);
  }
  /// Under a profiler, an operation calls `start_range` as soon as it knows its route.
  [[nodiscard]] bool wants_range() const noexcept { return peer_.metrics().wants_range(watch_); }
  void start_range(std::string_view route = {}) const noexcept {
    peer_.metrics().start_range(kind_, watch_, size_, route);
  }
  /// Counts the success in `row_`, which must be set, and completes the future.
  void finish_metered(Stored<T> outcome = {}) noexcept {
    row_->succeed(watch_, size_);
    this->finish(std::move(outcome));
  }
  void finish_with(Error cause) noexcept override {
    if (!this->is_rejected()) peer_.metrics().fail(kind_, row_, watch_, cause);
    Operation<T>::finish_with(std::move(cause));
  }

  /// Fails the operation, and returns true, if the connection takes no new ones.
  bool fail_if_closed() {
    if (peer_.is_open()) return false;
    this->finish_with(this->error(peer_.why_not_open()));
    return true;
  }
  /// Fails an operation that had started.
  void fail_in_flight(const Error& cause) {
    ++peer_.metrics().errors;
    this->finish_with(this->error(cause));
  }
  /// Runs `step`, and fails the operation if that runs out of memory. It is for an operation that is in no list yet,
  /// and so would not be failed by the end of the connection.
  template <class Step>
  void or_fail_for_memory(Step step) {
    try {
      step();
    } catch (const std::bad_alloc&) {
      peer_.loop().break_down();
      abandon(Error::from_current_exception());
    }
  }
  /// An operation that may have begun something overrides this to undo it.
  virtual void abandon(const Error& cause) { this->finish_with(this->error(cause)); }

  PeerServices& peer_;
  MetricsRow* row_ = nullptr;  ///< Set once the operation has chosen a route.
  std::uint64_t size_ = 0;

 private:
  Stopwatch watch_;
  OperationKind kind_;
};

}  // namespace weft::detail
