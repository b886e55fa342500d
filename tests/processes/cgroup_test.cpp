// A process in a real cgroup does not spin until it is throttled, nor allocate until it is killed.
#include "processes/party.hpp"

#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>

namespace weft::test {
namespace {

/// A group beneath this process's own, in the usual place of either version, with half a CPU.
class LimitedGroup {
 public:
  LimitedGroup() {
    std::ifstream groups{"/proc/self/cgroup"};
    for (std::string line; folder_.empty() && std::getline(groups, line);) {
      const std::size_t first = line.find(':'), second = line.find(':', first + 1);
      const std::string controllers = line.substr(first + 1, second - first - 1);
      if (!controllers.empty() && controllers != "cpu" && controllers != "cpu,cpuacct") continue;
      const std::string folder =
          "/sys/fs/cgroup/" + controllers + line.substr(second + 1) + "/weft-test-" + std::to_string(::getpid());
      if (std::error_code ignored; std::filesystem::create_directory(folder, ignored)) folder_ = folder;
    }
    is_limited_ = !folder_.empty() && (set("cpu.max", "50000 100000") || set("cpu.cfs_quota_us", "50000"));
  }
  LimitedGroup(const LimitedGroup&) = delete;
  LimitedGroup& operator=(const LimitedGroup&) = delete;
  ~LimitedGroup() { ::rmdir(folder_.c_str()); }

  [[nodiscard]] bool is_limited() const { return is_limited_; }
  [[nodiscard]] bool set(const std::string& name, const std::string& value) const {
    const std::string path = folder_ + "/" + name;
    return std::filesystem::exists(path) && (std::ofstream{path} << value << std::flush).good();
  }
  [[nodiscard]] std::uint64_t periods_throttled() const {
    std::ifstream statistics{folder_ + "/cpu.stat"};
    std::uint64_t value = 0;
    for (std::string name; statistics >> name >> value && name != "nr_throttled";) {
    }
    return value;
  }

 private:
  std::string folder_;
  bool is_limited_ = false;
};

TEST(RealCgroup, ItsCpuQuotaIsNotUsedUpByAnIdleWorkerAndAThreadThatWaits) {
  const LimitedGroup group;
  if (!group.is_limited()) GTEST_SKIP() << "this process may not make a cgroup with a CPU quota";
  const Child child{[](const Channel& parent) {
    parent.await("confined");
    // Each wait is shorter than the spin, so without the quota neither thread would ever sleep.
    const Side side{{{"spin", "50ms"}}, Mode::threaded};
    parent.tell("started");
    for (int round = 0; round < 80; ++round) EXPECT_TRUE(fails(side.worker.next_note().timeout(10ms), Errc::timed_out));
    parent.tell("done");
    parent.await("spin");
    while (!Channel::any_has_news({&parent}, {})) continue;
  }};
  ASSERT_TRUE(group.set("cgroup.procs", std::to_string(child.pid())));
  child.tell("confined");
  child.await("started");
  const std::uint64_t before = group.periods_throttled();
  child.await("done");
  const std::uint64_t after = group.periods_throttled();
  // A guest counts it as its own time when its machine runs something else.
  EXPECT_LE(after - before, emulated ? 4U : 1U) << "only the start of the process may use a period up";
  child.tell("spin");
  EXPECT_TRUE(!emulated || comes_true([&] { return group.periods_throttled() > after; })) << "the quota has no effect";
  child.tell("stop");
}

TEST(RealCgroup, ItsMemoryLimitMakesAllocatingFailAndKillsNothing) {
  if (!emulated) GTEST_SKIP() << "it needs a kernel of its own, as in the guests of ./run test-rdma";
  const LimitedGroup group;
  ASSERT_TRUE(group.set("memory.max", "64M"));
  const Child child{[](const Channel& parent) {
    parent.await("confined");
    const Context context;
    const auto allocate = [&](std::size_t size) { return attempt([&] { return context.allocate(size); }); };
    EXPECT_TRUE(fails(allocate(80 * MiB), Errc::out_of_resources, "its memory limit of 64 MiB"));
    std::vector<Region> regions;
    Result<Region> next = allocate(MiB);
    for (; next; next = allocate(MiB)) std::memset(regions.emplace_back(std::move(*next)).data(), 1, MiB);
    EXPECT_TRUE(fails(next, Errc::out_of_resources, "memory.max"));
    EXPECT_GT(regions.size(), 32U);
    regions.clear();
    EXPECT_TRUE(succeeds(allocate(32 * MiB)));
  }};
  ASSERT_TRUE(group.set("cgroup.procs", std::to_string(child.pid())));
  child.tell("confined");
}

}  // namespace
}  // namespace weft::test
