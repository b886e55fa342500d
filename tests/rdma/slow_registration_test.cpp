// Registrations that take long hold up only the transfers that need them, however large the memory is.
#include "rdma/support/verbs_pair.hpp"

#include <sys/mman.h>

#include <thread>

namespace weft::test {
namespace {

class SimulatedSlowRegistration : public SimulatedPair {
 protected:
  static constexpr std::size_t size = 4 * MiB;

  void TearDown() override {
    if (!IsSkipped()) hold_registrations(false);
  }
  static void hold_registrations(bool is_held) {
    simulated_verbs::change([&](simulated_verbs::Fabric& fabric) {
      for (auto& card : fabric.cards) card.holds_registrations_from = is_held ? size : UINT64_MAX;
    });
  }
  /// Starts an operation, and waits until it is stuck in a registration.
  Future<void> start_held(const std::function<Future<void>()>& start) {
    hold_registrations(true);
    const std::uint64_t before = a->worker.metrics().rdma.registrations + b->worker.metrics().rdma.registrations;
    Future<void> future = start();
    EXPECT_TRUE(eventually(
        [&] { return a->worker.metrics().rdma.registrations + b->worker.metrics().rdma.registrations > before; }));
    return future;
  }
};

TEST_P(SimulatedSlowRegistration, BothWorkersGoOnMeanwhile) {
  connect_rails();
  const Guest& guest = add_peer();
  const Region local = a->filled(Memory::heap, size, 1);
  const Region target = b->memory(Memory::heap, size);
  const Region other = a->filled(Memory::heap, size, 2);
  const auto expect_only_it_waits = [&](const std::function<Future<void>()>& start, std::uint64_t seed) {
    Future<void> put = start_held(start);
    settle();
    EXPECT_TRUE(delivers(guest.peer, b->worker));
    EXPECT_FALSE(put.ready());
    hold_registrations(false);
    EXPECT_TRUE(succeeds(put));
    EXPECT_TRUE(holds(target.bytes(), seed));
  };
  // The target's region, and then this side's.
  expect_only_it_waits([&] { return a->peer.put(local, a->import(target)); }, 1);
  expect_only_it_waits([&] { return a->peer.put(other, a->import(target)); }, 2);
  EXPECT_EQ(a->peer.metrics().fallbacks, 0U) << a->peer.explain();
}

TEST_P(SimulatedSlowRegistration, ACancelAndAReleaseDoNotWaitForIt) {
  connect_rails();
  const Region known = b->memory(Memory::heap, size);
  const Region local = a->filled(Memory::heap, size, 1);
  must(a->peer.put(local, a->import(known)));
  clear(known.bytes());

  Region source = a->filled(Memory::allocated, size, 2);
  Future<void> cancelled = start_held([&] { return a->peer.put(source, a->import(known)); });
  cancelled.cancel();
  EXPECT_TRUE(fails(cancelled, Errc::cancelled));
  source.release();

  Region released = b->memory(Memory::allocated, size);
  Future<void> refused = start_held([&] { return a->peer.put(local, a->import(released)); });
  released.release();
  hold_registrations(false);
  EXPECT_TRUE(fails(refused, Errc::stale_key));
  EXPECT_TRUE(untouched(known.bytes()));
  EXPECT_TRUE(puts_and_reads());
}

TEST_P(SimulatedSlowRegistration, ARegionOfTerabytesIsReachedInPlaceAndPinnedOnce) {
  constexpr std::size_t huge = 2048 * GiB, piece = 256 * KiB;
  void* pages = ::mmap(nullptr, huge, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) GTEST_SKIP() << "this machine does not overcommit memory";
  const std::unique_ptr<void, void (*)(void*)> mapping{pages, [](void* at) { ::munmap(at, huge); }};
  simulated_verbs::change([](simulated_verbs::Fabric& fabric) {
    for (auto& card : fabric.cards) card.touches_pages = false;
  });
  connect_rails();
  const Region pool = b->context.register_memory(std::span{static_cast<std::byte*>(pages), huge});
  const Region local = a->filled(Memory::heap, piece, 1);
  for (const std::size_t offset : {std::size_t{0}, huge / 2 - piece / 2, huge - piece}) {
    EXPECT_TRUE(succeeds(a->peer.put(local, a->import(pool).slice(offset, piece))));
    EXPECT_TRUE(holds(pool.bytes().subspan(offset, piece), 1));
  }
  EXPECT_EQ(a->peer.metrics().fallbacks, 0U) << a->peer.explain();
  EXPECT_EQ(used(a->peer.metrics(), "put", "verbs frames").bytes, 0U);
  EXPECT_THAT(take_card_log().registrations_of(pool.bytes()), Each(::testing::Pair(::testing::_, 1U)));
}

TEST_P(SimulatedSlowRegistration, WindowsOpenAndCloseFromManyThreadsAtOnce) {
  constexpr std::size_t threads = 4, rounds = 8, piece = 64 * KiB;
  connect_rails({{"packing", "never"}});
  const Region local = a->filled(Memory::heap, piece, 1);
  const Region target = b->memory(Memory::heap, piece);
  const auto open = [&](Grant& grant) {
    grant = target.grant();
    must(a->peer.put(local, a->import(grant)));
  };
  std::vector<Grant> grants(threads * rounds);
  for (Grant& grant : grants) open(grant);
  const RemoteRegion last = a->import(grants.back());
  std::vector<std::jthread> closers;
  closers.reserve(threads);
  for (std::size_t thread = 0; thread < threads; ++thread) {
    closers.emplace_back([&, thread] {
      for (std::size_t round = 0; round < rounds; ++round) grants[thread * rounds + round] = {};
    });
  }
  for (std::size_t round = 0; round < rounds; ++round) {
    Grant grant;
    open(grant);
  }
  closers.clear();
  EXPECT_EQ(a->peer.metrics().paths_lost, 0U) << a->peer.explain();
  EXPECT_TRUE(fails(a->peer.put(local, last), Errc::revoked));
}

WEFT_ON_VERBS(SimulatedSlowRegistration);

}  // namespace
}  // namespace weft::test
