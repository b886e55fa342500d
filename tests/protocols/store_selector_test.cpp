// The choice between plain and streaming stores into a ring, on made-up machines.
#include "actors/wire/store_selector.hpp"

#include <gtest/gtest.h>

#include <utility>

namespace weft::detail {
namespace {

class ModelRing {
 public:
  /// The share of 40,960 frames that are streamed, at these costs. After a change of way, a ringful is slow.
  double share_streamed(float plain_cost, float streaming_cost, int interrupted_every = 0) {
    constexpr int frames = 40'960;
    int streamed = 0;
    for (int frame = 1; frame <= frames; ++frame) {
      const bool is_streamed = selector_.wants_streaming();
      since_change_ = std::exchange(was_streamed_, is_streamed) == is_streamed ? since_change_ + 1 : 0;
      float cost = is_streamed ? streaming_cost : plain_cost;
      if (since_change_ < 16) cost *= 4;
      if (!is_streamed && interrupted_every != 0 && frame % interrupted_every == 0) cost *= 1000;
      selector_.on_written(selector_.wants_cost() ? cost : 0);
      streamed += is_streamed ? 1 : 0;
    }
    return static_cast<double>(streamed) / frames;
  }

 private:
  StoreSelector selector_;
  bool was_streamed_ = false;
  int since_change_ = 0;
};

TEST(StoreSelector, FollowsTheFasterWayAsTheMachineChanges) {
  ModelRing ring;
  EXPECT_LT(ring.share_streamed(1, 1.5F), 0.01);
  EXPECT_GT(ring.share_streamed(3, 1.5F), 0.99);
  EXPECT_LT(ring.share_streamed(1, 1.5F), 0.01);
}

TEST(StoreSelector, KeepsToPlainStoresUnlessStreamingIsClearlyFaster) {
  ModelRing ring;
  EXPECT_LT(ring.share_streamed(1.1F, 1), 0.01);
  EXPECT_GT(ring.share_streamed(1.5F, 1), 0.99);
  EXPECT_LT(ring.share_streamed(1.1F, 1), 0.01);
}

TEST(StoreSelector, IsNotMisledByInterruptions) { EXPECT_LT(ModelRing{}.share_streamed(1, 1.5F, 5), 0.01); }

}  // namespace
}  // namespace weft::detail
