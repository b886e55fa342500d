// Learning about a message before finding room for it: probes, claims, and receives that allocate.
#include "support/traffic.hpp"

namespace weft::test {
namespace {

using Probe = MixedLanes;

TEST_P(Probe, ReportsSourceTagAndSizeOverAllLanesAndLeavesTheMessage) {
  for (const std::size_t size : small_and_large) {
    EXPECT_TRUE(nothing_waits(b->worker));
    Sends sends;
    sends.add(a->peer, Tag{0x11}, size, 1);
    must(a->peer.flush());
    sends.add(other->peer, Tag{0x22}, size + 1, 2);
    must(other->peer.flush());

    const auto expect_found = [&](const Match& match, const Message& wanted) {
      const std::optional<Message> found = must(b->worker.probe(match));
      ASSERT_TRUE(found.has_value());
      EXPECT_TRUE(found->source == wanted.source);
      EXPECT_EQ(found->tag.value, wanted.tag.value);
      EXPECT_EQ(found->size, wanted.size);
    };
    const Message first{b->peer, Tag{0x11}, size};
    const Message second{other->at_b, Tag{0x22}, size + 1};
    expect_found(Match::any(), first);
    expect_found(Tag{0x11}, first);
    expect_found(Match{Tag{0x20}, 0xf0}, second);
    expect_found(Match::any().from(other->at_b), second);
    EXPECT_TRUE(nothing_waits(b->worker, Match{Tag{0x22}}.from(b->peer)));

    EXPECT_TRUE(receives(b->worker, Match::any(), size, 1));
    EXPECT_TRUE(receives(b->worker, Match::any(), size + 1, 2));
    EXPECT_TRUE(sends.finish());
  }
}

WEFT_ON_EVERY_LINK(Probe);

using Claims = Pair;

TEST_P(Claims, KeepThatVeryMessageFromEveryOtherReceive) {
  for (const std::size_t size : small_and_large) {
    for (const bool claim_first : {true, false}) {
      Future<Claim> claiming;
      if (claim_first) claiming = b->worker.claim(Match::any());
      catch_up(b->worker);
      Sends sends;
      sends.add(a->peer, Tag{1}, size, 1);
      sends.add(a->peer, Tag{1}, size, 2);
      settle();
      if (!claim_first) claiming = b->worker.claim(Match::any());

      Claim claim = must(claiming);
      EXPECT_TRUE(claim.message().source == b->peer);
      EXPECT_EQ(claim.message().tag.value, 1U);
      EXPECT_TRUE(receives(b->worker, Match::any(), size, 2));
      EXPECT_TRUE(nothing_waits(b->worker));

      Bytes buffer(claim.message().size);
      EXPECT_EQ(must(b->worker.receive(std::move(claim), buffer)).size, size);
      EXPECT_TRUE(holds(buffer, 1));
      EXPECT_TRUE(sends.finish());
    }
  }
}

TEST_P(Claims, DiscardTheMessageAndFreeItsSenderWhenDropped) {
  for (const std::size_t size : small_and_large) {
    Sends sends;
    Future<void>& send = sends.add(a->peer, Tag{1}, size, 1);
    must(b->worker.claim(Tag{1}));
    const Result<void> result = wait(send);
    EXPECT_TRUE(result ? succeeds(result) : fails(result, Errc::withdrawn));
    EXPECT_TRUE(nothing_waits(b->worker));
    // A claim is discarded at the end of a turn, so a later call may be served first.
    EXPECT_TRUE(eventually([&] { return b->worker.metrics().unexpected_messages == 0; }));
  }
  EXPECT_TRUE(delivers(a->peer, b->worker));
}

TEST_P(Claims, StayWithTheCallerAfterAnArgumentError) {
  Sends sends;
  sends.add(a->peer, Tag{1}, large_size, 1);
  Claim claim = must(b->worker.claim(Tag{1}));
  const Region target = b->memory(Memory::allocated, large_size);
  EXPECT_TRUE(fails(b->worker.receive(std::move(claim), target.slice(1, large_size)), Errc::out_of_bounds));
  must(b->worker.receive(std::move(claim), target));  // NOLINT(bugprone-use-after-move): it was not taken.
  EXPECT_TRUE(holds(target.bytes(), 1));
  EXPECT_TRUE(sends.finish());
}

TEST_P(Claims, AreTruncatedLikeAnyMessage) {
  Sends sends;
  for (const std::size_t size : small_and_large) {
    sends.add(a->peer, Tag{1}, size, 1);
    Bytes buffer(size - 1);
    EXPECT_TRUE(fails(b->worker.receive(must(b->worker.claim(Tag{1})), buffer), Errc::truncated));
    EXPECT_TRUE(holds(buffer, 1));
  }
  EXPECT_TRUE(sends.finish());
}

WEFT_ON_EVERY_LINK(Claims);

using AllocatingReceive = Pair;

TEST_P(AllocatingReceive, GivesBytesThatOutliveLaterTrafficAndTheWorker) {
  std::vector<OwnedMessage> kept;
  Sends sends;
  for (const std::size_t size : small_and_large) {
    sends.add(a->peer, Tag{size}, size, size);
    const OwnedMessage message = must(b->worker.receive(Match::any()));
    EXPECT_EQ(message.size, size);
    EXPECT_TRUE(message.source == b->peer);
    kept.push_back(message);
  }
  EXPECT_TRUE(sends.finish());
  EXPECT_TRUE(delivers(a->peer, b->worker));
  b.reset();
  for (const OwnedMessage& message : kept) {
    EXPECT_EQ(message.bytes.size(), message.tag.value);
    EXPECT_TRUE(holds(message.bytes, message.tag.value));
  }
}

TEST_P(AllocatingReceive, StopsAtTheLimitAndNamesIt) {
  constexpr std::size_t limit = 256 * KiB;
  connect({{"max_allocated_message", std::to_string(limit)}});
  Sends sends;
  sends.add(a->peer, Tag{1}, limit + 1, 1);
  sends.add(a->peer, Tag{2}, limit, 2);
  EXPECT_TRUE(fails(b->worker.receive(Tag{1}), Errc::limit_exceeded, "WEFT_MAX_ALLOCATED_MESSAGE"));
  EXPECT_TRUE(holds(must(b->worker.receive(Tag{2})).bytes, 2));
}

TEST_P(AllocatingReceive, LeavesAMessageOverTheLimitAfterItFailed100000Receives) {
  connect({{"max_allocated_message", std::to_string(small_size - 1)}});
  std::vector<Future<OwnedMessage>> posted(emulated ? 5000 : 100'000);
  for (auto& receive : posted) receive = b->worker.receive(Tag{1});
  catch_up(b->worker);
  Sends sends;
  sends.add(a->peer, Tag{1}, small_size, 1);
  for (auto& receive : posted) ASSERT_TRUE(fails(receive, Errc::limit_exceeded));

  Bytes buffer(small_size);
  EXPECT_TRUE(succeeds(b->worker.receive(Tag{1}, buffer)));
  EXPECT_TRUE(holds(buffer, 1));
  EXPECT_TRUE(sends.finish());
}

TEST_P(AllocatingReceive, KeepsItsBytesForASendThatItsContinuationReturns) {
  auto echo =
      b->worker.receive(Tag{1}).then([&](const OwnedMessage& message) { return b->peer.send(Tag{2}, message.bytes); });
  Sends sends;
  EXPECT_TRUE(succeeds(a->peer.send(Tag{1}, a->filled(Memory::heap, large_size, 1))));
  // Would reuse the first message's memory, if that had been freed.
  sends.add(a->peer, Tag{3}, large_size, 2);
  EXPECT_TRUE(holds(must(b->worker.receive(Tag{3})).bytes, 2));

  EXPECT_TRUE(receives(a->worker, Tag{2}, large_size, 1));
  EXPECT_TRUE(succeeds(echo));
  EXPECT_TRUE(sends.finish());
}

WEFT_ON_EVERY_LINK(AllocatingReceive);

}  // namespace
}  // namespace weft::test
