// Which thread does what: `Worker::run`, posting from many threads, and handing an inline worker over.
#include "support/freeze.hpp"
#include "support/traffic.hpp"

#include <sched.h>
#include <atomic>
#include <future>
#include <numeric>
#include <stdexcept>
#include <thread>

namespace weft::test {
namespace {

using WorkerRun = Pair;

TEST_P(WorkerRun, CallsTheFunctionWhereContinuationsRunAndGivesItsValue) {
  const auto this_thread = [] { return std::this_thread::get_id(); };
  const std::thread::id worker_thread = must(b->worker.run(this_thread));
  EXPECT_EQ(worker_thread == this_thread(), mode() == Mode::inline_progress);

  auto continued = b->worker.receive(Tag{1}).then([&](const OwnedMessage& /*message*/) { return this_thread(); });
  a->peer.send(Tag{1}, {});
  EXPECT_EQ(must(continued), worker_thread);
}

TEST_P(WorkerRun, PassesOnWhatTheFunctionThrows) {
  EXPECT_THROW(must(b->worker.run([] { throw std::out_of_range{"mine"}; })), std::out_of_range);
  EXPECT_TRUE(fails(b->worker.run([] { throw std::out_of_range{"mine"}; }), Errc::exception, "mine"));
  EXPECT_TRUE(delivers(a->peer, b->worker));
}

TEST_P(WorkerRun, AwaitsACoroutine) {
  constexpr std::size_t rounds = 100;
  auto echo = b->worker.run([this]() -> Future<void> {
    for (std::size_t i = 0; i < rounds; ++i) {
      const OwnedMessage message = co_await b->worker.receive(Tag{1});
      co_await message.source.send(Tag{2}, message.bytes);
    }
  });
  auto echoed_bytes = a->worker.run([this]() -> Future<std::size_t> {
    std::size_t total = 0;
    for (std::size_t i = 0; i < rounds; ++i) {
      const Bytes payload = pattern(i, i);
      co_await a->peer.send(Tag{1}, payload);
      const OwnedMessage answer = co_await a->worker.receive(Tag{2});
      if (holds(answer.bytes, i)) total += answer.size;
    }
    co_return total;
  });
  EXPECT_EQ(must(echoed_bytes), rounds * (rounds - 1) / 2);
  EXPECT_TRUE(succeeds(echo));
}

TEST_P(WorkerRun, StartsAnOperationBeforeTheCallReturns) {
  must(a->peer.send(Tag{1}, {}));
  settle();
  EXPECT_TRUE(must(b->worker.run([this] { return b->worker.receive(Tag{1}, {}).ready(); })));
}

WEFT_ON_EVERY_LINK(WorkerRun);

/// Message `i` of a stream carries the number `i`.
class Posting : public Pair {
 protected:
  /// Several times what a mailbox holds.
  static constexpr std::size_t flood_size = 10'000;

  Posting() : numbers_(flood_size) { std::iota(numbers_.begin(), numbers_.end(), 0); }

  void send_number(const Endpoint& peer, Tag stream, std::size_t number) const {
    peer.send(stream, std::span{&numbers_[number], 1});
  }
  /// Takes the messages of all streams as they come.
  void expect_streams_in_order(const Worker& worker, std::size_t streams, std::size_t count) const {
    std::vector<std::uint64_t> numbers(streams * count);
    std::vector<Future<Message>> messages(numbers.size());
    for (std::size_t i = 0; i < numbers.size(); ++i)
      messages[i] = worker.receive(Match::any(), std::span{&numbers[i], 1});
    // A poster that found the mailbox full may have taken an inline worker, which a wait here would not drive.
    EXPECT_TRUE(eventually([&] { return messages.back().ready(); }));
    std::vector<std::uint64_t> next(streams);
    std::size_t misplaced = 0;
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      const std::uint64_t stream = must(messages[i]).tag.value;
      if (numbers[i] != next.at(stream)++) ++misplaced;
    }
    EXPECT_EQ(misplaced, 0U);
    EXPECT_EQ(next, std::vector<std::uint64_t>(streams, count));
  }

