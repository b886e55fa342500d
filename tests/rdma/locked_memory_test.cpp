// A locked-memory limit that is too low: for the application's memory, or even for Weft's own buffers.
#include "rdma/support/verbs_pair.hpp"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>

namespace weft::test {
namespace {

std::size_t pinned_bytes() {
  if (simulated_verbs::is_present()) return simulated_verbs::usage().pinned_bytes;
  std::ifstream status{"/proc/self/status"};
  for (std::string word; status >> word;) {
    if (std::size_t kib = 0; word == "VmPin:" && status >> kib) return kib * KiB;
  }
  throw std::runtime_error("/proc/self/status has no VmPin");
}

constexpr std::string_view the_fix = "ulimit -l";

class LockedMemory : public VerbsPair {
 protected:
  static constexpr std::size_t region_size = 512 * KiB;
  static constexpr std::size_t too_little = 64 * KiB;

  // The limit does not bind root, so this thread gives up that right. A device serves only the rights that it was
  // opened with, so they change while none is open.
  void SetUp() override {
    VerbsPair::SetUp();
    ASSERT_EQ(::getrlimit(RLIMIT_MEMLOCK, &limit_), 0);
    ASSERT_EQ(::syscall(SYS_capget, &header_, rights_.data()), 0);
    auto fewer = rights_;
    fewer[CAP_TO_INDEX(CAP_IPC_LOCK)].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
    ASSERT_EQ(::syscall(SYS_capset, &header_, fewer.data()), 0);
    if (limit_.rlim_cur < 64 * MiB) GTEST_SKIP() << "the locked-memory limit is too low to begin with";
  }
  void TearDown() override {
    disconnect();
    lift_limit();
    EXPECT_EQ(::syscall(SYS_capset, &header_, rights_.data()), 0);
  }

  void leave_room_for(std::size_t bytes) const {
    const rlimit lowered{pinned_bytes() + bytes, limit_.rlim_max};
    EXPECT_EQ(::setrlimit(RLIMIT_MEMLOCK, &lowered), 0);
  }
  void lift_limit() const { EXPECT_EQ(::setrlimit(RLIMIT_MEMLOCK, &limit_), 0); }
  void disconnect() {
    listener = {};
    a.reset();
    b.reset();
  }

 private:
  rlimit limit_{};
  __user_cap_header_struct header_{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> rights_{};
};

TEST_P(LockedMemory, RegionsThatCannotBeRegisteredStillMoveAndTheFixIsNamed) {
  connect_rails();
  leave_room_for(too_little);
  for (const Verb verb : all_verbs) EXPECT_TRUE(Transfer(*a, *b, {verb}, one_block(region_size)).run());
  EXPECT_TRUE(delivers(a->peer, b->worker));
  EXPECT_TRUE(fell_back(a->peer, the_fix));
}

TEST_P(LockedMemory, LocalMemoryThatCannotBeRegisteredReachesATargetThatIs) {
  connect_rails();
  const Transfer earlier{*a, *b, {Verb::read}, one_block(region_size)};
  ASSERT_TRUE(earlier.run());
  leave_room_for(too_little);
  const Region local = a->filled(Memory::heap, region_size, 1);
  EXPECT_TRUE(succeeds(a->peer.put(local, earlier.key, {}, Completion::visible_at_target)));
  clear(local.bytes());
  EXPECT_TRUE(succeeds(a->peer.read(local, earlier.key)));
  EXPECT_TRUE(holds(local.bytes(), 1));
  EXPECT_TRUE(fell_back(a->peer, the_fix));
}

TEST_P(LockedMemory, WithNoRoomLeftAtAllAConnectionStillCarriesEverything) {
  limit_cards({.has_on_demand_paging = false});
  connect_rails();
  const Transfer earlier{*a, *b, {Verb::read}, one_block(4 * MiB)};
  ASSERT_TRUE(earlier.run());
  leave_room_for(0);
  // More than the buffers that Weft has so far, for copies and for frames.
  const Bytes bare = pattern(4 * MiB, 1);
  EXPECT_TRUE(succeeds(a->peer.put(bare, earlier.key, {}, Completion::visible_at_target)));
  EXPECT_TRUE(holds(earlier.remote.bytes(), 1));
  Sends sends;
  for (std::size_t i = 0; i < 200; ++i) sends.add(a->peer, Tag{1}, 10 * KiB, i);
  for (std::size_t i = 0; i < 200; ++i) ASSERT_TRUE(receives(b->worker, Tag{1}, 10 * KiB, i));
  EXPECT_TRUE(sends.finish());
}

TEST_P(LockedMemory, UnderAGenerousLimitAWorkerThatIsNotDrivenStillTakesABurst) {
  if (ports[0].limits.max_srq == 0) GTEST_SKIP() << "this card has no shared receive queues";
  leave_room_for(32 * MiB);
  connect_rails();
  settle();
  for (std::size_t i = 0; i < 100; ++i) {
    const Bytes payload = pattern(8, i);
    Future<void> sent = a->peer.send(Tag{1}, payload);
    ASSERT_TRUE(drive_until(a->worker, [&] { return sent.ready(); })) << i;
  }
  for (std::size_t i = 0; i < 100; ++i) ASSERT_TRUE(receives(b->worker, Tag{1}, 8, i));
}

TEST_P(LockedMemory, WithFallbacksForbiddenTheOperationFailsAndNamesTheFix) {
  connect_rails({{"fallback", "error"}});
  leave_room_for(too_little);
  const Transfer transfer{*a, *b, {Verb::put}, one_block(region_size)};
  EXPECT_TRUE(fails(transfer.start(), Errc::fallback_forbidden, the_fix));
  lift_limit();
  EXPECT_TRUE(puts_and_reads());
}

TEST_P(LockedMemory, WithNoRoomForWeftsOwnBuffersThereIsNoRail) {
  leave_room_for(8 * KiB);
  EXPECT_TRUE(fails(try_connect({}, {}), Errc::unreachable, the_fix));
  connect({{"transports", "verbs,tcp"}});
  EXPECT_TRUE(delivers(a->peer, b->worker));
  EXPECT_TRUE(fell_back(a->peer, the_fix));
}

TEST_P(LockedMemory, NothingStaysPinnedOnceItsOwnerIsGone) {
  const std::size_t at_first = pinned_bytes();
  connect_rails();
  const auto move_regions_and_bare_buffers = [&] {
    EXPECT_TRUE(puts_and_reads(region_size));
    EXPECT_TRUE(delivers(a->peer, b->worker));
    settle();
    return pinned_bytes();
  };
  const std::size_t own_buffers = move_regions_and_bare_buffers();
  EXPECT_GT(own_buffers, at_first);
  // Weft's own buffers may still grow by a slab or two, but not with each round.
  for (int round = 0; round < 3; ++round) move_regions_and_bare_buffers();
  EXPECT_LT(move_regions_and_bare_buffers(), own_buffers + 3 * region_size);
  disconnect();
  EXPECT_LE(pinned_bytes(), at_first);
}

WEFT_ON_VERBS(LockedMemory);

}  // namespace
}  // namespace weft::test
