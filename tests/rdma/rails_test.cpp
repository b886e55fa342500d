// Which cards a transfer takes on hosts that have several, and what becomes of it when ports fail, change or are slow.
#include "rdma/support/verbs_pair.hpp"

#include <sys/syscall.h>

#include <filesystem>
#include <fstream>
#include <set>
#include <thread>

namespace weft::test {
namespace {

namespace sim = simulated_verbs;
using CardSet = std::set<unsigned>;

/// Memory that the kernel is made to report on node 1. All other is on node 0.
std::vector<std::span<const std::byte>> on_second_node;
bool has_two_nodes = false;
/// While this names a card, its look-ups of addresses do not return.
std::atomic<int> card_that_cannot_resolve{-1};
std::atomic<unsigned> look_ups_held{0};

/// `a` has the first half of the cards, and `b` the second.
class SimulatedRails : public SimulatedPair {
 protected:
  static constexpr std::size_t size = MiB;

  void TearDown() override {
    card_that_cannot_resolve = -1;
    for (unsigned card = 0; has_two_nodes && card < 4; ++card) std::filesystem::remove(folder_of(card) / "device");
    has_two_nodes = false;
    on_second_node.clear();
  }

  /// The time-out is so long that no test can pass by it.
  static Settings host(unsigned first, unsigned cards, const Settings& extra) {
    std::string names;
    for (unsigned card = first; card < first + cards; ++card) names += sim::card_name(card) + ',';
    names.pop_back();
    Settings settings{{"net_devices", names}, {"path_timeout", "1h"}};
    for (const auto& [name, value] : extra.entries()) settings.set(name, value);
    return settings;
  }
  void connect_hosts(unsigned cards, std::size_t rails, const Settings& both = {}) {
    sim::change([&](sim::Fabric& fabric) { fabric.card_count = 2 * cards; });
    connect_rails(host(0, cards, both), host(cards, cards, both), rails);
  }
  /// Each host has a card on each of two nodes, and takes one rail for a transfer.
  void connect_two_node_hosts() {
    sim::change([](sim::Fabric& fabric) { fabric.card_count = 4; });
    has_two_nodes = true;
    for (unsigned card = 0; card < 4; ++card) {
      const std::string function = card % 2 == 0 ? "0000:10:00.0" : "0000:90:00.0";
      std::filesystem::create_directory(folder_of(card) / function);
      std::ofstream{folder_of(card) / function / "numa_node"} << card % 2 << '\n';
      std::filesystem::remove_all(folder_of(card) / "device");
      std::filesystem::create_directory_symlink(function, folder_of(card) / "device");
    }
    connect_hosts(2, 1, {{"max_rails", "1"}});
  }
  static Transfer between_nodes(Side& from, Side& to, int local_node, int remote_node) {
    Transfer transfer{from, to, {Verb::put}, one_block(size)};
    if (local_node == 1) on_second_node.emplace_back(transfer.local.bytes());
    if (remote_node == 1) on_second_node.emplace_back(transfer.remote.bytes());
    return transfer;
  }

  /// Runs it, and gives the cards that sent a part.
  static CardSet senders_of(const Transfer& transfer) {
    const sim::Usage before = sim::usage();
    clear(transfer.destination());
    EXPECT_TRUE(transfer.run());
    const sim::Usage after = sim::usage();
    CardSet cards;
    for (unsigned card = 0; card < sim::max_cards; ++card) {
      if (after.bytes_sent.at(card) - before.bytes_sent.at(card) >= 64 * KiB) cards.insert(card);
    }
    return cards;
  }
  /// A rail takes its share only once it is connected and has been measured.
  [[nodiscard]] bool comes_to_use(const Transfer& transfer, const CardSet& cards) const {
    return eventually([&] { return senders_of(transfer) == cards || HasFailure(); });
  }
  static CardSet cards_holding(const CardLog& log, const Region& region) {
    CardSet cards;
    for (const auto& [device, count] : log.registrations_of(region.bytes())) cards.insert(std::stoul(device.substr(3)));
    return cards;
  }
  void expect_no_slower_way() const {
    EXPECT_TRUE(delivers(a->peer, b->worker));
    EXPECT_TRUE(delivers(b->peer, a->worker));
    EXPECT_EQ(a->peer.metrics().fallbacks + b->peer.metrics().fallbacks, 0U) << a->peer.explain();
  }

