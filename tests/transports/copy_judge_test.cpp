// The choice between plain and spliced sends, on made-up machines.
#include "transports/tcp/copy_judge.hpp"

#include <gtest/gtest.h>

namespace weft::detail::tcp {
namespace {

class JudgedSocket {
 public:
  /// The share of 2,000 sends of 1 MiB that take the ring, at these ticks for each byte.
  double share_by_ring(double plain_cost, double ring_cost, int slow_plain_every = 0) {
    constexpr int sends = 2000;
    int by_ring = 0;
    for (int send = 1; send <= sends; ++send) {
      const bool takes_ring = judge_.wants_ring(now_);
      const double plain = slow_plain_every != 0 && send % slow_plain_every == 0 ? 50 * plain_cost : plain_cost;
      const auto ended = now_ + static_cast<std::uint64_t>((takes_ring ? ring_cost : plain) * mib);
      judge_.on_sent(takes_ring, mib, std::exchange(now_, ended), ended);
      by_ring += takes_ring ? 1 : 0;
    }
    return static_cast<double>(by_ring) / sends;
  }

 private:
  CopyJudge judge_;
  std::uint64_t now_ = 1;
};

TEST(CopyJudge, FollowsTheFasterWayAsTheMachineChanges) {
  JudgedSocket socket;
  EXPECT_GT(socket.share_by_ring(2, 0.5), 0.98);
  EXPECT_LT(socket.share_by_ring(0.4, 0.5), 0.3);
  EXPECT_EQ(socket.share_by_ring(0.4, 0.5), 0);
  EXPECT_GT(socket.share_by_ring(2, 0.5), 0.98);
}

TEST(CopyJudge, IsNotMisledByALoneSlowSendOrByAMachineThatSlowsBothWays) {
  JudgedSocket socket;
  EXPECT_LT(socket.share_by_ring(0.4, 0.6, 2), 0.01);
  EXPECT_LT(socket.share_by_ring(1.6, 2.4), 0.1);
}

}  // namespace
}  // namespace weft::detail::tcp
