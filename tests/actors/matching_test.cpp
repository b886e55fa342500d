// Which receive gets which message: by tag, mask and source, in order, over all lanes and at any depth.
#include "support/traffic.hpp"

#include <algorithm>
#include <numeric>
#include <random>

namespace weft::test {
namespace {

using Matching = Pair;

TEST_P(Matching, ComparesAll64BitsOfTheTag) {
  std::vector<std::uint64_t> tags{0, Match::all_bits};
  for (int bit = 0; bit < 64; ++bit) tags.push_back(std::uint64_t{1} << bit);
  Sends sends;
  for (const std::uint64_t tag : tags) sends.add(a->peer, Tag{tag}, small_size, tag);
  std::ranges::reverse(tags);
  for (const std::uint64_t tag : tags) EXPECT_TRUE(receives(b->worker, Tag{tag}, small_size, tag)) << tag;
  EXPECT_TRUE(sends.finish());
}

TEST_P(Matching, ComparesOnlyTheBitsOfTheMaskAndReportsTheRealTag) {
  const Match masked{Tag{0x7ff}, 0xf00};
  auto posted = b->worker.receive(masked);
  catch_up(b->worker);
  for (const std::uint64_t tag : {0x6ff, 0x1712, 0x734}) a->peer.send(Tag{tag}, {});
  settle();
  EXPECT_EQ(must(posted).tag.value, 0x1712U);
  EXPECT_EQ(must(b->worker.receive(masked)).tag.value, 0x734U);
  EXPECT_TRUE(nothing_waits(b->worker, masked));
  EXPECT_EQ(must(b->worker.receive(Match::any())).tag.value, 0x6ffU);
}

TEST_P(Matching, KeepsTheOrderSentWhateverTheSizeAndProtocol) {
  const std::array sizes{large_size, small_size, std::size_t{0}, 200 * KiB, std::size_t{1}, 16 * KiB, small_size};
  for (const bool receives_first : {true, false}) {
    std::vector<Future<OwnedMessage>> messages(sizes.size());
    const auto post_receives = [&] {
      for (std::size_t i = 0; i < sizes.size(); ++i) messages[i] = b->worker.receive(i % 2 ? Match::any() : Tag{1});
      catch_up(b->worker);
    };
    if (receives_first) post_receives();
    std::vector<Bytes> payloads(sizes.size());
    std::vector<Future<void>> sends(sizes.size());
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      payloads[i] = pattern(sizes[i], i);
      sends[i] = i % 3 == 1 ? a->peer.send_sync(Tag{1}, payloads[i]) : a->peer.send(Tag{1}, payloads[i]);
    }
    settle();
    if (!receives_first) post_receives();

    for (std::size_t i = 0; i < sizes.size(); ++i) {
      const OwnedMessage message = must(messages[i]);
      EXPECT_EQ(message.size, sizes[i]);
      EXPECT_TRUE(holds(message.bytes, i)) << "message " << i;
    }
    EXPECT_TRUE(all_succeed(sends));
  }
}

TEST_P(Matching, GivesAWildcardTheOldestMessageAcrossTags) {
  const std::array<std::uint64_t, 5> tags{9, 3, 9, 1, 3};
  Sends sends;
  for (std::size_t i = 0; i < tags.size(); ++i) sends.add(a->peer, Tag{tags[i]}, small_and_large[i % 2], i);
  settle();
  for (std::size_t i = 0; i < tags.size(); ++i) {
    EXPECT_TRUE(receives(b->worker, Match::any(), small_and_large[i % 2], i));
  }
  EXPECT_TRUE(sends.finish());
}

TEST_P(Matching, PrefersTheEarliestReceiveWildcardOrNot) {
  const std::array<Match, 5> matches{Tag{7}, Match{Tag{7}}.from(b->peer), Match{Tag{7}, 0xf}, Match::any(),
                                     Match::any().from(b->peer)};
  std::array<std::size_t, matches.size()> order{};
  std::iota(order.begin(), order.end(), 0);
  do {
    std::array<Future<OwnedMessage>, matches.size()> messages;
    for (std::size_t i = 0; i < order.size(); ++i) messages[i] = b->worker.receive(matches[order[i]]);
    catch_up(b->worker);
    Sends sends;
    for (std::size_t i = 0; i < order.size(); ++i) sends.add(a->peer, Tag{7}, 8, i);
    for (std::size_t i = 0; i < order.size(); ++i) {
      ASSERT_TRUE(holds(must(messages[i]).bytes, i)) << ::testing::PrintToString(order);
    }
    ASSERT_TRUE(sends.finish());
  } while (std::ranges::next_permutation(order).found);
}

TEST_P(Matching, CarriesEverySizeAroundEachPowerOfTwoBothWays) {
  Sends sends;
  for (std::size_t power = 2; power <= 512 * KiB; power *= 2) {
    for (const std::size_t size : {power - 1, power, power + 1}) {
      sends.add(a->peer, Tag{1}, size, size);
      sends.add(b->peer, Tag{1}, size, size + 1);
      ASSERT_TRUE(receives(b->worker, Tag{1}, size, size)) << size;
      ASSERT_TRUE(receives(a->worker, Tag{1}, size, size + 1)) << size;
    }
  }
  EXPECT_TRUE(sends.finish());
}

TEST_P(Matching, WritesNoMoreThanTheMessageIntoALargerBuffer) {
  Sends sends;
  for (const std::size_t size : small_and_large) {
    Bytes buffer(size + 64);
    sends.add(a->peer, Tag{1}, size, 1);
    EXPECT_EQ(must(b->peer.receive(Tag{1}, std::span{buffer}.subspan(1))).size, size);
    EXPECT_TRUE(untouched(std::span{buffer}.first(1)));
    EXPECT_TRUE(holds(std::span{buffer}.subspan(1, size), 1));
    EXPECT_TRUE(untouched(std::span{buffer}.last(63)));
  }
  EXPECT_TRUE(sends.finish());
}

WEFT_ON_EVERY_LINK(Matching);

using MatchingOverMixedLanes = MixedLanes;

TEST_P(MatchingOverMixedLanes, TakesOnlyTheSourceAskedFor) {
  for (const std::size_t size : small_and_large) {
    Bytes buffer(size);
    auto posted = other->at_b.receive(Tag{1}, buffer);
    Sends sends;
    sends.add(a->peer, Tag{1}, size, 1);
    settle();
    EXPECT_FALSE(posted.ready());

    sends.add(other->peer, Tag{1}, size, 2);
    sends.add(other->peer, Tag{1}, size, 3);
    EXPECT_TRUE(must(posted).source == other->at_b);
    EXPECT_TRUE(holds(buffer, 2));
    EXPECT_TRUE(receives(b->worker, Match::any().from(other->at_b), size, 3));
    EXPECT_TRUE(receives(b->worker, Match{Tag{1}}.from(b->peer), size, 1));
    EXPECT_TRUE(sends.finish());
  }
}

TEST_P(MatchingOverMixedLanes, LetsExactlyOneMessageClaimAnAnySourceReceive) {
  // The two senders race for one receive, which ends eagerly, by rendezvous or with an error.
  for (const std::size_t size_from_a : small_and_large) {
    for (const std::size_t size_from_other : small_and_large) {
      for (const std::size_t room : {large_size, small_size / 2}) {
        Bytes buffer(room);
        auto contested = b->worker.receive(Tag{1}, buffer);
        catch_up(b->worker);
        Sends sends;
        sends.add(a->peer, Tag{1}, size_from_a, 1);
        sends.add(other->peer, Tag{1}, size_from_other, 2);
        const Result<Message> winner = wait(contested);
        const OwnedMessage loser = must(b->worker.receive(Tag{1}));

        const bool a_won = loser.source == other->at_b;
        const std::size_t size = a_won ? size_from_a : size_from_other;
        EXPECT_EQ(loser.size, a_won ? size_from_other : size_from_a);
        EXPECT_TRUE(holds(loser.bytes, a_won ? 2 : 1));
        EXPECT_TRUE(holds(std::span{buffer}.first(std::min(size, room)), a_won ? 1 : 2));
        if (size > room) {
          EXPECT_TRUE(fails(winner, Errc::truncated));
        } else {
          EXPECT_TRUE(winner->source == (a_won ? b->peer : other->at_b));
          EXPECT_TRUE(untouched(std::span{buffer}.subspan(size)));
        }
        EXPECT_TRUE(sends.finish());
        EXPECT_TRUE(nothing_waits(b->worker));
      }
    }
  }
}

TEST_P(MatchingOverMixedLanes, KeepsEachSendersOrderInAStreamFromBoth) {
  constexpr std::size_t count = 60;
  const auto size_of = [](std::size_t number) { return number % 10 == 0 ? 200 * KiB : number; };
  Sends sends;
  std::vector<Future<OwnedMessage>> messages;
  for (std::size_t i = 0; i < count; ++i) {
    for (const Endpoint& sender : {a->peer, other->peer}) {
      messages.push_back(b->worker.receive(Match::any()));
      sends.add(sender, Tag{i}, size_of(i), i);
    }
  }
  std::array<std::size_t, 2> next{};
  for (Future<OwnedMessage>& future : messages) {
    const OwnedMessage message = must(future);
    const std::size_t number = next[message.source == b->peer ? 0 : 1]++;
    ASSERT_EQ(message.tag.value, number);
    EXPECT_EQ(message.size, size_of(number));
    EXPECT_TRUE(holds(message.bytes, number));
  }
  EXPECT_TRUE(sends.finish());
}

TEST_P(MatchingOverMixedLanes, KeepsAnAnySourceReceiveOpenWhenOnePeerGoes) {
  auto any_source = b->worker.receive(Tag{1});
  must(a->peer.close());
  must(b->peer.closed());
  must(other->peer.send(Tag{1}, {}));
  EXPECT_TRUE(must(any_source).source == other->at_b);
}

WEFT_ON_EVERY_LINK(MatchingOverMixedLanes);

/// A receive may take its message straight from the ring, before the receiver's worker has seen it.
class MatchingInTheRing : public Pair {
 protected:
  /// A receive from any source looks in the lane of the peer whose message the worker read last.
  void SetUp() override {
    Pair::SetUp();
    warm_up();
  }
  void warm_up() {
    auto receive = b->worker.receive(Tag{0}, buffer);
    put_in_ring(*a, Tag{0}, 0);
    must(receive);
  }

