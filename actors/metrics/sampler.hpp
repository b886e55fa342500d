// Which operations are timed, and the histogram that their times make.
#pragma once

#include <weft/detail/future_state.hpp>
#include <weft/metrics.hpp>

namespace weft::detail {

/// When an operation began, if it is timed.
struct Stopwatch {
  Clock::time_point began{};
  explicit operator bool() const noexcept { return began != Clock::time_point{}; }
};

/// Picks about one operation a millisecond, and at least one in 1,024. The first is picked.
class Sampler {
 public:
  /// This decrement is all that an untimed operation pays. Once true, the answer stays true until `rearm`.
  bool is_due() noexcept { return --left_ < 0; }
  void rearm(Clock::time_point now) noexcept;
  void pick_next() noexcept { left_ = 0; }

 private:
  std::int64_t left_ = 0;
  std::int64_t gap_ = 1;
  Clock::time_point last_;
};

/// The latencies of one row. An untimed operation gets that of the sample before it, so the counts follow the row's
/// without any work on the fast path, and never fall.
class Latencies : public Pooled {
 public:
  /// Adds the row's `operations`-th success. An operation that was timed only for being large is not a sample.
  void add(std::chrono::nanoseconds time, std::uint64_t operations, bool is_sample) noexcept;
  [[nodiscard]] LatencyHistogram snapshot(std::uint64_t operations) const noexcept;

 private:
  LatencyHistogram histogram_;
  std::optional<std::chrono::nanoseconds> last_sample_;
};

}  // namespace weft::detail
