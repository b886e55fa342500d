// The two measured loops. They are templates so that an iteration costs the operation and nothing more.
#pragma once

#include <weft/future.hpp>

#include <algorithm>
#include <cstdint>
#include <span>

namespace weft::apps::perf {

/// Iterations `first` up to `end`. Their numbers run on from the warm-up, so no two have the same content.
struct Iterations {
  std::uint64_t first;
  std::uint64_t end;
};

/// Keeps an operation in flight in each place of `window`, and waits for the oldest only when its place is needed.
/// `post(i)` starts iteration i, and `finish(i, future)` waits for it. All have finished on return.
template <class T, class AnyMeter, class Post, class Finish>
void stream(std::span<Future<T>> window, Iterations iterations, AnyMeter& meter, Post post, Finish finish) {
  auto place = window.begin();
  const auto free_place_for = [&](std::uint64_t iteration) -> Future<T>& {
    Future<T>& future = *place;
    if (++place == window.end()) place = window.begin();
    if (future.valid()) finish(iteration - window.size(), future);
    return future;
  };

  std::uint64_t iteration = iterations.first;
  while (iteration < iterations.end) {
    const std::uint64_t batch = std::min(meter.batch(), iterations.end - iteration);
    for (const std::uint64_t stop = iteration + batch; iteration < stop; ++iteration) {
      Future<T>& future = free_place_for(iteration);
      future = post(iteration);
    }
    // The last batch includes the wait for what is still in flight.
    if (iteration == iterations.end) {
      for (std::size_t extra = 0; extra < window.size(); ++extra) free_place_for(iteration + extra);
    }
    meter.record(batch);
  }
}

inline constexpr auto just_wait = [](std::uint64_t /*iteration*/, auto& future) { future.get(); };

// In a ping-pong, `side.send(i)` starts a message, `side.expect(i)` gets ready for one and `side.take(i)` waits for it.
// Only the step from `take` to the next `send` adds to the latency, so all else is done while a message travels.

template <class Side, class AnyMeter>
void ping(Side& side, Iterations iterations, AnyMeter& meter) {
  for (std::uint64_t iteration = iterations.first; iteration < iterations.end; ++iteration) {
    Future<void> sent = side.send(iteration);
    if (iteration != iterations.first) meter.record(1);
    side.expect(iteration);
    sent.get();
    side.take(iteration);
  }
  if (iterations.first < iterations.end) meter.record(1);
}

template <class Side>
void pong(Side& side, Iterations iterations) {
  if (iterations.first < iterations.end) side.expect(iterations.first);
  for (std::uint64_t iteration = iterations.first; iteration < iterations.end; ++iteration) {
    side.take(iteration);
    Future<void> sent = side.send(iteration);
    if (iteration + 1 < iterations.end) side.expect(iteration + 1);
    sent.get();
  }
}

}  // namespace weft::apps::perf