  /// Does not drive `b`.
  static void put_in_ring(const Side& sender, Tag tag, std::uint64_t seed) {
    const Bytes payload = pattern(small_size, seed);
    auto send = sender.peer.send(tag, payload);
    sender.worker.progress();
    EXPECT_TRUE(send.ready());
    must(send);
  }

  ::testing::AssertionResult next_holds(const Match& match, std::uint64_t seed) {
    must(b->worker.receive(match, buffer));
    return holds(buffer, seed);
  }

  Bytes buffer = Bytes(small_size);
};

TEST_P(MatchingInTheRing, CompletesTheReceiveInsideItsCall) {
  put_in_ring(*a, Tag{1}, 1);
  auto receive = b->worker.receive(Match::any(), buffer);
  EXPECT_TRUE(receive.ready());
  const Message message = must(receive);
  EXPECT_TRUE(message.source == b->peer);
  EXPECT_EQ(message.tag.value, 1U);
  EXPECT_EQ(message.size, small_size);
  EXPECT_TRUE(holds(buffer, 1));
}

TEST_P(MatchingInTheRing, ComesAfterAnEarlierUnexpectedMessage) {
  put_in_ring(*a, Tag{1}, 1);
  warm_up();
  put_in_ring(*a, Tag{1}, 2);
  EXPECT_TRUE(next_holds(Tag{1}, 1));
  EXPECT_TRUE(next_holds(Tag{1}, 2));
}

TEST_P(MatchingInTheRing, ComesAfterAnEarlierWildcardReceive) {
  auto wildcard = b->worker.receive(Match::any());
  put_in_ring(*a, Tag{1}, 1);
  put_in_ring(*a, Tag{1}, 2);
  EXPECT_TRUE(next_holds(Tag{1}, 2));
  EXPECT_TRUE(holds(must(wildcard).bytes, 1));
}

TEST_P(MatchingInTheRing, TruncatesLikeAnyOther) {
  put_in_ring(*a, Tag{1}, 1);
  put_in_ring(*a, Tag{1}, 2);
  clear(buffer);
  const std::span room = std::span{buffer}.first(small_size - 1);
  const Result<Message> result = wait(b->worker.receive(Tag{1}, room));
  EXPECT_TRUE(fails(result, Errc::truncated));
  EXPECT_EQ(result.failure().real_size(), small_size);
  EXPECT_TRUE(holds(room, 1));
  EXPECT_TRUE(untouched(std::span{buffer}.subspan(room.size())));
  EXPECT_TRUE(next_holds(Tag{1}, 2));
}

TEST_P(MatchingInTheRing, LetsNoEndlessStreamStarveAnotherPeer) {
  const Guest& other = add_peer();
  warm_up();
  put_in_ring(other, Tag{1}, 2);
  for (int streamed = 0; streamed < 100'000; ++streamed) {
    put_in_ring(*a, Tag{1}, 1);
    if (must(b->worker.receive(Tag{1}, buffer)).source == other.at_b) {
      EXPECT_TRUE(holds(buffer, 2));
      return;
    }
  }
  FAIL() << "the other peer's message was never received";
}

WEFT_ON_LINKS(MatchingInTheRing, (std::vector<Link>{{"shm", Mode::inline_progress}}));

/// Every message has a tag of its own, and carries that number. How the cost grows is for the benchmarks to show.
class MatchingAtDepth : public Pair {
 protected:
  static inline const std::size_t depth = emulated ? 5000 : 100'000;

