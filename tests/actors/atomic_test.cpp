// Remote atomics on 8-byte words.
#include "support/freeze.hpp"
#include "support/traffic.hpp"

#include <limits>
#include <set>

namespace weft::test {
namespace {

using Atomics = Pair;

TEST_P(Atomics, GiveTheValueFromBeforeAndChangeOnlyTheirWord) {
  constexpr std::uint64_t most = std::numeric_limits<std::uint64_t>::max();
  for (const Memory kind : all_memory) {
    const Region words = b->memory(kind, 24);
    const RemoteSlice word = a->import(words).slice(8, 8);
    EXPECT_EQ(must(a->peer.fetch_add(word, 4 * GiB + 1)), 0U);
    EXPECT_EQ(must(a->peer.swap(word, most)), 4 * GiB + 1);
    EXPECT_EQ(must(a->peer.fetch_add(word, 3)), most);
    EXPECT_EQ(load_word(words.bytes(), 8), 2U);
    EXPECT_TRUE(untouched(words.bytes().first(8)));
    EXPECT_TRUE(untouched(words.bytes().last(8)));
  }
  EXPECT_EQ(used(a->peer.metrics(), "atomic").operations, 6U);
}

TEST_P(Atomics, CompareSwapWritesOnlyOnAMatch) {
  for (const Memory kind : all_memory) {
    const Region word = b->memory(kind, 8);
    store_word(word.bytes(), 0, 5);
    EXPECT_EQ(must(a->peer.compare_swap(a->import(word), 4 * GiB + 5, 9)), 5U);
    EXPECT_EQ(load_word(word.bytes()), 5U);
    EXPECT_EQ(must(a->peer.compare_swap(a->import(word), 5, 9)), 5U);
    EXPECT_EQ(load_word(word.bytes()), 9U);
  }
}

TEST_P(Atomics, NeedAnAlignedWholeWord) {
  for (const Memory kind : all_memory) {
    const Region words = b->memory(kind, 16);
    const RemoteRegion remote = a->import(words);
    EXPECT_TRUE(fails(a->peer.fetch_add(remote.slice(4, 8), 1), Errc::misaligned));
    EXPECT_TRUE(fails(a->peer.swap(remote.slice(1, 8), 1), Errc::misaligned));
    EXPECT_TRUE(fails(a->peer.compare_swap(remote.slice(16, 8), 0, 1), Errc::out_of_bounds));
    EXPECT_TRUE(fails(a->peer.fetch_add(remote.slice(0, 4), 1), {Errc::invalid_argument, Errc::length_mismatch}));

    const Grant odd = words.grant(4, 8, Access::read_write);
    EXPECT_TRUE(fails(a->peer.fetch_add(a->import(odd), 1), Errc::misaligned));
    EXPECT_TRUE(untouched(words.bytes()));
  }
}

TEST_P(Atomics, SayThatTheyMayHaveBeenAppliedIfCancelledAfterSending) {
  const Region word = b->memory(Memory::heap, 8);
  {
    const Freeze freeze{b->worker};
    auto add = a->peer.fetch_add(a->import(word), 1);
    catch_up(a->worker);
    add.cancel();
    EXPECT_TRUE(fails(add, Errc::cancelled, "applied"));
  }
  // The late answer must not be taken for that of the next atomic.
  const Region next = b->memory(Memory::heap, 8);
  store_word(next.bytes(), 0, 42);
  EXPECT_EQ(must(a->peer.fetch_add(a->import(next), 1)), 42U);
  EXPECT_LE(load_word(word.bytes()), 1U);
}

WEFT_ON_EVERY_LINK(Atomics);

using AtomicsOverMixedLanes = MixedLanes;

TEST_P(AtomicsOverMixedLanes, NeverGiveTwoPeersTheSameValue) {
  constexpr std::size_t rounds = 1000;
  const Guest& third = add_peer();
  const std::array<const Side*, 3> sides{a.get(), other, &third};
  for (const Memory kind : all_memory) {
    const Region word = b->memory(kind, 8);
    const std::array remotes{sides[0]->import(word), sides[1]->import(word), sides[2]->import(word)};
    std::vector<Future<std::uint64_t>> adds(rounds * sides.size());
    for (std::size_t i = 0; i < adds.size(); ++i) {
      adds[i] = sides[i % sides.size()]->peer.fetch_add(remotes[i % sides.size()], 1);
    }
    std::set<std::uint64_t> seen;
    for (Future<std::uint64_t>& add : adds) seen.insert(must(add));
    EXPECT_EQ(seen.size(), adds.size()) << kind;
    EXPECT_EQ(load_word(word.bytes()), adds.size()) << kind;
  }
}

Future<void> increment_by_compare_swap(Endpoint peer, RemoteSlice word, int times) {
  std::uint64_t expected = 0;
  while (times > 0) {
    const std::uint64_t found = co_await peer.compare_swap(word, expected, expected + 1);
    if (found == expected) --times;
    expected = found == expected ? found + 1 : found;
  }
}

TEST_P(AtomicsOverMixedLanes, LetOnlyOneCompareSwapWin) {
  for (const Memory kind : all_memory) {
    const Region word = b->memory(kind, 8);
    must(when_all(increment_by_compare_swap(a->peer, a->import(word), 100),
                  increment_by_compare_swap(other->peer, other->import(word), 100)));
    EXPECT_EQ(load_word(word.bytes()), 200U) << kind;
  }
}

WEFT_ON_EVERY_LINK(AtomicsOverMixedLanes);

}  // namespace
}  // namespace weft::test
