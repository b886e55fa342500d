// Between two processes that answer each other at once, a wait takes its answer straight from the lane. That must not
// change who gets which message, nor keep the worker from its other work.
#include "processes/party.hpp"

namespace weft::test {
namespace {

/// A question is the size of its answer, and how many there are to be. An empty one ends the game.
struct Question {
  std::uint64_t tag;
  std::uint32_t size;
  std::uint32_t count;
};
constexpr Tag question_tag{1};
const int prompt_rounds = sanitized || emulated ? 300 : 3000;

constexpr auto answer_promptly = [](const Channel& parent) {
  const Visitor visitor{parent, Mode::inline_progress};
  const std::array answers{pattern(64, 0), pattern(64, 1)};
  for (Question asked{}; must(visitor.peer.receive(question_tag, std::span{&asked, 1})).size != 0;) {
    for (std::uint32_t index = 0; index < asked.count; ++index)
      must(visitor.peer.send(Tag{asked.tag}, std::span{answers.at(index)}.first(asked.size)));
  }
};

class PromptAnswers : public ::testing::Test {
 protected:
  PromptAnswers() { host.admit(child); }
  void TearDown() override { must(host.peer.send_sync(question_tag, {})); }

  void ask(const Question& question) const { must(host.peer.send(question_tag, std::span{&question, 1})); }

  Host host{{{"transports", "shm"}}, Mode::inline_progress};
  Child child{answer_promptly};
};

TEST_F(PromptAnswers, GoToTheEarliestReceiveWhicheverIsWaitedFor) {
  for (int round = 0; round < prompt_rounds; ++round) {
    Bytes first(8), second(8);
    Future<Message> earlier = host.worker.receive(Match::any(), first);
    Future<Message> later = host.peer.receive(Tag{7}, second);
    ask({7, 8, 2});
    ASSERT_EQ(must(later).source, host.peer);
    ASSERT_EQ(must(earlier).tag, Tag{7});
    ASSERT_TRUE(holds(first, 0));
    ASSERT_TRUE(holds(second, 1));
  }
}

TEST_F(PromptAnswers, WithAnotherTagAreLeftForTheirOwnReceive) {
  Bytes never(8), answer(8);
  Future<Message> other = host.peer.receive(Tag{8}, never);
  for (int round = 0; round < prompt_rounds; ++round) {
    ask({7, 8, 1});
    ASSERT_FALSE(other.wait_for(1us));
    clear(answer);
    must(host.peer.receive(Tag{7}, answer));
    ASSERT_TRUE(holds(answer, 0));
  }
  other.cancel();
  EXPECT_TRUE(fails(other, Errc::cancelled));
  EXPECT_TRUE(untouched(never));
}

TEST_F(PromptAnswers, OfAnySizeArriveWholeOrAreTruncatedAndAreCounted) {
  constexpr std::size_t room = 32;
  const Metrics before = host.peer.metrics();
  std::uint64_t whole = 0;
  for (int round = 0; round < prompt_rounds; ++round) {
    const auto size = static_cast<std::uint32_t>(round % 44);
    Bytes answer(64);
    Future<Message> receive = host.peer.receive(Tag{7}, std::span{answer}.first(room));
    ask({7, size, 1});
    const Result<Message> outcome = wait(receive);
    ASSERT_EQ(outcome ? outcome->size : outcome.failure().real_size(), size);
    ASSERT_EQ(outcome.error() == Errc::truncated, size > room);
    ASSERT_TRUE(holds(std::span{answer}.first(std::min<std::size_t>(size, room)), 0));
    ASSERT_TRUE(untouched(std::span{answer}.subspan(std::min<std::size_t>(size, room))));
    whole += size;
  }
  EXPECT_EQ(host.peer.metrics().messages_received - before.messages_received, prompt_rounds);
  EXPECT_EQ(host.peer.metrics().bytes_received - before.bytes_received, whole);
}

TEST_F(PromptAnswers, DoNotKeepACoroutineFromItsDeadline) {
  const auto ask_for_ever = [](Endpoint peer) -> Future<> {
    const Question question{7, 8, 1};
    for (Bytes answer(8);;) {
      co_await peer.send(question_tag, std::span{&question, 1});
      co_await peer.receive(Tag{7}, answer);
    }
  };
  EXPECT_TRUE(fails(ask_for_ever(host.peer).timeout(20ms), Errc::timed_out));
}

}  // namespace
}  // namespace weft::test
