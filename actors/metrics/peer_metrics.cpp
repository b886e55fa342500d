// Counting operations that are timed or have failed, and making the public `Metrics` of the rows.
#include "actors/metrics/peer_metrics.hpp"

#include <algorithm>

#include "actors/metrics/tracer.hpp"

#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

const char* operation_name(OperationKind kind) noexcept {
  static constexpr std::array names{"send", "receive", "active send", "active receive", "put",
                                    "read", "atomic",  "note",        "flush",          "staging"};
  return names[static_cast<std::size_t>(kind)];
}

bool is_receiving(OperationKind kind) noexcept {
  return kind == OperationKind::receive || kind == OperationKind::active_receive || kind == OperationKind::note;
}

/// A route's name begins with its lane's.
std::string_view lane_of_route(std::string_view route) noexcept {
  return route == "staged" ? "staging" : route.substr(0, route.find(' '));
}

void add_failures(std::vector<FailureMetrics>& all, const FailureMetrics& more) {
  const auto found = std::ranges::find(all, more.code, &FailureMetrics::code);
  if (found == all.end()) return all.push_back(more);
  found->count += more.count;
}

template <class Row>
void add_row(std::vector<Row>& rows, const OperationMetrics& more) {
  const auto found = std::ranges::find_if(rows, [&](const Row& known) {
    const bool is_same_way = known.protocol == more.protocol && known.route == more.route;
    if constexpr (std::is_same_v<Row, OperationMetrics>)
      return is_same_way && known.kind == more.kind && known.lane == more.lane;
    return is_same_way && known.lane == more.lane;
  });
  if (found == rows.end()) return rows.push_back(more);
  found->operations += more.operations;
  found->bytes += more.bytes;
  found->errors += more.errors;
  found->latency += more.latency;
}

}  // namespace

void add_rdma(RdmaMetrics& sum, const RdmaMetrics& more) noexcept {
  sum.work_requests += more.work_requests;
  sum.inline_requests += more.inline_requests;
  sum.doorbells += more.doorbells;
  sum.completions += more.completions;
  sum.registrations += more.registrations;
  sum.bytes_copied += more.bytes_copied;
}

Stopwatch MetricsRow::begin_sample() { return owner_.read_clock(&sampler_); }

void MetricsRow::record(Stopwatch watch, std::uint64_t size, bool is_in_call) noexcept {
  const Clock::time_point now = Clock::now();
  try {
    if (!latencies_) latencies_ = std::make_unique<Latencies>();
    latencies_->add(now - watch.began, operations,
                    is_in_call || size < PeerMetrics::always_timed_from || kind_ == OperationKind::receive);
    if (is_in_call) owner_.resume(kind_, watch, size);
    trace_end(watch, now, size, {});
  } catch (const std::bad_alloc&) {
    // The operation has succeeded all the same.
  }
}

void MetricsRow::trace_end(Stopwatch watch, Clock::time_point now, std::uint64_t size, const Error& cause) const {
  if (!owner_.is_tracing()) return;
  if (owner_.has_ranges() && !owner_.tracer_->end_range(watch.began)) {
    owner_.start_range(kind_, watch, size, route_);
    owner_.tracer_->end_range(watch.began);
  }
  if (!owner_.tracer_->has_file()) return;
  const Tracer::Subject subject{owner_.peer_, owner_.id_, size};
  owner_.tracer_->end(operation_name(kind_), watch.began, now, is_receiving(kind_) ? &subject : nullptr,
                      {lane_, protocol_ ? protocol_name(*protocol_) : "none", route_}, cause);
}

void MetricsRow::add_to(Metrics& metrics) const {
  if (operations == 0 && bytes == 0 && errors_ == 0) return;
  const OperationMetrics row{{protocol_ ? protocol_name(*protocol_) : "none", route_, operations, bytes, lane_, errors_,
                              latencies_ ? latencies_->snapshot(operations) : LatencyHistogram{}},
                             operation_name(kind_)};
  if (kind_ != OperationKind::staging) add_row(metrics.operations, row);
  if (protocol_ && !(protocol_ == Protocol::eager && is_receiving(kind_))) add_row(metrics.protocols, row);
}

MetricsRow& PeerMetrics::of(OperationKind kind, std::optional<Protocol> protocol, std::string_view route) {
  for (MetricsRow& row : rows_) {
    if (row.kind_ != kind || row.protocol_ != protocol || row.route_ != route) continue;
    if (!route.empty() || row.lane_ == lane_of_route(frame_route_)) return row;
  }
  return rows_.emplace_back(*this, kind, protocol, lane_of_route(route.empty() ? frame_route_ : route), route);
}

