// Which RDMA ports of two described hosts become rails. inventory_rails_test.cpp has whole machines.
#include <gmock/gmock.h>

#include "described_ports.hpp"
#include "engine/support/text.hpp"
#include "scratch_sysfs.hpp"
#include "transports/verbs/rails.hpp"

namespace weft::detail::verbs {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

auto joins(std::size_t local, std::size_t remote) { return testing::FieldsAre(local, remote, testing::_, true); }

struct StraightRails {
  std::vector<PortPair> rails;  ///< The best first.
  std::size_t used;
  std::vector<std::string> remarks;
  std::string no_rail;
};

class RdmaRails : public testing::Test {
 protected:
  PortDescription port(const std::string& device, Fabric fabric, const std::string& gid) {
    PortDescription described = describe_port(active_port(device, fabric, gid), {}, config, sysfs.path());
    if (kind_of(described.address.gid) == GidKind::ipv4) described.address.subnet_bits = 96 + 23;
    return described;
  }
  PortDescription roce(const std::string& gid) { return port("rxe", Fabric::roce_v2, gid); }

  /// Gives both hosts cards on one InfiniBand subnet.
  void add_cards(int count) {
    for (int card = 0; card < count; ++card) {
      mine.push_back(port(concat("mlx5_", card), Fabric::infiniband, concat("fe80::1:", card)));
      theirs.push_back(port(concat("mlx5_", card), Fabric::infiniband, concat("fe80::2:", card)));
    }
  }

  StraightRails plan(bool is_same_host = false) {
    std::ranges::transform(theirs, offer.ports.begin(), &PortDescription::address);
    offer.count = static_cast<std::uint16_t>(theirs.size());
    const RailMap map{offer_of(mine, config, {}), offer, true, is_same_host};
    const RailRanking ranking = map.rank({}, {});
    StraightRails found{{}, ranking.used, map.remarks(), map.no_rail()};
    for (const std::uint16_t rail : ranking.order) {
      if (map.rails()[rail].is_straight) found.rails.push_back(map.rails()[rail]);
    }
    return found;
  }

