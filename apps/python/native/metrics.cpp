// Gives metrics to Python as the dataclasses of weft.records, and as Prometheus text.
#include <nanobind/stl/string.h>

#include "worker.hpp"

namespace weft::python {
namespace {

template <class Range, class Convert>
nb::list list_of(const Range& range, Convert convert) {
  nb::list list;
  for (const auto& item : range) list.append(convert(item));
  return list;
}

nb::object latency_record(const LatencyHistogram& it) {
  static constinit FromPackage make{"weft.records", "Latency"};
  const auto percentile = [&](double rank) { return Seconds{it.percentile(rank)}.count(); };
  return make(list_of(it.buckets, std::identity{}), it.count, it.timed, it.sum_seconds, percentile(50), percentile(99));
}

nb::object protocol_record(const ProtocolMetrics& it) {
  static constinit FromPackage make{"weft.records", "ProtocolMetrics"};
  return make(it.protocol, it.route, it.lane, it.operations, it.bytes, it.errors, latency_record(it.latency));
}

nb::object operation_record(const OperationMetrics& it) {
  static constinit FromPackage make{"weft.records", "OperationMetrics"};
  return make(it.protocol, it.route, it.lane, it.operations, it.bytes, it.errors, latency_record(it.latency), it.kind);
}

nb::object path_record(const PathMetrics& it) {
  static constinit FromPackage make{"weft.records", "PathMetrics"};
  return make(it.lane, text_of(it.rail), text_of(it.name), it.up, it.chunks, it.bytes);
}

nb::object rdma_record(const RdmaMetrics& it) {
  static constinit FromPackage make{"weft.records", "RdmaMetrics"};
  return make(it.work_requests, it.inline_requests, it.doorbells, it.completions, it.registrations, it.bytes_copied);
}

/// Whole, also with a zero byte or a lone surrogate in it.
std::string label_part(nb::handle any) {
  const nb::bytes encoded{nb::str{any}.attr("encode")("utf-8", "replace")};
  return {encoded.c_str(), encoded.size()};
}

nb::object prometheus_text_of(const nb::args& sources, const nb::kwargs& given) {
  MetricLabels labels;
  for (const auto [name, value] : given) labels.emplace_back(label_part(name), label_part(value));
  std::vector<Metrics> snapshots;
  for (const nb::handle source : sources) snapshots.push_back(metrics_of(source));
  return text_of(snapshots.size() == 1 ? prometheus_text(snapshots[0], labels) : prometheus_text(snapshots, labels));
}

}  // namespace

nb::object to_python(const Metrics& it) {
  static constinit FromPackage make{"weft.records", "Metrics"};
  static constinit FromPackage class_for{"weft.errors", "_class_for"};
  nb::dict failures;
  for (const FailureMetrics& failure : it.failures)
    failures[nb::object{class_for(static_cast<int>(failure.code)).attr("__name__")}] = failure.count;
  return make(list_of(it.protocols, protocol_record), list_of(it.operations, operation_record),
              list_of(it.paths, path_record), failures, it.messages_received, it.bytes_received, it.unexpected_messages,
              it.unexpected_bytes, it.list_segments, it.errors, it.fallbacks, it.paths_lost, rdma_record(it.rdma),
              it.strays_dropped, it.connections_refused, text_of(it.peer), it.endpoint_id,
              list_of(it.endpoints, [](const Metrics& endpoint) { return to_python(endpoint); }), it.endpoints_opened,
              it.endpoints_lost, list_of(it.rails, path_record));
}

Metrics metrics_of(nb::handle source) {
  if (nb::isinstance<PyEndpoint>(source)) {
    const Endpoint& endpoint = nb::cast<const PyEndpoint&>(source).get();
    return without_gil([&] { return endpoint.metrics(); });
  }
  if (!nb::isinstance<PyWorker>(source)) throw nb::type_error("metrics come from a Worker or an Endpoint");
  const std::shared_ptr<Worker> worker = nb::cast<const PyWorker&>(source).open();
  return without_gil([&] { return worker->metrics(); });
}

void bind_metrics(nb::module_& module) { module.def("prometheus_text", prometheus_text_of, "sources"_a, "labels"_a); }

}  // namespace weft::python
