// The cards for each pair of buffers, on an AWS p5.
#include <gmock/gmock.h>

#include "engine/support/text.hpp"
#include "transports/fabric/card_plan.hpp"

namespace weft::detail::fabric {
namespace {

using ::testing::ElementsAre;

/// Eight switches on two nodes, each with a GPU and four cards.
class TwoP5s : public ::testing::Test {
 protected:
  TwoP5s() {
    plan.mine.count = 32;
    for (unsigned card = 0; card < 32; ++card) plan.mine.sites.at(card) = under_switch(card / 4, card % 4);
    plan.theirs = plan.mine;
    plan.is_connecting_side = true;
  }
  static Site under_switch(unsigned number, unsigned slot) {
    const std::string bus = concat("0000:", number + 1);
    return site_of({static_cast<int>(number / 4), concat("pci", bus, "0/", bus, "0:00.0/", bus, "1:00.0/", bus, "2:0",
                                                         slot, ".0/", bus, slot + 3, ":00.0")},
                   "/nowhere");
  }
  static Site gpu(unsigned number) {
    Site site = under_switch(number, 4);
    site.gpu = static_cast<std::uint8_t>(number + 1);
    return site;
  }

  CardPlan plan;
};

TEST_F(TwoP5s, EachGpuTakesTheCardsOfItsSwitchAndHostMemoryThoseOfItsNode) {
  EXPECT_THAT(plan.choose(gpu(2), gpu(5)),
              ElementsAre(RailEnds{8, 20}, RailEnds{9, 21}, RailEnds{10, 22}, RailEnds{11, 23}));
  EXPECT_THAT(plan.choose({.node = 2}, {.node = 1}), ElementsAre(RailEnds{16, 0}, RailEnds{17, 1}));
  plan.mine.turn = 3;
  plan.theirs.max_rails = 1;
  EXPECT_THAT(plan.choose({.node = 2}, gpu(7)), ElementsAre(RailEnds{22, 28}));
  EXPECT_FALSE(plan.are_alike(gpu(0), gpu(1)));
  EXPECT_TRUE(plan.are_alike({.node = 1}, {.node = 1, .socket = 1}));
}

TEST_F(TwoP5s, AGpuKeepsToItsOwnCardsWhileAnyIsLeft) {
  const std::vector<RailEnds> own = plan.choose(gpu(0), gpu(4)), elsewhere{{31, 31}};
  EXPECT_THAT(plan.choose(gpu(0), gpu(4), std::span{own}.first(1)), ElementsAre(own[1], own[2], own[3]));
  EXPECT_THAT(plan.choose(gpu(0), gpu(4), own, elsewhere),
              ElementsAre(RailEnds{4, 20}, RailEnds{5, 21}, RailEnds{6, 22}, RailEnds{7, 23}));
}

TEST_F(TwoP5s, ACardThatHasNoSpareIsTriedWithAnotherOfThePeers) {
  plan.mine.count = 1;
  const std::vector<RailEnds> failed = plan.choose(gpu(0), gpu(1));
  EXPECT_THAT(failed, ElementsAre(RailEnds{0, 4}));
  EXPECT_THAT(plan.choose(gpu(0), gpu(1), failed), ElementsAre(RailEnds{0, 5}));
}

}  // namespace
}  // namespace weft::detail::fabric
