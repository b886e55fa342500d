// Gives a ring's memory back once it has been quiet for a second, so that an idle connection is small however much it
// has carried.
#pragma once

#include "engine/runtime/event_loop.hpp"
#include "transports/shm/ring.hpp"

namespace weft::detail::shm {

class RingTrimmer : Immovable {
 public:
  RingTrimmer(EventLoop& loop, RingWriter& writer) noexcept : loop_(loop), writer_(writer) {}

  /// Call it whenever the lane goes idle.
  void watch() {
    if (timer_.is_set() || writer_.position() - trimmed_at_ < worth_trimming) return;
    watched_from_ = writer_.position();
    loop_.set(timer_, std::chrono::seconds{1});
  }

 private:
  static constexpr std::uint64_t worth_trimming = 4 * kib;
  /// A ring that carries this little still counts as quiet, or heartbeats would keep all its pages in memory.
  static constexpr std::uint64_t most_when_quiet = 16 * kib;

  void trim_if_quiet() {
    const std::uint64_t written = writer_.position() - watched_from_;
    if (written <= most_when_quiet && writer_.discard_pages()) trimmed_at_ = writer_.position();
    if (written != 0) watch();
  }

  EventLoop& loop_;
  RingWriter& writer_;
  std::uint64_t trimmed_at_ = 0;
  std::uint64_t watched_from_ = 0;
  Timer timer_{Callback::to<&RingTrimmer::trim_if_quiet>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail::shm
