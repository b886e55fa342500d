// Times a run without slowing it: a cheap clock, read once for a batch, and a fixed number of samples.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <vector>

namespace weft::apps::perf {

/// The time that an iteration took, as the mean over a batch of them.
struct Sample {
  double time = 0;
  std::uint64_t iterations = 0;
};

struct Measurement {
  std::chrono::steady_clock::time_point start;
  std::chrono::steady_clock::time_point end;
  std::uint64_t iterations = 0;
  std::vector<Sample> samples;  ///< In seconds; drawn evenly from the whole run.
};

class Meter {
 public:
  /// `on_pause` is called from `record` every few milliseconds.
  explicit Meter(std::function<void(const Meter&)> on_pause);

  void start();
  [[nodiscard]] std::chrono::steady_clock::time_point started() const { return start_; }

  /// How many iterations to run before the next `record`: one if they are slow, more if the clock's cost would show.
  [[nodiscard]] std::uint64_t batch() const { return batch_; }

  /// Counts the iterations since the last call.
  void record(std::uint64_t iterations) {
    const std::uint64_t now = ticks();
    const std::uint64_t elapsed = now - last_ticks_;
    last_ticks_ = now;
    iterations_ += iterations;
    keep(elapsed, iterations);
    if (elapsed < batch_ticks && batch_ < max_batch) batch_ *= 2;
    if (elapsed > 4 * batch_ticks && batch_ > 1) batch_ /= 2;
    if (now - pause_ticks_ > ticks_between_pauses) [[unlikely]] {
      pause();
    }
  }

  /// From the start until now.
  [[nodiscard]] Measurement read() const;

 private:
  // A tick is between a quarter of a nanosecond and one; `read` finds its length from the run itself.
  static constexpr std::uint64_t batch_ticks = 1 << 13;
  static constexpr std::uint64_t ticks_between_pauses = 1 << 24;
  static constexpr std::uint64_t max_batch = 4096;
  static constexpr std::size_t max_samples = 16384;

  static std::uint64_t ticks() {
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#else
    return static_cast<std::uint64_t>(
        std::chrono::nanoseconds{std::chrono::steady_clock::now().time_since_epoch()}.count());
#endif
  }

  /// Reservoir sampling: each batch so far has the same chance to be among the samples.
  void keep(std::uint64_t elapsed, std::uint64_t iterations) {
    std::uint64_t place = batches_++;
    if (place >= max_samples) {
      random_ = random_ * 6364136223846793005 + 1442695040888963407;
      place = static_cast<std::uint64_t>(static_cast<__uint128_t>(random_) * batches_ >> 64);
    }
    if (place < max_samples) samples_[place] = {static_cast<double>(elapsed), iterations};
  }

  void pause();

  std::uint64_t last_ticks_ = 0;
  std::uint64_t pause_ticks_ = 0;
  std::uint64_t iterations_ = 0;
  std::uint64_t batch_ = 1;
  std::uint64_t batches_ = 0;
  std::uint64_t random_ = 1;
  std::vector<Sample> samples_;  // Until `read`, the time is that of the whole batch, in ticks.
  std::uint64_t start_ticks_ = 0;
  std::chrono::steady_clock::time_point start_;
  std::function<void(const Meter&)> on_pause_;
};

/// For the server's loops, which nobody times.
struct NoMeter {
  static std::uint64_t batch() { return UINT64_MAX; }
  static void record(std::uint64_t /*iterations*/) {}
};

}  // namespace weft::apps::perf