  test::ScratchSysfs sysfs;
  Config config;
  std::vector<PortDescription> mine;
  std::vector<PortDescription> theirs;
  PortOffer offer;
};

TEST_F(RdmaRails, LikeIsPairedWithLikeAndTwoAreUsed) {
  add_cards(4);
  EXPECT_THAT(plan(),
              testing::FieldsAre(ElementsAre(joins(0, 0), joins(1, 1), joins(2, 2), joins(3, 3)), 2, IsEmpty(), ""));
}

TEST_F(RdmaRails, AMissingPortDoesNotShiftTheOthers) {
  add_cards(3);
  theirs.erase(theirs.begin());
  EXPECT_THAT(plan().rails, ElementsAre(joins(1, 0), joins(2, 1)));
}

TEST_F(RdmaRails, PositionsCountWhereTheHostsNameTheirCardsDifferently) {
  add_cards(3);
  for (PortDescription& each : theirs) each.address.name = {"ibp" + each.address.name.text()};
  EXPECT_THAT(plan().rails, ElementsAre(joins(0, 0), joins(1, 1), joins(2, 2)));
}

TEST_F(RdmaRails, ARailIsAsFastAsItsSlowerEnd) {
  add_cards(2);
  mine[0].address.link_gbps = mine[1].address.link_gbps = 400;
  theirs[0].address.link_gbps = 100;
  theirs[1].address.link_gbps = 400;
  EXPECT_THAT(plan().rails, ElementsAre(joins(1, 1), joins(0, 0)));
}

TEST_F(RdmaRails, AnExplicitSettingWinsAndOfTwoTheLower) {
  add_cards(5);
  offer.max_rails = 4;
  EXPECT_EQ(plan().used, 4U);
  config.max_rails = 3;
  EXPECT_EQ(plan().used, 3U);
  offer.max_rails = 1;
  EXPECT_EQ(plan().used, 1U);
  offer.max_rails = 0;
  config.max_rails = 64;
  EXPECT_EQ(plan().used, 5U);
}

TEST_F(RdmaRails, AtOneSpeedTheSameSubnetComesBeforeARouteAndARouteBeforeLinkLocal) {
  mine = {roce("fe80::1"), roce("10.0.0.1"), roce("10.0.2.1")};
  theirs = {roce("fe80::2"), roce("10.0.3.2"), roce("10.0.4.2")};
  EXPECT_THAT(plan().rails, ElementsAre(joins(2, 1), joins(1, 2), joins(0, 0)));
}

TEST_F(RdmaRails, PortsThatCannotTalkAreNoRail) {
  const std::vector<std::pair<PortDescription, PortDescription>> strangers{
      {roce("192.0.2.1"), port("ib", Fabric::infiniband, "fe80::2")},
      {roce("192.0.2.1"), port("old", Fabric::roce_v1, "192.0.2.2")},
      {roce("192.0.2.1"), roce("2001:db8::2")},
      {roce("2001:db8::1"), roce("fe80::2")},
      {port("old", Fabric::roce_v1, "192.0.2.1"), port("old", Fabric::roce_v1, "198.51.100.2")},
      {port("ib", Fabric::infiniband, "fe80::1"), port("ib", Fabric::infiniband, "fe80:0:0:1::2")}};
  for (const auto& [local, remote] : strangers) {
    mine = {local};
    theirs = {remote};
    EXPECT_THAT(plan(),
                testing::FieldsAre(IsEmpty(), 0, IsEmpty(),
                                   AllOf(HasSubstr("another fabric"), HasSubstr(address_text(local.address)),
                                         HasSubstr(address_text(remote.address)), HasSubstr("WEFT_GID_INDEX"))));
  }
  EXPECT_THAT(plan().no_rail, HasSubstr("it has ib:1 (InfiniBand, fe80:0:0:1::2/64)"));
}

TEST_F(RdmaRails, OnOneHostAPortPairsWithItself) {
  mine = {roce("192.0.2.1"), roce("192.0.2.2")};
  theirs = {mine[1], mine[0]};
  EXPECT_THAT(plan(true).rails, ElementsAre(joins(0, 1), joins(1, 0)));
}

TEST_F(RdmaRails, BetweenHostsAGidThatBothHaveIsSkipped) {
  mine = {roce("172.17.0.1"), roce("192.0.2.1")};
  theirs = {roce("172.17.0.1"), roce("192.0.2.2")};
  EXPECT_THAT(plan().rails, ElementsAre(joins(1, 1)));
  EXPECT_THAT(plan().remarks, ElementsAre(AllOf(HasSubstr("172.17.0.1/23"), HasSubstr("this host has that GID too"))));
  theirs.pop_back();
  EXPECT_THAT(plan().no_rail, HasSubstr("this host has that GID too"));
}

TEST_F(RdmaRails, ASideWithoutPortsIsNamed) {
  mine = {roce("192.0.2.1")};
  EXPECT_THAT(plan().no_rail, HasSubstr("the peer has no usable RDMA port"));
  std::swap(mine, theirs);
  EXPECT_THAT(plan().no_rail, HasSubstr("this side has no usable RDMA port"));
}

TEST_F(RdmaRails, ADamagedPortInTheOfferIsSkipped) {
  add_cards(7);
  theirs[0].address.fabric = static_cast<Fabric>(3);
  theirs[0].address.name.characters.fill('\x1b');
  theirs[1].address.mtu = 0;
  theirs[2].address.mtu = 6;
  theirs[3].address.gid = {};
  theirs[4].address.subnet_bits = 129;
  theirs[5].address.lid = 0;
  EXPECT_THAT(plan().rails, ElementsAre(joins(6, 6)));
  EXPECT_THAT(plan().remarks, AllOf(testing::SizeIs(6), testing::Each(HasSubstr("not valid"))));
  EXPECT_THAT(plan().remarks.at(0), HasSubstr(" " + std::string(32, '?') + ":"));
}

TEST_F(RdmaRails, TheNumbersInTheOfferAreClamped) {
  add_cards(PortOffer::max_ports);
  offer.paths = offer.max_rails = UINT16_MAX;
  EXPECT_EQ(plan().used, PortOffer::max_ports);
  offer.count = UINT16_MAX;
  const RailMap clamped{offer_of(mine, config, {}), offer, true, false};
  EXPECT_EQ(clamped.rails().size(), PortOffer::max_ports * PortOffer::max_ports);
  EXPECT_THAT(clamped.remarks(), IsEmpty());
}

}  // namespace
}  // namespace weft::detail::verbs
