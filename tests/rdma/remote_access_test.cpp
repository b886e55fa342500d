// The card reaches a target's memory without its worker, and stops doing so when the key ends.
#include "rdma/support/verbs_pair.hpp"

#include <set>

namespace weft::test {
namespace {

class RemoteAccess : public VerbsPair {
 protected:
  static constexpr std::size_t size = 512 * KiB;

  /// The outcome, with only `a` driven.
  template <class T>
  Result<T> unaided(Future<T> future) {
    EXPECT_TRUE(drive_until(a->worker, [&] { return future.ready(); })) << "it needs the target's worker";
    return wait(future);
  }
  [[nodiscard]] Future<void> put_all(const Region& local, const RemoteRegion& remote) const {
    return a->peer.put(local, remote, {}, Completion::visible_at_target);
  }
  /// Queue pairs that an access error broke are rebuilt, and carry data again.
  void expect_recovery(const std::map<std::string, std::size_t>& paths) {
    EXPECT_TRUE(eventually([&] { return queue_pairs_up(a->peer.metrics()) == paths; })) << a->peer.explain();
    EXPECT_TRUE(puts_and_reads());
    EXPECT_EQ(a->peer.metrics().fallbacks, 0U) << a->peer.explain();
  }
};

TEST_P(RemoteAccess, PutsAndReadsNeedTheTargetsWorkerOnlyForAKeysFirstUse) {
  connect_rails();
  for (const Verb verb : all_verbs) {
    for (const Layout& layout : {one_block(size), scattered(32, {16 * KiB})}) {
      const Transfer transfer{*a, *b, {verb}, layout};
      ASSERT_TRUE(transfer.run());
      clear(transfer.destination());
      EXPECT_TRUE(succeeds(unaided(transfer.start()))) << name_of(verb);
      EXPECT_TRUE(transfer.arrived()) << name_of(verb);
    }
  }
}

TEST_P(RemoteAccess, RevokingAmidPutsStopsThemAndTheEndpointWorksOn) {
  connect_rails();
  const auto paths = queue_pairs_up(a->peer.metrics());
  const Region local = a->filled(Memory::heap, size, 1);
  const Region target = b->memory(Memory::heap, size);
  Grant grant = target.grant();
  const RemoteRegion remote = a->import(grant);
  must(put_all(local, remote));

  // Far more than the paths take at a time.
  std::vector<Future<void>> puts(256);
  for (Future<void>& put : puts) put = put_all(local, remote);
  ASSERT_TRUE(drive_until(a->worker, [&] { return puts.front().ready(); }));
  ASSERT_FALSE(puts.back().ready());
  Future<void> revoked = grant.revoke();
  ASSERT_TRUE(revoked.ready()) << "the card's access ends before the call returns";
  clear(target.bytes());

  EXPECT_TRUE(fails(puts.back(), Errc::revoked));
  puts.pop_back();
  for (Future<void>& put : puts) {
    if (const Result<void> outcome = wait(put); !outcome) {
      EXPECT_TRUE(fails(outcome, Errc::revoked));
    }
  }
  expect_recovery(paths);
  EXPECT_TRUE(untouched(target.bytes()));
}

TEST_P(RemoteAccess, RevokingOneGrantSparesTheTransfersBesideIt) {
  connect_rails();
  const Region local = a->filled(Memory::heap, size, 1);
  const Region target = b->memory(Memory::heap, 2 * size);
  Grant ended = target.grant(0, size, Access::read_write);
  const Grant kept = target.grant(size, size, Access::read_write);
  must(put_all(local, a->import(ended)));
  must(put_all(local, a->import(kept)));
  clear(target.bytes());
  must(ended.revoke());

  // These share queue pairs, and the first one's access error flushes the second.
  Future<void> refused = put_all(local, a->import(ended));
  Future<void> allowed = put_all(local, a->import(kept));
  EXPECT_TRUE(fails(refused, Errc::revoked));
  EXPECT_TRUE(succeeds(allowed));
  EXPECT_TRUE(untouched(target.bytes().first(size)));
  EXPECT_TRUE(holds(target.bytes().last(size), 1));
}

TEST_P(RemoteAccess, AKeyThatTheCardKnewGoesStaleWithItsRegion) {
  connect_rails();
  const auto paths = queue_pairs_up(a->peer.metrics());
  const Region local = a->memory(Memory::heap, size);
  Bytes memory(size);
  for (const Verb verb : all_verbs) {
    SCOPED_TRACE(name_of(verb));
    Region target = b->context.register_memory(memory);
    const RemoteRegion stale = a->import(target);
    must(put_all(local, stale));
    // The same memory under a new key, which the card may give the place of the old one.
    target.release();
    target = b->context.register_memory(memory);
    must(put_all(local, a->import(target)));

    fill(local.bytes(), 1);
    fill(memory, 2);
    EXPECT_TRUE(fails(verb == Verb::put ? put_all(local, stale) : a->peer.read(local, stale), Errc::stale_key));
    EXPECT_TRUE(holds(local.bytes(), 1));
    EXPECT_TRUE(holds(memory, 2));
    expect_recovery(paths);
  }
}

TEST_P(RemoteAccess, AnOldGrantNeverOpensALaterOne) {
  // A card tells the uses of one memory window apart by only eight bits.
  constexpr std::size_t grants = 260;
  constexpr std::size_t page = 4 * KiB;
  connect_rails({{"paths", "1"}, {"max_rails", "1"}, {"packing", "never"}}, 1);
  const Region local = a->filled(Memory::heap, page, 1);
  const Region target = b->memory(Memory::heap, page);
  // Each of these is tried once, when a different number of grants has come after it.
  std::vector<RemoteRegion> old;
  for (std::size_t i = 0; i < grants; ++i) {
    Grant grant = target.grant();
    old.push_back(a->import(grant));
    must(put_all(local, old.back()));
    if (i + 1 == grants) {
      clear(target.bytes());
      for (const std::size_t age : {1, 255, 256, 257}) {
        EXPECT_TRUE(fails(put_all(local, old[i - age]), {Errc::revoked, Errc::stale_key})) << age << " grants ago";
      }
    }
    must(grant.revoke());
  }
  EXPECT_TRUE(untouched(target.bytes()));
}

TEST_P(RemoteAccess, AtomicsAreTheTargetWorkersUnlessItGivesThemToTheCard) {
  if (ports[0].limits.atomic_cap == IBV_ATOMIC_NONE) GTEST_SKIP() << "this card has no atomics";
  const Settings by_card{{"rdma_atomics", "card"}};
  connect_rails({}, by_card, 2);
  const Region at_a = a->memory(Memory::heap, 8);
  EXPECT_EQ(must(b->peer.fetch_add(b->import(at_a), 5)), 0U);
  EXPECT_EQ(load_word(at_a.bytes()), 5U);
  EXPECT_EQ(take_card_log().atomics, 0U);

  const Region at_b = b->memory(Memory::heap, 16);
  const RemoteSlice word = a->import(at_b).slice(8, 8);
  EXPECT_EQ(must(a->peer.fetch_add(word, 0x0102)), 0U);
  EXPECT_EQ(unaided(a->peer.fetch_add(word, 1)).value(), 0x0102U);
  EXPECT_EQ(unaided(a->peer.compare_swap(word, 7, 8)).value(), 0x0103U);
  EXPECT_EQ(unaided(a->peer.compare_swap(word, 0x0103, 9)).value(), 0x0103U);
  EXPECT_EQ(unaided(a->peer.swap(word, 10)).value(), 9U);
  EXPECT_EQ(load_word(at_b.bytes(), 8), 10U);
  EXPECT_EQ(load_word(at_b.bytes(), 0), 0U);
  EXPECT_GE(take_card_log().atomics, 5U);
  EXPECT_EQ(used(a->peer.metrics(), "atomic", "verbs card").operations, 5U) << describe(a->peer.metrics());
}

TEST_P(RemoteAccess, ACardsAtomicsFromTwoPeersEachCountOnce) {
  constexpr std::size_t adds = 64;
  if (ports[0].limits.atomic_cap == IBV_ATOMIC_NONE) GTEST_SKIP() << "this card has no atomics";
  connect_rails({{"rdma_atomics", "card"}});
  const Guest& guest = add_peer();
  const Region counter = b->memory(Memory::heap, 8);
  Grant grant = counter.grant();
  std::vector<Future<std::uint64_t>> futures;
  for (std::size_t i = 0; i < adds; ++i) {
    const Side& side = i % 2 == 0 ? std::as_const(*a) : guest;
    futures.push_back(side.peer.fetch_add(side.import(grant), 1));
  }
  std::set<std::uint64_t> seen;
  for (auto& future : futures) seen.insert(must(future));
  EXPECT_EQ(seen.size(), adds);
  EXPECT_EQ(must(b->worker.wait_counter(counter, adds)), adds);

  const RemoteRegion revoked = a->import(grant);
  must(grant.revoke());
  EXPECT_TRUE(fails(a->peer.fetch_add(revoked, 1), Errc::revoked));
  EXPECT_EQ(load_word(counter.bytes()), adds);
}

WEFT_ON_VERBS(RemoteAccess);

}  // namespace
}  // namespace weft::test
