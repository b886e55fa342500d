// The metrics of a peer, or of a worker's operations that have none, as the worker keeps them.
//
// An operation ends in exactly one row, as a success or as an error. One that is timed also goes to the trace, and
// while there is a trace all are timed. So a single test on a fast path serves both.
#pragma once

#include <weft/metrics.hpp>

#include <list>

#include "actors/metrics/sampler.hpp"
#include "actors/wire/frames.hpp"

namespace weft::detail {

class Executor;
class PeerMetrics;
class Tracer;

/// `staging` is for the inner moves of another operation.
enum class OperationKind : std::uint8_t {
  send,
  receive,
  active_send,
  active_receive,
  put,
  read,
  atomic,
  note,
  flush,
  staging
};

constexpr OperationKind sending_kind(Space space) noexcept {
  return space == Space::tag ? OperationKind::send : OperationKind::active_send;
}

struct Volume {
  std::uint64_t operations = 0;
  std::uint64_t bytes = 0;

  void count(std::uint64_t size) noexcept {
    ++operations;
    bytes += size;
  }
};

/// The operations of one kind, protocol and route. Whoever moves their bytes adds those.
class MetricsRow : public Volume, Immovable {
 public:
  MetricsRow(PeerMetrics& owner, OperationKind kind, std::optional<Protocol> protocol, std::string_view lane,
             std::string_view route)
      : kind_(kind), protocol_(protocol), owner_(owner), lane_(lane), route_(route) {}

  /// The end of an operation that began with `PeerMetrics::begin`.
  void succeed(Stopwatch watch, std::uint64_t size) noexcept {
    ++operations;
    if (watch) [[unlikely]]
      record(watch, size, false);
  }

  // For an operation that tries to finish inside its call: `is_due() ? begin_in_call() : Stopwatch{}`.
  bool is_due() noexcept { return sampler_.is_due(); }
  [[nodiscard, gnu::noinline]] Stopwatch begin_in_call();
  /// It also adds the bytes.
  void succeed_in_call(Stopwatch watch, std::uint64_t size) noexcept {
    count(size);
    if (watch) [[unlikely]]
      record(watch, size, true);
  }

 private:
  friend PeerMetrics;
  [[gnu::noinline]] void record(Stopwatch watch, std::uint64_t size, bool is_in_call) noexcept;
  void trace_end(Stopwatch watch, Clock::time_point now, std::uint64_t size, const Error& cause) const;
  void add_to(Metrics& metrics) const;

  Sampler sampler_;
  OperationKind kind_;
  std::optional<Protocol> protocol_;
  PeerMetrics& owner_;
  std::uint64_t errors_ = 0;
  std::unique_ptr<Latencies> latencies_;  // From the first timed operation on, so that an idle endpoint stays small.
  std::string lane_;
  std::string route_;
};

void add_rdma(RdmaMetrics& sum, const RdmaMetrics& more) noexcept;

class PeerMetrics : Immovable {
 public:
  /// Beside moving so many bytes, two looks at the clock cost under a hundredth.
  static constexpr std::uint64_t always_timed_from = 256 * kib;

  /// `peer` outlives this. It is empty, and `id` is 0, for a worker's own.
  PeerMetrics(Tracer* tracer, std::string_view peer, std::uint64_t id) noexcept
      : tracer_(tracer), peer_(peer), id_(id) {}

  /// The reference stays good, so that a fast path can keep it. With no route, the row is under the lane for frames.
  MetricsRow& of(OperationKind kind, std::optional<Protocol> protocol = {}, std::string_view route = {});
  /// Where the fast path of `kind` counts: under the route for frames, or that for immediate access. Not for a flush.
  [[nodiscard]] MetricsRow& usual(OperationKind kind) const noexcept { return *usual_[static_cast<std::size_t>(kind)]; }
  /// Call it before `usual`, and again when the lane for frames changes: tcp may come to stand in for verbs.
  void name_routes(const Capabilities& frames);
  [[nodiscard]] const std::string& frame_route() const noexcept { return frame_route_; }
  /// Adds everything but paths.
  void add_to(Metrics& metrics) const;
  [[nodiscard]] std::uint64_t id() const noexcept { return id_; }

  /// For an operation that may outlast its call. A receive's size is not known yet, and is 0.
  Stopwatch begin(OperationKind kind, std::uint64_t size) {
    if (sampler_of(kind).is_due() || size >= always_timed_from) [[unlikely]]
      return begin_timed(kind, size);
    return {};
  }
  /// The same for one that has moved its bytes inside its call, and goes on.
  void resume(OperationKind kind, Stopwatch watch, std::uint64_t size) const;
  Sampler& sampler_of(OperationKind kind) noexcept { return samplers_[static_cast<std::size_t>(kind)]; }

  /// The end of one that has failed. `row` is null if it had not taken a way.
  void fail(OperationKind kind, MetricsRow* row, Stopwatch watch, const Error& cause) noexcept;
  /// Counts a call that was refused for its arguments. Any thread may call, while it holds a handle of the owner.
  [[gnu::cold]] Error refuse(Executor& executor, OperationKind kind, Error cause);

  Volume received;
  Volume unexpected;
  std::uint64_t list_segments = 0;
  std::uint64_t errors = 0;
  std::uint64_t fallbacks = 0;
  std::uint64_t paths_lost = 0;
  RdmaMetrics rdma;  ///< Of lanes that are gone.

 private:
  friend MetricsRow;
  [[gnu::noinline]] Stopwatch begin_timed(OperationKind kind, std::uint64_t size);
  Stopwatch read_clock(Sampler* sampler) const;
  [[nodiscard]] bool is_tracing() const noexcept;

  std::array<MetricsRow*, static_cast<std::size_t>(OperationKind::flush)> usual_{};
  std::array<Sampler, static_cast<std::size_t>(OperationKind::staging)> samplers_;
  Tracer* tracer_;
  std::string_view peer_;
  std::uint64_t id_;
  std::string frame_route_;
  std::list<MetricsRow> rows_;
  std::vector<FailureMetrics> failures_;
};

}  // namespace weft::detail