 private:
  static std::filesystem::path folder_of(unsigned card) { return "/sys/class/infiniband/" + sim::card_name(card); }
};

TEST_P(SimulatedRails, APathsQueuePairsAreMadeOnItsFirstUseByEitherSide) {
  for (const bool by_listener : {false, true}) {
    connect_hosts(1, 1, {{"packing", "never"}});
    const auto on_each_side = [] { return sim::usage().queue_pairs / 2; };
    settle();
    EXPECT_EQ(on_each_side(), 1U);
    Side &from = by_listener ? *b : *a, &to = by_listener ? *a : *b;
    EXPECT_TRUE(Transfer(from, to, {Verb::read}, one_block(16 * KiB)).run());
    EXPECT_EQ(on_each_side(), 3U) << "a path has two";
    EXPECT_TRUE(Transfer(from, to, {Verb::read}, one_block(size)).run());
    EXPECT_EQ(on_each_side(), 5U);
  }
}

TEST_P(SimulatedRails, AKeyThatHasBeenUsedDoesNotWaitForFurtherPaths) {
  connect_hosts(2, 2, {{"packing", "never"}});
  const Transfer transfer{*a, *b, {Verb::read}, one_block(size)};
  must(a->peer.read(transfer.local.slice(0, 16 * KiB), transfer.key.slice(0, 16 * KiB)));
  Future<void> read = transfer.start();
  EXPECT_TRUE(drive_until(a->worker, [&] { return read.ready(); })) << "it needs the target's worker";
  must(read);
  EXPECT_TRUE(transfer.arrived());
  EXPECT_TRUE(comes_to_use(transfer, {2, 3}));
}

TEST_P(SimulatedRails, APathThatACardCannotMakeCostsNeitherTheRailNorTheTransfer) {
  for (const bool has_a_path : {false, true}) {
    for (const bool at_listener : {false, true}) {
      limit_cards({});
      connect_hosts(1, 1, {{"packing", "never"}});
      if (has_a_path) must(Transfer(*a, *b, {Verb::put}, one_block(16 * KiB)).start());
      const Transfer transfer{*a, *b, {Verb::put}, one_block(size)};
      const std::uint64_t before = sim::usage().queue_pairs;
      Future<void> put = transfer.start();
      for (bool is_a = true; at_listener && sim::usage().queue_pairs == before && !put.ready(); is_a = !is_a)
        (is_a ? a : b)->worker.progress();
      limit_cards({.has_reliable_connections = false});
      EXPECT_TRUE(succeeds(put));
      EXPECT_TRUE(transfer.arrived());
      EXPECT_EQ(static_cast<bool>(fell_back(a->peer, "queue pair")), !has_a_path) << a->peer.explain();
      EXPECT_EQ(a->peer.metrics().paths_lost, 0U);
    }
  }
}

TEST_P(SimulatedRails, TheRefusalOfAnEarlierDialDoesNotCostThePathThatFollowedIt) {
  sim::change([](sim::Fabric& fabric) { fabric.cards[0].is_ethernet = fabric.cards[1].is_ethernet = false; });
  connect_hosts(1, 1, {{"transports", "verbs,tcp"}, {"paths", "1"}, {"packing", "never"}});
  const Transfer outward{*a, *b, {Verb::put}, one_block(size)}, inward{*b, *a, {Verb::put}, one_block(size)};
  const auto made = [] { return sim::calls("ibv_create_qp"); };
  settle();

  // `b` reads neither the path's dial, nor that of the whole rail after `a`'s port has changed.
  const std::uint64_t at_first = made();
  Future<void> put = outward.start();
  for (bool is_a = true; made() == at_first; is_a = !is_a) (is_a ? a : b)->worker.progress();
  a->worker.progress();
  put.cancel();
  const std::uint64_t dialled = made();
  sim::change([](sim::Fabric& fabric) { fabric.cards[0].lid = 9; });
  ASSERT_TRUE(drive_until(a->worker, [&] { return made() >= dialled + 3; }));
  limit_cards({.refuses_paths = true});
  static_cast<void>(wait(put));

  ASSERT_TRUE(eventually([&] { return b->peer.metrics().paths_lost != 0; }));
  EXPECT_TRUE(comes_to_use(inward, {1})) << b->peer.explain();
}

TEST_P(SimulatedRails, PeersThatAllStripeTakeSmallQueuesAfterTheFirstFew) {
  connect_hosts(2, 2, {{"packing", "never"}});
  const Region local = a->memory(Memory::heap, size), target = b->filled(Memory::heap, size, 1);
  const RemoteRegion remote = a->import(target);
  std::vector<Endpoint> ends;
  const auto bytes_with_more = [&](std::size_t peers) {
    for (std::size_t peer = 0; peer < peers && !HasFailure(); ++peer) {
      const Endpoint end = ends.emplace_back(must(a->worker.connect(listener.address())));
      ends.push_back(must(listener.accept()));
      clear(local.bytes());
      EXPECT_TRUE(eventually([&] {
        must(end.read(local, remote));
        return paths_used(end.metrics()) == 4;
      }));
      EXPECT_TRUE(holds(local.bytes(), 1));
    }
    return sim::usage().queue_bytes;
  };
  // Besides these, each of 1,000 peers has 130 KiB for buffers, the heap and completion queues, which grow in steps.
  const std::uint64_t before = bytes_with_more(24);
  EXPECT_LE((bytes_with_more(4) - before) / (2 * 4), 64 * KiB);
  const Transfer pages{*a, *b, {Verb::put}, scattered(300, {2 * KiB})};
  EXPECT_TRUE(succeeds(post(ends[ends.size() - 2], Verb::put, pages.elements())));
  EXPECT_TRUE(pages.arrived());
}

TEST_P(SimulatedRails, FurtherPeersTakeNoReceiveBuffersAndLittleElse) {
  constexpr std::size_t first = 56, further = 32;
  connect_hosts(2, 2);
  std::vector<Endpoint> ends;
  const auto bytes_with_more = [&](std::size_t peers) {
    for (std::size_t peer = 0; peer < peers; ++peer) {
      ends.push_back(must(a->worker.connect(listener.address())));
      ends.push_back(must(listener.accept()));
      // Nothing comes back that would say that these were taken.
      Sends sends;
      for (std::size_t i = 0; i < 6; ++i) sends.add(ends.back(), Tag{1}, 8, i);
      for (std::size_t i = 0; i < 6; ++i) EXPECT_TRUE(receives(a->worker, Tag{1}, 8, i));
      EXPECT_TRUE(sends.finish());
    }
    EXPECT_TRUE(eventually([&] { return sim::usage().queue_pairs == 2 * (2 + ends.size()); }));
    return sim::usage().queue_bytes + sim::usage().pinned_bytes;
  };
  const std::uint64_t before = bytes_with_more(first);
  EXPECT_LT((bytes_with_more(further) - before) / (2 * further), 128 * KiB);
}

TEST_P(SimulatedRails, EachTransferTakesTheCardsNearItsTwoBuffers) {
  connect_two_node_hosts();
  for (const bool by_listener : {true, false}) {
    const unsigned own = by_listener ? 2 : 0, other = 2 - own;
    for (const auto& [here, there] : {std::pair{1, 1}, {0, 0}, {0, 1}, {1, 0}}) {
      SCOPED_TRACE(::testing::Message() << "from node " << here << " to " << there << ", by card " << own + here);
      const Transfer transfer = between_nodes(by_listener ? *b : *a, by_listener ? *a : *b, here, there);
      take_card_log();
      // Until a crossed rail has answered, a straight one stands in.
      if (here == there) {
        EXPECT_EQ(senders_of(transfer), CardSet{own + here});
        const CardLog log = take_card_log();
        EXPECT_EQ(cards_holding(log, transfer.local), CardSet{own + here});
        EXPECT_EQ(cards_holding(log, transfer.remote), CardSet{other + there});
      } else {
        CardLog log;
        EXPECT_TRUE(eventually([&] {
          const bool is_near = senders_of(transfer) == CardSet{own + here};
          std::ranges::copy(take_card_log().registrations, std::back_inserter(log.registrations));
          return (is_near && cards_holding(log, transfer.remote).contains(other + there)) || HasFailure();
        }));
      }
    }
  }
  expect_no_slower_way();
}

TEST_P(SimulatedRails, OnARailOnlyFabricCrossedTransfersTakeAStraightRail) {
  sim::change([](sim::Fabric& fabric) {
    for (const auto& [one, other] : {std::pair{0, 3}, {1, 2}})
      fabric.routes.at(one).at(other).is_open = fabric.routes.at(other).at(one).is_open = false;
  });
  connect_two_node_hosts();
  for (const int node : {0, 1}) {
    EXPECT_TRUE(between_nodes(*a, *b, node, 1 - node).run());
    EXPECT_TRUE(between_nodes(*b, *a, node, 1 - node).run());
  }
  expect_no_slower_way();
  EXPECT_EQ(a->peer.metrics().paths_lost, 0U);
}

TEST_P(SimulatedRails, ARailThatNeverAnswersIsPassedOverLongBeforeItsTimeOut) {
  sim::change([](sim::Fabric& fabric) { fabric.routes[0][2].is_held = true; });
  connect_hosts(2, 1, {{"max_rails", "1"}, {"connect_timeout", "1h"}});
  const Transfer transfer{*a, *b, {Verb::put}, one_block(size)};
  EXPECT_TRUE(transfer.run());
  expect_no_slower_way();
}

TEST_P(SimulatedRails, ALostRailsTrafficMovesToASpareCardAndBack) {
  // With one rail, nothing is left until the spare is up, and tcp may not stand in.
  for (const unsigned rails : {1U, 2U}) {
    for (const unsigned victim : {0U, rails + 1}) {
      SCOPED_TRACE(::testing::Message() << rails << " rails, without card " << victim);
      connect_hosts(rails + 1, rails, {{"max_rails", std::to_string(rails)}});
      const Transfer transfer{*a, *b, {Verb::put}, one_block(size)};
      const CardSet best = rails == 1 ? CardSet{0} : CardSet{0, 1}, without = rails == 1 ? CardSet{1} : CardSet{1, 2};
      ASSERT_TRUE(comes_to_use(transfer, best));

      // The card dies with requests on it.
      sim::change([&](sim::Fabric& fabric) { fabric.routes[0].at(rails + 1).is_held = true; });
      clear(transfer.destination());
      Future<void> put = transfer.start();
      advance(4);
      sim::change([&](sim::Fabric& fabric) { fabric.cards.at(victim).is_up = false; });
      ASSERT_TRUE(succeeds(put));
      EXPECT_TRUE(transfer.arrived());
      EXPECT_TRUE(comes_to_use(transfer, without)) << a->peer.explain();
      expect_no_slower_way();

      sim::change([&](sim::Fabric& fabric) {
        fabric.routes = {};
        fabric.cards.at(victim).is_up = true;
      });
      EXPECT_TRUE(comes_to_use(transfer, best)) << a->peer.explain();
    }
  }
}

TEST_P(SimulatedRails, WithoutAnySpareLeftThePeerIsLostWhereTcpMayNotStandIn) {
  connect_hosts(2, 1, {{"max_rails", "1"}});
  sim::change([](sim::Fabric& fabric) { fabric.cards[2].is_up = fabric.cards[3].is_up = false; });
  EXPECT_TRUE(fails(a->peer.closed(), {Errc::peer_lost, Errc::closed}));
  EXPECT_TRUE(fails(b->peer.closed(), {Errc::peer_lost, Errc::closed}));
}

TEST_P(SimulatedRails, ADeviceThatHasFailedIsUsedAgainAfterItsReset) {
  for (const unsigned victim : {0U, 2U}) {
    connect_hosts(2, 2);
    const Transfer transfer{*a, *b, {Verb::put}, one_block(size)};
    ASSERT_TRUE(comes_to_use(transfer, {0, 1}));
    sim::change([&](sim::Fabric& fabric) { fabric.cards.at(victim).has_failed = true; });
    ASSERT_TRUE(eventually([&] { return queue_pairs_up(a->peer.metrics()).size() == 1; }));
    EXPECT_TRUE(comes_to_use(transfer, {1}));
    sim::change([&](sim::Fabric& fabric) { fabric.cards.at(victim).has_failed = false; });
    EXPECT_TRUE(comes_to_use(transfer, {0, 1})) << a->peer.explain();
    expect_no_slower_way();
  }
}

TEST_P(SimulatedRails, ARailFollowsItsPortsToANewLidGidOrPartitionIndex) {
  using Change = std::pair<bool, void (*)(sim::Card&)>;
  for (const Change& change : {Change{false, [](sim::Card& card) { card.lid += 100; }},
                               Change{false, [](sim::Card& card) { card.pkeys = {0, 0, 0xffff}; }},
                               Change{true, [](sim::Card& card) { card.ip[3] += 100; }}}) {
    sim::reset();
    sim::change([&](sim::Fabric& fabric) {
      for (sim::Card& card : fabric.cards) card.is_ethernet = change.first;
    });
    connect_hosts(1, 1, {{"transports", "verbs,tcp"}});
    const Transfer transfer{*a, *b, {Verb::put}, one_block(size)};
    ASSERT_EQ(senders_of(transfer), CardSet{0});
    for (const unsigned card : {0U, 1U}) {
      const std::uint64_t lost = a->peer.metrics().paths_lost;
      sim::change([&](sim::Fabric& fabric) { change.second(fabric.cards.at(card)); });
      ASSERT_TRUE(eventually([&] { return a->peer.metrics().paths_lost > lost; }));
      ASSERT_TRUE(comes_to_use(transfer, {0})) << a->peer.explain();
    }
  }
}

TEST_P(SimulatedRails, ASlowRailGetsASmallerShare) {
  connect_hosts(2, 2);
  const Transfer transfer{*a, *b, {Verb::put}, one_block(4 * size)};
  ASSERT_TRUE(transfer.run());
  sim::change([](sim::Fabric& fabric) { fabric.cards[0].bytes_per_second = 2 * MiB; });
  EXPECT_TRUE(eventually([&] {
    const std::uint64_t before = sim::usage().bytes_sent[0];
    return !transfer.run() || sim::usage().bytes_sent[0] - before <= size;
  }));
  EXPECT_TRUE(transfer.arrived());
  EXPECT_EQ(a->peer.metrics().paths_lost, 0U) << "slow is not dead";
}

TEST_P(SimulatedRails, MessagesThatACardAcknowledgedAndThenLostAreSentAgain) {
  constexpr std::size_t count = 8;
  for (const std::size_t bytes : {std::size_t{8}, 4 * KiB}) {
    sim::reset();
    connect_hosts(1, 1, {{"transports", "verbs,tcp"}});
    settle();
    sim::change([](sim::Fabric& fabric) { fabric.cards[1].loses_receives = true; });
    Sends sends;
    // The sender sees its card's completions before the receiver first looks.
    for (std::size_t i = 0; i < count; ++i) {
      sends.add(a->peer, Tag{1}, bytes, i);
      a->worker.progress(1ms);
    }
    ASSERT_TRUE(eventually([&] { return b->peer.metrics().paths_lost != 0; }));
    sim::change([](sim::Fabric& fabric) { fabric.cards[1].loses_receives = false; });
    for (std::size_t i = 0; i < count; ++i) ASSERT_TRUE(receives(b->worker, Tag{1}, bytes, i)) << i;
    EXPECT_TRUE(sends.finish());
  }
}

TEST_P(SimulatedRails, NeitherWorkerWaitsForAnAddressToBeResolved) {
  for (const int card : {0, 1}) {
    sim::change([](sim::Fabric& fabric) { fabric.cards[0].is_ethernet = fabric.cards[1].is_ethernet = true; });
    connect_hosts(1, 1);
    look_ups_held = 0;
    card_that_cannot_resolve = card;
    const Transfer transfer{*a, *b, {Verb::put}, one_block(size)};
    Future<void> put = transfer.start();
    ASSERT_TRUE(eventually([] { return look_ups_held != 0; }));
    settle();
    for (const CardLog::Route& route : take_card_log().routes) EXPECT_NE(route.device, sim::card_name(card));
    card_that_cannot_resolve = -1;
    EXPECT_TRUE(succeeds(put));
    EXPECT_TRUE(transfer.arrived());
  }
}

WEFT_ON_VERBS(SimulatedRails);

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" {

decltype(ibv_create_ah) __real_ibv_create_ah;
long __real_syscall(long number, ...);

ibv_ah* __wrap_ibv_create_ah(ibv_pd* domain, ibv_ah_attr* address) {
  const auto is_held = [&] {
    return domain->context->device->name == "sim" + std::to_string(card_that_cannot_resolve);
  };
  if (is_held()) ++look_ups_held;
  while (is_held()) std::this_thread::sleep_for(1ms);
  return __real_ibv_create_ah(domain, address);
}

long __wrap_syscall(long number, long one, long two, const std::byte** pages, long four, int* nodes, long six) {
  if (number != SYS_move_pages || !has_two_nodes) return __real_syscall(number, one, two, pages, four, nodes, six);
  const auto has_page = [&](std::span<const std::byte> bytes) {
    return std::less_equal<>{}(bytes.data(), *pages) && std::less<>{}(*pages, bytes.data() + bytes.size());
  };
  *nodes = std::ranges::any_of(on_second_node, has_page) ? 1 : 0;
  return 0;
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace weft::test