  MatchingAtDepth() : numbers(depth), received(depth, depth) {
    std::iota(numbers.begin(), numbers.end(), 0);
    std::ranges::shuffle(numbers, std::mt19937{1});
  }

  // Tags that differ only in their high bits are the hard case for a hash table.
  static Tag tag_of(std::uint64_t number) { return Tag{number << 40}; }

  void send_all_shuffled() {
    for (const std::uint64_t& number : numbers) a->peer.send(tag_of(number), std::span{&number, 1});
    must(a->peer.flush());
  }
  void post_all_in_order() {
    for (std::size_t number = 0; number < depth; ++number) {
      messages.push_back(b->worker.receive(tag_of(number), std::span{&received[number], 1}));
    }
    catch_up(b->worker);
  }
  void expect_each_in_its_place() {
    for (std::size_t number = 0; number < depth; ++number) {
      must(messages[number]);
      ASSERT_EQ(received[number], number);
    }
    EXPECT_EQ(b->worker.metrics().unexpected_messages, 0U);
  }

  // The buffers must outlive the workers, also when a test fails.
  void TearDown() override {
    a.reset();
    b.reset();
  }

  std::vector<std::uint64_t> numbers;
  std::vector<std::uint64_t> received;
  std::vector<Future<Message>> messages;
};

TEST_P(MatchingAtDepth, FindsEachOf100000PostedReceives) {
  post_all_in_order();
  send_all_shuffled();
  expect_each_in_its_place();
}

TEST_P(MatchingAtDepth, FindsEachOf100000UnexpectedMessagesAndTheirFloodBlocksNothing) {
  send_all_shuffled();
  EXPECT_EQ(b->worker.metrics().unexpected_messages, depth);
  EXPECT_TRUE(delivers(a->peer, b->worker));
  post_all_in_order();
  expect_each_in_its_place();
}

WEFT_ON_EVERY_LINK(MatchingAtDepth);

}  // namespace
}  // namespace weft::test
