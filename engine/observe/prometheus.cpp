// Snapshots in Prometheus's text format. A worker's totals are `weft_*`. An endpoint's own snapshot gives
// `weft_endpoint_*`, so that the sum over one family counts nothing twice.
#include <weft/metrics.hpp>

#include <algorithm>
#include <boost/nowide/utf/convert.hpp>
#include <charconv>
#include <map>

#include "engine/support/text.hpp"

namespace weft {
namespace {

using detail::concat;

/// `,name="value"`. Prometheus drops a whole page for one byte that is not UTF-8.
std::string label_text(std::string_view name, std::string_view value) {
  std::string text = concat(",", name, "=\"");
  for (const char letter : boost::nowide::utf::convert_string<char>(value.data(), value.data() + value.size())) {
    if (letter == '\\' || letter == '"' || letter == '\n') text += '\\';
    text += letter == '\n' ? 'n' : letter;
  }
  return text + '"';
}

std::string callers_labels(const MetricLabels& labels, bool has_worker_label) {
  constexpr std::array own{"code", "kind", "lane", "le", "path", "protocol", "rail", "route"};
  const auto is_digit = [](char letter) { return letter >= '0' && letter <= '9'; };
  const auto fits_a_name = [&](char letter) {
    return is_digit(letter) || letter == '_' || (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z');
  };
  std::string text;
  for (const auto& label : labels) {
    const std::string& name = label.first;
    const auto refuse = [&](const char* why) {
      detail::make_error(Errc::invalid_argument, "prometheus_text: the label name \"", name, "\" ", why).raise();
    };
    if (name.empty() || is_digit(name.front()) || name.starts_with("__") || !std::ranges::all_of(name, fits_a_name))
      refuse("is not valid. Use letters, digits and underscores, with neither a digit nor two underscores first.");
    if (std::ranges::find(own, name) != own.end() || (has_worker_label && name == "worker"))
      refuse("is one of Weft's own. Choose another.");
    if (std::ranges::count(labels, name, &MetricLabels::value_type::first) > 1) refuse("is given twice.");
    text += label_text(name, label.second);
  }
  return text;
}

/// The shortest digits that read back as `number`, in any locale.
std::string shortest_text(double number) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
}

/// The families of one level, a worker's or an endpoint's. The format wants all of a family's lines together.
class Families {
 public:
  struct Source {
    const Metrics* metrics;
    std::string labels;
  };

  Families(std::string& page, std::string_view prefix, const std::vector<Source>& sources) noexcept
      : page_(page), prefix_(prefix), sources_(sources) {}

  /// The families that both levels have.
  void add_common() {
    by_operation("operations_total", "Operations that succeeded.", &OperationMetrics::operations);
    by_operation("operation_bytes_total", "Payload bytes that operations moved.", &OperationMetrics::bytes);
    by_operation("operation_errors_total", "Operations that failed.", &OperationMetrics::errors);
    add_durations();
    begin("failures_total", "Operations that failed, by error code.");
    for (const Source& source : sources_) {
      for (const FailureMetrics& failure : source.metrics->failures)
        sample(source.labels + label_text("code", make_error_code(failure.code).message()), failure.count);
    }

    number("received_messages_total", "Tagged and active messages received.", &Metrics::messages_received);
    number("received_bytes_total", "Payload bytes of the messages received.", &Metrics::bytes_received);
    number("unexpected_messages", "Messages that have arrived, and are not yet received.",
           &Metrics::unexpected_messages);
    number("unexpected_bytes", "Payload bytes held for messages not yet received.", &Metrics::unexpected_bytes);
    number("list_segments_total", "Segments of puts and reads, after merging neighbours.", &Metrics::list_segments);
    number("fallbacks_total", "Times that a slower way stood in.", &Metrics::fallbacks);
    number("paths_lost_total", "Sockets and queue pairs that died.", &Metrics::paths_lost);

    of_rdma("rdma_work_requests_total", "Requests posted to RDMA cards.", &RdmaMetrics::work_requests);
    of_rdma("rdma_inline_requests_total", "Requests that carried their bytes.", &RdmaMetrics::inline_requests);
    of_rdma("rdma_doorbells_total", "Doorbells rung.", &RdmaMetrics::doorbells);
    of_rdma("rdma_completions_total", "Completions of requests.", &RdmaMetrics::completions);
    of_rdma("rdma_registrations_total", "Registrations of the application's memory.", &RdmaMetrics::registrations);
    of_rdma("rdma_copied_bytes_total", "Bytes of unregistered memory that were copied.", &RdmaMetrics::bytes_copied);
  }

  void add_workers_own() {
    begin("open_endpoints", "Endpoints that are open now.");
    for (const Source& source : sources_) sample(source.labels, source.metrics->endpoints.size());
    number("opened_endpoints_total", "Endpoints dialled or accepted.", &Metrics::endpoints_opened);
    number("lost_endpoints_total", "Endpoints that did not end by a close.", &Metrics::endpoints_lost);
    number("connections_refused_total", "Peers that listeners turned away.", &Metrics::connections_refused);
    number("strays_dropped_total", "Sockets dropped for not speaking Weft's protocol.", &Metrics::strays_dropped);
    by_path("rail_up", "1 if a path on the rail takes chunks now.", &Metrics::rails, &PathMetrics::up);
    by_path("rail_chunks_total", "Chunks that this side started on the rail.", &Metrics::rails, &PathMetrics::chunks);
    by_path("rail_bytes_total", "Bytes of those chunks.", &Metrics::rails, &PathMetrics::bytes);
  }

