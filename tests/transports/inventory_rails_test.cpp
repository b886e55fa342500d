// Which cards a transfer takes between real machines, on fabrics that have some routes and lack others.
#include <gmock/gmock.h>

#include <functional>

#include "inventories.hpp"

namespace weft::detail::verbs {
namespace {

using testing::ElementsAre;

/// Two hosts, and a lane between them that dials what the ranking asks for until it asks for nothing new.
class TwoInventories {
 public:
  TwoInventories(const Inventory& connecting, const Inventory& listening)
      : mine(connecting.offer()), theirs(listening.offer()), map(mine, theirs, true, false) {}

  /// Such as "mlx5_0>mlx5_3".
  [[nodiscard]] std::string name_of(std::size_t rail) const {
    return device_of(mine.ports[map.rails()[rail].local]) + '>' + device_of(theirs.ports[map.rails()[rail].remote]);
  }

  std::vector<std::string> settle(Site here, Site there) {
    for (;;) {
      const RailRanking ranking = map.rank(here, there, states);
      std::vector<std::string> used;
      bool is_settled = true;
      for (const std::uint16_t rail : std::span{ranking.order}.first(ranking.used)) {
        used.push_back(name_of(rail));
        if (states[rail] != RailState::untried) continue;
        is_settled = false;
        const PortPair& pair = map.rails()[rail];
        const bool is_up = has_route(device_of(mine.ports[pair.local]), device_of(theirs.ports[pair.remote]));
        states[rail] = is_up ? RailState::up : RailState::unanswered;
      }
      if (is_settled) return used;
    }
  }

  void lose(const std::string& name) {
    for (std::size_t rail = 0; rail < states.size(); ++rail) {
      if (name_of(rail) == name) states[rail] = RailState::down;
    }
  }

  PortOffer mine;
  PortOffer theirs;
  RailMap map;
  std::vector<RailState> states = std::vector<RailState>(map.rails().size());
  std::function<bool(std::string, std::string)> has_route = [](const auto&, const auto&) { return true; };

