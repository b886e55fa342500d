// A peer that is killed at an awkward moment, or leaves a forked child behind: nothing waits for it, nothing of it
// stays, and it can start again at once.
#include "processes/holdings.hpp"
#include "processes/party.hpp"
#include "support/scratch_folder.hpp"

#include <unistd.h>

#include <array>
#include <csignal>
#include <iostream>
#include <map>
#include <thread>

namespace weft::test {
namespace {

/// Forks a child that lasts until the test closes its end of `parent`. No command may follow.
void leave_an_orphan(const Channel& parent) {
  const pid_t pid = ::fork();
  ASSERT_GE(pid, 0);
  if (pid != 0) return;
  static_cast<void>(parent.next_command());
  ::raise(SIGKILL);  // Nothing of the parent's may run here, a sanitizer's last look included.
}

/// Listens where it is told to, and then takes one step, or forks, for each command.
const auto victim = [](const Channel& parent) {
  const Settings settings = hear_settings(parent);
  Side side{settings, hear_choice<Mode>(parent)};
  const Region memory = side.memory(Memory::heap, long_size);
  const Listener listener = side.worker.listen(parent.hear());
  parent.tell(listener.address());
  parent.tell(memory.key().text());
  while (const std::optional<std::string> command = parent.next_command()) {
    if (command == "step") {
      side.worker.progress(1ms);
    } else if (command == "fork") {
      leave_an_orphan(parent);
    } else {
      side.worker.connect(*command).then([&](const Endpoint& peer) { side.peer = peer; });
    }
    parent.tell("done");
  }
};

class Victim : public Child {
 public:
  explicit Victim(const Settings& settings, const std::string& where = "127.0.0.1:0", Mode mode = Mode::inline_progress)
      : Child(victim) {
    tell_settings(*this, settings);
    tell_choice(*this, mode);
    tell(where);
    address = hear();
    key = hear();
  }

  void order(const std::string& command) const {
    tell(command);
    await("done");
  }
  /// Lets it take steps until the future is ready.
  template <class T>
  Result<T> serve(Future<T> future) const {
    EXPECT_TRUE(comes_true([&] {
      order("step");
      return future.ready();
    }));
    return wait(future);
  }

  std::string address;
  std::string key;
};

class KilledPeer : public Processes {
 protected:
  /// No time limit can come to the rescue, so whatever ends does so because the death itself was noticed. And all data
  /// goes by a way that needs the peer's worker.
  static Settings without_limits(Settings extra = {}) {
    if (lane() == "verbs") return on_lane(extra.set("packing", "always").set("connect_timeout", "1h"));
    for (const char* name : {"connect_timeout", "close_timeout", "path_timeout", "keepalive"}) extra.set(name, "1h");
    return on_lane(extra.set("shm_copy", "ring"));
  }

