// Weft as a guest in somebody else's process: its signals, its children, its limits and its namespaces.
#include "processes/holdings.hpp"
#include "processes/party.hpp"
#include "processes/tripwire.hpp"
#include "transports/forbidden_call.hpp"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <new>
#include <thread>

namespace weft::test {
namespace {

/// Both ends call it. Each sends, reads and writes both kinds of memory at the other, and checks every byte.
void use_every_protocol(Side& side) {
  for (const Memory kind : all_memory) {
    const Region mine = side.filled(kind, large_size, 1);
    const std::string key = mine.key().text();
    must(side.peer.send(Tag{1}, std::as_bytes(std::span{key})));
    const RemoteRegion theirs = side.context.import_key(must(side.worker.receive(Tag{1})).bytes);
    const Region local = side.memory(kind, large_size);
    must(side.peer.read(local, theirs));
    EXPECT_TRUE(holds(local.bytes(), 1));
    fill(local.bytes(), 2);
    Future<void> put = side.peer.put(local, theirs, Signal::note(1));
    must(side.worker.next_note());
    EXPECT_TRUE(holds(mine.bytes(), 2));
    must(put);
    Sends sends;
    sends.add(side.peer, Tag{2}, large_size, 3);
    EXPECT_TRUE(receives(side.worker, Tag{2}, large_size, 3));
    EXPECT_TRUE(sends.finish());
  }
}

void visit_and_use(const Channel& parent, Mode mode) {
  Visitor visitor{parent, mode};
  use_every_protocol(visitor);
  must(visitor.peer.close());
}

void admit_and_use(Host& host, const Channel& child) {
  host.admit(child);
  use_every_protocol(host);
  must(host.peer.closed());
}

void set_limit(decltype(RLIMIT_AS) resource, rlim_t value) {
  rlimit limit{};
  ::getrlimit(resource, &limit);
  limit.rlim_cur = std::min(value, limit.rlim_max);
  ASSERT_EQ(::setrlimit(resource, &limit), 0);
}

using HostProcess = Processes;

/// For each signal: its handler, and whether this thread blocks it.
std::vector<std::pair<void (*)(int), int>> signal_state() {
  sigset_t blocked;
  ::pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  std::vector<std::pair<void (*)(int), int>> state;
  for (int number = 1; number < NSIG; ++number) {
    struct sigaction action{};
    ::sigaction(number, nullptr, &action);
    state.emplace_back(action.sa_handler, ::sigismember(&blocked, number));
  }
  return state;
}

TEST_P(HostProcess, KeepsItsSignalHandlersAndGetsItsOwnSignals) {
  Host host{on_lane()};
  const Child child{[](const Channel& parent) {
    const auto before = signal_state();
    Visitor visitor{parent};
    use_every_protocol(visitor);
    EXPECT_EQ(signal_state(), before);
    // As a service does that takes its signals by sigwait. A thread of Weft's that took this one would end it.
    sigset_t wanted;
    ::sigemptyset(&wanted);
    ::sigaddset(&wanted, SIGUSR1);
    ::pthread_sigmask(SIG_BLOCK, &wanted, nullptr);
    ::kill(::getpid(), SIGUSR1);
    must(visitor.peer.close());
    EXPECT_EQ(::sigwaitinfo(&wanted, nullptr), SIGUSR1);
  }};
  admit_and_use(host, child);
}

TEST_P(HostProcess, GetsNoSigpipeFromADeadPeerOrAClosedLog) {
  std::optional<Host> host{std::in_place, on_lane({{"log", "off"}})};
  const Child child{[](const Channel& parent) {
    static_cast<void>(std::signal(SIGPIPE, SIG_DFL));
    std::array<int, 2> ends{};
    ASSERT_EQ(::pipe(ends.data()), 0);
    ::dup2(ends[1], STDERR_FILENO);
    ::close(ends[0]);
    // Inline, so that all writes are this thread's, which blocks no signal.
    const Visitor visitor{parent, Mode::inline_progress};
    parent.await("gone");
    const Bytes payload(4 * KiB);
    for (int i = 0; i < 100; ++i, std::this_thread::sleep_for(100us)) visitor.peer.send(Tag{}, payload);
    static_cast<void>(wait(visitor.peer.closed()));
    EXPECT_FALSE(wait(visitor.peer.send(Tag{}, payload)));
  }};
  host->admit(child, on_lane({{"log", "debug"}}));
  host.reset();
  child.tell("gone");
}

std::atomic<unsigned> interruptions{0};

TEST_P(HostProcess, WorksThroughAStormOfSignals) {
  Host host{on_lane()};
  const Child child{[](const Channel& parent) {
    struct sigaction action{};  // Without SA_RESTART.
    action.sa_handler = [](int /*number*/) { ++interruptions; };
    ::sigaction(SIGALRM, &action, nullptr);
    const timeval gap{0, emulated ? 5000 : sanitized ? 1000 : 100};
    const itimerval often{gap, gap};
    ::setitimer(ITIMER_REAL, &often, nullptr);
    for (const Mode mode : {Mode::inline_progress, Mode::threaded}) {
      visit_and_use(parent, mode);
      const Side side{{}, mode};
      EXPECT_EQ(side.context.allocate(16 * MiB).size(), 16 * MiB);
      const auto start = std::chrono::steady_clock::now();
      EXPECT_FALSE(side.worker.receive(Tag{}).wait_for(20ms));
      EXPECT_GE(std::chrono::steady_clock::now() - start, 20ms);
    }
    const itimerval never{};
    ::setitimer(ITIMER_REAL, &never, nullptr);
    EXPECT_GT(interruptions, 20U);
  }};
  for (int visit = 0; visit < 2; ++visit) admit_and_use(host, child);
}

TEST_P(HostProcess, MayStartProgramsAtAnyMomentAndTheyInheritNothing) {
  const std::vector<std::string> count_descriptors{"sh", "-c", "set -- /proc/$$/fd/*; echo $#; exit 1"};
  const std::optional<std::string> without_weft = failure_of(count_descriptors);
  Host host{on_lane()};
  const Child child{[](const Channel& parent) {
    for (int visit = 0; visit < 3; ++visit) visit_and_use(parent, Mode::threaded);
  }};
  const std::jthread starter{[&](const std::stop_token& stop) {
    do {
      EXPECT_EQ(failure_of(count_descriptors), without_weft);
      const pid_t pid = ::fork();
      if (pid == 0) ::_exit(::execl("/bin/true", "true", nullptr));
      int status = -1;
      ::waitpid(pid, &status, 0);
      EXPECT_EQ(status, 0);
    } while (!stop.stop_requested());
  }};
  for (int visit = 0; visit < 3; ++visit) admit_and_use(host, child);
}

TEST_P(HostProcess, ThatMayStartNoThreadGetsErrorsAndCanWorkInline) {
  if (lane() == "verbs") GTEST_SKIP() << "verbs needs a thread for the card's events";
  if (sanitized) GTEST_SKIP() << "the sanitizers need threads of their own";
  Host host{on_lane()};
  const Child child{[](const Channel& parent) {
    bool is_confined = true;
    for (const unsigned call : {SYS_clone, SYS_clone3, SYS_membarrier, SYS_pidfd_open})
      is_confined &= forbid_system_call(call);
    parent.tell(is_confined ? "confined" : "free");
    if (!is_confined) return;
    const Side side{{}, Mode::inline_progress};
    EXPECT_TRUE(fails(attempt([&] { return Worker{side.context}; }), Errc::out_of_resources, "start a thread"));
    // In capitals it has to be looked up, which takes a thread.
    const Listener listener = side.worker.listen();
    EXPECT_TRUE(fails(side.worker.connect("LOCALHOST:" + std::to_string(listener.port())), Errc::out_of_resources,
                      "start a thread"));
    visit_and_use(parent, Mode::inline_progress);
  }};
  if (child.hear() == "free") GTEST_SKIP() << "this system does not let a process set a seccomp filter";
  admit_and_use(host, child);
}

/// Leaves this process about 48 MiB more than it has mapped.
void limit_address_space() {
  std::size_t pages = 0;
  std::ifstream{"/proc/self/statm"} >> pages;
  set_limit(RLIMIT_AS, pages * static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)) + 48 * MiB);
}

