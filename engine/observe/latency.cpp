// Arithmetic on latency histograms.
#include <weft/metrics.hpp>

#include <algorithm>

namespace weft {

std::chrono::nanoseconds LatencyHistogram::percentile(double rank) const noexcept {
  double wanted = static_cast<double>(count) * (rank > 0 ? std::min(rank, 100.0) / 100 : 0);
  for (std::size_t bucket = 0; bucket < bucket_count; ++bucket) {
    const auto here = static_cast<double>(buckets[bucket]);
    if (here == 0 || here < wanted) {
      wanted -= here;
      continue;
    }
    const auto from = bucket == 0 ? std::chrono::nanoseconds{} : upper_bound(bucket - 1);
    if (bucket + 1 == bucket_count) return from;
    return from + std::chrono::round<std::chrono::nanoseconds>((upper_bound(bucket) - from) * (wanted / here));
  }
  return {};
}

LatencyHistogram& LatencyHistogram::operator+=(const LatencyHistogram& more) noexcept {
  for (std::size_t bucket = 0; bucket < bucket_count; ++bucket) buckets[bucket] += more.buckets[bucket];
  count += more.count;
  timed += more.timed;
  sum_seconds += more.sum_seconds;
  return *this;
}

}  // namespace weft
