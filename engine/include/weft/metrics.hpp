// A snapshot of what an endpoint or a worker has done.
#pragma once

#include <weft/error.hpp>

#include <array>
#include <chrono>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace weft {

/// How long operations took, from when their worker started them until they succeeded.
///
/// Reading the clock costs as much as a small operation does, so those are sampled: about one a millisecond is timed,
/// and at least one in 1,024. Each sample also stands for the untimed operations that follow it. Sends, puts and reads
/// of 256 KiB or more are all timed, and so is everything during a trace. The sampling is for each endpoint and kind,
/// but receives that have to wait are sampled for the worker as a whole. A row's histogram starts at its first sample.
///
/// The time ends when the future completes, so that of a receive includes the wait for the sender. For an active
/// receive it ends when the handler returns, or for a rendezvous, when the payload is here. A note takes no time.
struct LatencyHistogram {
  static constexpr std::size_t bucket_count = 32;
  /// 32 ns for the first bucket, and twice as much for each next one. The last has no bound.
  static constexpr std::chrono::nanoseconds upper_bound(std::size_t bucket) noexcept {
    return bucket + 1 < bucket_count ? std::chrono::nanoseconds{std::int64_t{32} << bucket}
                                     : std::chrono::nanoseconds::max();
  }

  /// Operations that took longer than the bound before, and no longer than this bucket's.
  std::array<std::uint64_t, bucket_count> buckets{};
  std::uint64_t count = 0;  ///< Of all buckets.
  std::uint64_t timed = 0;  ///< How many of those were really timed.
  double sum_seconds = 0;

  /// The time that `rank` percent stayed within, interpolated inside its bucket. 0 if the histogram is empty.
  [[nodiscard]] std::chrono::nanoseconds percentile(double rank) const noexcept;
  LatencyHistogram& operator+=(const LatencyHistogram& more) noexcept;
};

/// Work done one way. A message counts at its sender; a rendezvous counts at both ends.
struct ProtocolMetrics {
  /// `eager`, `rendezvous direct`, `rendezvous read`, `rendezvous fragments`, `put`, `read` or `atomic`.
  /// Or `staging`: the bytes of those whose route is `staged`, once more, as they cross between the pinned buffers.
  std::string protocol;
  /// The lane, and how it moved the bytes: `shm ring`, `shm mapped`, `shm pull`, `tcp frames`, `tcp 2 paths`, ...
  /// Both ends of a rendezvous have the same, but one that this end lacks is called like `shm by the peer`.
  /// Empty only where the protocol is `none`, and for an operation that failed before it had a route.
  std::string route;
  std::uint64_t operations = 0;  ///< That succeeded.
  /// The payload that was moved. A list that takes several routes has its bytes under each, and counts under the first.
  std::uint64_t bytes = 0;
  /// `shm`, `tcp` (also while it stands in for verbs), `verbs`, `cuda_ipc` or `staging`. With no route, it is the lane
  /// for messages.
  std::string lane{};
  std::uint64_t errors = 0;
  LatencyHistogram latency{};
};

/// Operations of one kind that went one way. Each counts once at its own side, as a success or as an error.
/// The protocol is `none` for a flush, a put or read of no bytes, and an operation that failed before it had one.
struct OperationMetrics : ProtocolMetrics {
  /// `send`, `receive`, `active send`, `active receive`, `put`, `read`, `atomic`, `flush`, or `note`: one received.
  /// A `put` is one call, whatever its list and signal, or one `notify`, or one batch from a kernel's queue.
  /// An `active receive` is a message for an `on_active_message` handler.
  std::string kind{};
};

/// Operations that failed for one reason.
struct FailureMetrics {
  Errc code{};  // NOLINT(bugprone-invalid-enum-default-initialization): 0 is no failure.
  std::uint64_t count = 0;
};

/// Chunks that this side started on one path.
struct PathMetrics {
  std::string lane;
  std::string rail;
  std::string name;
  bool up = false;
  std::uint64_t chunks = 0;
  std::uint64_t bytes = 0;
};

/// What this side asked of RDMA cards. Receives are left out.
struct RdmaMetrics {
  std::uint64_t work_requests = 0;
  std::uint64_t inline_requests = 0;  ///< Those that carried their bytes.
  std::uint64_t doorbells = 0;
  std::uint64_t completions = 0;
  std::uint64_t registrations = 0;  ///< Of the application's memory, each on one device.
  std::uint64_t bytes_copied = 0;   ///< Of unregistered memory, through Weft's own buffers.
};

/// A snapshot of an endpoint or a worker. It is made between two of the worker's steps, so its numbers agree with each
/// other. A receive from any source that fails unmatched, or has a bad argument, counts only for the worker.
struct Metrics {
  std::vector<ProtocolMetrics> protocols;  ///< Those used so far, without eager receives, notes and flushes.
  std::vector<PathMetrics> paths;          ///< For a worker, those of its open endpoints.
  std::uint64_t messages_received = 0;
  std::uint64_t bytes_received = 0;
  std::uint64_t unexpected_messages = 0;  ///< Held now: arrived, and not yet received.
  std::uint64_t unexpected_bytes = 0;     ///< Their payload held here. An unmatched rendezvous holds none.
  std::uint64_t list_segments = 0;        ///< What was left of puts' and reads' elements after merging neighbours.
  std::uint64_t errors = 0;               ///< Operations that failed after they had started.
  std::uint64_t fallbacks = 0;            ///< Times that a slower way had to stand in. `explain()` says why.
  std::uint64_t paths_lost = 0;
  RdmaMetrics rdma;
  /// Sockets that a worker's listeners dropped because they did not speak Weft's protocol, or not in time.
  std::uint64_t strays_dropped = 0;
  /// Peers that they turned away: for the secret, the version, the settings, or WEFT_MAX_CONNECTIONS.
  std::uint64_t connections_refused = 0;

  std::vector<OperationMetrics> operations{};  ///< Like `protocols`, but by kind, and with receives and flushes.
  /// The errors of `operations`, by code. Beyond `errors` they hold bad arguments, and receives that nothing matched.
  std::vector<FailureMetrics> failures{};
  std::string peer{};                  ///< For an endpoint: its `name()`,
  std::uint64_t endpoint_id = 0;       ///< and its number in its worker, from 1. Two may have the same name.
  std::vector<Metrics> endpoints{};    ///< For a worker: each of its open endpoints.
  std::uint64_t endpoints_opened = 0;  ///< For a worker: dialled or accepted so far,
  std::uint64_t endpoints_lost = 0;    ///< and those that did not end by a close.
  /// For a worker: the paths of all its endpoints so far, summed for each lane and rail, with no `name`.
  /// A rail is `up` if a path of an open endpoint is.
  std::vector<PathMetrics> rails{};
};

/// Names and values that every series gets, such as `{{"service", "store"}}`.
using MetricLabels = std::vector<std::pair<std::string, std::string>>;

/// A worker's or an endpoint's snapshot in Prometheus's text format, version 0.0.4. No label names a peer or a
/// connection, so a worker's series stay the same while peers come and go. Bytes of a label's value that are not UTF-8
/// become U+FFFD. Throws `Errc::invalid_argument` for a label name that is not valid, is given twice, or is one of
/// Weft's own.
[[nodiscard]] std::string prometheus_text(const Metrics& metrics, const MetricLabels& labels = {});
/// The same for several in one page. A `worker` label gives each one's place in the list.
[[nodiscard]] std::string prometheus_text(std::span<const Metrics> snapshots, const MetricLabels& labels = {});

}  // namespace weft