 private:
  std::vector<std::uint64_t> numbers_;
};

TEST_P(Posting, FromManyThreadsKeepsEachThreadsOrder) {
  constexpr std::size_t threads = 4;
  constexpr std::size_t count = 3000;
  std::array<std::jthread, threads> posters;
  for (std::size_t stream = 0; stream < threads; ++stream) {
    posters[stream] = std::jthread{[this, stream] {
      for (std::size_t i = 0; i < count; ++i) send_number(a->peer, Tag{stream}, i);
    }};
  }
  expect_streams_in_order(b->worker, threads, count);
}

TEST_P(Posting, FromAThreadThatThenExitsLosesNothing) {
  constexpr std::size_t threads = 50;
  {
    const Freeze freeze{a->worker};
    for (std::size_t stream = 0; stream < threads; ++stream) {
      std::thread{[&] { send_number(a->peer, Tag{stream}, 0); }}.join();
    }
  }
  expect_streams_in_order(b->worker, threads, 1);
}

TEST_P(Posting, AndWaitingFromManyThreadsCompletesEveryOperation) {
  constexpr std::size_t count = 200;
  const Region word = b->memory(Memory::heap, 8);
  const RemoteRegion remote = a->import(word);
  std::array<std::future<void>, 3> adders;
  for (std::future<void>& adder : adders) {
    adder = std::async(std::launch::async, [&] {
      for (std::size_t i = 0; i < count; ++i) must(a->peer.fetch_add(remote, 1));
    });
  }
  EXPECT_EQ(must(b->worker.wait_counter(word, adders.size() * count)), adders.size() * count);
  for (std::future<void>& adder : adders) {
    EXPECT_TRUE(eventually([&] { return adder.wait_for(0s) == std::future_status::ready; }));
    adder.get();
  }
}

TEST_P(Posting, ToAFullMailboxWaitsAndDropsNothing) {
  std::atomic<std::size_t> posted{0};
  Freeze freeze{a->worker};
  const std::jthread poster{[&] {
    for (std::size_t i = 0; i < flood_size; ++i, ++posted) send_number(a->peer, Tag{0}, i);
  }};
  for (std::size_t seen = 0; seen == 0 || seen != posted;) {
    seen = posted;
    std::this_thread::sleep_for(20ms);
  }
  // The poster makes room by driving an inline worker itself.
  if (mode() == Mode::threaded) {
    EXPECT_LT(posted.load(), flood_size);
  }
  freeze.thaw();
  expect_streams_in_order(b->worker, 1, flood_size);
}

TEST_P(Posting, BetweenTwoWorkersWithFullMailboxesDoesNotDeadlock) {
  const auto flood_through = [this](const Endpoint& peer) {
    return [this, peer] {
      for (std::size_t i = 0; i < flood_size; ++i) send_number(peer, Tag{0}, i);
    };
  };
  EXPECT_TRUE(succeeds(when_all(a->worker.run(flood_through(b->peer)), b->worker.run(flood_through(a->peer)))));
  expect_streams_in_order(a->worker, 1, flood_size);
  expect_streams_in_order(b->worker, 1, flood_size);
}

TEST_P(Posting, ACancelFromAnotherThreadReachesTheOperation) {
  auto receive = b->worker.receive(Tag{1});
  std::thread{[&] { receive.cancel(); }}.join();
  EXPECT_TRUE(fails(receive, Errc::cancelled));
}

WEFT_ON_EVERY_LINK(Posting);

using InlineWorker = Pair;

TEST_P(InlineWorker, RunsOnlyWhileItIsDriven) {
  auto receive = b->worker.receive(Tag{1});
  a->peer.send(Tag{1}, {});
  a->worker.progress();
  std::this_thread::sleep_for(10ms);
  EXPECT_FALSE(receive.ready());

  bool worked = false;
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!receive.ready() && std::chrono::steady_clock::now() < deadline) worked = b->worker.progress(10ms);
  EXPECT_TRUE(receive.ready());
  EXPECT_TRUE(worked);
  EXPECT_TRUE(eventually([&] { return !b->worker.progress(); }));
}