 private:
  static std::string device_of(const PortAddress& port) {
    return port.name.text().substr(0, port.name.text().find(':'));
  }
};

std::string dgx_rail(std::size_t from, std::size_t to) { return DgxH100::card_of(from) + '>' + DgxH100::card_of(to); }

class DgxPair : public testing::TestWithParam<Fabric> {
 protected:
  DgxH100 one{1, GetParam()};
  DgxH100 other{2, GetParam()};
  std::vector<ListedGpu> gpus = list_gpus_in(one.sysfs.path());
};

TEST_P(DgxPair, WithASpineEachGpuUsesItsOwnCardAndNoOther) {
  TwoInventories hosts{one, other};
  for (std::size_t from = 0; from < 8; ++from) {
    for (std::size_t to = 0; to < 8; ++to)
      EXPECT_THAT(hosts.settle(gpus[from].site, gpus[to].site), ElementsAre(dgx_rail(from, to)));
  }
  EXPECT_THAT(hosts.settle(one.gpu(5), other.node(1)), ElementsAre(dgx_rail(5, 5)));
  EXPECT_THAT(hosts.settle(one.node(0), other.node(0)), ElementsAre(dgx_rail(0, 0), dgx_rail(1, 1)));
  EXPECT_THAT(hosts.settle(one.node(1), other.node(1)), ElementsAre(dgx_rail(4, 4), dgx_rail(5, 5)));
}

TEST_P(DgxPair, OnARailOnlyFabricLikeNumberedCardsStandInAndStayAfterOneFutileDial) {
  TwoInventories hosts{one, other};
  hosts.has_route = std::equal_to<>{};
  for (std::size_t from = 0; from < 8; ++from) {
    for (std::size_t to = 0; to < 8; ++to) {
      std::ranges::fill(hosts.states, RailState::untried);
      const RailRanking first = hosts.map.rank(gpus[from].site, gpus[to].site);
      EXPECT_EQ(hosts.name_of(first.stand_in.value_or(first.order.at(0))), dgx_rail(from, from));
      EXPECT_THAT(hosts.settle(gpus[from].site, gpus[to].site), ElementsAre(dgx_rail(from, from)));
      EXPECT_EQ(std::ranges::count(hosts.states, RailState::unanswered), from == to ? 0 : 1);
    }
  }
}

TEST_P(DgxPair, BothSidesNumberAndRankTheRailsAlike) {
  other.facts.erase(other.facts.begin() + 3);
  const TwoInventories hosts{one, other};
  const RailMap mirror{hosts.theirs, hosts.mine, false, false};
  ASSERT_EQ(mirror.rails().size(), hosts.map.rails().size());
  for (std::size_t rail = 0; rail < mirror.rails().size(); ++rail) {
    const PortPair& pair = hosts.map.rails()[rail];
    EXPECT_THAT(mirror.rails()[rail], testing::FieldsAre(pair.remote, pair.local, pair.reach, pair.is_straight));
  }
  for (const Site there : {other.gpu(1), other.gpu(6), other.node(1), Site{}})
    EXPECT_EQ(mirror.rank(there, gpus[2].site).order, hosts.map.rank(gpus[2].site, there).order);
}

TEST_P(DgxPair, ALostCardsSpareIsOnTheSameSocketUntilTheCardReturns) {
  TwoInventories hosts{one, other};
  hosts.lose(dgx_rail(6, 6));
  EXPECT_THAT(hosts.settle(gpus[6].site, gpus[6].site), ElementsAre(dgx_rail(4, 4)));
  std::ranges::replace(hosts.states, RailState::down, RailState::up);
  EXPECT_THAT(hosts.settle(gpus[6].site, gpus[6].site), ElementsAre(dgx_rail(6, 6)));
}

TEST_P(DgxPair, CardsArePairedByTheirSlotsWhenEachHostLacksAnotherAndTheNamesHaveShifted) {
  one.card(DgxH100::card_of(2)).state = PortState::down;
  other.card(DgxH100::card_of(5)).state = PortState::down;
  TwoInventories hosts{one, other};
  std::swap(hosts.theirs.ports[hosts.theirs.count - 1].name, hosts.theirs.ports[hosts.theirs.count - 2].name);
  hosts.map = {hosts.mine, hosts.theirs, true, false};
  for (const PortPair& pair : hosts.map.rails()) {
    const PortAddress &near = hosts.mine.ports[pair.local], &far = hosts.theirs.ports[pair.remote];
    if (near.link_gbps == 400 && far.link_gbps == 400) {
      EXPECT_EQ(pair.is_straight, near.site == far.site) << near.name.text() << far.name.text();
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Fabrics, DgxPair, testing::Values(Fabric::infiniband, Fabric::roce_v2),
                         [](const auto& each) { return each.param == Fabric::infiniband ? "infiniband" : "roce"; });

TEST(Gb300Pair, ACardLiesBesideTheGpuOfItsDataDirectFunctionAndByItsSocketForHostMemory) {
  const Gb300Tray one{1}, other{2};
  TwoInventories hosts{one, other};
  std::vector<std::string> used;
  for (std::size_t gpu = 0; gpu < 4; ++gpu)
    std::ranges::copy(hosts.settle(one.gpu(gpu), other.gpu(gpu)), std::back_inserter(used));
  EXPECT_THAT(used, ElementsAre("mlx5_1>mlx5_1", "mlx5_0>mlx5_0", "mlx5_3>mlx5_3", "mlx5_2>mlx5_2"));
  EXPECT_THAT(hosts.settle(one.node(1), other.node(1)), ElementsAre("mlx5_2>mlx5_2", "mlx5_3>mlx5_3"));
}

TEST(Gb300Pair, WithoutDataDirectASocketsGpusTakeOneOfItsCardsEach) {
  Gb300Tray one{1}, other{2};
  for (Inventory* host : {&one, &other}) {
    for (PortFacts& port : host->facts) port.direct_path.clear();
  }
  TwoInventories hosts{one, other};
  for (std::size_t gpu = 0; gpu < 4; ++gpu)
    EXPECT_THAT(hosts.settle(one.gpu(gpu), other.gpu(gpu)), ElementsAre(concat("mlx5_", gpu, ">mlx5_", gpu)));
}

TEST(Planes, AGpuUsesAllFourPortsOfItsCardUnlessASettingSaysFewer) {
  Inventory one{1}, other{2};
  for (Inventory* host : {&one, &other}) {
    host->add_gpu(Inventory::pci_path(0, {0, 1, 2, 4}, 1), 0);
    std::string function = Inventory::pci_path(0, {0, 1, 2, 3});
    for (int plane = 0; plane < 4; ++plane, ++function.back())
      host->add_roce(concat("p", plane), function, 0, 200, concat("10.", plane, ".", host->number));
  }
  EXPECT_THAT(TwoInventories(one, other).settle(one.gpu(0), other.gpu(0)),
              ElementsAre("p0>p0", "p1>p1", "p2>p2", "p3>p3"));
  other.config.max_rails = 1;
  EXPECT_THAT(TwoInventories(one, other).settle(one.gpu(0), other.gpu(0)), ElementsAre("p0>p0"));
}

TEST(StoragePair, RoutedFastCardsWinOverTheFrontEndCardWhichIsTheLastSpare) {
  const StorageServer one{1}, other{2};
  TwoInventories hosts{one, other};
  EXPECT_THAT(hosts.settle(one.node(0), other.node(0)), ElementsAre("mlx5_1>mlx5_1", "mlx5_2>mlx5_2"));
  EXPECT_THAT(hosts.settle(one.node(1), other.node(1)), ElementsAre("mlx5_2>mlx5_2", "mlx5_1>mlx5_1"));
  EXPECT_THAT(hosts.settle({}, {}), ElementsAre("mlx5_1>mlx5_1", "mlx5_2>mlx5_2"));
  hosts.lose("mlx5_1>mlx5_1");
  EXPECT_THAT(hosts.settle(one.node(0), other.node(0)), ElementsAre("mlx5_2>mlx5_2"));
  hosts.lose("mlx5_2>mlx5_2");
  EXPECT_THAT(hosts.settle(one.node(0), other.node(0)), ElementsAre("mlx5_0>mlx5_0"));
}

TEST(StoragePair, EachEndUsesTheCardOfItsBuffersSocket) {
  const StorageServer one{1}, other{2};
  EXPECT_THAT(TwoInventories(one, other).settle(one.node(0), other.node(1)),
              ElementsAre("mlx5_1>mlx5_2", "mlx5_2>mlx5_1"));
}

TEST(StoragePair, AnotherNodeOfTheSocketIsNearerThanTheOtherSocket) {
  StorageServer one{1}, other{2};
  one.add_node(2, 1);
  EXPECT_EQ(TwoInventories(one, other).settle(one.node(2), {}).at(0), "mlx5_2>mlx5_2");
}

TEST(StorageAndDgx, AGpuReadsThroughItsOwnCardFromTheCardNearTheServersBuffer) {
  const DgxH100 client{1, Fabric::roce_v2};
  const StorageServer server{2};
  TwoInventories hosts{client, server};
  EXPECT_THAT(hosts.settle(client.gpu(6), server.node(0)), ElementsAre("mlx5_10>mlx5_1"));
  EXPECT_THAT(hosts.settle(client.gpu(1), server.node(1)), ElementsAre("mlx5_3>mlx5_2"));
}

TEST(PodPair, TheOneVirtualFunctionServesEveryBufferWhateverItIsCalled) {
  const Pod one{1, 2, "mlx5_23"}, other{2, 7, "mlx5_61"};
  TwoInventories hosts{one, other};
  for (const Site here : {one.gpu(2), one.gpu(7), one.node(1), Site{}})
    EXPECT_THAT(hosts.settle(here, other.gpu(7)), ElementsAre("mlx5_23>mlx5_61"));
}

TEST(PodPair, OnARailOnlyFabricItReachesAWholeHostByTheCardInItsOwnSlot) {
  const Pod pod{1, 2, "mlx5_9"};
  const DgxH100 whole{2, Fabric::roce_v2};
  TwoInventories hosts{pod, whole};
  hosts.has_route = [](const std::string& /*from*/, const std::string& to) { return to == DgxH100::card_of(2); };
  EXPECT_THAT(hosts.settle(pod.gpu(2), whole.gpu(7)), ElementsAre("mlx5_9>mlx5_4"));
  EXPECT_EQ(std::ranges::count(hosts.states, RailState::unanswered), 1);
}

}  // namespace
}  // namespace weft::detail::verbs
