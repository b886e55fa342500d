// An inline worker in an event loop of the program's own, which sleeps on the worker's descriptor alone.
#include <poll.h>

#include <thread>

#include "support/pair.hpp"

namespace weft::test {
namespace {

bool becomes_readable(const Worker& worker, std::chrono::milliseconds limit) {
  pollfd watched{worker.descriptor(), POLLIN, 0};
  return ::poll(&watched, 1, static_cast<int>(limit.count())) > 0;
}

class OwnLoop : public Pair {
 protected:
  void SetUp() override {
    Pair::SetUp();
    peer = in_loop(worker.connect(listener.address())).value();
    at_b = must(listener.accept());
  }

  template <class T>
  Result<T> in_loop(Future<T> future) {
    for (worker.progress(); !future.ready(); worker.progress()) {
      worker.arm();
      if (!future.ready() && !becomes_readable(worker, patience)) return report_hang(patience);
    }
    return future.result();
  }

  /// Leaves the worker armed.
  [[nodiscard]] bool falls_asleep() const {
    for (const auto end = std::chrono::steady_clock::now() + patience; std::chrono::steady_clock::now() < end;) {
      worker.progress();
      worker.arm();
      if (!becomes_readable(worker, 20ms)) return true;
    }
    return false;
  }

  Context context{on_lane()};
  Worker worker{context, Mode::inline_progress};
  Endpoint peer;
  Endpoint at_b;
};
INSTANTIATE_TEST_SUITE_P(Lanes, OwnLoop, ::testing::ValuesIn(links(Mode::threaded)), link_name);

TEST_P(OwnLoop, MessagesOfAnySizeWakeIt) {
  for (const std::size_t size : {std::size_t{8}, std::size_t{emulated ? 300'000U : 3'000'000U}}) {
    const std::vector<char> sent(size, 'x');
    std::vector<char> room(size);
    Future<Message> received = worker.receive(Tag{1}, room);
    ASSERT_TRUE(falls_asleep());
    Future<> sending = at_b.send(Tag{1}, sent);
    EXPECT_TRUE(becomes_readable(worker, patience));
    EXPECT_TRUE(succeeds(in_loop(std::move(received))));
    EXPECT_TRUE(succeeds(sending));
    EXPECT_TRUE(room == sent);
  }
}

TEST_P(OwnLoop, ADeadlineWakesIt) { EXPECT_TRUE(fails(in_loop(worker.next_note().timeout(30ms)), Errc::timed_out)); }

TEST_P(OwnLoop, AnotherThreadsCallWakesIt) {
  ASSERT_TRUE(falls_asleep());
  Future<> told;
  std::thread{[&] { told = peer.notify(7); }}.join();
  EXPECT_TRUE(becomes_readable(worker, patience));
  EXPECT_TRUE(succeeds(in_loop(std::move(told))));
  EXPECT_EQ(must(b->worker.next_note()).id(), 7U);
}

TEST_P(OwnLoop, ItWakesAfterAnotherThreadHasDrivenIt) {
  Future<Note> note = worker.next_note();
  ASSERT_TRUE(falls_asleep());
  std::thread{[&] {
    EXPECT_TRUE(succeeds(peer.notify(7, Completion::visible_at_target)));
    EXPECT_TRUE(fails(worker.receive(Tag{1}).timeout(1ms), Errc::timed_out));
  }}.join();
  ASSERT_TRUE(succeeds(at_b.notify(8)));
  EXPECT_TRUE(becomes_readable(worker, patience));
  EXPECT_EQ(in_loop(std::move(note))->id(), 8U);
}

TEST_P(OwnLoop, AThreadedWorkerHasNoDescriptor) {
  EXPECT_TRUE(fails(attempt([&] { return b->worker.descriptor(); }), Errc::invalid_argument, "inline"));
  EXPECT_TRUE(fails(attempt([&] { b->worker.arm(); }), Errc::invalid_argument, "inline"));
}

}  // namespace
}  // namespace weft::test
