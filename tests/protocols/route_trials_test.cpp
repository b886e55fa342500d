// The trials of frames against a route, on made-up links with a made-up clock.
#include "actors/selection/route_trials.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <functional>
#include <random>

namespace weft::detail {
namespace {

/// A link that serves one transfer after the other, and a program that keeps so many of them in flight.
class Trials : public testing::Test {
 protected:
  struct Job {
    std::uint64_t bytes = 64 * kib;
    Protocol protocol = Protocol::read;
  };
  struct Tally {
    double packed_share = 0;
    double loss = 0;  ///< The time beyond that of the faster way, as a share of it.
  };

  /// The constants always say frames.
  Tally run(int count, std::size_t window = 1) {
    double packed = 0, spent_ns = 0, best_ns = 0;
    std::deque<std::pair<RouteTrials::Ticket, std::uint64_t>> flying;
    for (int started = 0; started < count || !flying.empty();) {
      for (; started < count && flying.size() < window; ++started) {
        const Job job = job_of(started);
        flying.emplace_back(trials.begin(job.protocol, MemoryKind::heap, MemoryKind::heap, job.bytes, 1, true),
                            job.bytes);
      }
      const std::size_t done = std::min(burst, flying.size());
      for (std::size_t index = 0; index < done; ++index) {
        const auto& [ticket, bytes] = flying[index];
        const double ns = static_cast<double>(bytes) * (ticket.is_packed ? packed_cost : routed_cost);
        packed += ticket.is_packed ? 1 : 0;
        spent_ns += ns;
        best_ns += static_cast<double>(bytes) * std::min(packed_cost, routed_cost);
        now() += static_cast<std::uint64_t>(ns) + stall_ns();
      }
      for (std::size_t index = 0; index < done; ++index, flying.pop_front())
        trials.end(flying.front().first, flying.front().second, true);
      if (flying.empty()) now() += pause_ns();
    }
    return {packed / count, spent_ns / best_ns - 1};
  }

  static std::uint64_t& now() {
    static std::uint64_t ns = 0;
    return ns;
  }

  RouteTrials trials{[] { return now(); }};
  double packed_cost = 0.1, routed_cost = 0.05;  // For each byte, in nanoseconds.
  std::size_t burst = 1;                         // So many complete at once.
  std::function<Job(int)> job_of = [](int /*number*/) { return Job{}; };
  std::function<std::uint64_t()> stall_ns = [] { return 0; };
  std::function<std::uint64_t()> pause_ns = [] { return 0; };
  std::mt19937 random{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
};

TEST_F(Trials, AShortConnectionGoesByTheConstants) {
  EXPECT_EQ(run(900).packed_share, 1);
  EXPECT_TRUE(trials.verdicts().empty());
}

TEST_F(Trials, FindTheFasterWayAndTellBothSpeeds) {
  run(1500);
  ASSERT_EQ(trials.verdicts().size(), 1U);
  EXPECT_FALSE(trials.verdicts()[0].is_packed);
  EXPECT_NEAR(trials.verdicts()[0].packed_gb_per_s, 10, 0.1);
  EXPECT_NEAR(trials.verdicts()[0].routed_gb_per_s, 20, 0.1);
}

TEST_F(Trials, CostUnderOnePercentHoweverSlowTheOtherWayIs) {
  for (const std::size_t window : {1U, 32U}) {
    for (const double times : {1.05, 1.2, 2.0, 4.0}) {
      trials.forget_verdicts();
      routed_cost = times * packed_cost;
      EXPECT_LT(run(100'000, window).loss, 0.01) << times << " times as slow, with " << window << " in flight";
    }
  }
}

TEST_F(Trials, FollowAWorkloadThatChanges) {
  for (const double cost : {0.07, 0.14, 0.07}) {
    routed_cost = cost;
    run(20'000);
    EXPECT_LT(run(20'000).loss, 0.01) << cost;
  }
}

TEST_F(Trials, KeepToAWayThatIsAlmostAsFast) {
  routed_cost = 0.99 * packed_cost;
  EXPECT_GT(run(20'000).packed_share, 0.85);  // The rest are trials.
}

TEST_F(Trials, JudgeLoneTransfersAndStreamsApart) {
  run(2000);
  routed_cost = 0.2;
  EXPECT_GT(run(20'000, 8).packed_share, 0.99);
  EXPECT_LT(run(100).packed_share, 0.2);
}

TEST_F(Trials, AreNotMisledByCompletionsInBursts) {
  burst = 24;
  routed_cost = 0.9 * packed_cost;
  run(5000, 24);
  ASSERT_EQ(trials.verdicts().size(), 1U);
  EXPECT_NEAR(trials.verdicts()[0].routed_gb_per_s / trials.verdicts()[0].packed_gb_per_s, 1 / 0.9, 0.02);
}

TEST_F(Trials, AreNotMisledByStallsOrByTheProgramsPauses) {
  routed_cost = 1.3 * packed_cost;
  stall_ns = [&] { return random() % 500 == 0 ? 4'000'000 : 0; };
  pause_ns = [&] { return random() % 10'000'000; };
  EXPECT_LT(run(200'000).loss, 0.02);
}

TEST_F(Trials, ReachBothOfTwoClassesThatAlternate) {
  job_of = [](int number) { return Job{256 * kib, number % 2 == 0 ? Protocol::put : Protocol::read}; };
  run(2000);
  EXPECT_LT(run(2000).packed_share, 0.05);
}

TEST_F(Trials, LeaveAClassAloneThatCarriesLittleOfTheTraffic) {
  job_of = [](int number) { return Job{number % 5 == 0 ? 256 * kib : 8 * kib}; };
  run(50'000, 10);
  ASSERT_EQ(trials.verdicts().size(), 1U);
  EXPECT_EQ(trials.verdicts()[0].of.size_bits, 18);
}

TEST_F(Trials, SendNoFloodTheOtherWay) {
  routed_cost = 4 * packed_cost;
  for (int before = 0; before < 10'000 && run(1, 1).packed_share + run(8, 8).packed_share == 2; ++before) {
  }
  EXPECT_GT(run(5000, 5000).packed_share, 0.99);
}

}  // namespace
}  // namespace weft::detail