TEST_P(HostProcess, WhoseHeapAPeerExhaustsLosesItsConnectionsAndNotItsLife) {
  if (sanitized || emulated) GTEST_SKIP() << "this needs an ordinary heap, and moves 100 MiB";
  for (const Mode mode : {Mode::threaded, Mode::inline_progress}) {
    Host host{on_lane({{"eager_credit", "1 GiB"}, {"log", "off"}})};
    const Child child{[](const Channel& parent) {
      const auto chosen = hear_choice<Mode>(parent);
      Visitor visitor{parent, chosen};
      Future<void> closed = visitor.peer.closed();
      Future<OwnedMessage> from_any = visitor.worker.receive(Tag{3});
      limit_address_space();
      parent.tell("limited");
      EXPECT_TRUE(fails(closed, Errc::out_of_resources, "out of memory"));
      EXPECT_TRUE(fails(from_any, Errc::out_of_resources, "may have been lost"));
      // What had arrived is not lost.
      EXPECT_TRUE(receives(visitor.worker, Tag{1}, 4000, 1));
      set_limit(RLIMIT_AS, RLIM_INFINITY);
      visitor.peer = must(visitor.worker.connect(parent.hear()));
      EXPECT_TRUE(receives(visitor.worker, Tag{2}, small_size, 2));
      // No wait for a note has been told yet, and a new peer does not bring back what was lost.
      EXPECT_TRUE(fails(visitor.worker.next_note(), Errc::out_of_resources, "may have been lost"));
    }};
    tell_choice(child, mode);
    host.admit(child);
    child.await("limited");
    const Bytes payload = pattern(4000, 1);
    for (bool is_taken = true; is_taken;) {
      std::array<Future<void>, 256> sends;
      for (Future<void>& send : sends) send = host.peer.send(Tag{1}, payload);
      for (Future<void>& send : sends) is_taken &= static_cast<bool>(wait(send));
    }
    EXPECT_TRUE(fails(host.peer.closed(), Errc::peer_lost));
    child.tell(host.listener.address());
    host.peer = must(host.listener.accept());
    must(host.peer.send(Tag{2}, pattern(small_size, 2)));
    static_cast<void>(wait(host.peer.closed()));
  }
}

