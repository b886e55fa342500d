// A peer that was never given a key gets nowhere with the card's rkey for it.
#include "rdma/support/verbs_pair.hpp"

namespace weft::test {
namespace {

/// `b` owns the memory, `a` holds the key, and a guest of `b`'s guesses.
class Strangers : public VerbsPair {
 protected:
  static constexpr std::size_t size = 512 * KiB, piece = 4 * KiB;

  void connect_three(const CardLimits& limits = {}) {
    limit_cards(limits);
    connect_rails(
        {{"paths", "1"}, {"net_devices", ports[0].name()}, {"packing", "never"}, {"rendezvous_protocol", "read"}}, 1);
    EXPECT_TRUE(puts_and_reads(piece));  // The holder's path is connected from here on.
    guest = &add_peer();
    pool = b->filled(Memory::heap, 2 * size, 1);
    // The guest has a part of the same region, so it knows where that lies.
    guests_grant = pool.grant(size, piece, Access::read_write);
    clear(pool.bytes().last(size));
    scratch = guest->memory(Memory::heap, piece);
    must(guest->peer.read(scratch, guest->import(guests_grant)));
    take_card_log();
  }
  void TearDown() override {
    guests_grant = {};
    pool = {};
    scratch = {};
    VerbsPair::TearDown();
  }

  /// The card refuses the guess, at the cost of a path. The operation then goes again, to the guest's own grant.
  void expect_refused(Verb verb, const CardLog::Way& guess) {
    const std::uint64_t lost = guest->peer.metrics().paths_lost;
    const RemoteRegion own = guest->import(guests_grant = pool.grant(size, piece, Access::read_write));
    misdirect_next_transfer(guess);
    must(verb == Verb::put ? guest->peer.put(scratch, own, {}, Completion::visible_at_target)
                           : guest->peer.read(scratch, own));
    EXPECT_GT(guest->peer.metrics().paths_lost, lost) << name_of(verb);
    EXPECT_TRUE(untouched(scratch.bytes())) << name_of(verb);
  }

  static CardLog::Way only_way_in() {
    const CardLog log = take_card_log();
    EXPECT_EQ(log.ways_in.size(), 1U);
    return log.ways_in.at(0);
  }

  Guest* guest = nullptr;
  Region pool;
  Region scratch;
  Grant guests_grant;
};

TEST_P(Strangers, CannotUseAnotherPeersGrant) {
  if (ports[0].limits.max_mw == 0) GTEST_SKIP() << "this card has no memory windows";
  connect_three();
  const Grant grant = pool.grant(0, size, Access::read_write);
  const Region copy = a->memory(Memory::heap, size);
  must(a->peer.read(copy, a->import(grant)));
  const CardLog::Way way = only_way_in();
  for (const Verb verb : all_verbs) expect_refused(verb, way);

  // The very same guess is good on the holder's queue pair.
  const Region other = a->memory(Memory::heap, piece);
  misdirect_next_transfer(way);
  must(a->peer.read(other, a->import(grant).slice(piece, piece)));
  EXPECT_TRUE(holds(other.bytes(), 1));
  EXPECT_TRUE(holds(pool.bytes().first(size), 1));
  EXPECT_EQ(a->peer.metrics().paths_lost, 0U);
}

TEST_P(Strangers, CannotReadAMessageThatWaitsForAnotherPeer) {
  if (ports[0].limits.max_mw == 0) GTEST_SKIP() << "this card has no memory windows";
  connect_three();
  Future<void> sent = b->peer.send(Tag{1}, pool.slice(0, size));
  settle();
  expect_refused(Verb::read, only_way_in());
  EXPECT_TRUE(receives(a->worker, Tag{1}, size, 1));
  EXPECT_TRUE(succeeds(sent));
}

TEST_P(Strangers, DoNotKnowTheAddressOfMemoryThatTakesNoWindow) {
  connect_three();
  const Bytes bare = pattern(size, 2);
  std::vector<std::uint64_t> shifts;
  for (int round = 0; round < 2; ++round) {
    take_card_log();
    Future<void> sent = b->peer.send(Tag{1}, bare);
    settle();
    const CardLog::Way way = only_way_in();
    const auto in_process = reinterpret_cast<std::uintptr_t>(bare.data());
    shifts.push_back(way.address - in_process);
    expect_refused(Verb::read, {in_process + (round == 0 ? 0 : shifts[0]), way.key});
    EXPECT_TRUE(receives(a->worker, Tag{1}, size, 2));
    EXPECT_TRUE(succeeds(sent));
  }
  EXPECT_NE((shifts[1] - shifts[0]) % (std::uint64_t{1} << 48U), 0U) << "the addresses are counted, and not drawn";
}

TEST_P(Strangers, CannotUseAGrantOnACardWithoutWindows) {
  connect_three({.has_memory_windows = false});
  const Grant grant = pool.grant(0, size, Access::read_write);
  const Region copy = a->memory(Memory::heap, size);
  must(a->peer.read(copy, a->import(grant)));
  const CardLog::Way guess{reinterpret_cast<std::uintptr_t>(pool.data()), only_way_in().key};
  for (const Verb verb : all_verbs) expect_refused(verb, guess);
  EXPECT_TRUE(holds(pool.bytes().first(size), 1));
}

WEFT_ON_VERBS(Strangers);

}  // namespace
}  // namespace weft::test
