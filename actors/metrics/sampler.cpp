// Spacing the samples, and sorting times into buckets.
#include "actors/metrics/sampler.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace weft::detail {
namespace {

constexpr std::int64_t sample_period_ns = 1'000'000;
constexpr std::int64_t widest_sample_gap = 1024;

void enter_latency(LatencyHistogram& histogram, std::chrono::nanoseconds time, std::uint64_t operations) noexcept {
  const std::int64_t first_bounds =
      std::max<std::int64_t>(time.count() - 1, 0) / LatencyHistogram::upper_bound(0).count();
  const auto bucket = static_cast<std::size_t>(std::bit_width(static_cast<std::uint64_t>(first_bounds)));
  histogram.buckets[std::min(bucket, LatencyHistogram::bucket_count - 1)] += operations;
  histogram.count += operations;
  // Multiples of a power of two add up exactly, in any order. A total that fell by its last digit when an endpoint
  // went would look like a restart to Prometheus.
  constexpr double steps_per_second = 1 << 30;
  const double seconds = std::round(std::chrono::duration<double>{time}.count() * steps_per_second) / steps_per_second;
  histogram.sum_seconds += seconds * static_cast<double>(operations);
}

}  // namespace

void Sampler::rearm(Clock::time_point now) noexcept {
  const std::int64_t elapsed_ns = std::max<std::int64_t>((now - std::exchange(last_, now)).count(), 1);
  // The gap at most doubles, since the first operations of a burst are not like the rest.
  gap_ = std::clamp<std::int64_t>(gap_ * sample_period_ns / elapsed_ns, 1, std::min(2 * gap_, widest_sample_gap));
  // An even stride could meet the same step of a loop every time.
  const std::uint64_t noise = static_cast<std::uint64_t>(elapsed_ns) * 0x9e37'79b9'7f4a'7c15 >> 32;
  left_ = gap_ - 1 - static_cast<std::int64_t>(noise % static_cast<std::uint64_t>(gap_ / 2 + 1));
}

void Latencies::add(std::chrono::nanoseconds time, std::uint64_t operations, bool is_sample) noexcept {
  if (is_sample) {
    enter_latency(histogram_, last_sample_.value_or(time), operations - 1 - histogram_.count);
    last_sample_ = time;
  }
  enter_latency(histogram_, time, 1);
  ++histogram_.timed;
}

LatencyHistogram Latencies::snapshot(std::uint64_t operations) const noexcept {
  LatencyHistogram all = histogram_;
  if (last_sample_) enter_latency(all, *last_sample_, operations - all.count);
  return all;
}

}  // namespace weft::detail