TEST_P(InlineWorker, GoesWithItsUnfinishedOperationsToTheThreadThatDrivesIt) {
  for (int round = 0; round < 3; ++round) {
    auto resumed_on =
        b->worker.receive(Tag{1}).then([](const OwnedMessage& /*message*/) { return std::this_thread::get_id(); });
    std::promise<void> taken;
    const std::future<void> worker_taken = taken.get_future();
    std::future<void> driver = std::async(std::launch::async, [&] {
      b->worker.progress();
      taken.set_value();
      EXPECT_EQ(must(resumed_on), std::this_thread::get_id());
      must(b->peer.flush());
    });
    worker_taken.wait();
    const Bytes payload = pattern(large_size, 1);
    auto send = a->peer.send(Tag{1}, payload);
    while (driver.wait_for(0s) != std::future_status::ready) a->worker.progress(1ms);
    driver.get();

    b->worker.progress();
    EXPECT_TRUE(succeeds(send));
    EXPECT_EQ(must(b->worker.run([] { return std::this_thread::get_id(); })), std::this_thread::get_id());
  }
}

TEST_P(InlineWorker, MayBeDestroyedByAThreadThatNeverDroveIt) {
  auto receive = b->worker.receive(Tag{1});
  std::thread{[this] { b.reset(); }}.join();
  EXPECT_TRUE(fails(receive, Errc::closed));
}

TEST_P(InlineWorker, AndItsPeerAreBothDrivenByAWaitingThreadThatMadeNeither) {
  const Bytes payload = pattern(large_size, 1);
  Bytes buffer(large_size);
  std::thread{[&] {
    EXPECT_TRUE(succeeds(when_all(a->peer.send(Tag{1}, payload), b->worker.receive(Tag{1}, buffer))));
  }}.join();
  EXPECT_TRUE(holds(buffer, 1));
}

TEST_P(InlineWorker, ReturnsFromALongProgressWhenADeadlinePasses) {
  auto receive = b->worker.receive(Tag{1}).timeout(10ms);
  while (!receive.ready()) b->worker.progress(1h);
  EXPECT_TRUE(fails(receive, Errc::timed_out));
}

WEFT_ON_LINKS(InlineWorker, links(Mode::inline_progress));

using BlockingContinuation = Pair;

TEST_P(BlockingContinuation, KeepsItsOwnWorkerRunningForTheSendThatItWaitsFor) {
  const Bytes payload = pattern(large_size, 1);
  auto receive = b->worker.receive(Tag{1});
  auto blocked =
      b->worker.receive(Tag{2}).then([&](const OwnedMessage& /*message*/) { must(a->peer.send(Tag{1}, payload)); });
  a->peer.send(Tag{2}, {});
  EXPECT_TRUE(succeeds(wait(blocked, 2 * patience)));
  EXPECT_TRUE(holds(must(receive).bytes, 1));
}

WEFT_ON_LINKS(BlockingContinuation, links(Mode::threaded));

TEST(ThreadedWorker, IsPinnedToTheCpuThatItIsGiven) {
  const int cpu = ::sched_getcpu();
  const Worker worker{Context{}, WorkerOptions{.cpu = cpu}};
  const cpu_set_t allowed = must(worker.run([] {
    cpu_set_t set{};
    EXPECT_EQ(::sched_getaffinity(0, sizeof set, &set), 0);
    return set;
  }));
  EXPECT_EQ(CPU_COUNT(&allowed), 1);
  EXPECT_TRUE(CPU_ISSET(cpu, &allowed));
  EXPECT_FALSE(worker.progress());
}

}  // namespace
}  // namespace weft::test
