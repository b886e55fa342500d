// Under gVisor, a Unix socket names the process that asks, whoever is at its other end. Some cases of this binary run
// again under a stand-in for that, and under gVisor itself, which may lack `process_vm_readv`.
#include "processes/party.hpp"

#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "support/scratch_folder.hpp"

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved.
extern "C" int getsockopt(int socket, int level, int option, void* value, socklen_t* size) noexcept {
  static const bool names_the_caller = std::getenv("TEST_SOCKETS_NAME_THE_CALLER") != nullptr;  // NOLINT(*-mt-unsafe)
  if (!names_the_caller || level != SOL_SOCKET || option != SO_PEERCRED)
    return static_cast<int>(::syscall(SYS_getsockopt, socket, level, option, value, size));
  const ucred caller{::getpid(), ::geteuid(), ::getegid()};
  std::memcpy(value, &caller, sizeof caller);
  return 0;
}

namespace weft::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

TEST(LocalPeer, IsToldApartFromThisProcess) {
  Host host{{{"transports", "shm"}, {"shm_copy", "pull"}}};
  const Region memory = host.filled(Memory::heap, long_size, 1);
  const Region pool = host.filled(Memory::allocated, long_size, 2);
  const Grant grant = pool.grant(0, long_size, Access::read);
  const Child child{[](const Channel& parent) {
    Visitor visitor{parent};
    const Region local = visitor.memory(Memory::heap, long_size);
    for (const std::uint64_t seed : {1U, 2U}) {
      must(visitor.peer.read(local, hear_key(parent, visitor)));
      EXPECT_TRUE(holds(local.bytes(), seed));
    }
    // Only a peer that has found the other's process may map what is behind a grant.
    EXPECT_EQ(used(visitor.peer.metrics(), "read", "shm mapped").bytes, long_size) << visitor.peer.explain();
    // The system may forbid a pull, but it must not read the wrong process.
    EXPECT_THAT(visitor.peer.explain(), Not(::testing::ContainsRegex("another process|another PID|Bad address")));
    parent.tell("done");
  }};
  host.admit(child);
  tell_key(child, host, memory.key());
  tell_key(child, host, grant.key());
  child.await("done");
}

TEST(LocalPeer, OfAnotherUserIsNotTakenForThisOnesAndSharesNoMemory) {
  if (::geteuid() != 0) GTEST_SKIP() << "only root can start another user's process";
  static constexpr auto expect_stranger = [](const Endpoint& peer) {
    EXPECT_THAT(peer.explain(), HasSubstr("not authenticated"));
    EXPECT_THAT(peer.explain(), HasSubstr("encrypted with TLS"));
    EXPECT_THAT(peer.explain(), HasSubstr("different users"));
  };
  Host host{{{"allow", "anyone"}, {"transports", "shm,tcp"}}};
  const Child child{[](const Channel& parent) {
    ASSERT_EQ(::setuid(4321), 0);
    ::prctl(PR_SET_DUMPABLE, 1);  // LeakSanitizer needs it.
    const Visitor visitor{parent};
    expect_stranger(visitor.peer);
    parent.await_finish();
  }};
  expect_stranger(host.admit(child));
}

TEST(LocalPeer, CannotWriteToTheKeyTableThatItIsGiven) {
  const Context context;
  int tables = 0;
  for (const auto& descriptor : std::filesystem::directory_iterator{"/proc/self/fd"}) {
    std::error_code ignored;
    if (!std::filesystem::read_symlink(descriptor, ignored).string().starts_with("/memfd:weft-keys")) continue;
    ++tables;
    EXPECT_EQ(::mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED, std::stoi(descriptor.path().filename()), 0),
              MAP_FAILED);
  }
  EXPECT_GT(tables, 0);
}

/// Why those cases failed under a command that ends in `env`, or nothing.
std::optional<std::string> failure_under(std::vector<std::string> command) {
  command.insert(command.end(),
                 {"GTEST_TOTAL_SHARDS=1", "GTEST_SHARD_INDEX=0", std::filesystem::read_symlink("/proc/self/exe"),
                  "--gtest_brief=1", "--gtest_filter=LocalPeer.*:AnotherUser.*"});
  return failure_of(command);
}

TEST(Gvisor, ItsStandInMisleadsNobody) {
  EXPECT_EQ(failure_under({"env", "TEST_SOCKETS_NAME_THE_CALLER=1"}), std::nullopt);
}

TEST(Gvisor, RunsWeftWithNoSettings) {
  if (sanitized || emulated) GTEST_SKIP() << "gVisor runs under no sanitizer or emulator";
  const ScratchFolder state;
  const std::vector<std::string> sandbox{"runsc", "--network=none", "--ignore-cgroups", "--root=" + state.path(), "do",
                                         "env"};
  if (const std::optional<std::string> reason = failure_of(sandbox)) GTEST_SKIP() << *reason;
  EXPECT_EQ(failure_under(sandbox), std::nullopt);
}

}  // namespace
}  // namespace weft::test
