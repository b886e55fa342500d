// Receives with masks, in queues long enough to be hashed, against a plain search in line.
#include "support/traffic.hpp"

#include <algorithm>
#include <list>
#include <random>

namespace weft::test {
namespace {

class ManyMasks : public MixedLanes {
 protected:
  static constexpr std::size_t depth = 600;

  struct Sent {
    Endpoint source;
    std::uint64_t tag;
  };
  static bool fits(const Match& match, const Sent& sent) {
    return ((match.tag.value ^ sent.tag) & match.mask) == 0 && (!match.source || match.source == sent.source);
  }

  /// Waits for it to arrive, so that the order between the two senders is known.
  Sent send_one() {
    const bool is_from_a = random() % 2 == 0;
    const Endpoint& sender = is_from_a ? a->peer : other->peer;
    const Sent sent{is_from_a ? b->peer : other->at_b, ++serial << 16U | random() % 4096};
    sender.send(Tag{sent.tag}, {});
    must(sender.flush());
    return sent;
  }

  /// There are more masks than the matcher hashes, and each is used for a while.
  Match some_match(std::size_t turn) {
    const Match match{Tag{random()}, 0xfffU >> (turn / 50 % 6) << (turn / 300 % 2)};
    return turn / 25 % 2 == 0 ? match : match.from(random() % 2 == 0 ? b->peer : other->at_b);
  }

  std::mt19937_64 random{1};  // NOLINT(bugprone-random-generator-seed): a failure should repeat.
  std::uint64_t serial = 0;
};

TEST_P(ManyMasks, GiveEachMessageToTheEarliestReceiveThatFits) {
  std::list<std::pair<Match, Future<Message>>> posted;
  for (std::size_t turn = 0; turn < depth; ++turn) {
    const Match match = some_match(random() % depth);
    posted.emplace_back(match, b->worker.receive(match, {}));
  }
  std::size_t matched = 0;
  for (std::size_t turn = 0; turn < depth; ++turn) {
    const Sent sent = send_one();
    const auto first = std::ranges::find_if(posted, [&](const auto& receive) { return fits(receive.first, sent); });
    if (first == posted.end()) continue;
    ASSERT_TRUE(first->second.ready());
    ASSERT_EQ(must(first->second).tag.value, sent.tag);
    posted.erase(first);
    ++matched;
  }
  EXPECT_GT(matched, depth / 4);
  EXPECT_EQ(b->worker.metrics().unexpected_messages, depth - matched);
}

TEST_P(ManyMasks, TakeTheEarliestMessageThatFits) {
  std::list<Sent> waiting;
  while (waiting.size() < depth / 2) waiting.push_back(send_one());
  std::size_t matched = 0;
  for (std::size_t turn = 0; turn < 2 * depth; ++turn) {
    if (turn % 4 == 0) waiting.push_back(send_one());
    const Match match = some_match(turn);
    const auto first = std::ranges::find_if(waiting, [&](const Sent& sent) { return fits(match, sent); });
    if (first == waiting.end()) {
      ASSERT_TRUE(nothing_waits(b->worker, match));
      continue;
    }
    ASSERT_EQ(must(b->worker.receive(match, {})).tag.value, first->tag);
    waiting.erase(first);
    ++matched;
  }
  EXPECT_GT(matched, depth / 4);
}

// Matching is the same on every lane.
INSTANTIATE_TEST_SUITE_P(Lanes, ManyMasks, ::testing::Values(Link{"shm", Mode::inline_progress}), link_name);

}  // namespace
}  // namespace weft::test
