// What real fabrics and cards ask for, and Soft-RoCE does not: partitions, traffic classes, ECE and the ibv_wr_ calls.
#include "rdma/support/verbs_pair.hpp"

#include <set>

namespace weft::test {
namespace {

class SimulatedFabrics : public SimulatedPair {
 protected:
  using Fabric = simulated_verbs::Fabric;
  using Pkeys = decltype(simulated_verbs::Card::pkeys);

  /// `a` has the first card, and `b` the second.
  static Settings on_card(unsigned card) { return {{"net_devices", simulated_verbs::card_name(card)}}; }
  CardLog connect_cards() { return connect_rails(on_card(0), on_card(1), 1); }

  static void partition(const Pkeys& of_a, const Pkeys& of_b) {
    simulated_verbs::change([&](Fabric& fabric) {
      for (simulated_verbs::Card& card : fabric.cards) card.is_ethernet = false;
      fabric.cards[0].pkeys = of_a;
      fabric.cards[1].pkeys = of_b;
    });
  }

  void expect_traffic_both_ways() {
    EXPECT_TRUE(puts_and_reads());
    EXPECT_TRUE(delivers(a->peer, b->worker));
    EXPECT_TRUE(delivers(b->peer, a->worker));
    EXPECT_EQ(a->peer.metrics().fallbacks + a->peer.metrics().paths_lost, 0U) << a->peer.explain();
  }
};

TEST_P(SimulatedFabrics, PortsTalkInAPartitionThatBothAreIn) {
  const std::vector<std::pair<Pkeys, Pkeys>> tables{
      {{0x7fff, 0x8001}, {0x7fff, 0, 0, 0x8001}},  // Tenants are only limited members of the default one.
      {{0x8001, 0x8002}, {0x8002, 0x8001}},        // Each has another first.
      {{0x8003, 0x0002}, {0x8004, 0x8002}}};       // A client, and its storage server.
  for (const auto& [of_a, of_b] : tables) {
    partition(of_a, of_b);
    connect_cards();
    expect_traffic_both_ways();
  }
}

TEST_P(SimulatedFabrics, PortsThatShareNoPartitionAreRefusedWithTheirKeys) {
  partition({0x7fff, 0x8001}, {0x7fff, 0x8002});
  const Result<Endpoint> outcome = try_connect(on_card(0), on_card(1));
  EXPECT_TRUE(fails(outcome, Errc::unreachable, "partition"));
  EXPECT_THAT(outcome.message(), AllOf(HasSubstr("P_Key 0x8001 0x7fff"), HasSubstr("P_Key 0x8002 0x7fff")));

  partition({}, {0xffff});
  EXPECT_TRUE(fails(try_connect(on_card(0), on_card(1)), Errc::unreachable, "no partition"));
}

TEST_P(SimulatedFabrics, APeerWhosePortKeepsChangingDoesNotSetThePaceOfThisSidesQueries) {
  const auto queries = [] { return simulated_verbs::calls("ibv_query_gid_table"); };
  partition({0xffff}, {0xffff});
  connect_cards();
  for (std::uint16_t other = 0x8001; other <= 0x8030; ++other) {
    const std::uint64_t seen = queries();
    partition({0xffff}, {0xffff, other});
    ASSERT_TRUE(drive_until(b->worker, [&] { return queries() > seen; }));
  }
  const std::uint64_t before = queries();
  const auto start = std::chrono::steady_clock::now();
  EXPECT_TRUE(delivers(b->peer, a->worker));
  // A slower machine only loosens the bound.
  const auto periods = static_cast<std::uint64_t>((std::chrono::steady_clock::now() - start) / 10ms);
  EXPECT_LE(queries() - before, periods + 8);
  expect_traffic_both_ways();
}

TEST_P(SimulatedFabrics, ACardThatTakesOnlyRelaxedOrderingCarriesEverything) {
  simulated_verbs::change([](Fabric& fabric) {
    for (simulated_verbs::Card& card : fabric.cards) card.takes_only_relaxed_ordering = true;
  });
  connect_cards();
  expect_traffic_both_ways();
}

TEST_P(SimulatedFabrics, APutThatHasSucceededHasLandedWhicheverCardHasAtomics) {
  for (const unsigned with_atomics : {0U, 1U, 2U, 3U}) {
    SCOPED_TRACE(with_atomics);
    simulated_verbs::change([&](Fabric& fabric) {
      for (const unsigned card : {0U, 1U}) fabric.cards[card].has_atomics = (with_atomics >> card & 1U) != 0;
      fabric.liberties = {.delays_writes = true, .reads_pass_relaxed_writes = true, .linger = 1h};
    });
    connect_cards();
    const Region local = a->memory(Memory::heap, 300 * KiB);
    const Region target = b->memory(Memory::heap, 300 * KiB);
    for (const std::uint64_t seed : {1U, 2U}) {
      fill(local.bytes(), seed);
      must(a->peer.put(local, a->import(target), {}, Completion::visible_at_target));
      EXPECT_TRUE(holds(target.bytes(), seed));
    }
    EXPECT_EQ(a->peer.metrics().fallbacks + a->peer.metrics().paths_lost, 0U) << a->peer.explain();
  }
}

TEST_P(SimulatedFabrics, ARailSettlesOnAnMtuThatItsSwitchesCarryInBothDirections) {
  for (const bool is_on_the_way_back : {false, true}) {
    simulated_verbs::change([&](Fabric& fabric) {
      fabric.routes[0][1].mtu = is_on_the_way_back ? 4096 : 1024;
      fabric.routes[1][0].mtu = is_on_the_way_back ? 2048 : 4096;
    });
    connect_cards();
    expect_traffic_both_ways();
    EXPECT_THAT(a->peer.explain(), HasSubstr("larger packets vanish"));
  }
}

TEST_P(SimulatedFabrics, APathThatIsDialledLaterIsProvenToo) {
  connect_cards();
  // As if the switches sent this path another way than the messages, which are small.
  simulated_verbs::change([](Fabric& fabric) { fabric.routes[0][1].mtu = 2048; });
  EXPECT_TRUE(puts_and_reads());
  EXPECT_EQ(a->peer.metrics().fallbacks + a->peer.metrics().paths_lost, 0U) << a->peer.explain();
  EXPECT_THAT(a->peer.explain(), HasSubstr("larger packets vanish"));
}

TEST_P(SimulatedFabrics, TheTrafficClassIsTheSystemsOrTheUsualLosslessOneAndZeroOnInfiniband) {
  const auto classes = [&] {
    std::map<std::string, std::set<int>> by_card;
    for (const CardLog::Route& route : connect_cards().routes)
      by_card[route.device].insert(route.address.grh.traffic_class);
    return by_card;
  };
  simulated_verbs::change([](Fabric& fabric) {
    for (simulated_verbs::Card& card : fabric.cards) card.is_ethernet = true;
    fabric.cards[1].traffic_class = 162;
  });
  EXPECT_EQ(classes(), (decltype(classes()){{"sim0", {106}}, {"sim1", {162}}}));
  partition({0xffff}, {0xffff});
  EXPECT_EQ(classes(), (decltype(classes()){{"sim0", {0}}, {"sim1", {0}}}));
}

// The simulated cards do not hear each other unless they have agreed.
TEST_P(SimulatedFabrics, CardsAgreeOnTheEceOptionsThatBothHave) {
  for (const auto& [of_a, of_b] : {std::pair{0b011U, 0b110U}, {0b01U, 0b10U}, {0b1U, 0U}, {0U, 0b1U}}) {
    simulated_verbs::change([options = std::pair{of_a, of_b}](Fabric& fabric) {
      std::tie(fabric.cards[0].ece_options, fabric.cards[1].ece_options) = options;
    });
    connect_cards();
    expect_traffic_both_ways();
    EXPECT_EQ(simulated_verbs::usage().queue_pairs_with_ece != 0, (of_a & of_b) != 0);
  }
}

TEST_P(SimulatedFabrics, RequestsGoByTheWrCallsWhereTheCardHasThem) {
  limit_cards({.has_wr_calls = true});
  for (const bool has_them : {true, false}) {
    simulated_verbs::change(
        [&](Fabric& fabric) { fabric.cards[0].has_wr_calls = fabric.cards[1].has_wr_calls = has_them; });
    connect_rails(on_card(0).set("packing", "never"), on_card(1).set("rdma_atomics", "card"), 1);
    const std::uint64_t before = simulated_verbs::calls("ibv_wr_complete");
    expect_traffic_both_ways();
    // Pieces of unlike sizes that share a request, and one that is inline.
    const Layout layout{{0, 0, KiB}, {8 * KiB, KiB, 3 * KiB}, {16 * KiB, 16 * KiB, 24}};
    for (const Verb verb : all_verbs) EXPECT_TRUE(Transfer(*a, *b, {verb}, layout).run()) << name_of(verb);
    const Region word = b->memory(Memory::heap, 8);
    const RemoteRegion remote = a->import(word);
    EXPECT_EQ(must(a->peer.fetch_add(remote, 3)), 0U);
    EXPECT_EQ(must(a->peer.compare_swap(remote, 3, 5)), 3U);
    EXPECT_EQ(load_word(word.bytes()), 5U);
    EXPECT_GT(used(a->peer.metrics(), "atomic", "verbs card").operations, 0U);
    EXPECT_EQ(simulated_verbs::calls("ibv_wr_complete") != before, has_them);
  }
}

WEFT_ON_VERBS(SimulatedFabrics);

}  // namespace
}  // namespace weft::test
