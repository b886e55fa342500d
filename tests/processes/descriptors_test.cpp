// File descriptors: running out of them is an error or a fallback, and none is left behind or passed on.
#include "processes/holdings.hpp"
#include "processes/party.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <ctime>
#include <filesystem>
#include <set>

namespace weft::test {
namespace {

std::set<int> open_descriptors() {
  std::set<int> all;
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
    all.insert(std::stoi(entry.path().filename()));
  }
  // One of them was the listing's own.
  std::erase_if(all, [](int descriptor) { return ::fcntl(descriptor, F_GETFD) < 0; });
  return all;
}

/// Leaves this process only `spare` descriptors for as long as it lives.
class FullTable {
 public:
  explicit FullTable(std::size_t spare = 0) {
    ::getrlimit(RLIMIT_NOFILE, &original_);
    const rlimit low{.rlim_cur = std::min<rlim_t>(original_.rlim_cur, 256), .rlim_max = original_.rlim_max};
    ::setrlimit(RLIMIT_NOFILE, &low);
    for (int descriptor = 0; (descriptor = ::open("/dev/null", O_RDONLY | O_CLOEXEC)) >= 0;)
      held_.push_back(descriptor);
    release(spare);
  }
  FullTable(const FullTable&) = delete;
  FullTable& operator=(const FullTable&) = delete;
  ~FullTable() {
    release(held_.size());
    ::setrlimit(RLIMIT_NOFILE, &original_);
  }

 private:
  void release(std::size_t count) {
    for (; count > 0; --count, held_.pop_back()) ::close(held_.back());
  }

