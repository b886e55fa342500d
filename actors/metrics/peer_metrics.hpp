// The metrics of a peer, or of a worker's operations that have none, as the worker keeps them.
// An operation ends in exactly one row, as a success or as an error. Every timed operation also goes to the trace, and
// with a trace or a profiler all operations are timed. So one test on the immediate path serves both sampling and
// tracing.
#pragma once

#include <weft/metrics.hpp>

#include <list>

#include "actors/metrics/sampler.hpp"
#include "actors/wire/frames.hpp"
#include "actors/wire/run_on_worker.hpp"

namespace weft::detail {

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

/// The operations of one kind, protocol and route. The protocol that moves their bytes adds to `bytes`.
class MetricsRow : public Volume, Immovable {
 public:
  MetricsRow(PeerMetrics& owner, OperationKind kind, std::optional<Protocol> protocol, std::string_view lane,
             std::string_view route)
      : kind_(kind),
        protocol_(protocol),
        route_id_(detail::route_id(route)),
        owner_(owner),
        lane_(lane),
        route_(route) {}

  [[nodiscard]] RouteId route_id() const noexcept { return route_id_; }

  /// Counts the success of an operation that began with `PeerMetrics::begin`.
  void succeed(Stopwatch watch, std::uint64_t size) noexcept {
    ++operations;
    if (watch) [[unlikely]]
      record(watch, size, false);
  }

  /// Begins an operation that tries to finish inside its call. The clock is read only if a sample is due.
  [[nodiscard]] Stopwatch begin_in_call() {
    if (sampler_.is_due()) [[unlikely]]
      return begin_sample();
    return {};
  }
  /// The same for a caller that holds `Guard`. Under a `FastEntry` it declines when a sample is due, since tracing may
  /// log.
  template <class Guard>
  [[nodiscard, gnu::always_inline]] bool try_begin_in_call(const Guard& /*guard*/, Stopwatch& watch) {
    if constexpr (is_fast_entry<Guard>) return !sampler_.is_due();
    watch = begin_in_call();
    return true;
  }
  /// Counts the success of such an operation, and its bytes.
  void succeed_in_call(Stopwatch watch, std::uint64_t size) noexcept {
    count(size);
    if (watch) [[unlikely]]
      record(watch, size, true);
  }

 private:
  friend PeerMetrics;
  [[gnu::cold, gnu::noinline]] Stopwatch begin_sample();
  [[gnu::cold, gnu::noinline]] void record(Stopwatch watch, std::uint64_t size, bool is_in_call) noexcept;
  void trace_end(Stopwatch watch, Clock::time_point now, std::uint64_t size, const Error& cause) const;
  void add_to(Metrics& metrics) const;

  Sampler sampler_;
  OperationKind kind_;
  std::optional<Protocol> protocol_;
  RouteId route_id_;
  PeerMetrics& owner_;
  std::uint64_t errors_ = 0;
  std::unique_ptr<Latencies> latencies_;  // Made on first use, so that an idle endpoint stays small.
  std::string lane_;
  std::string route_;
};

void add_rdma(RdmaMetrics& sum, const RdmaMetrics& more) noexcept;

class PeerMetrics : Immovable {
 public:
  /// Reading the clock twice adds less than 1% to an operation of this many bytes.
  static constexpr std::uint64_t always_timed_from = 256 * kib;

  /// The text of `peer` must outlive this object. A worker's own metrics have an empty `peer` and an `id` of 0.
  PeerMetrics(Tracer* tracer, std::string_view peer, std::uint64_t id) noexcept
      : tracer_(tracer), peer_(peer), id_(id) {}

  /// Finds or adds a row, which never moves. A row with no route is listed under the lane that carries the frames.
  MetricsRow& of(OperationKind kind, std::optional<Protocol> protocol = {}, std::string_view route = {});
  /// Null if there is no such row yet.
  [[nodiscard]] MetricsRow* find(OperationKind kind, Protocol protocol, RouteId route) noexcept;
  /// The row of eager messages, or of direct access to memory, with no search. Flushes and staging have none.
  [[nodiscard]] MetricsRow& immediate_row(OperationKind kind) const noexcept {
    return *immediate_rows_[static_cast<std::size_t>(kind)];
  }
  /// Sets the immediate rows. Call it again when the frames change route, as when tcp stands in for verbs.
  void name_routes(const Capabilities& frames);
  [[nodiscard]] const std::string& frame_route() const noexcept { return frame_route_; }
  /// Adds everything but paths.
  void add_to(Metrics& metrics) const;
  [[nodiscard]] std::uint64_t id() const noexcept { return id_; }

  /// Begins an operation that may outlast its call. A receive's size is not known yet, and is 0.
  Stopwatch begin(OperationKind kind, std::uint64_t size) {
    if (sampler_of(kind).is_due() || size >= always_timed_from) [[unlikely]]
      return begin_timed(kind, size);
    return {};
  }
  /// Traces the beginning of an operation that began with `begin_in_call`, and did not finish there.
  void resume(OperationKind kind, Stopwatch watch, std::uint64_t size) const;
  /// Whether the operation with this watch is to call `start_range`.
  [[nodiscard]] bool wants_range(Stopwatch watch) const noexcept { return watch && has_ranges(); }
  /// Shows the operation to the profiler from now until its end. With no `route`, it takes the lane of the frames.
  [[gnu::cold]] void start_range(OperationKind kind, Stopwatch watch, std::uint64_t size,
                                 std::string_view route = {}) const noexcept;
  Sampler& sampler_of(OperationKind kind) noexcept { return samplers_[static_cast<std::size_t>(kind)]; }

  /// Counts a failure. `row` is null if the operation had not chosen a route.
  void fail(OperationKind kind, MetricsRow* row, Stopwatch watch, const Error& cause) noexcept;
  /// Counts a call that was refused for its arguments. Any thread may call, while it holds a handle of the owner.
  [[gnu::cold]] Error refuse(Executor& executor, OperationKind kind, Error cause);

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
  [[nodiscard]] bool has_ranges() const noexcept;

  std::array<MetricsRow*, static_cast<std::size_t>(OperationKind::flush)> immediate_rows_{};
  std::array<Sampler, static_cast<std::size_t>(OperationKind::staging)> samplers_;
  Tracer* tracer_;
  std::string_view peer_;
  std::uint64_t id_;
  std::string frame_route_;
  std::list<MetricsRow> rows_;
  std::vector<FailureMetrics> failures_;
};

}  // namespace weft::detail