/// Leaves this thread no block of any size, in the heap or in Weft's pool, and never gives them back.
void use_up_heap() {
  limit_address_space();
  for (std::size_t size = MiB; size != 0; size -= size > KiB ? size / 2 : 16) {
    for (void* volatile block = &size; block != nullptr;) block = ::operator new(size, std::nothrow);
  }
  for (std::size_t size = 64; size <= 4 * KiB;) {
    try {
      detail::pool_allocate(size);
    } catch (const std::bad_alloc&) {
      size *= 2;
    }
  }
}

TEST_P(HostProcess, WhoseHeapIsFullWhenAnOperationStartsSeesItFail) {
  if (sanitized || emulated) GTEST_SKIP() << "this needs an ordinary heap";
  enum class Kind : std::uint8_t { send, flush, receive, put, atomic };
  for (const Kind kind : {Kind::send, Kind::flush, Kind::receive, Kind::put, Kind::atomic}) {
    Host host{on_lane({{"log", "off"}})};
    const Child child{[](const Channel& parent) {
      const auto chosen = hear_choice<Kind>(parent);
      const Visitor visitor{parent, Mode::inline_progress};
      Bytes buffer(large_size);
      const RemoteRegion word = visitor.context.import_key(must(visitor.worker.receive(Tag{2})).bytes);
      const auto expect_failure_of = [](auto post) {
        decltype(post()) future;
        std::thread{[&] { future = post(); }}.join();  // It waits in the mailbox until this thread drives the worker.
        use_up_heap();
        static_cast<void>(future.wait_for(5s));
        set_limit(RLIMIT_AS, RLIM_INFINITY);
        EXPECT_TRUE(fails(future, {Errc::out_of_resources, Errc::closed}, "out of memory"));
      };
      if (chosen == Kind::send) expect_failure_of([&] { return visitor.peer.send(Tag{1}, buffer); });
      if (chosen == Kind::flush) expect_failure_of([&] { return visitor.peer.flush(); });
      if (chosen == Kind::receive) expect_failure_of([&] { return visitor.peer.receive(Tag{1}, buffer); });
      if (chosen == Kind::put) expect_failure_of([&] { return visitor.peer.put({buffer.data(), 8}, word); });
      if (chosen == Kind::atomic) expect_failure_of([&] { return visitor.peer.fetch_add(word, 1); });
    }};
    tell_choice(child, kind);
    host.admit(child);
    const Bytes payload(large_size);
    Future<void> announced = host.peer.send(Tag{1}, payload);
    const Region word = host.context.allocate(8);
    const Key key = word.key();
    must(host.peer.send(Tag{2}, key));
    EXPECT_FALSE(wait(announced));
  }
}

