// The parts of the meter that run outside the measured loop.
#include "perf/meter.hpp"

#include <algorithm>

namespace weft::apps::perf {

Meter::Meter(std::function<void(const Meter&)> on_pause) : samples_(max_samples), on_pause_(std::move(on_pause)) {}

void Meter::start() {
  iterations_ = batches_ = 0;
  start_ = std::chrono::steady_clock::now();
  start_ticks_ = last_ticks_ = pause_ticks_ = ticks();
}

void Meter::pause() {
  on_pause_(*this);
  last_ticks_ = pause_ticks_ = ticks();  // The pause counts in the total, but in no sample.
}

Measurement Meter::read() const {
  const std::uint64_t elapsed_ticks = std::max<std::uint64_t>(ticks() - start_ticks_, 1);
  const auto end = std::chrono::steady_clock::now();
  const double tick_s = std::chrono::duration<double>{end - start_}.count() / static_cast<double>(elapsed_ticks);

  Measurement measurement{start_, end, iterations_, samples_};
  measurement.samples.resize(std::min<std::uint64_t>(batches_, max_samples));
  for (Sample& sample : measurement.samples) sample.time *= tick_s / static_cast<double>(sample.iterations);
  return measurement;
}

}  // namespace weft::apps::perf
