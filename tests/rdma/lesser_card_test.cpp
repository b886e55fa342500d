// Every limit comes from the device: cards that can do less carry the same traffic.
#include "rdma/support/verbs_pair.hpp"

namespace weft::test {
namespace {

class LesserCard : public VerbsPair {
 protected:
  void connect_with(const CardLimits& limits, Settings settings = {}) {
    limit_cards(limits);
    connect_rails(settings.set("max_rails", 1), 1);
  }

  /// Messages, lists, an atomic and a revocation, each checked.
  void expect_everything_works() {
    Sends sends;
    for (const std::size_t size : {std::size_t{8}, 12 * KiB, 300 * KiB}) {
      sends.add(a->peer, Tag{1}, size, size);
      EXPECT_TRUE(receives(b->worker, Tag{1}, size, size));
    }
    EXPECT_TRUE(sends.finish());

    // Pieces that could share a request, and more separate ones than a short queue holds.
    Layout layout;
    for (std::size_t i = 0; i < 48; ++i) layout.push_back({i * 8 * KiB, i * (i < 8 ? 4 : 5) * KiB, 4 * KiB});
    for (const Verb verb : all_verbs) EXPECT_TRUE(Transfer(*a, *b, {verb}, layout).run()) << name_of(verb);

    const Region local = a->filled(Memory::heap, 32 * KiB, 1);
    const Region target = b->memory(Memory::heap, 32 * KiB);
    EXPECT_EQ(must(a->peer.fetch_add(a->import(target).slice(0, 8), 3)), 0U);
    EXPECT_EQ(load_word(target.bytes()), 3U);

    Grant grant = target.grant();
    const RemoteRegion granted = a->import(grant);
    EXPECT_TRUE(succeeds(a->peer.put(local, granted, {}, Completion::visible_at_target)));
    EXPECT_TRUE(holds(target.bytes(), 1));
    EXPECT_EQ(a->peer.metrics().paths_lost, 0U) << a->peer.explain();
    must(grant.revoke());
    clear(target.bytes());
    EXPECT_TRUE(fails(a->peer.put(local, granted, {}, Completion::visible_at_target), Errc::revoked));
    EXPECT_TRUE(untouched(target.bytes()));
  }

  void expect_no_slower_way(const CardLimits& limits, const Settings& settings = {}) {
    connect_with(limits, settings);
    EXPECT_TRUE(puts_and_reads());
    expect_everything_works();
    EXPECT_EQ(a->peer.metrics().fallbacks, 0U) << a->peer.explain();
  }
};

TEST_P(LesserCard, WithoutSharedReceiveQueues) { expect_no_slower_way({.has_shared_receive_queues = false}); }
TEST_P(LesserCard, WithoutMemoryWindows) { expect_no_slower_way({.has_memory_windows = false}); }
TEST_P(LesserCard, WithOneScatterEntry) { expect_no_slower_way({.max_scatter_entries = 1}); }
TEST_P(LesserCard, WithShortQueues) { expect_no_slower_way({.max_queue_depth = 16, .max_reads_in_flight = 1}); }
TEST_P(LesserCard, WithoutInlineSends) { expect_no_slower_way({.max_inline_bytes = 0}); }
TEST_P(LesserCard, WithASmallLargestMessage) { expect_no_slower_way({.max_message_bytes = 32 * KiB}); }

TEST_P(LesserCard, WithoutAtomicsTheWorkerAppliesThem) {
  connect_with({.has_atomics = false}, {{"rdma_atomics", "card"}});
  expect_everything_works();
  EXPECT_EQ(used(a->peer.metrics(), "atomic", "verbs card").operations, 0U);
}

TEST_P(LesserCard, WithASmallLargestRegistrationMemoryIsRegisteredInParts) {
  expect_no_slower_way({.max_registration_bytes = 256 * KiB});
  EXPECT_TRUE(puts_and_reads(MiB + 3));
  EXPECT_TRUE(delivers(a->peer, b->worker));
  EXPECT_EQ(a->peer.metrics().fallbacks + b->peer.metrics().fallbacks, 0U) << a->peer.explain() << b->peer.explain();
}

TEST_P(LesserCard, WithAllOfThoseAtOnce) {
  connect_with({.has_shared_receive_queues = false,
                .has_atomics = false,
                .has_memory_windows = false,
                .max_scatter_entries = 1,
                .max_queue_depth = 16,
                .max_reads_in_flight = 1,
                .max_inline_bytes = 0,
                .max_message_bytes = 32 * KiB,
                .max_registration_bytes = 256 * KiB});
  expect_everything_works();
}

TEST_P(LesserCard, WithoutReliableConnectionsTcpStandsInAndSaysSo) {
  limit_cards({.has_reliable_connections = false});
  EXPECT_TRUE(fails(try_connect({}, {}), Errc::unreachable, "RC"));
  connect({{"transports", "verbs,tcp"}});
  expect_everything_works();
  EXPECT_TRUE(fell_back(a->peer, "tcp stands in for verbs"));
  EXPECT_TRUE(fell_back(a->peer, "RC"));
  EXPECT_GT(used(a->peer.metrics(), "put", "tcp").bytes, 0U) << describe(a->peer.metrics());
}

TEST_P(LesserCard, APeerThatCannotBeFoundBlocksTheListenerOnceAndNotForEachPath) {
  limit_cards({.finds_peers = false});
  take_card_log();
  connect({{"transports", "verbs,tcp"}, {"net_devices", ports[0].name()}, {"paths", "8"}});
  EXPECT_TRUE(fell_back(a->peer, "tcp stands in for verbs"));
  EXPECT_LE(take_card_log().routes.size(), 2U);
}

WEFT_ON_VERBS(LesserCard);

}  // namespace
}  // namespace weft::test
