// Spinning under the CPU quotas of made-up cgroups.
#include "engine/runtime/spin_budget.hpp"

#include "support/scratch_folder.hpp"

#include <gtest/gtest.h>

#include <functional>

namespace weft::detail {
namespace {

class SpinningUnderQuota : public ::testing::Test {
 protected:
  /// Of the next thousand milliseconds, how many the group spends if it uses `cpus` whenever it may spin.
  std::uint64_t milliseconds_used(std::uint64_t cpus, const std::function<void(std::uint64_t)>& publish) {
    publish(0);
    budget.find_quotas(tree.path());
    std::uint64_t used = 0;
    const Clock::time_point start = Clock::now();
    for (int step = 0; step < 1000; ++step) {
      if (budget.allows_spinning(start + std::chrono::milliseconds{step})) publish(used += cpus);
    }
    return used;
  }
  std::uint64_t used_in_version_2(std::uint64_t cpus) {
    tree.write("proc/self/cgroup", "0::/pod/box\n");
    tree.write("proc/self/mountinfo", "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
    return milliseconds_used(cpus, [&](std::uint64_t used) {
      tree.write("sys/fs/cgroup/pod/cpu.stat", "usage_usec " + std::to_string(1000 * used) + "\nuser_usec 0\n");
    });
  }

  test::ScratchFolder tree;
  SpinBudget budget;
};

TEST_F(SpinningUnderQuota, StaysBelowThatOfAnAncestor) {
  tree.write("sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
  tree.write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  const std::uint64_t used = used_in_version_2(1);
  EXPECT_GT(used, 200U);
  EXPECT_LT(used, 400U);
}

TEST_F(SpinningUnderQuota, IsNotAllowedAgainByANewWorker) {
  tree.write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  used_in_version_2(1);
  tree.write("sys/fs/cgroup/pod/cpu.stat", "usage_usec 9000000\n");
  const Clock::time_point later = Clock::now() + std::chrono::seconds{2};
  ASSERT_FALSE(budget.allows_spinning(later));
  budget.find_quotas(tree.path());
  EXPECT_FALSE(budget.allows_spinning(later));
}

TEST_F(SpinningUnderQuota, GoesOnWhileThereIsRoom) {
  tree.write("sys/fs/cgroup/pod/cpu.max", "800000 100000\n");
  EXPECT_EQ(used_in_version_2(2), 2000U);
}

TEST_F(SpinningUnderQuota, FindsThatOfVersion1WhereOnlyTheContainersGroupIsMounted) {
  tree.write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/box\n");
  tree.write("proc/self/mountinfo", "40 30 0:31 /docker/box /cg ro - cgroup cgroup rw,cpu,cpuacct\n");
  tree.write("cg/cpu.cfs_quota_us", "50000\n");
  tree.write("cg/cpu.cfs_period_us", "100000\n");
  const auto publish = [&](std::uint64_t used) { tree.write("cg/cpuacct.usage", std::to_string(1'000'000 * used)); };
  EXPECT_LT(milliseconds_used(1, publish), 400U);
  tree.write("cg/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(milliseconds_used(1, publish), 1000U);
}

}  // namespace
}  // namespace weft::detail
