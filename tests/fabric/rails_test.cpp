// Keys that end, endpoints that are shared, and cards that fail.
#include "fabric/support.hpp"

namespace weft::test {
namespace {

using FabricKeys = FabricPair;
WEFT_ON_LINKS(FabricKeys, links("fabric"));

TEST_P(FabricKeys, AReleasedRegionsKeyOpensNothingThoughItsMemoryIsRegisteredAgain) {
  Guest& other = add_peer();
  Bytes memory(large_size);
  Region first = b->context.register_memory(memory);
  const RemoteRegion stale = a->import(first);
  const Region source = a->filled(Memory::heap, large_size, 1);
  must(a->peer.put(source, stale, {}, Completion::visible_at_target));
  first.release();

  const Region second = b->context.register_memory(memory);
  const Region others = other.filled(Memory::heap, large_size, 2);
  must(other.peer.put(others, other.import(second), {}, Completion::visible_at_target));
  EXPECT_TRUE(fails(a->peer.put(source, stale, {}, Completion::visible_at_target), Errc::stale_key));
  catch_up(b->worker);
  EXPECT_TRUE(holds(memory, 2));
  EXPECT_TRUE(delivers(a->peer, b->worker));
  EXPECT_EQ(a->peer.metrics().fallbacks, 0U) << a->peer.explain();
}

TEST_P(FabricKeys, AReleasedRegionsKeyOpensNothingThoughItsOwnerReadsIntoThatMemory) {
  connect_unpacked({{"max_rails", "1"}});
  Bytes memory(large_size);
  Region first = b->context.register_memory(memory);
  const RemoteRegion stale = a->import(first);
  const Region source = a->filled(Memory::heap, large_size, 1), wanted = a->filled(Memory::heap, large_size, 2);
  must(a->peer.put(source, stale, {}, Completion::visible_at_target));
  first.release();

  const Region second = b->context.register_memory(memory);
  must(b->peer.read(second, b->import(wanted)));
  EXPECT_TRUE(fails(a->peer.put(source, stale, {}, Completion::visible_at_target), Errc::stale_key));
  catch_up(b->worker);
  EXPECT_TRUE(holds(memory, 2));
}

TEST_P(FabricKeys, ARepeatedTransferRegistersNothing) {
  connect_unpacked({{"max_rails", "1"}});
  const Transfer transfer{*a, *b, {Verb::put}, one_block(large_size)};
  const auto registrations = [&] {
    return a->peer.metrics().rdma.registrations + b->peer.metrics().rdma.registrations;
  };
  ASSERT_TRUE(transfer.run());
  const std::uint64_t first = registrations();
  EXPECT_GT(first, 0U);
  for (int round = 0; round < 3; ++round) must(transfer.start());
  EXPECT_EQ(registrations(), first);
}

using FabricSends = FabricPair;
WEFT_ON_LINKS(FabricSends, (std::vector{Link{"fabric", Mode::threaded}}));

TEST_P(FabricSends, OneThatWasReceivedSucceedsThoughThePeerLeavesAtOnce) {
  const Bytes payload = pattern(small_size, 1);
  Future<void> sent = a->peer.send(Tag{1}, payload);
  ASSERT_TRUE(receives(b->worker, Tag{1}, small_size, 1));
  listener = {};
  b.reset();
  EXPECT_TRUE(succeeds(sent));
}

using FabricCards = CardPair;
WEFT_ON_LINKS(FabricCards, links("fabric"));

TEST_P(FabricCards, AWorkersPeersShareOneEndpointThatGrantsAndMessagesLeaveOpen) {
  connect_unpacked({{"max_rails", "1"}});
  const std::uint64_t before = endpoints_opened();
  Guest& guest = add_peer();
  const Region source = guest.filled(Memory::heap, large_size, 1);
  const Region pages = b->memory(Memory::heap, large_size);
  for (int request = 0; request < 3; ++request) {
    Grant grant = pages.grant();
    must(guest.peer.put(source, guest.import(grant), {}, Completion::visible_at_target));
    must(grant.revoke());
    EXPECT_TRUE(delivers(guest.peer, b->worker));
  }
  EXPECT_EQ(endpoints_opened(), before + 1) << "only the guest needs one";
}

TEST_P(FabricCards, ReleasedRegionsMakeLaterRegistrationsNoDearer) {
  connect_unpacked({{"max_rails", "1"}});
  constexpr std::uint64_t rounds = 30;
  const Region source = a->filled(Memory::heap, 64 * KiB, 1);
  const std::uint64_t before = count_of_double("simulated_libfabric_registrations");
  for (std::uint64_t round = 0; round < rounds; ++round) {
    Region served = b->memory(Memory::heap, 64 * KiB);
    must(a->peer.put(source, a->import(served), {}, Completion::visible_at_target));
    ASSERT_TRUE(holds(served.bytes(), 1));
    served.release();
  }
  const std::uint64_t made = count_of_double("simulated_libfabric_registrations") - before;
  EXPECT_GE(made, rounds);
  EXPECT_LE(made, 6 * rounds);
}

TEST_P(FabricCards, NoPutOrReadPinsARegionAgain) {
  const Region here = a->filled(Memory::heap, large_size, 1), there = b->memory(Memory::heap, large_size);
  const RemoteRegion key = a->import(there);
  const std::uint64_t before = count_of_double("simulated_libfabric_pinned_requests");
  must(a->peer.put(here, key, {}, Completion::visible_at_target));
  clear(here.bytes());
  must(a->peer.read(here, key));
  EXPECT_TRUE(holds(here.bytes(), 1));
  EXPECT_EQ(count_of_double("simulated_libfabric_pinned_requests"), before);
}

TEST_P(FabricCards, TrafficLeavesACardThatIsSilentAndComesBack) {
  const Settings settings{{"transports", "fabric,tcp"}, {"max_rails", "2"}, {"path_timeout", "100ms"}, {"log", "off"}};
  connect_unpacked(settings);
  ASSERT_TRUE(comes_to_rails(2));
  const auto all_moves = [&] {
    EXPECT_TRUE(delivers(a->peer, b->worker));
    for (const Verb verb : all_verbs) EXPECT_TRUE(Transfer(*a, *b, {verb}, one_block(large_size)).run());
  };
  const auto moves_until = [&](std::ptrdiff_t count) {
    return eventually([&] {
      all_moves();
      return HasFailure() || rails_up(*a) == count;
    });
  };
  all_moves();
  cut(1);
  EXPECT_TRUE(moves_until(1));
  cut(3);
  EXPECT_TRUE(moves_until(0));
  EXPECT_THAT(a->peer.explain(), ::testing::HasSubstr("tcp stands in for fabric"));
  cut(0);
  // Crossed ones may have been tried too.
  ASSERT_TRUE(eventually([&] { return rails_up(*a) >= 2 && rails_up(*b) >= 2; }));
  all_moves();
}

TEST_P(FabricCards, TrafficMovesFromACardThatFailsToASpareWithNoTimeOutAndBack) {
  connect_unpacked({{"path_timeout", "10min"}});
  const auto bytes_on = [&](char card) {
    std::uint64_t bytes = 0;
    for (const PathMetrics& path : a->peer.metrics().paths) bytes += path.rail.back() == card ? path.bytes : 0;
    return bytes;
  };
  const auto takes_only = [&](char card) {
    const std::uint64_t before = bytes_on(card);
    EXPECT_TRUE(Transfer(*a, *b, {Verb::put}, one_block(large_size)).run());
    return bytes_on(card) - before == large_size;
  };
  EXPECT_TRUE(takes_only('0'));
  EXPECT_EQ(a->peer.metrics().paths.size(), 1U) << "a spare is dialled only when it is needed";
  control_double("simulated_libfabric_fail", 1);
  EXPECT_TRUE(takes_only('1'));
  EXPECT_TRUE(delivers(a->peer, b->worker));
  control_double("simulated_libfabric_fail", 0);
  EXPECT_TRUE(eventually([&] { return takes_only('0'); }));
  EXPECT_EQ(a->peer.metrics().fallbacks, 0U) << a->peer.explain();
}

TEST_P(FabricCards, ALargeRegistrationOnEitherSideHoldsUpNothingElse) {
  const auto held = [] { return count_of_double("simulated_libfabric_held_calls"); };
  const Region source = a->filled(Memory::heap, 4 * MiB, 1), target = b->memory(Memory::heap, 4 * MiB);
  const Region small = b->memory(Memory::heap, 64 * KiB);
  control_double("simulated_libfabric_hold", 1);
  Future<void> cancelled = a->peer.put(source.slice(0, 64 * KiB), a->import(small));
  ASSERT_TRUE(eventually([&] { return held() == 1; }));
  cancelled.cancel();
  EXPECT_TRUE(fails(cancelled, Errc::cancelled));
  Future<void> put = a->peer.put(source.slice(0, 64 * KiB), a->import(target).slice(0, 64 * KiB));
  ASSERT_TRUE(eventually([&] { return held() == 2; }));
  EXPECT_TRUE(delivers(a->peer, b->worker));
  EXPECT_TRUE(Transfer(*a, *b, {Verb::read}, one_block(32 * KiB)).run());
  control_double("simulated_libfabric_hold", 0);
  EXPECT_TRUE(succeeds(put));
  EXPECT_TRUE(holds(target.bytes().first(64 * KiB), 1));
  EXPECT_TRUE(untouched(small.bytes()));
}

TEST_P(FabricCards, AFabricThatCarriesNothingIsNamedWhenTcpMayNotStandIn) {
  cut(3);
  const Settings settings{{"transports", "fabric"}, {"path_timeout", "50ms"}, {"log", "off"}};
  const Side near{settings, mode()}, far{settings, mode()};
  const Listener door = far.worker.listen();
  EXPECT_TRUE(fails(near.worker.connect(door.address()), Errc::unreachable, "the fabric does not reach the peer"));
}

}  // namespace
}  // namespace weft::test
