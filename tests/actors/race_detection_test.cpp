// ThreadSanitizer has to see through Weft: it reports a race between threads that share no connection, and none between
// threads that a message orders.
#include "support/pair.hpp"

#include <unistd.h>

#include <array>
#include <atomic>
#include <thread>

namespace weft::test {
namespace {

/// Two inline workers, connected over shm.
struct ShmConnection {
  ShmConnection() {
    const Listener listening = receiver.worker.listen("127.0.0.1:0");
    sender.peer = must(sender.worker.connect(listening.address()));
    receiver.peer = must(listening.accept());
  }
  void send() const { must(sender.peer.send(Tag{1}, std::array<char, 8>{})); }
  void receive() const {
    std::array<char, 8> bytes{};
    must(receiver.worker.receive(Tag{1}, bytes));
  }

  Side sender{{{"transports", "shm"}}, Mode::inline_progress};
  Side receiver{{{"transports", "shm"}}, Mode::inline_progress};
};

/// One thread writes a variable and sends. Later another receives, and writes the same variable.
int write_on_both_sides_of_a_message(bool is_same_connection) {
  const ShmConnection first, second;
  const ShmConnection& heard = is_same_connection ? first : second;
  int plain = 0;
  std::atomic<int> step{0};  // Relaxed throughout, so that it orders nothing.
  const auto await_step = [&](int wanted) {
    while (step.load(std::memory_order_relaxed) != wanted) std::this_thread::yield();
  };
  // The first messages let each thread take its worker over and fill its pool, which takes locks.
  std::thread writer{[&] {
    first.send();
    if (!is_same_connection) {
      second.send();
      second.send();
    }
    await_step(1);
    plain = 1;
    first.send();
    step.store(2, std::memory_order_relaxed);
    await_step(3);
  }};
  heard.receive();
  step.store(1, std::memory_order_relaxed);
  await_step(2);
  heard.receive();
  ++plain;
  step.store(3, std::memory_order_relaxed);
  writer.join();
  return plain;
}

TEST(RaceDetection, AMessageOverShmOrdersItsTwoThreads) { EXPECT_EQ(write_on_both_sides_of_a_message(true), 2); }

TEST(RaceDetectionDeathTest, AMessageOnAnotherConnectionHidesNoRace) {
  if (!thread_sanitized) GTEST_SKIP() << "this build has no ThreadSanitizer";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  constexpr int sanitizers_exit_code = 66;
  EXPECT_EXIT((write_on_both_sides_of_a_message(false), ::_exit(0)), ::testing::ExitedWithCode(sanitizers_exit_code),
              "data race.*write_on_both_sides_of_a_message");
}

}  // namespace
}  // namespace weft::test
