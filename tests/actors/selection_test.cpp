// RouteSelector as a pure function of what lanes say of themselves, including lanes unlike those that exist.
#include "actors/selection/route_selector.hpp"

#include <gtest/gtest.h>

namespace weft::detail {
namespace {

constexpr MemoryKind heap = MemoryKind::heap;

Capabilities lane_with(double write_ns_per_byte, double read_ns_per_byte) {
  Capabilities lane;
  lane.latency_ns = 1000;
  lane.frame_route = "frames";
  lane.frame_cost = {100, 1, 10};
  lane.max_eager = 1U << 20U;
  lane.has_direct_send = true;
  lane.routes = {{"write", Direction::write, 0, host_memory, host_memory, {3000, write_ns_per_byte, 500}},
                 {"read", Direction::read, 0, host_memory, host_memory, {3000, read_ns_per_byte, 500}}};
  return lane;
}

RouteSelector select(const Capabilities& lane) {
  const std::array lanes{&lane};
  return {lanes, Config{}};
}

TEST(CostLines, ChangeOverAtTheFirstSizePastTheirCrossing) {
  const std::array<Cost, 4> lines{{{0, 2, 0}, {100, 1, 0}, {5000, 1.5, 0}, {1100, 0.5, 0}}};
  const std::vector<SizeRange> ranges = lowest_lines(lines);
  ASSERT_EQ(ranges.size(), 3U);
  EXPECT_EQ(ranges[1].from, 101U);
  EXPECT_EQ(ranges[2].from, 2001U);
  EXPECT_EQ(ranges[2].line, 3U);
}

TEST(RouteSelector, SharesItsTablesOnlyWithOneForTheSameCosts) {
  const auto route_of = [](const RouteSelector& selector) {
    return &selector.choose(Direction::read, heap, heap, 1, 1);
  };
  const RouteSelector first = select(lane_with(0.1, 0.1));
  const RouteSelector same = select(lane_with(0.1, 0.1));
  const RouteSelector other = select(lane_with(0.2, 0.1));
  EXPECT_EQ(route_of(first), route_of(same));
  EXPECT_NE(route_of(first), route_of(other));
}

TEST(RouteSelector, TheEagerLimitFollowsTheLanesCosts) {
  Capabilities lane = lane_with(0.1, 0.1);
  const std::uint64_t before = select(lane).eager_below(heap);
  lane.frame_cost.ns_per_byte = 0.55;  // Half the gain for each byte, so twice the size to pay for the handshake.
  EXPECT_NEAR(static_cast<double>(select(lane).eager_below(heap)), 2.0 * static_cast<double>(before), 2);
  lane.max_eager = 100;
  EXPECT_EQ(select(lane).eager_below(heap), 101U);
}

TEST(RouteSelector, ColdCopiesLowerTheEagerLimitExceptOnALongLink) {
  Capabilities lane = lane_with(0.1, 0.1);
  const std::uint64_t before = select(lane).eager_below(heap);
  lane.cold_ns_per_byte = 0.5;
  EXPECT_LT(select(lane).eager_below(heap), before);
  lane.round_trip_ns = 50'000'000;
  EXPECT_EQ(select(lane).eager_below(heap), lane.max_eager + 1);
}

TEST(RouteSelector, DirectSendIsUsedOnlyWhereTheLaneHasItAndItCostsLeast) {
  constexpr std::uint64_t size = 1U << 20U;
  Capabilities lane = lane_with(0.1, 0.2);
  EXPECT_EQ(select(lane).choose_rendezvous(heap, heap, size, true), Protocol::direct);
  EXPECT_EQ(select(lane_with(0.2, 0.1)).choose_rendezvous(heap, heap, size, true), Protocol::fetch);
  lane.has_direct_send = false;
  EXPECT_EQ(select(lane).choose_rendezvous(heap, heap, size, true), Protocol::fetch);
  lane.routes.clear();
  EXPECT_EQ(select(lane).choose_rendezvous(heap, heap, size, true), Protocol::fragments);
}

TEST(RouteSelector, ALargeMessageIsFetchedOverASlowRouteThatItMayLeaveForFrames) {
  Capabilities lane = lane_with(2, 2);
  EXPECT_EQ(select(lane).choose_rendezvous(heap, heap, 64 * kib, true), Protocol::fragments);
  lane.routes.back().most_under_way = mib;
  EXPECT_EQ(select(lane).choose_rendezvous(heap, heap, 64 * kib, true), Protocol::fetch);
  EXPECT_EQ(select(lane).choose_rendezvous(heap, heap, 64 * kib, false), Protocol::fragments);
}

TEST(RouteSelector, TheSameBytesArePackedOnlyAsTinyElements) {
  const RouteSelector selection = select(lane_with(0.1, 0.1));
  EXPECT_FALSE(selection.choose(Direction::write, heap, heap, 1U << 20U, 16).is_packed);
  EXPECT_TRUE(selection.choose(Direction::write, heap, heap, 1U << 20U, 16'384).is_packed);
}

TEST(RouteSelector, ALaneWithoutFramesServesTheMemoryThatItNames) {
  const Capabilities messages = lane_with(0.1, 0.1);
  Capabilities device;
  device.routes = {{"device", Direction::write, 0, {MemoryKind::cuda}, {MemoryKind::cuda}, {5000, 0.001, 1}}};
  const std::array<const Capabilities*, 2> lanes{&messages, &device};
  const RouteSelector selection{lanes, Config{}};
  EXPECT_EQ(selection.choose(Direction::write, MemoryKind::cuda, MemoryKind::cuda, 1U << 20U, 1).lane, 1U);
  EXPECT_EQ(selection.choose(Direction::write, heap, heap, 1U << 20U, 1).lane, 0U);
}

}  // namespace
}  // namespace weft::detail