  /// Starts an operation of each kind, none of which can finish while the peer takes no step.
  static std::map<std::string, Future<void>> one_of_each(const Side& side, const Region& local,
                                                         const RemoteRegion& remote) {
    const Endpoint& peer = side.peer;
    const auto without_value = [](auto future) { return future.then([](const auto& outcome) { outcome.value(); }); };
    std::vector<Element> list;
    for (std::size_t at = 0; at < long_size; at += 2 * KiB)
      list.emplace_back(local.slice(at, KiB), remote.slice(at, KiB));
    const RemoteSlice word = remote.slice(KiB, 8);
    std::map<std::string, Future<void>> futures;
    futures["large send"] = peer.send(Tag{1}, local);
    futures["synchronous send"] = peer.send_sync(Tag{1}, ConstBuffer{});
    futures["active message"] = peer.send_active(1, {}, local);
    futures["receive"] = without_value(peer.receive(Tag{2}, local));
    futures["allocating receive"] = without_value(side.worker.receive(Match{Tag{2}}.from(peer)));
    futures["claim"] = without_value(side.worker.claim(Match{Tag{2}}.from(peer)));
    futures["put"] = peer.put(local, remote, {}, Completion::visible_at_target);
    futures["list put"] = peer.put(list, Signal::add(word), Completion::visible_at_target);
    futures["read"] = peer.read(local, remote);
    futures["list read"] = peer.read(list, Signal::note(1));
    futures["fetch_add"] = without_value(peer.fetch_add(word, 1));
    futures["swap"] = without_value(peer.swap(word, 1));
    futures["compare_swap"] = without_value(peer.compare_swap(word, 1, 2));
    futures["flush"] = peer.flush();
    futures["closed"] = peer.closed();
    futures["close"] = peer.close();
    return futures;
  }
};

TEST_P(KilledPeer, FailsEveryKindOfFutureByNameAndRestartsOnItsPortThoughItsForkedChildLivesOn) {
  Side side{without_limits(), Mode::threaded};
  const Region local = side.memory(Memory::heap, long_size);
  std::string address = "127.0.0.1:0";
  std::deque<Victim> lives;  // Each keeps its orphan alive.
  std::optional<Holdings> after_the_first;
  for (const bool has_forked : {false, true, false}) {
    SCOPED_TRACE(::testing::Message() << "life " << lives.size());
    Victim& life = lives.emplace_back(without_limits(), address, has_forked ? Mode::threaded : Mode::inline_progress);
    address = life.address;
    side.peer = life.serve(side.worker.connect(address)).value();
    if (lives.size() > 1) {
      EXPECT_TRUE(fails(side.peer.read(local, side.context.import_key(lives.front().key)), Errc::wrong_peer));
    }
    const RemoteRegion remote = side.context.import_key(life.key);
    ASSERT_TRUE(succeeds(life.serve(side.peer.read(local.slice(0, KiB), remote.slice(0, KiB)))));
    if (has_forked) life.order("fork");
    life.stop();

    auto futures = one_of_each(side, local, remote);
    catch_up(side.worker);
    const auto killed_at = std::chrono::steady_clock::now();
    life.kill();
    for (auto& [kind, future] : futures) EXPECT_TRUE(fails(future, Errc::peer_lost, address)) << kind;
    std::cout << "all had failed " << (std::chrono::steady_clock::now() - killed_at) / 1us << " us after the kill\n";
    side.peer = {};

    // The first may set up what all later ones share. Each later one adds the test's channel to it.
    if (after_the_first) {
      ++after_the_first->descriptors;
      EXPECT_TRUE(comes_true([&] { return holdings() == *after_the_first; })) << holdings() << "; " << *after_the_first;
    }
    catch_up(side.worker);
    after_the_first = holdings();
  }
}

TEST_P(KilledPeer, AtEachStepOfAHandshakeThatItAnswersEndsTheConnect) {
  const Side side{without_limits(), Mode::inline_progress};
  bool was_connected = false;
  for (int steps = 0; !was_connected; steps += 1 + (emulated ? 3 * steps : steps / 8)) {
    SCOPED_TRACE(::testing::Message() << "after " << steps << " steps");
    Victim life{without_limits()};
    Future<Endpoint> connect = side.worker.connect(life.address);
    for (int step = 0; step < steps && !connect.wait_for(2ms); ++step) life.order("step");
    was_connected = connect.ready();
    life.kill();
    // The peer may have said its last word already. Between two words, the shm lane finds nobody at its door.
    const Result<Endpoint> peer = wait(connect);
    EXPECT_TRUE(peer ? fails(peer->closed(), Errc::peer_lost, life.address)
                     : fails(peer, {Errc::connection_refused, Errc::unreachable, Errc::peer_lost}, life.address));
  }
}

TEST_P(KilledPeer, AtEachStepOfAHandshakeThatItBeganLeavesTheListenerNothing) {
  const ScratchFolder folder;
  const Settings settings = without_limits({{"shm_directory", folder.path()}});
  const Host host{settings};
  std::optional<Holdings> before;
  // Downwards, since a whole connection may set up what later ones share.
  for (const int steps : {-1, 5, 4, 3, 2, 1, 0}) {
    if (emulated && steps > 0 && steps != 3) continue;
    SCOPED_TRACE(::testing::Message() << "after " << steps << " steps");
    {
      Victim life{settings};
      Future<Endpoint> accept = host.listener.accept();
      life.order(host.listener.address());
      for (int step = 0; step < steps; ++step) life.order("step");
      if (steps < 0) accept = Future<Endpoint>{std::in_place, life.serve(std::move(accept)).value()};
      life.kill();
      if (const Result<Endpoint> peer = wait(accept.timeout(5ms))) {
        EXPECT_TRUE(fails(peer->closed(), Errc::peer_lost));
      }
    }
    catch_up(host.worker);
    if (!before) before = holdings();
    EXPECT_TRUE(comes_true([&] { return holdings() == *before; })) << holdings() << "; before, " << *before;
    EXPECT_TRUE(comes_true([&] { return std::filesystem::is_empty(folder.path()); }));
  }
}

TEST_P(KilledPeer, IsNoticedThoughAChildWasForkedFromItsInlineWorker) {
  Side side{without_limits(), Mode::threaded};
  Victim life{without_limits()};
  side.peer = life.serve(side.worker.connect(life.address)).value();
  life.order("fork");
  life.kill();
  EXPECT_TRUE(fails(side.peer.closed(), Errc::peer_lost));
  EXPECT_TRUE(comes_true([&] { return static_cast<bool>(attempt([&] { return side.worker.listen(life.address); })); }));
}

WEFT_ON_EVERY_LANE(KilledPeer);

TEST(Daemon, GoesOnWithTheInlineWorkerOfAParentThatHasExited) {
  if (thread_sanitized) GTEST_SKIP() << "ThreadSanitizer allows no thread in a child, so that is lent no sockets";
  Host host{{{"transports", "tcp"}}};
  Child starter{[](const Channel& parent) {
    Visitor side{parent, Mode::inline_progress};
    const Listener listener = side.worker.listen();
    parent.tell(listener.address());
    if (::fork() != 0) exit_abruptly();
    ::setsid();
    std::this_thread::sleep_for(2 * a_while);
    const bool is_well = wait(side.peer.send(Tag{1}, {})) && wait(listener.accept());
    if (is_well) static_cast<void>(wait(side.peer.send_sync(Tag{2}, {})));
    ::raise(SIGKILL);  // It is nobody's child, and no sanitizer is to look at it.
  }};
  host.admit(starter);
  const std::string address = starter.hear();
  starter.finish();
  EXPECT_TRUE(succeeds(host.worker.receive(Tag{1})));
  const Endpoint second = must(host.worker.connect(address));
  EXPECT_TRUE(succeeds(host.worker.receive(Tag{2})));
}

TEST(KilledOnBothSides, OnlyAHandshakesSocketIsEverAFileAndTheNextListenerRemovesIt) {
  ScratchFolder folder;
  const Settings settings{{"transports", "shm"}, {"shm_directory", folder.path()}};
  const auto files = [&] { return std::distance(std::filesystem::directory_iterator{folder.path()}, {}); };
  Victim listening{settings};
  Victim connecting{settings};
  connecting.order(listening.address);
  ASSERT_TRUE(comes_true([&] {
    connecting.order("step");
    listening.order("step");
    return files() == 1;
  }));
  folder.write("weft-1", "someone else's");
  const Host while_it_lives{settings};
  EXPECT_EQ(files(), 2);

  listening.kill();
  connecting.kill();
  const Host afterwards{settings};
  EXPECT_EQ(files(), 1);
  EXPECT_TRUE(std::filesystem::exists(folder.path() + "/weft-1"));
}

}  // namespace
}  // namespace weft::test
