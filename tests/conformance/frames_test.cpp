// What every `FrameChannel` promises: frames arrive whole, in order and exactly once, and a busy lane says when it has
// room again.
#include "conformance/lane_pair.hpp"

namespace weft::test {
namespace {

class Frames : public FrameLanePair {
 protected:
  /// Sizes around a cache line, where lanes change their way, and up to the limit.
  [[nodiscard]] std::size_t size_of(std::size_t number) const {
    const std::array<std::size_t, 9> sizes{1, 8, 56, 57, 64, 3, 1000, limits().max_frame, limits().max_frame / 2 + 1};
    return sizes[number % sizes.size()];
  }
  /// Waits for `on_room` whenever the lane is busy, and never tries again without it.
  void send(LaneEnd& from, std::size_t number, detail::Urgency urgency = detail::Urgency::now) {
    while (!from.try_send(size_of(number), number, urgency)) {
      const unsigned rooms = from.sink.rooms;
      ASSERT_TRUE(drive_until([&] { return from.sink.rooms != rooms; })) << "on_room never came";
    }
  }
  void expect_frames(const LaneEnd& at, std::size_t count) {
    ASSERT_TRUE(drive_until([&] { return at.sink.frames.size() >= count; }));
    settle();
    ASSERT_EQ(at.sink.frames.size(), count);
    for (std::size_t number = 0; number < count; ++number) {
      ASSERT_EQ(at.sink.frames[number].size(), size_of(number)) << "frame " << number;
      ASSERT_TRUE(holds(at.sink.frames[number], number)) << "frame " << number;
    }
  }
};
WEFT_ON_EVERY_TRANSPORT(Frames);

TEST_P(Frames, ArriveWholeAndInOrderInBothDirectionsAtOnce) {
  constexpr std::size_t count = 200;
  for (std::size_t number = 0; number < count; ++number) {
    send(*a, number, number % 3 == 0 ? detail::Urgency::now : detail::Urgency::may_wait);
    send(*b, number, number % 7 == 0 ? detail::Urgency::may_wait : detail::Urgency::now);
  }
  expect_frames(*a, count);
  expect_frames(*b, count);
}

TEST_P(Frames, KeepTheirOrderWhenTheSinkAnswersEachFromInsideThePoller) {
  constexpr std::size_t count = 60;
  std::size_t answered = 0;
  b->sink.then = [&] {
    EXPECT_TRUE(b->try_send(size_of(answered), answered));
    ++answered;
  };
  for (std::size_t number = 0; number < count; ++number) {
    send(*a, number);
    // Every third frame is followed by the next without a wait for its answer.
    if (number % 3 != 0) {
      ASSERT_TRUE(drive_until([&] { return a->sink.frames.size() > number; }));
    }
  }
  expect_frames(*a, count);
  expect_frames(*b, count);
}

TEST_P(Frames, BackUpWhileThePeerIsNotDrivenAndGoOnAfterOnRoom) {
  std::size_t sent = 0;
  // A lane may find room a few times, as it hands frames to the system. It must not keep finding it.
  unsigned rooms = 0;
  std::uint64_t bytes = 0;
  do {
    for (; bytes < 256 * MiB && a->try_send(size_of(sent), sent); ++sent) bytes += size_of(sent);
    ASSERT_LT(bytes, 256 * MiB) << "the lane takes frames without limit";
    rooms = a->sink.rooms;
    settle({a.get()});
  } while (a->sink.rooms != rooms);
  ASSERT_TRUE(drive_until([&] { return a->sink.rooms != rooms; })) << "on_room never came";
  send(*a, sent);
  expect_frames(*b, sent + 1);
}

TEST_P(Frames, ThatHaveLeftArriveThoughTheirSenderIsNeverDrivenAgain) {
  constexpr std::size_t count = 6;
  for (std::size_t number = 0; number < count; ++number) send(*a, number, detail::Urgency::may_wait);
  ASSERT_TRUE(drive_until([&] { return a->sink.sent_mark >= a->committed_mark; })) << "on_sent never came";
  EXPECT_TRUE(drive_until([&] { return b->sink.frames.size() == count; }, {b.get()}));
}

TEST_P(Frames, ThatArePeekedAtComeAgainUnlessTheyAreSkipped) {
  for (std::size_t number = 0; number < 6; ++number) send(*a, number);
  settle({a.get()});
  for (std::size_t number = 0; number < 4; ++number) {
    const detail::Bytes next = b->lane->frames()->peek_frame();
    if (next.empty()) break;  // A lane need not look ahead.
    EXPECT_TRUE(std::ranges::equal(b->lane->frames()->peek_frame(), pattern(size_of(number), number)));
    if (number == 3) break;
    b->sink.frames.emplace_back(next.begin(), next.end());
    b->lane->frames()->skip_frame();
  }
  expect_frames(*b, 6);
}

TEST_P(Frames, ThatAreShortKeepTheirOrderAndAreTakenOnlyByTheirHead) {
  using Channel = detail::FrameChannel;
  constexpr std::size_t count = 6, head_size = sizeof(Channel::ShortHead), body_size = Channel::max_short_bytes;
  const auto head_of = [](std::size_t number) {
    Channel::ShortHead head{};
    std::memcpy(head.data(), pattern(head_size, number).data(), head_size);
    return head;
  };
  for (std::size_t number = 0; number < count; ++number) {
    const auto frame = pattern(head_size + body_size, number);
    const std::byte* body = frame.data() + head_size;
    // A lane need not have the short calls.
    ASSERT_TRUE(a->lane->frames()->try_send_short(head_of(number), body, body + 3, {3, body_size - 3}) ||
                a->try_send(frame.size(), number, detail::Urgency::now));
    // The first frame may go in a place that only the loop reads.
    if (number == 0) {
      ASSERT_TRUE(drive_until([&] { return b->sink.frames.size() == 1; }));
    }
  }
  settle({a.get()});
  Channel& channel = *b->lane->frames();
  for (std::size_t number = 1; number < count; ++number) {
    auto frame = pattern(head_size, number);
    frame.resize(head_size + body_size);
    const std::span body = std::span{frame}.subspan(head_size);
    const auto [first, second] = head_of(number);
    EXPECT_FALSE(channel.try_receive_short({first ^ 1U, second}, 0, body).is_taken);
    EXPECT_FALSE(channel.try_receive_short({first, second ^ 1U}, 1, body).is_taken);
    EXPECT_FALSE(channel.try_receive_short({first, second}, 0, body.first(body_size - 1)).is_taken);
    const Channel::ShortReceived received = channel.try_receive_short({first, second ^ 1U}, 2, body);
    if (!received.is_taken) break;
    EXPECT_EQ(received.second_word, second);
    EXPECT_EQ(received.size, body_size);
    b->sink.frames.push_back(frame);
  }
  ASSERT_TRUE(drive_until([&] { return b->sink.frames.size() == count; }));
  for (std::size_t number = 0; number < count; ++number)
    EXPECT_EQ(b->sink.frames[number], pattern(head_size + body_size, number));
}

TEST_P(Frames, WaitForALaneThatHasNotBeenStarted) {
  handshake();
  a->start();
  for (std::size_t number = 0; number < 3; ++number) send(*a, number);
  settle();
  b->start();
  expect_frames(*b, 3);
}

}  // namespace
}  // namespace weft::test