  void add_paths() {
    by_path("path_up", "1 if the path takes chunks now.", &Metrics::paths, &PathMetrics::up);
    by_path("path_chunks_total", "Chunks that this side started on the path.", &Metrics::paths, &PathMetrics::chunks);
    by_path("path_bytes_total", "Bytes of the chunks that this side started on the path.", &Metrics::paths,
            &PathMetrics::bytes);
  }

 private:
  /// The heading waits for the first sample, so that an empty family leaves nothing.
  void begin(std::string_view name, std::string_view help) {
    const char* type = name.ends_with("_total") ? "counter" : name.ends_with("_seconds") ? "histogram" : "gauge";
    name_ = concat(prefix_, name);
    heading_ = concat("# HELP ", name_, " ", help, "\n# TYPE ", name_, " ", type, "\n");
  }

  void line(std::string_view suffix, std::string_view labels, std::string_view value) {
    page_.append(std::exchange(heading_, {})).append(name_).append(suffix);
    if (!labels.empty()) page_.append("{").append(labels.substr(1)).append("}");
    page_.append(" ").append(value).append("\n");
  }
  void sample(std::string_view labels, std::uint64_t value) { line("", labels, std::to_string(value)); }

  /// A histogram takes 34 series, so the routes of a lane share one.
  void add_durations() {
    begin("operation_duration_seconds", "From an operation's start to its success. Small ones are sampled.");
    for (const Source& source : sources_) {
      std::map<std::string, LatencyHistogram> sums;
      for (const OperationMetrics& row : source.metrics->operations) sums[labels_of(source, row)] += row.latency;
      for (const auto& [labels, latency] : sums) histogram(latency, labels);
    }
  }
  void histogram(const LatencyHistogram& latency, const std::string& labels) {
    if (latency.count == 0) return;
    std::uint64_t so_far = 0;
    for (std::size_t bucket = 0; bucket < LatencyHistogram::bucket_count; ++bucket) {
      so_far += latency.buckets[bucket];
      const std::chrono::duration<double> bound = LatencyHistogram::upper_bound(bucket);
      const bool is_last = bucket + 1 == LatencyHistogram::bucket_count;
      line("_bucket", labels + label_text("le", is_last ? "+Inf" : shortest_text(bound.count())),
           std::to_string(so_far));
    }
    line("_sum", labels, shortest_text(latency.sum_seconds));
    line("_count", labels, std::to_string(so_far));
  }

  static std::string labels_of(const Source& source, const OperationMetrics& row) {
    return concat(source.labels, label_text("kind", row.kind), label_text("lane", row.lane),
                  label_text("protocol", row.protocol));
  }
  void by_operation(std::string_view name, std::string_view help, std::uint64_t ProtocolMetrics::* field) {
    begin(name, help);
    for (const Source& source : sources_) {
      for (const OperationMetrics& row : source.metrics->operations)
        sample(labels_of(source, row) + label_text("route", row.route), row.*field);
    }
  }
  void number(std::string_view name, std::string_view help, std::uint64_t Metrics::* field) {
    begin(name, help);
    for (const Source& source : sources_) sample(source.labels, source.metrics->*field);
  }
  void of_rdma(std::string_view name, std::string_view help, std::uint64_t RdmaMetrics::* field) {
    begin(name, help);
    for (const Source& source : sources_) {
      if (source.metrics->rdma.work_requests != 0) sample(source.labels, source.metrics->rdma.*field);
    }
  }
  template <class Number>
  void by_path(std::string_view name, std::string_view help, std::vector<PathMetrics> Metrics::* paths,
               Number PathMetrics::* field) {
    begin(name, help);
    for (const Source& source : sources_) {
      for (const PathMetrics& path : source.metrics->*paths) {
        sample(concat(source.labels, label_text("lane", path.lane), label_text("rail", path.rail),
                      path.name.empty() ? "" : label_text("path", path.name)),
               static_cast<std::uint64_t>(path.*field));
      }
    }
  }

  std::string& page_;
  std::string_view prefix_;
  const std::vector<Source>& sources_;
  std::string name_;
  std::string heading_;
};

std::string prometheus_page(std::span<const Metrics> snapshots, const MetricLabels& labels, bool has_worker_label) {
  const std::string common = callers_labels(labels, has_worker_label);
  std::vector<Families::Source> workers;
  std::vector<Families::Source> endpoints;
  for (std::size_t index = 0; index < snapshots.size(); ++index) {
    const std::string own = has_worker_label ? common + label_text("worker", std::to_string(index)) : common;
    (snapshots[index].endpoint_id != 0 ? endpoints : workers).push_back({&snapshots[index], own});
  }

  std::string page;
  Families of_workers{page, "weft_", workers};
  of_workers.add_common();
  of_workers.add_workers_own();
  Families of_endpoints{page, "weft_endpoint_", endpoints};
  of_endpoints.add_common();
  of_endpoints.add_paths();
  return page;
}

}  // namespace

std::string prometheus_text(const Metrics& metrics, const MetricLabels& labels) {
  return prometheus_page({&metrics, 1}, labels, false);
}

std::string prometheus_text(std::span<const Metrics> snapshots, const MetricLabels& labels) {
  return prometheus_page(snapshots, labels, true);
}

}  // namespace weft