TEST_P(HostProcess, WhoseHeapIsTooFullToWordAFailureStillSeesIt) {
  if (sanitized || emulated) GTEST_SKIP() << "this needs an ordinary heap";
  enum class Cause : std::uint8_t { truncation, deadline };
  for (const Cause cause : {Cause::truncation, Cause::deadline}) {
    Host host{on_lane({{"log", "off"}})};
    const Child child{[](const Channel& parent) {
      const auto chosen = hear_choice<Cause>(parent);
      const Visitor visitor{parent, Mode::inline_progress};
      EXPECT_TRUE(receives(visitor.worker, Tag{1}, 8, 1));
      Bytes buffer(4);
      // The lane too may find the heap full, and end the connection.
      Future<Message> received =
          chosen == Cause::truncation ? visitor.peer.receive(Tag{1}, buffer) : visitor.worker.receive(Tag{2}, buffer);
      if (chosen == Cause::deadline) received.timeout(1ms);
      parent.tell("posted");
      use_up_heap();
      const bool is_ready = received.wait_for(5s);
      set_limit(RLIMIT_AS, RLIM_INFINITY);
      ASSERT_TRUE(is_ready);
      EXPECT_TRUE(fails(received, {Errc::out_of_resources, Errc::truncated, Errc::timed_out, Errc::closed}));
    }};
    tell_choice(child, cause);
    host.admit(child);
    must(host.peer.send(Tag{1}, pattern(8, 1)));
    child.await("posted");
    static_cast<void>(wait(host.peer.send(Tag{1}, pattern(8, 2))));
    static_cast<void>(wait(host.peer.closed()));
  }
}

WEFT_ON_EVERY_LANE(HostProcess);

TEST(HostLimits, PostingUntilTheHeapIsFullEndsInAnError) {
  if (sanitized || emulated) GTEST_SKIP() << "this needs an ordinary heap, and posts 100,000 receives";
  for (const Mode mode : {Mode::threaded, Mode::inline_progress}) {
    const Child child{[](const Channel& parent) {
      const Side side{{{"log", "off"}}, hear_choice<Mode>(parent)};
      std::vector<Future<Message>> receives;
      receives.reserve(MiB);
      catch_up(side.worker);
      limit_address_space();
      try {
        while (receives.size() < MiB) receives.push_back(side.worker.receive(Tag{receives.size()}, MutableBuffer{}));
      } catch (const std::bad_alloc&) {  // On the caller's own thread it is the caller's to catch.
      }
      std::this_thread::sleep_for(a_while);
      set_limit(RLIMIT_AS, RLIM_INFINITY);
      EXPECT_LT(receives.size(), MiB);
      receives.back().cancel();
      EXPECT_TRUE(fails(receives.back(), {Errc::cancelled, Errc::out_of_resources}));
      exit_abruptly();
    }};
    tell_choice(child, mode);
  }
}

TEST(HostLimits, OneOnTheSizeOfFilesMakesAllocatingFailWithoutASignal) {
  const Child child{[](const Channel& /*parent*/) {
    const Context context;
    set_limit(RLIMIT_FSIZE, 256 * MiB);
    EXPECT_TRUE(fails(attempt([&] { return context.allocate(257 * MiB); }), Errc::out_of_resources, "ulimit -f"));
    EXPECT_EQ(context.allocate(MiB).size(), MiB);
  }};
}

