// A caller may drive a threaded worker in place of its thread. Nothing but the speed may tell.
#include "engine/runtime/spin_budget.hpp"
#include "support/comes_true.hpp"
#include "support/rng.hpp"
#include "support/traffic.hpp"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <thread>

namespace weft::test {
namespace {

class BorrowedWorker : public Pair {
 protected:
  static constexpr int rounds = 20;

  /// Returns with this thread driving the worker, unless it was descheduled at the last moment or a CPU quota is short.
  static void borrow(const Worker& worker) {
    for (auto nap = 1ms; detail::SpinBudget::of_process().allows_spinning(detail::Clock::now()); ++nap) {
      ASSERT_LT(nap, 250ms) << "no call to a sleeping worker finished inside the call";
      std::this_thread::sleep_for(nap);
      if (worker.probe(Tag{99}).ready()) break;
    }
    Future<OwnedMessage> never = worker.receive(Tag{99});
    never.wait_for(20us);
    never.cancel();
  }
  static std::thread::id thread_of(const Worker& worker) {
    return must(worker.run([] { return std::this_thread::get_id(); }));
  }
  /// Waits without driving.
  template <class T>
  static bool gets_ready(const Future<T>& future) {
    return comes_true([&] { return future.ready(); });
  }
};

TEST_P(BorrowedWorker, RunsContinuationsOnItsOwnThreadWhileTheCallerHoldsTheirMutex) {
  const std::thread::id home = thread_of(a->worker);
  std::mutex mutex;
  const auto locked = [&] {
    EXPECT_EQ(std::this_thread::get_id(), home);
    if (std::this_thread::get_id() == home) const std::scoped_lock lock{mutex};
  };
  for (int round = 0; round < rounds; ++round) {
    std::unique_lock lock{mutex};
    borrow(a->worker);
    Future<void> continued;
    if (round % 3 == 0) continued = a->worker.receive(Tag{1}).then([&](const OwnedMessage& /*any*/) { locked(); });
    if (round % 3 == 1) continued = when_all(a->worker.receive(Tag{1})).then([&](const auto& /*any*/) { locked(); });
    if (round % 3 == 2) continued = a->worker.run(locked);
    if (round % 3 != 2) b->peer.send(Tag{1}, {});
    EXPECT_FALSE(continued.wait_for(1ms));
    lock.unlock();
    EXPECT_TRUE(succeeds(continued));
  }
}

TEST_P(BorrowedWorker, DestroysTheValuesOfAJoinThatFailsOnItsOwnThread) {
  const std::thread::id home = thread_of(a->worker);
  for (int round = 0; round < rounds; ++round) {
    std::atomic<std::thread::id> destroyed_on;
    const auto note_thread = [&](void* /*none*/) { destroyed_on = std::this_thread::get_id(); };
    Future<std::shared_ptr<void>> made = a->worker.run([&] { return std::shared_ptr<void>{nullptr, note_thread}; });
    ASSERT_TRUE(gets_ready(made));
    auto both = when_all(a->worker.receive(Tag{1}), std::move(made));
    borrow(a->worker);
    both.cancel();
    EXPECT_TRUE(fails(both, Errc::cancelled));
    ASSERT_TRUE(comes_true([&] { return destroyed_on.load() != std::thread::id{}; }));
    EXPECT_EQ(destroyed_on.load(), home);
  }
}

TEST_P(BorrowedWorker, RunsANewHandlerOnItsOwnThreadBeforeALaterMessage) {
  const std::thread::id home = thread_of(a->worker);
  for (int round = 0; round < rounds; ++round) {
    std::atomic<std::thread::id> handled_on;
    borrow(a->worker);
    a->worker.on_active_message(1, [&](const ActiveMessage& /*any*/) { handled_on = std::this_thread::get_id(); });
    b->peer.send_active(1, {});
    b->peer.send(Tag{1}, {});
    must(a->worker.receive(Tag{1}));
    EXPECT_EQ(handled_on.load(), home);
    a->worker.on_active_message(1, {});
  }
}

TEST_P(BorrowedWorker, TellsOfAPeerThatGoesDownOnItsOwnThread) {
  const std::thread::id home = thread_of(b->worker);
  std::atomic<int> told{0};
  b->worker.on_peer_down([&](const Endpoint& /*peer*/, const Error& /*cause*/) {
    EXPECT_EQ(std::this_thread::get_id(), home);
    EXPECT_THROW(b->worker.receive(Tag{1}).wait_for(1ms), Exception);
    ++told;
  });
  for (int round = 1; round <= 5; ++round) {
    const Guest& guest = add_peer();
    Future<void> closed = guest.at_b.closed();
    borrow(b->worker);
    guest.peer.close();
    EXPECT_TRUE(closed.wait_for(patience));
    EXPECT_TRUE(eventually([&] { return told == round; }));
  }
  b->worker.on_peer_down({});
}

TEST_P(BorrowedWorker, GoesOnWhenTheCallerBlocksElsewhereOrExits) {
  const Bytes payload = pattern(large_size, 1);
  for (int round = 0; round < rounds / 2; ++round) {
    Future<void> sent;
    Future<OwnedMessage> expired;
    const auto start = [&] {
      borrow(a->worker);
      expired = a->worker.receive(Tag{2}).timeout(1ms);
      sent = a->peer.send(Tag{1}, std::span{payload}.first(round % 4 < 2 ? large_size : large_size / 4));
    };
    round % 2 == 0 ? start() : std::thread{start}.join();
    Future<OwnedMessage> received = b->worker.receive(Tag{1});
    ASSERT_TRUE(gets_ready(sent) && gets_ready(received) && gets_ready(expired));
    EXPECT_TRUE(succeeds(sent));
    EXPECT_TRUE(holds(must(received).bytes, 1));
    EXPECT_TRUE(fails(expired, Errc::timed_out));
  }
}

TEST_P(BorrowedWorker, AnswersPeersAndOtherThreadsWhileTheCallerNeverWaits) {
  const Region ours = a->filled(Memory::heap, large_size, 1);
  const Region word = b->memory(Memory::allocated, 8);
  const RemoteRegion remote_word = a->import(word);
  std::atomic<bool> is_done{false};
  const std::jthread other{[&] {
    for (int round = 0; round < rounds / 2; ++round) {
      const Region copy = b->context.allocate(large_size);
      EXPECT_TRUE(succeeds(b->peer.read(copy, b->import(ours))));
      EXPECT_TRUE(holds(copy.bytes(), 1));
      EXPECT_TRUE(gets_ready(a->worker.probe(Tag{1})));
    }
    is_done = true;
  }};
  while (!is_done) {
    borrow(a->worker);
    for (int i = 0; i < 500; ++i) a->peer.fetch_add(remote_word, 1);
  }
  must(a->peer.flush());
}

TEST_P(BorrowedWorker, IsNotWokenAgainAndAgainOnceItIsIdle) {
  const auto sleeps = [&] {
    return must(a->worker.run([] {
      rusage usage{};
      ::getrusage(RUSAGE_THREAD, &usage);
      return usage.ru_nvcsw;
    }));
  };
  Future<OwnedMessage> never = a->worker.receive(Tag{1});
  for (const bool is_waiting : {false, true}) {
    EXPECT_TRUE(comes_true([&] {
      const auto before = sleeps();
      borrow(a->worker);
      is_waiting ? static_cast<void>(never.wait_for(150ms)) : std::this_thread::sleep_for(150ms);
      return sleeps() - before < 75;
    }));
  }
}

TEST_P(BorrowedWorker, IsNotDrivenByAForkedChild) {
  for (int round = 0; round < 3; ++round) {
    borrow(a->worker);
    const pid_t child = ::fork();
    if (child == 0) ::_exit(a->worker.probe(Tag{1}).ready() ? 1 : 0);
    int status = -1;
    ASSERT_EQ(::waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
  }
  EXPECT_TRUE(delivers(a->peer, b->worker));
}

TEST_P(BorrowedWorker, MayBeDestroyedByTheCallerOrUnderIt) {
  for (int round = 0; round < rounds; ++round) {
    std::optional<Worker> worker{std::in_place, a->context};
    borrow(*worker);
    Future<OwnedMessage> receive = worker->receive(Tag{1});
    const std::jthread other{[&] {
      if (round % 2 == 0) worker.reset();
    }};
    if (round % 2 != 0) worker.reset();
    EXPECT_TRUE(fails(receive, Errc::closed));
  }
}

TEST_P(BorrowedWorker, KeepsEachThreadsOrderAsItChangesHandsAtRandom) {
  const std::thread::id home = thread_of(a->worker);
  const auto end = std::chrono::steady_clock::now() + 700ms;
  std::size_t continued = 0;  // Only the worker's thread counts, so this needs no lock.
  std::atomic<std::size_t> asked{0};
  const auto count = [&] {
    EXPECT_EQ(std::this_thread::get_id(), home);
    ++continued;
  };
  const auto play = [&](std::uint64_t seed) {
    Rng random{seed};
    const Tag tag{seed};
    for (std::uint64_t number = 0; std::chrono::steady_clock::now() < end; number += 2) {
      const std::array<std::uint64_t, 2> numbers{number, number + 1};
      std::array<std::uint64_t, 2> got{};
      Future<Message> earlier = a->worker.receive(tag, std::span{&got[0], 1});
      auto received = when_all(std::move(earlier), a->worker.receive(tag, std::span{&got[1], 1}));
      Future<void> extra{std::in_place};
      const std::uint64_t choice = random.below(64);
      if (choice == 0) extra = a->worker.run(count);
      if (choice == 1) extra = a->worker.receive(Tag{seed + 10}).then([&](const OwnedMessage& /*any*/) { count(); });
      if (choice == 1) b->peer.send(Tag{seed + 10}, {});
      if (choice <= 1) ++asked;
      if (choice == 2) static_cast<void>(a->worker.metrics());
      auto first = b->peer.send(tag, std::span{&numbers[0], 1});
      // The later threads are mostly away, so that the first gets long loans.
      if (choice == 3 || seed != 0) std::this_thread::sleep_for(random.up_to(500us + 8ms * static_cast<int>(seed)));
      auto second = b->peer.send(tag, std::span{&numbers[1], 1});
      EXPECT_TRUE(choice != 4 || gets_ready(received));
      EXPECT_TRUE(succeeds(received) && succeeds(when_all(std::move(first), std::move(second), std::move(extra))));
      ASSERT_EQ(got, numbers);
    }
  };
  {
    const std::array players{std::jthread{play, 0U}, std::jthread{play, 1U}, std::jthread{play, 2U}};
  }
  EXPECT_EQ(must(a->worker.run([&] { return continued; })), asked.load());
}

WEFT_ON_LINKS(BorrowedWorker, links(Mode::threaded));

}  // namespace
}  // namespace weft::test
