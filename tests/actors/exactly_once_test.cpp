// Messages, signals and atomics happen exactly once and messages in order, while one socket after another is cut.
#include "support/forwarded.hpp"
#include "support/traffic.hpp"

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <random>

namespace weft::test {
namespace {

using Futures = std::vector<Future<void>>;

constexpr std::size_t cut_rounds = 12;
constexpr std::size_t per_round = 32;
constexpr std::size_t total_steps = cut_rounds * per_round;
constexpr std::size_t largest = 300 * KiB;

/// Mostly small, with some that are cut into several frames or chunks.
std::size_t size_of(std::uint64_t number) { return number % 16 == 7 ? largest : number * 37 % 900; }

class SocketsCut : public ForwardedPair {
 protected:
  /// Posts operation `number` from one side to the other, and adds what there is to wait for.
  using Step = std::function<void(Side& from, Side& to, std::uint64_t number, Futures& futures)>;

  void SetUp() override { connect_through_proxy(); }

  /// Runs `total_steps` each way. In each round the oldest socket swallows bytes and is then cut. Since it is replaced
  /// before the next round, every socket gets its turns, and so does the one that has taken over the messages.
  void run_under_cuts(const Step& step) {
    std::mt19937 random{1};
    std::size_t lossy_cuts = 0;
    for (std::size_t round = 0; round < cut_rounds; ++round) {
      SCOPED_TRACE(::testing::Message() << "round " << round);
      const std::size_t victim = proxy->open_connections().at(0);
      const auto has_swallowed = [&] {
        return proxy->held(victim, Direction::to_listener) + proxy->held(victim, Direction::to_connector) > 0;
      };
      const Direction direction = round % 2 == 0 ? Direction::to_listener : Direction::to_connector;
      const std::uint64_t bytes = random() % 500;
      const std::uint64_t stuck_at = proxy->delivered(victim, direction) + bytes;
      proxy->inject_after(victim, direction, bytes, Fault::hold);

      Futures futures;
      for (std::uint64_t number = round * per_round; number < (round + 1) * per_round; ++number) {
        step(*a, *b, number, futures);
        step(*b, *a, number, futures);
      }
      futures.push_back(a->peer.flush());
      futures.push_back(b->peer.flush());
      Future<void> done = when_all(std::move(futures));

      bool lossy = false;
      EXPECT_TRUE(eventually([&] {
        lossy = proxy->delivered(victim, direction) >= stuck_at && has_swallowed();
        return lossy || done.ready();
      }));
      lossy_cuts += lossy ? 1 : 0;
      proxy->inject(victim, round % 4 < 2 ? Fault::reset : Fault::finish);
      ASSERT_TRUE(succeeds(done));
      ASSERT_TRUE(heals());
    }
    EXPECT_GE(lossy_cuts, cut_rounds / (1 + default_paths));
    settle();
  }

  /// One of something for each side.
  template <class T>
  T& of(const Side& side, std::array<T, 2>& both) const {
    return both[&side == a.get() ? 0 : 1];
  }

