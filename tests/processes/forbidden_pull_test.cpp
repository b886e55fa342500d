// shm where the kernel forbids process_vm_readv, as the seccomp profile of a container may.
#include "processes/party.hpp"
#include "transports/forbidden_call.hpp"

#include <gmock/gmock.h>
#include <sys/syscall.h>

namespace weft::test {
namespace {

using ::testing::HasSubstr;

bool forbid_process_vm_readv() { return forbid_system_call(SYS_process_vm_readv); }

class ForbiddenPull : public ::testing::Test {
 protected:
  void SetUp() override {
    const Child trial{[](const Channel& parent) { parent.tell(forbid_process_vm_readv() ? "yes" : "no"); }};
    if (trial.hear() == "no") GTEST_SKIP() << "this system does not let a process set a seccomp filter";
  }
};

/// Runs `Body` in a child under the filter, with a side of its own, the host's address and the host's heap memory.
template <class Body>
void under_the_filter(Settings settings, Body /*body*/) {
  Host host{settings.set("transports", "shm")};
  const Region memory = host.filled(Memory::heap, long_size, 1);
  const Child child{[](const Channel& parent) {
    ASSERT_TRUE(forbid_process_vm_readv());
    Side side{hear_settings(parent), Mode::threaded};
    const std::string address = parent.hear();
    Body{}(side, address, hear_key(parent, side));
  }};
  host.invite(child);
  tell_key(child, host, memory.key());
}

/// Reads the host's heap memory, writes other bytes there, and reads those.
void expect_data_to_move(Side& side, const RemoteRegion& remote) {
  const Region local = side.memory(Memory::heap, remote.size());
  must(side.peer.read(local, remote));
  EXPECT_TRUE(holds(local.bytes(), 1));
  fill(local.bytes(), 2);
  must(side.peer.put(local, remote, {}, Completion::visible_at_target));
  clear(local.bytes());
  must(side.peer.read(local, remote));
  EXPECT_TRUE(holds(local.bytes(), 2));
  EXPECT_EQ(used(side.peer.metrics(), "read", "shm ring").bytes, 2 * remote.size()) << describe(side.peer.metrics());
}

TEST_F(ForbiddenPull, FallsBackToTheRingByItselfAndSaysSo) {
  for (const char* shm_copy : {"auto", "pull"}) {
    SCOPED_TRACE(shm_copy);
    under_the_filter({{"shm_copy", shm_copy}}, [](Side& side, const std::string& address, const RemoteRegion& remote) {
      side.peer = must(side.worker.connect(address));
      expect_data_to_move(side, remote);
      EXPECT_THAT(side.peer.explain(), HasSubstr("process_vm_readv"));
      EXPECT_GT(side.peer.metrics().fallbacks, 0U);
    });
  }
}

TEST_F(ForbiddenPull, OnlyAfterConnectingFallsBackToo) {
  Host host{{{"transports", "shm"}, {"shm_copy", "pull"}}};
  const Region memory = host.filled(Memory::heap, long_size, 1);
  const Child child{[](const Channel& parent) {
    Visitor visitor{parent, Mode::inline_progress};
    ASSERT_TRUE(forbid_process_vm_readv());
    expect_data_to_move(visitor, hear_key(parent, visitor));
  }};
  host.admit(child);
  tell_key(child, host, memory.key());
}

TEST_F(ForbiddenPull, IsAnErrorWherePullWasAskedForAndFallbacksAreErrors) {
  const Settings settings{{"shm_copy", "pull"}, {"fallback", "error"}};
  under_the_filter(settings, [](Side& side, const std::string& address, const RemoteRegion& remote) {
    const Region local = side.memory(Memory::heap, remote.size());
    // It may be found out when connecting, or at the first use.
    const Result<Endpoint> peer = wait(side.worker.connect(address));
    const Result<void> outcome = peer ? wait(peer->read(local, remote)) : peer.failure();
    EXPECT_TRUE(fails(outcome, Errc::fallback_forbidden, "process_vm_readv"));
    EXPECT_TRUE(untouched(local.bytes()));
  });
}

TEST_F(ForbiddenPull, IsNoFallbackWhereTheRingWasAskedFor) {
  const Settings settings{{"shm_copy", "ring"}, {"fallback", "error"}};
  under_the_filter(settings, [](Side& side, const std::string& address, const RemoteRegion& remote) {
    side.peer = must(side.worker.connect(address));
    expect_data_to_move(side, remote);
    EXPECT_EQ(side.peer.metrics().fallbacks, 0U);
  });
}

TEST_F(ForbiddenPull, InOneDirectionLeavesLargeMessagesWorkingInBoth) {
  for (const char* protocol : {"auto", "direct", "read"}) {
    SCOPED_TRACE(protocol);
    Host host{{{"transports", "shm"}, {"rendezvous_protocol", protocol}}};
    const Child child{[](const Channel& parent) {
      ASSERT_TRUE(forbid_process_vm_readv());
      const Visitor visitor{parent};
      const OwnedMessage message = must(visitor.worker.receive(Tag{1}));
      must(visitor.peer.send(Tag{2}, message.bytes));
      parent.await_finish();
    }};
    host.admit(child);
    Sends sends;
    sends.add(host.peer, Tag{1}, long_size, 1);
    EXPECT_TRUE(receives(host.worker, Tag{2}, long_size, 1));
    EXPECT_TRUE(sends.finish());
  }
}

}  // namespace
}  // namespace weft::test
