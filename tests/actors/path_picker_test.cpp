// The path picker on simulated paths, where time is exact.
#include "actors/transfer/path_picker.hpp"

#include <gtest/gtest.h>

#include <map>
#include <numeric>

namespace weft::detail {
namespace {

constexpr std::uint64_t min_chunk = 128U << 10U;

class SimulatedPaths {
 public:
  /// In bytes a nanosecond.
  explicit SimulatedPaths(std::vector<double> rates)
      : rates_(std::move(rates)), lane_(lane_of(rates_.size())), free_at_(rates_.size()) {}

  /// Returns the share of the paths' summed rate that one transfer reached.
  double run(std::uint64_t total) {
    const PathPicker::TimePoint begun = now_;
    std::multimap<PathPicker::TimePoint, std::pair<PathPicker::Pick, PathPicker::TimePoint>> in_flight;
    for (std::uint64_t left = total; left != 0 || !in_flight.empty();) {
      const auto pick = left != 0 ? picker_.pick({total, left, left, 0, 64, true}) : std::nullopt;
      if (pick) {
        const std::chrono::nanoseconds takes{
            static_cast<std::int64_t>(static_cast<double>(pick->bytes) / rates_[pick->path])};
        free_at_[pick->path] = std::max(free_at_[pick->path], now_) + takes;
        in_flight.emplace(free_at_[pick->path] + round_trip, std::pair{*pick, now_});
        picker_.on_start(pick->path, pick->bytes);
        smallest_chunk = std::min(smallest_chunk, pick->bytes);
        left -= pick->bytes;
        continue;
      }
      if (in_flight.empty()) return 0;  // It would wait for ever.
      const auto done = in_flight.extract(in_flight.begin());
      now_ = done.key();
      const auto& [chunk, started] = done.mapped();
      picker_.on_end(chunk.path, chunk.path, chunk.bytes, started, now_);
    }
    const auto taken_ns = static_cast<double>(std::chrono::nanoseconds{now_ - begun}.count());
    return static_cast<double>(total) / taken_ns / std::accumulate(rates_.begin(), rates_.end(), 0.0);
  }

  void set_rate(std::size_t path, double rate) { rates_[path] = rate; }

  std::chrono::nanoseconds round_trip{};
  std::uint64_t smallest_chunk = UINT64_MAX;

 private:
  static Capabilities lane_of(std::size_t paths) {
    Capabilities lane;
    lane.max_chunk = 8 * min_chunk;
    lane.path_depth = 64;
    lane.path_window = 4 * lane.max_chunk;
    lane.long_path_depth = 1024;
    lane.long_path_window = 256 * lane.max_chunk;
    lane.paths.resize(paths, {"", "", 0, min_chunk, true});
    return lane;
  }

  std::vector<double> rates_;
  Capabilities lane_;
  PathPicker picker_{lane_};
  PathPicker::TimePoint now_;
  std::vector<PathPicker::TimePoint> free_at_;
};

TEST(PathPicker, ReachesTheSumOfEqualAndUnequalPathsOnTheFirstTransfer) {
  for (const std::vector<double>& rates :
       {std::vector{1.0, 1.0}, {1.0, 0.25}, {0.002, 0.008}, {10.0, 10.0, 1.0, 0.1}}) {
    EXPECT_GT(SimulatedPaths{rates}.run(128U << 20U), 0.9) << "with a last path of " << rates.back() << " GB/s";
  }
}

TEST(PathPicker, FillsEqualAndUnequalPathsWithALongRoundTrip) {
  for (const std::vector<double>& rates : {std::vector{0.6, 0.6}, {2.0, 0.2}, {1.25}}) {
    SimulatedPaths paths{rates};
    paths.round_trip = std::chrono::milliseconds{50};
    paths.run(1U << 30U);
    EXPECT_GT(paths.run(std::uint64_t{4} << 30U), 0.9) << "with a last path of " << rates.back() << " GB/s";
  }
}

TEST(PathPicker, DealsEveryByteOnceAndGivesTheFirstPathLessByItsHandicap) {
  Capabilities lane;
  lane.max_chunk = 4 * min_chunk;
  lane.path_depth = 8;
  lane.path_window = 4 * lane.max_chunk;
  lane.paths.resize(2, {"", "", 0, min_chunk, true});
  for (const std::uint64_t total :
       {3 * min_chunk, 3 * min_chunk + 1, 7 * min_chunk, 8 * min_chunk + 63, 77 * min_chunk + 5}) {
    for (const std::uint64_t head_start : {std::uint64_t{0}, min_chunk / 4}) {
      PathPicker picker{lane};
      std::array<std::uint64_t, 2> dealt{};
      for (std::uint64_t left = total; left != 0;) {
        const PathPicker::Pick pick =
            picker.pick({total, left, left, 0, 2, true, true, head_start}).value_or(PathPicker::Pick{});
        ASSERT_GE(pick.bytes, min_chunk);
        ASSERT_LE(pick.bytes, std::min(left, lane.max_chunk));
        dealt.at(pick.path) += pick.bytes;
        left -= pick.bytes;
      }
      EXPECT_NEAR(static_cast<double>(dealt[0] + head_start), static_cast<double>(dealt[1]), 2048) << total;
    }
  }
}

TEST(PathPicker, LeavesAPathOutWhenTheOthersWouldBeDoneBeforeIt) {
  SimulatedPaths paths{{1.0, 0.001}};
  paths.run(4U << 20U);
  for (int again = 0; again < 100; ++again) ASSERT_GT(paths.run(1U << 20U), 0.9) << "transfer " << again;
}

TEST(PathPicker, TakesAPathBackThatWasSlowOnce) {
  SimulatedPaths paths{{1.0, 0.01}};
  paths.run(4U << 20U);
  paths.set_rate(1, 1.0);
  for (int again = 0; again < 1000; ++again) paths.run(1U << 20U);
  EXPECT_GT(paths.run(1U << 20U), 0.9);
}

TEST(PathPicker, CutsNoChunkBelowTheMinimum) {
  SimulatedPaths paths{{1.0, 0.5, 0.7}};
  for (std::uint64_t total = min_chunk; total < 40 * min_chunk; total += 37'001) ASSERT_GT(paths.run(total), 0);
  EXPECT_GE(paths.smallest_chunk, min_chunk);
}

}  // namespace
}  // namespace weft::detail