TEST(HostLimits, AnErrorNamesTheLimitAndItsValue) {
  if (sanitized) GTEST_SKIP() << "the sanitizers need their address space";
  const Child child{[](const Channel& /*parent*/) {
    const Context context;
    limit_address_space();
    EXPECT_TRUE(fails(attempt([&] { return context.allocate(64 * MiB); }), Errc::out_of_resources, "ulimit -v is"));
  }};
}

TEST(HostLimits, APeerOnShmTakesLittleAddressSpaceAndMayHaveManyKeys) {
  if (sanitized) GTEST_SKIP() << "the sanitizers need their address space";
  Host host{{{"transports", "shm"}}};
  const Region pages = host.filled(Memory::allocated, KiB, 1);
  Child child{[](const Channel& parent) {
    const Side side{{{"transports", "shm"}}, Mode::inline_progress};
    const std::string address = parent.hear();
    limit_address_space();
    std::array<Endpoint, 8> peers;
    for (Endpoint& peer : peers) peer = must(side.worker.connect(address));
    // The last key lies beyond what this process can map of the table.
    while (const std::optional<std::string> key = parent.next_command()) {
      Bytes room(KiB);
      must(peers[0].read(room, side.context.import_key(*key)));
      EXPECT_TRUE(holds(room, 1));
    }
  }};
  child.tell(host.listener.address());
  std::vector<Grant> grants(70'000);
  for (Grant& grant : grants) grant = pages.grant();
  for (const std::size_t index : {0, 5000, 69'999}) child.tell(grants[index].key().text());
  child.finish();
}

TEST(HostLimits, AllocatingBeyondAControlGroupsMemoryIsAnError) {
  // The child sees made-up files in place of the kernel's, for both versions of control groups.
  const std::string made_up =
      "mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir memory && "
      "for f in memory.max memory/memory.limit_in_bytes memory/memory.memsw.limit_in_bytes memory.current "
      "memory/memory.usage_in_bytes memory/memory.memsw.usage_in_bytes; do echo 1073741824 >$f; done && "
      "echo 0 >memory.swap.max && echo inactive_file 33554432 >memory.stat && "
      "echo total_inactive_file 33554432 >memory/memory.stat && cd / && exec \"$@\"";
  std::vector<std::string> launcher{"unshare", "--user", "--map-root-user", "--mount", "sh", "-c", made_up,
                                    "sh",      "true"};
  if (const std::optional<std::string> failure = failure_of(launcher)) GTEST_SKIP() << *failure;
  launcher.pop_back();
  const Child child{[](const Channel& /*parent*/) {
                      const Context context;
                      EXPECT_TRUE(fails(attempt([&] { return context.allocate(40 * MiB); }), Errc::out_of_resources,
                                        "32 MiB left of its memory limit of 1 GiB"));
                      EXPECT_EQ(context.allocate(16 * MiB).size(), 16 * MiB);
                    },
                    launcher};
}

TEST(HostPages, ThatAreReadOnlyAreNeverOpenedForWriting) {
  Host host{{}};
  Side other{{}, Mode::threaded};
  other.peer = must(other.worker.connect(host.listener.address()));
  for (const std::size_t size : {8 * KiB, 4 * MiB}) {
    const std::span<std::byte> bytes = map_pattern(size, 1);
    const std::span<std::byte> last = bytes.last(static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)));
    ASSERT_EQ(::mprotect(last.data(), last.size(), PROT_READ), 0);
    {
      const Region region = host.context.register_memory(bytes);
      EXPECT_TRUE(fails(other.peer.put("", other.import(region).slice(size - 1, 1)), Errc::access_denied));
      EXPECT_TRUE(fails(attempt([&] { return region.grant(0, size, Access::write); }), Errc::access_denied));
      EXPECT_TRUE(fails(host.worker.receive(Tag{1}, region), Errc::access_denied));
      Bytes copy(size);
      must(other.peer.read(copy, other.import(region)));
      EXPECT_TRUE(holds(copy, 1));
    }
    EXPECT_TRUE(
        fails(attempt([&] { return host.context.register_memory(bytes, Access::write); }), Errc::access_denied));
    ASSERT_EQ(::mprotect(last.data(), last.size(), PROT_NONE), 0);
    EXPECT_TRUE(
        fails(attempt([&] { return host.context.register_read_only(bytes); }), Errc::invalid_argument, "readable"));
    ::munmap(bytes.data(), size);
  }
}

TEST(HostPages, AreCheckedOnAKernelThatOnlyListsItsMappings) {
  if (with_verbs) GTEST_SKIP() << "verbs needs ioctl";
  const Child child{[](const Channel& parent) {
    const bool is_confined = forbid_system_call(SYS_ioctl);
    parent.tell(is_confined ? "confined" : "free");
    if (!is_confined) return;
    const Context context;
    const std::span<std::byte> bytes = map_pattern(4 * MiB, 1);
    const auto rights = [&] {
      const Region region = context.register_memory(bytes);
      return context.import_key(region.key()).access();
    };
    EXPECT_EQ(rights(), Access::read_write);
    ASSERT_EQ(::mprotect(&bytes[MiB], MiB, PROT_READ), 0);
    EXPECT_EQ(rights(), Access::read);
    ASSERT_EQ(::munmap(&bytes[3 * MiB], MiB / 2), 0);
    EXPECT_TRUE(fails(attempt(rights), Errc::invalid_argument, "readable"));
  }};
  if (child.hear() == "free") GTEST_SKIP() << "this system does not let a process set a seccomp filter";
}

TEST(HostForks, AChildMakesItsOwnContextWhateverTheOtherThreadsWereDoing) {
  if (sanitized) GTEST_SKIP() << "the sanitizers' own locks do not survive a fork";
  const std::jthread busy{[](const std::stop_token& stop) {
    while (!stop.stop_requested()) detail::pool_free(detail::pool_allocate(64 * KiB), 64 * KiB);
  }};
  for (int round = 0; round < 30; ++round) {
    const pid_t pid = ::fork();
    if (pid == 0) {
      ::alarm(20);
      const Side side{{}, Mode::inline_progress};
      detail::pool_allocate(64 * KiB);
      ::_exit(0);
    }
    int status = -1;
    ::waitpid(pid, &status, 0);
    ASSERT_EQ(status, 0) << "round " << round;
  }
}

TEST(HostForks, AChildThatWaitsOnItsOwnWorkerTakesNoMessageOfItsParents) {
  if (sanitized) GTEST_SKIP() << "the sanitizers' own locks do not survive a fork";
  Host host{{{"transports", "tcp"}}, Mode::inline_progress};
  Child sender{[](const Channel& parent) {
    const Visitor visitor{parent};
    parent.await("send");
    must(visitor.peer.send(Tag{1}, {}));
    parent.tell("sent");
    parent.await_finish();
  }};
  host.admit(sender);
  sender.tell("send");
  sender.await("sent");
  const pid_t pid = ::fork();
  if (pid == 0) {
    const Side side{{}, Mode::inline_progress};
    side.worker.receive(Tag{1}).wait_for(a_while);
    ::_exit(0);
  }
  ::waitpid(pid, nullptr, 0);
  EXPECT_TRUE(succeeds(host.worker.receive(Tag{1})));
}

TEST(PeerInAContainer, MapsOnlyARegionThatIsWhollyOpenToIt) {
  if (with_verbs) GTEST_SKIP() << "this is about shm";
  const std::vector<std::string> launcher{"unshare", "--user", "--map-root-user"};
  if (const auto failure = failure_of({"unshare", "--user", "--map-root-user", "true"})) GTEST_SKIP() << *failure;
  Host host{{{"transports", "shm"}}};
  const Region pages = host.filled(Memory::allocated, long_size, 1);
  const Region read_only = host.filled(Memory::allocated, long_size, 1, Access::read);
  const Grant grant = pages.grant();
  Child child{[](const Channel& parent) {
                Visitor visitor{parent};
                const Region own = visitor.memory(Memory::heap, long_size);
                tell_key(parent, visitor, own.key());
                const RemoteRegion granted = hear_key(parent, visitor);
                must(visitor.peer.read(own, hear_key(parent, visitor)));
                must(visitor.peer.put(own, granted, {}, Completion::visible_at_target));
                must(visitor.peer.receive(Tag{1}, own));
                must(visitor.peer.send(Tag{2}, own));
                must(visitor.peer.receive(Tag{3}, MutableBuffer{}));
                EXPECT_TRUE(holds(own.bytes(), 1));
                EXPECT_TRUE(mapped_regions().empty());
                const RemoteRegion whole = hear_key(parent, visitor);
                must(visitor.peer.read(own, whole));
                EXPECT_EQ(mapped_regions().size(), 1U);
                std::this_thread::sleep_for(a_while);  // So that the host's worker sleeps.
                must(visitor.peer.swap(whole.slice(0, 8), UINT64_MAX));
                parent.await_finish();
              },
              launcher};
  host.admit(child);
  const RemoteRegion theirs = hear_key(child, host);
  tell_key(child, host, grant.key());
  tell_key(child, host, read_only.key());
  must(host.peer.send(Tag{1}, pages));
  must(host.peer.receive(Tag{2}, pages));
  must(host.peer.put(pages, theirs, {}, Completion::visible_at_target));
  must(host.peer.send(Tag{3}, ConstBuffer{}));
  EXPECT_TRUE(holds(pages.bytes(), 1));
  tell_key(child, host, pages.key());
  EXPECT_TRUE(succeeds(host.worker.wait_counter(pages.slice(0, 8), UINT64_MAX)));
  child.finish();
}

struct Container {
  const char* name;
  std::vector<std::string> options;  ///< For `unshare`.
  const char* heap_route;            ///< How it reads heap memory outside.
};

class InAContainer : public ::testing::TestWithParam<Container> {};

TEST_P(InAContainer, APeerWorksAsClientAndAsServerAndItsDeathIsSeen) {
  if (with_verbs) GTEST_SKIP() << "this is about shm and tcp";
  std::vector<std::string> launcher{"unshare"};
  const std::vector<std::string>& options = GetParam().options;
  if (::geteuid() != 0 && options.front() != "--user") launcher.insert(launcher.end(), {"--user", "--map-root-user"});
  launcher.insert(launcher.end(), options.begin(), options.end());
  std::vector<std::string> trial = launcher;
  trial.emplace_back("true");
  if (const std::optional<std::string> failure = failure_of(trial)) GTEST_SKIP() << *failure;

  Host host{{{"shm_copy", "pull"}}};
  const Child child{[](const Channel& parent) {
                      {
                        Visitor visitor{parent};
                        use_every_protocol(visitor);
                        EXPECT_GT(used(visitor.peer.metrics(), "read", parent.hear()).bytes, 0U)
                            << visitor.peer.explain();
                        must(visitor.peer.close());
                      }
                      Host server{{}};
                      server.admit(parent);
                      use_every_protocol(server);
                      parent.await("die");
                      exit_abruptly();
                    },
                    launcher};
  host.admit(child);
  use_every_protocol(host);
  child.tell(GetParam().heap_route);
  must(host.peer.closed());

  Visitor visitor{child};
  use_every_protocol(visitor);
  EXPECT_EQ(used(visitor.peer.metrics(), "read", "shm mapped").bytes, large_size) << visitor.peer.explain();
  child.tell("die");
  EXPECT_TRUE(fails(visitor.peer.closed(), Errc::peer_lost));
}

INSTANTIATE_TEST_SUITE_P(
    Kinds, InAContainer,
    ::testing::Values(Container{"OwnPids", {"--pid", "--fork", "--kill-child", "--mount-proc"}, "shm ring"},
                      Container{"OwnUsers", {"--user", "--map-root-user"}, "shm ring"},
                      Container{"UnmappedUser", {"--user"}, "shm ring"},
                      Container{"FullDevShm",
                                {"--mount", "sh", "-c",
                                 "mount -t tmpfs -o size=4k none /dev/shm && echo >/dev/shm/full && exec \"$@\"", "sh"},
                                "shm"}),
    [](const auto& each) { return each.param.name; });

}  // namespace
}  // namespace weft::test
