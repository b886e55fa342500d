// Bulk data to a tcp peer on this host, which after the first megabytes goes through a ring and a pipe.
#include "processes/holdings.hpp"
#include "processes/party.hpp"
#include "transports/forbidden_call.hpp"

#include <sys/syscall.h>

#include <csignal>
#include <filesystem>

namespace weft::test {
namespace {

constexpr std::size_t spliced_size = 12 * MiB + 5;

class SplicedSends : public ::testing::Test {
 protected:
  void SetUp() override {
    if (emulated) GTEST_SKIP() << "an emulated machine is too slow to be given a ring";
  }
};

Settings on_one_socket() { return {{"transports", "tcp"}, {"paths", "1"}, {"tcp_copy", "ring"}, {"log", "off"}}; }

std::size_t pipe_ends() {
  std::size_t count = 0;
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
    std::error_code gone;
    count += std::filesystem::read_symlink(entry, gone).string().starts_with("pipe:") ? 1 : 0;
  }
  return count;
}

/// Puts until this process has a ring.
void put_until_spliced(const Endpoint& peer, const Region& source, const RemoteRegion& target) {
  const std::size_t before = pipe_ends();
  const auto has_ring = [&] {
    must(peer.put(source, target, {}, Completion::visible_at_target));
    return pipe_ends() > before;
  };
  ASSERT_TRUE(comes_true(has_ring));
}

/// Offers memory, and tells whether it holds only the pattern for a seed that it hears, and zeroes.
constexpr auto offer_memory = [](const Channel& parent) {
  Visitor visitor{parent};
  const Region memory = visitor.memory(Memory::heap, spliced_size);
  tell_key(parent, visitor, memory.key());
  while (const auto seed = parent.next_command()) {
    catch_up(visitor.worker);
    const Bytes expected = pattern(spliced_size, std::stoull(*seed));
    const auto is_its_own = [](std::byte found, std::byte wanted) { return found == wanted || found == std::byte{}; };
    const bool is_clean = std::ranges::equal(memory.bytes(), expected, is_its_own);
    const bool is_whole = std::ranges::equal(memory.bytes(), expected);
    clear(memory.bytes());
    catch_up(visitor.worker);
    parent.tell(is_whole ? "whole" : is_clean ? "in part" : "foreign");
  }
};

std::string what_landed(const Child& child, std::uint64_t seed) {
  child.tell(std::to_string(seed));
  return child.hear();
}

TEST_F(SplicedSends, ArriveWholeAtAReaderThatStallsAndTheRingGoesWhenIdle) {
  Host host{on_one_socket()};
  Child child{offer_memory};
  host.admit(child);
  const RemoteRegion target = hear_key(child, host);
  const Region source = host.filled(Memory::heap, spliced_size, 1);
  const Holdings before = holdings();
  put_until_spliced(host.peer, source, target);
  for (std::uint64_t seed = 2; seed < 6; ++seed) {
    fill(source.bytes(), seed);
    child.stop();
    Future<> put = host.peer.put(source, target, {}, Completion::visible_at_target);
    EXPECT_FALSE(put.wait_for(10ms));
    child.resume();
    must(put);
    EXPECT_EQ(what_landed(child, seed), "whole");
  }
  EXPECT_TRUE(comes_true([&] { return holdings() == before; })) << holdings() << " against " << before;
}

TEST_F(SplicedSends, ThatAreCancelledShowThePeerNothingOfWhatTheSourceHoldsLater) {
  Host host{on_one_socket()};
  Child child{offer_memory};
  host.admit(child);
  const RemoteRegion target = hear_key(child, host);
  const Region source = host.filled(Memory::allocated, spliced_size, 1);
  put_until_spliced(host.peer, source, target);
  EXPECT_EQ(what_landed(child, 1), "whole");
  child.stop();
  EXPECT_TRUE(fails(host.peer.put(source, target).timeout(20ms), Errc::timed_out));
  fill(source.bytes(), 2);
  child.resume();
  must(host.peer.flush());
  EXPECT_EQ(what_landed(child, 1), "in part");
}

TEST_F(SplicedSends, ToAPeerThatHasGoneRaiseNoSigpipe) {
  std::optional<Host> host{std::in_place, on_one_socket()};
  const Child child{[](const Channel& parent) {
    static_cast<void>(std::signal(SIGPIPE, SIG_DFL));
    Visitor visitor{parent, Mode::inline_progress};  // So that all writes are this thread's, which blocks no signal.
    const RemoteRegion target = hear_key(parent, visitor);
    const Region source = visitor.filled(Memory::heap, MiB, 1);
    put_until_spliced(visitor.peer, source, target);
    parent.tell("spliced");
    parent.await("gone");
    std::vector<Future<>> puts(4);
    for (Future<>& put : puts) put = visitor.peer.put(source, target);
    for (Future<>& put : puts) EXPECT_TRUE(fails(put, {Errc::closed, Errc::peer_lost}));
  }};
  host->admit(child);
  {
    const Region memory = host->memory(Memory::heap, MiB);
    tell_key(child, *host, memory.key());
    child.await("spliced");
  }
  host.reset();
  child.tell("gone");
}

TEST_F(SplicedSends, GoThePlainWayWhereTheSystemOrTheSettingsForbidThem) {
  for (const long forbidden : {SYS_vmsplice, SYS_splice, SYS_pipe2, -1}) {
    SCOPED_TRACE(forbidden);
    Host host{on_one_socket()};
    const Child child{[](const Channel& parent) {
      const long call = std::stol(parent.hear());
      Visitor visitor{parent, Mode::inline_progress};
      const bool can_test = call < 0 || forbid_system_call(static_cast<unsigned>(call));
      const RemoteRegion target = hear_key(parent, visitor);
      const Region source = visitor.memory(Memory::heap, spliced_size);
      const std::size_t before = pipe_ends();
      for (std::uint64_t seed = 1; can_test && seed <= 3; ++seed) {
        fill(source.bytes(), seed);
        must(visitor.peer.put(source, target, {}, Completion::visible_at_target));
        EXPECT_EQ(pipe_ends(), before);
      }
      parent.tell(can_test ? "done" : "no filter");
    }};
    child.tell(std::to_string(forbidden));
    host.admit(child, on_one_socket().set("tcp_copy", forbidden < 0 ? "kernel" : "ring"));
    const Region memory = host.memory(Memory::heap, spliced_size);
    tell_key(child, host, memory.key());
    if (child.hear() != "done") GTEST_SKIP() << "this system does not let a process set a seccomp filter";
    catch_up(host.worker);
    EXPECT_TRUE(holds(memory.bytes(), 3));
  }
}

}  // namespace
}  // namespace weft::test