MetricsRow* PeerMetrics::find(OperationKind kind, Protocol protocol, RouteId route) noexcept {
  const auto found = std::ranges::find_if(rows_, [&](const MetricsRow& row) {
    return row.route_id_ == route && row.kind_ == kind && row.protocol_ == protocol;
  });
  return found != rows_.end() ? &*found : nullptr;
}

void PeerMetrics::name_routes(const Capabilities& frames) {
  if (immediate_rows_.front() != nullptr && frames.frame_route == frame_route_) return;
  frame_route_ = frames.frame_route;
  const auto name = [this](OperationKind kind, Protocol protocol, std::string_view route) {
    immediate_rows_[static_cast<std::size_t>(kind)] = &of(kind, protocol, route);
  };
  using enum OperationKind;
  for (const OperationKind kind : {send, receive, active_send, active_receive, note})
    name(kind, Protocol::eager, frame_route_);
  name(put, Protocol::put, frames.immediate_route);
  name(read, Protocol::read, frames.immediate_route);
  name(atomic, Protocol::atomic, frames.immediate_route);
}

bool PeerMetrics::is_tracing() const noexcept { return tracer_ != nullptr && tracer_->is_on(); }

bool PeerMetrics::has_ranges() const noexcept { return tracer_ != nullptr && tracer_->has_ranges(); }

void PeerMetrics::start_range(OperationKind kind, Stopwatch watch, std::uint64_t size,
                              std::string_view route) const noexcept {
  std::ignore = attempt([&] {
    std::string name = operation_name(kind);
    if (kind != OperationKind::flush) name += concat(" ", size_text(size));
    if (!peer_.empty()) {
      name += concat(is_receiving(kind) || kind == OperationKind::read ? " from " : " to ", peer_, " over ",
                     lane_of_route(route.empty() ? frame_route_ : route));
    }
    tracer_->start_range(watch.began, name, size);
  });
}

Stopwatch PeerMetrics::read_clock(Sampler* sampler) const {
  if (is_tracing()) return {tracer_->new_start()};  // The sampler stays due, so the next is traced too.
  const Clock::time_point now = Clock::now();
  if (sampler != nullptr) sampler->rearm(now);
  return {now};
}

Stopwatch PeerMetrics::begin_timed(OperationKind kind, std::uint64_t size) {
  // A large operation is timed anyway, so it does not count as the sample of the small ones.
  const Stopwatch watch = read_clock(size < always_timed_from ? &sampler_of(kind) : nullptr);
  resume(kind, watch, size);
  return watch;
}

void PeerMetrics::resume(OperationKind kind, Stopwatch watch, std::uint64_t size) const {
  if (!watch || tracer_ == nullptr || !tracer_->has_file()) return;
  const Tracer::Subject subject{peer_, id_, size};
  tracer_->begin(operation_name(kind), watch.began, is_receiving(kind) ? nullptr : &subject);
}

void PeerMetrics::fail(OperationKind kind, MetricsRow* row, Stopwatch watch, const Error& cause) noexcept {
  try {
    if (row == nullptr) row = &of(kind);
    add_failures(failures_, {code_of(cause), 1});
    ++row->errors_;
    if (!is_tracing()) return;
    if (!watch) watch = begin_timed(kind, 0);
    row->trace_end(watch, Clock::now(), cause.real_size(), cause);
  } catch (const std::bad_alloc&) {
    // The caller must still go on to fail the operation's future.
  }
}

Error PeerMetrics::refuse(Executor& executor, OperationKind kind, Error cause) {
  run_on_worker(executor, [this, kind, cause] { fail(kind, nullptr, {}, cause); });
  return cause;
}

void PeerMetrics::add_to(Metrics& metrics) const {
  for (const MetricsRow& row : rows_) row.add_to(metrics);
  for (const FailureMetrics& failure : failures_) add_failures(metrics.failures, failure);

  metrics.unexpected_messages += unexpected.operations;
  metrics.unexpected_bytes += unexpected.bytes;
  metrics.list_segments += list_segments;
  metrics.errors += errors;
  metrics.fallbacks += fallbacks;
  metrics.paths_lost += paths_lost;
  add_rdma(metrics.rdma, rdma);
}

}  // namespace weft::detail
