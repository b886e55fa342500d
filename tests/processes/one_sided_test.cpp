// Puts, reads, signals and atomics between processes.
#include "processes/party.hpp"

#include <algorithm>
#include <numeric>
#include <thread>

namespace weft::test {
namespace {

constexpr std::size_t page_size = 4 * KiB + 1;
constexpr std::size_t page_count = 1500;
const std::size_t read_size = (emulated ? 4 : sanitized ? 8 : 32) * MiB + 5;

/// Where each page goes: a permutation in which no neighbours stay together.
std::vector<std::uint32_t> shuffled_pages() {
  std::vector<std::uint32_t> pages(page_count);
  for (std::uint32_t i = 0; i < page_count; ++i) pages[i] = i * 7 % page_count;
  return pages;
}

using OneSided = Processes;

TEST_P(OneSided, AListIsPutAndReadBackWithSignalsThatComeAfterTheData) {
  const auto target = [](const Channel& parent) {
    Visitor visitor{parent};
    const auto kind = hear_choice<Memory>(parent);
    const Region pool = visitor.memory(kind, page_count * page_size);
    const Region counter = visitor.memory(kind, 8);
    tell_key(parent, visitor, pool.key());
    tell_key(parent, visitor, counter.key());

    must(visitor.worker.wait_counter(counter, 1));
    const std::vector<std::uint32_t> places = shuffled_pages();
    for (std::size_t i = 0; i < page_count; ++i) {
      ASSERT_TRUE(holds(pool.bytes().subspan(places[i] * page_size, page_size), 1, i * page_size)) << "page " << i;
    }
    Future<Note> note = visitor.worker.next_note();
    catch_up(visitor.worker);
    parent.tell("checked");
    EXPECT_EQ(must(note).id(), 42U);
    clear(pool.bytes());  // The note says that the pages are free.
    parent.await_finish();
    EXPECT_EQ(load_word(counter.bytes()), 1U);
  };

  for (const Memory kind : all_memory) {
    SCOPED_TRACE(kind);
    Host host{on_lane()};
    const Child child{target};
    host.admit(child);
    tell_choice(child, kind);
    const RemoteRegion pool = hear_key(child, host);
    const RemoteRegion counter = hear_key(child, host);
    const Region local = host.filled(kind, pool.size(), 1);
    const std::vector<std::uint32_t> places = shuffled_pages();

    std::vector<Element> list;
    list.reserve(page_count);
    for (std::size_t i = 0; i < page_count; ++i) {
      list.emplace_back(local.slice(i * page_size, page_size), pool.slice(places[i] * page_size, page_size));
    }
    must(host.peer.put(list, Signal::add(counter)));
    child.await("checked");

    clear(local.bytes());
    std::vector<std::uint32_t> in_order(page_count);
    std::iota(in_order.begin(), in_order.end(), 0);
    const PageTable here{local, page_size};
    const RemotePageTable there{pool, page_size};
    must(host.peer.read(here[in_order], there[places], Signal::note(42)));
    must(host.peer.flush());
    EXPECT_TRUE(holds(local.bytes(), 1));
  }
}

TEST_P(OneSided, ALargeReadArrivesWholeBetweenAllKindsOfMemory) {
  Host host{on_lane({{"paths", "4"}, {"max_rails", "1"}})};
  const Child child{[](const Channel& parent) {
    Visitor visitor{parent};
    std::vector<Region> regions;
    for (const Memory kind : all_memory) {
      tell_key(parent, visitor, regions.emplace_back(visitor.filled(kind, read_size, 1, Access::read)).key());
    }
    parent.await_finish();
  }};
  host.admit(child);
  for (const Memory there : all_memory) {
    const RemoteRegion remote = hear_key(child, host);
    for (const Memory here : all_memory) {
      const Region local = host.memory(here, read_size);
      must(host.peer.read(local, remote));
      EXPECT_TRUE(holds(local.bytes(), 1)) << "from " << there << " to " << here;
    }
  }
  const Metrics metrics = host.peer.metrics();
  // A rail of libfabric's is one path.
  const std::string route = lane() == "shm" ? "shm mapped" : lane() == "fabric" ? "fabric 1 path" : lane() + " 4 paths";
  EXPECT_EQ(used(metrics, "read", route).bytes, (lane() == "shm" ? 2 : 4) * read_size) << describe(metrics);
}

TEST_P(OneSided, ASignalWakesASleepingWorker) {
  static constexpr std::uint64_t rounds = 40;
  const auto signaller = [](const Channel& parent) {
    const Visitor visitor{parent};
    const RemoteRegion memory = hear_key(parent, visitor);
    const std::array<std::uint64_t, 1> payload{};
    for (std::uint64_t round = 1; round <= rounds; ++round) {
      parent.await("waiting");
      // From a race with the worker falling asleep, to long after it has.
      std::this_thread::sleep_for(round * round * 3us);
      const Signal signal = round % 2 == 0 ? Signal::note(round) : Signal::add(memory.slice(0, 8));
      must(visitor.peer.put(payload, memory.slice(8, 8), signal));
    }
    parent.await_finish();
  };

  for (const Mode mode : {Mode::threaded, Mode::inline_progress}) {
    for (const Memory kind : all_memory) {
      SCOPED_TRACE(::testing::Message() << kind << (mode == Mode::threaded ? ", threaded" : ", inline"));
      Host host{on_lane({{"spin", "0"}}), mode};
      const Region memory = host.memory(kind, 16);
      const Child child{signaller};
      host.admit(child);
      tell_key(child, host, memory.key());
      for (std::uint64_t round = 1; round <= rounds; ++round) {
        child.tell("waiting");
        if (round % 2 == 0) {
          ASSERT_EQ(must(host.worker.next_note()).id(), round);
        } else {
          ASSERT_EQ(must(host.worker.wait_counter(memory.slice(0, 8), (round + 1) / 2)), (round + 1) / 2);
        }
      }
      must(host.peer.close());
    }
  }
}

WEFT_ON_EVERY_LANE(OneSided);

TEST(AtomicsFromManyProcesses, OverShmAndTcpAtOnceLoseNoUpdate) {
  static constexpr std::size_t rounds = sanitized ? 200 : 1000;
  const auto contender = [](const Channel& parent) {
    const Visitor visitor{parent};
    const RemoteRegion words = hear_key(parent, visitor);
    const RemoteSlice tickets = words.slice(0, 8);
    const RemoteSlice sum = words.slice(8, 8);
    parent.await("go");
    std::vector<std::uint64_t> drawn;
    for (std::size_t round = 0; round < rounds; ++round) {
      drawn.push_back(must(visitor.peer.fetch_add(tickets, 1)));
      // Three ways to add one to the same word.
      must(visitor.peer.fetch_add(sum, 1));
      must(visitor.peer.put(ConstBuffer{}, words.slice(0, 0), Signal::add(sum)));
      for (std::uint64_t guess = 0, seen = 0;
           (seen = must(visitor.peer.compare_swap(sum, guess, guess + 1))) != guess;) {
        guess = seen;
      }
    }
    must(visitor.peer.flush());
    must(visitor.peer.send_sync(Tag{1}, drawn));
    parent.await_finish();
  };

  for (const Memory kind : all_memory) {
    SCOPED_TRACE(kind);
    Host host{{}};
    const Region words = host.memory(kind, 16);
    std::deque<Child> children;
    std::vector<Endpoint> peers;
    for (const char* lane : {"shm", "tcp", "shm", "tcp"}) {
      peers.push_back(host.admit(children.emplace_back(contender), {{"transports", lane}}));
      tell_key(children.back(), host, words.key());
    }
    for (const Child& child : children) child.tell("go");

    std::vector<std::uint64_t> tickets(peers.size() * rounds);
    for (std::size_t i = 0; i < peers.size(); ++i) {
      must(peers[i].receive(Tag{1}, std::span{tickets}.subspan(i * rounds, rounds)));
    }
    std::ranges::sort(tickets);
    for (std::size_t i = 0; i < tickets.size(); ++i) ASSERT_EQ(tickets[i], i) << "each ticket is drawn once";
    EXPECT_EQ(load_word(words.bytes(), 8), 3 * tickets.size());
  }
}

}  // namespace
}  // namespace weft::test