  std::array<Region, 2> on_each_side(std::size_t size) const {
    return {a->memory(Memory::heap, size), b->memory(Memory::heap, size)};
  }
};

TEST_P(SocketsCut, MessagesArriveOnceAndInOrder) {
  run_under_cuts([&](Side& from, Side& to, std::uint64_t number, Futures& futures) {
    const std::size_t size = size_of(number);
    const Region payload = from.filled(Memory::heap, size + 1, number);
    const std::span<std::byte> room = to.memory(Memory::heap, size + 1).bytes();
    futures.push_back(from.peer.send(Tag{number}, payload.bytes().first(size)));
    futures.push_back(to.worker.receive(Match::any(), room).then([=](const Message& message) {
      EXPECT_EQ(message.tag.value, number);
      EXPECT_EQ(message.size, size);
      EXPECT_TRUE(holds(room.first(size), number));
    }));
  });
  for (const Side* side : {a.get(), b.get()}) {
    EXPECT_TRUE(nothing_waits(side->worker));
    EXPECT_EQ(side->peer.metrics().messages_received, total_steps);
  }
}

TEST_P(SocketsCut, ActiveMessagesAreHandledOnceAndInOrder) {
  // Shared with the handlers, which last as long as the workers.
  const auto handled = std::make_shared<std::array<std::atomic<std::uint64_t>, 2>>();
  for (const Side* side : {a.get(), b.get()}) {
    side->worker.on_active_message(1, [handled, &count = of(*side, *handled)](const ActiveMessage& message) {
      std::uint64_t number = 0;
      ASSERT_EQ(message.header.size(), sizeof number);
      std::memcpy(&number, message.header.data(), sizeof number);
      EXPECT_EQ(message.payload.size(), size_of(number));
      EXPECT_TRUE(holds(message.payload, number));
      EXPECT_EQ(number, count++);
    });
  }
  run_under_cuts([&](Side& from, Side& /*to*/, std::uint64_t number, Futures& futures) {
    const Region payload = from.filled(Memory::heap, size_of(number) + 1, number);
    futures.push_back(from.peer.send_active(1, std::array{number}, payload.bytes().first(size_of(number))));
  });
  for (const std::atomic<std::uint64_t>& count : *handled) {
    EXPECT_TRUE(eventually([&] { return count >= total_steps; }));
    EXPECT_EQ(count, total_steps);
  }
}

TEST_P(SocketsCut, NotesArriveOnceEachAfterItsData) {
  std::deque<Region> regions;
  // For each side, where the data of each note lands, until that note has come. The workers take them out.
  struct Awaited {
    std::mutex mutex;
    std::map<std::pair<const Side*, std::uint64_t>, std::span<std::byte>> targets;
  };
  const auto awaited = std::make_shared<Awaited>();
  run_under_cuts([&](Side& from, Side& to, std::uint64_t number, Futures& futures) {
    const std::size_t size = size_of(number) + 1;
    const Region& source = regions.emplace_back(from.filled(Memory::heap, size, number));
    const Region& target = regions.emplace_back(to.memory(Memory::heap, size));
    {
      const std::scoped_lock lock{awaited->mutex};
      awaited->targets[{&to, number}] = target.bytes();
    }
    futures.push_back(to.worker.next_note().then([awaited, side = &to](const Note& note) {
      const std::scoped_lock lock{awaited->mutex};
      const auto found = awaited->targets.extract({side, note.id()});
      ASSERT_TRUE(found) << "note " << note.id() << " came twice";
      EXPECT_TRUE(holds(found.mapped(), note.id()));
    }));
    futures.push_back(from.peer.put(source, from.import(target), Signal::note(number)));
  });
  for (const Side* side : {a.get(), b.get()})
    EXPECT_TRUE(fails(side->worker.next_note().timeout(10ms), Errc::timed_out));
}

TEST_P(SocketsCut, CounterSignalsOfPutsAndReadsAreAppliedOnce) {
  // Each operation has its own counter, so that a lost signal and a repeated one cannot make up for each other.
  std::array counters = on_each_side(8 * total_steps);
  std::deque<Region> regions;
  run_under_cuts([&](Side& from, Side& to, std::uint64_t number, Futures& futures) {
    const std::size_t size = size_of(number) + 1;
    const Region& local = regions.emplace_back(from.memory(Memory::heap, size));
    const RemoteRegion remote = from.import(regions.emplace_back(to.memory(Memory::heap, size)));
    const Signal signal = Signal::add(from.import(of(to, counters)).slice(8 * number, 8));
    futures.push_back(number % 3 == 0 ? from.peer.read(local, remote, signal) : from.peer.put(local, remote, signal));
  });
  for (const Region& words : counters) {
    for (std::size_t number = 0; number < total_steps; ++number)
      ASSERT_EQ(load_word(words.bytes(), 8 * number), 1U) << number;
  }
}

TEST_P(SocketsCut, AtomicsAreAppliedOnceAndInOrder) {
  std::array words = on_each_side(8);
  run_under_cuts([&](Side& from, Side& to, std::uint64_t number, Futures& futures) {
    // Each of the three takes the word from `number` to the next.
    const RemoteRegion word = from.import(of(to, words));
    Future<std::uint64_t> before = number % 3 == 0   ? from.peer.fetch_add(word, 1)
                                   : number % 3 == 1 ? from.peer.swap(word, number + 1)
                                                     : from.peer.compare_swap(word, number, number + 1);
    futures.push_back(before.then([number](std::uint64_t value) { EXPECT_EQ(value, number); }));
  });
  for (const Region& word : words) EXPECT_EQ(load_word(word.bytes()), total_steps);
}

WEFT_ON_LINKS(SocketsCut, links("tcp"));

}  // namespace
}  // namespace weft::test