  rlimit original_{};
  std::vector<int> held_;
};

/// Offers memory that can be mapped, and reads the memory that it is offered.
const auto trader = [](const Channel& parent) {
  Visitor visitor{parent};
  const Region memory = visitor.filled(Memory::allocated, large_size, 1);
  tell_key(parent, visitor, memory.key());
  const Region room = visitor.memory(Memory::heap, large_size);
  must(visitor.peer.read(room, hear_key(parent, visitor)));
  EXPECT_TRUE(holds(room.bytes(), 2));
  parent.tell("read");
  parent.await_finish();
};

/// The host's part. `offered` holds the pattern for seed 2.
void trade(Host& host, const Child& child, const Region& offered) {
  const RemoteRegion remote = hear_key(child, host);
  Bytes room(large_size);
  must(host.peer.read(room, remote));
  EXPECT_TRUE(holds(room, 1));
  tell_key(child, host, offered.key());
  child.await("read");
}

using Descriptors = Processes;

TEST_P(Descriptors, NoneIsInheritedByAProgramThatTheHostStartsAndNoneIsLeftBehind) {
  const std::set<int> before = open_descriptors();
  const std::size_t mappings_before = holdings().shared_mappings;
  {
    Host host{on_lane()};
    const Region offered = host.filled(Memory::allocated, large_size, 2);
    const Child child{trader};
    host.admit(child);
    trade(host, child, offered);
    // Dialled sockets too.
    const Endpoint itself = must(host.worker.connect(host.listener.address()));
    for (const int descriptor : open_descriptors()) {
      if (before.contains(descriptor)) continue;
      EXPECT_NE(::fcntl(descriptor, F_GETFD), 0) << "descriptor " << descriptor << " is not closed on exec";
    }
  }
  EXPECT_EQ(open_descriptors(), before);
  EXPECT_EQ(holdings().shared_mappings, mappings_before);
}

TEST_P(Descriptors, DoNotPileUpAsPeersComeAndGo) {
  Host host{on_lane()};
  const Region offered = host.filled(Memory::allocated, large_size, 2);
  const auto one_visit = [&](bool killed) {
    Child child{trader};
    host.admit(child);
    trade(host, child, offered);
    killed ? child.kill() : child.finish();
    EXPECT_EQ(static_cast<bool>(wait(host.peer.closed())), !killed);
    host.peer = {};
  };
  // The first may set up what all later ones share.
  one_visit(false);
  const std::size_t descriptors = open_descriptors().size();
  const std::size_t mappings = holdings().shared_mappings;
  for (int visit = 0; visit < 8; ++visit) one_visit(visit % 2 == 0);
  EXPECT_TRUE(comes_true([&] { return open_descriptors().size() <= descriptors; })) << open_descriptors().size();
  EXPECT_TRUE(comes_true([&] { return holdings().shared_mappings <= mappings; })) << holdings().shared_mappings;
}

WEFT_ON_EVERY_LANE(Descriptors);

class FullDescriptorTable : public Processes {
 protected:
  void SetUp() override {
    if (sanitized) GTEST_SKIP() << "the sanitizers need descriptors of their own, and report errors without them";
  }
};

TEST_P(FullDescriptorTable, MakesAllocatingAndListeningFailClearly) {
  const Side side{on_lane(), Mode::threaded};
  {
    const FullTable full;
    EXPECT_TRUE(fails(attempt([&] { return side.context.allocate(KiB); }), Errc::out_of_resources));
    EXPECT_TRUE(fails(attempt([&] { return side.worker.listen(); }), Errc::out_of_resources));
    EXPECT_TRUE(fails(attempt([&] { return Worker{side.context}; }), Errc::out_of_resources));
    EXPECT_TRUE(fails(attempt([&] { return Context{}; }), Errc::out_of_resources, "ulimit -n"));
  }
  EXPECT_EQ(side.context.allocate(KiB).size(), KiB);
}

TEST_P(FullDescriptorTable, AtAnyStepOfAConnectGivesAnErrorOrAWorkingEndpoint) {
  const Child child{[](const Channel& parent) {
    Host host{{}};
    const Region memory = host.filled(Memory::allocated, large_size, 1);
    parent.tell(host.listener.address());
    parent.tell(memory.key().text());
    parent.await_finish();
  }};
  const std::string address = child.hear();
  const std::string key = child.hear();
  const std::set<int> before = open_descriptors();

  constexpr std::size_t plenty = 16;
  for (std::size_t spare = 0; spare <= plenty; ++spare) {
    SCOPED_TRACE(::testing::Message() << spare << " descriptors to spare");
    Side side{on_lane(), Mode::threaded};
    const Region room = side.memory(Memory::heap, large_size);
    const FullTable full{spare};
    const Result<Endpoint> peer = wait(side.worker.connect(address));
    if (peer) {
      EXPECT_GT(spare, 0U);
      EXPECT_TRUE(succeeds(peer->read(room, side.context.import_key(key))));
      EXPECT_TRUE(holds(room.bytes(), 1));
    } else {
      EXPECT_LT(spare, plenty);
      // A lane that cannot be set up leaves the two sides with none in common.
      EXPECT_TRUE(fails(peer, {Errc::out_of_resources, Errc::unreachable}));
    }
  }
  EXPECT_EQ(open_descriptors(), before);
}

TEST_P(FullDescriptorTable, AtAnyStepOfAnAcceptGivesAnErrorOrAWorkingEndpointAndIsGotOver) {
  Host host{on_lane()};
  const Region memory = host.filled(Memory::allocated, large_size, 1);
  const Child child{[](const Channel& parent) {
    const Settings settings = hear_settings(parent);
    const std::string address = parent.hear();
    const std::string key = parent.hear();
    while (const std::optional<std::string> limit = parent.next_command()) {
      Side side{Settings{settings}.set("connect_timeout", *limit), Mode::threaded};
      const Region room = side.memory(Memory::heap, large_size);
      const Result<Endpoint> peer = wait(side.worker.connect(address));
      if (peer) {
        EXPECT_TRUE(succeeds(peer->read(room, side.context.import_key(key))));
        EXPECT_TRUE(holds(room.bytes(), 1));
        must(peer->close());
      }
      parent.tell(peer ? "connected" : "failed");
    }
  }};
  host.invite(child);
  tell_key(child, host, memory.key());
  for (const std::size_t spare : {1, 2, 3, 7, 12, 13}) {
    const FullTable full{spare};
    child.tell("300ms");
    static_cast<void>(child.hear());
  }
  child.tell("20s");
  EXPECT_EQ(child.hear(), "connected");
}

TEST_P(FullDescriptorTable, LetsAnOpenConnectionGoOnWithoutMappingAnything) {
  Host host{on_lane()};
  const Region offered = host.filled(Memory::allocated, large_size, 2);
  const Child child{trader};
  host.admit(child);
  const FullTable full;
  trade(host, child, offered);
  const Metrics metrics = host.peer.metrics();
  EXPECT_EQ(used(metrics, "read", "shm mapped").bytes, 0U);
  EXPECT_EQ(metrics.fallbacks > 0, lane() == "shm") << host.peer.explain();
}

TEST_P(FullDescriptorTable, KeepsAConnectingPeerWaitingUntilThereIsRoom) {
  Host host{on_lane()};
  const Child child{[](const Channel& parent) {
    const Visitor visitor{parent};
    parent.await_finish();
  }};
  Future<Endpoint> accepted = host.listener.accept();
  catch_up(host.worker);
  {
    const FullTable full;
    host.invite(child);
    const std::clock_t start = std::clock();
    EXPECT_FALSE(accepted.wait_for(400ms));
    EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 5) << "the worker spins on the connection that it cannot accept";
  }
  EXPECT_TRUE(succeeds(must(accepted).receive(Tag{}, MutableBuffer{})));
}

TEST_P(FullDescriptorTable, ThatIsNearlyFullQueuesAPeerForShmAndLogsWhy) {
  if (lane() != "shm") GTEST_SKIP() << "only shm needs several descriptors for a peer";
  std::atomic<bool> is_logged = false;
  Host host{on_lane()};
  host.context.on_log([&](LogLevel /*level*/, std::string_view line) {
    if (line.find("ulimit -n") != std::string_view::npos) is_logged = true;
  });
  const Child child{[](const Channel& parent) {
    const Visitor visitor{parent};
    parent.await_finish();
  }};
  Future<Endpoint> accepted = host.listener.accept();
  {
    const FullTable full{3};
    host.invite(child);
    EXPECT_TRUE(comes_true([&] { return is_logged.load(); }));
  }
  EXPECT_TRUE(succeeds(must(accepted).receive(Tag{}, MutableBuffer{})));
}

WEFT_ON_EVERY_LANE(FullDescriptorTable);

}  // namespace
}  // namespace weft::test
