// Places and distances, in a described machine and in this process's own memory.
#include "transports/topology/site.hpp"

#include <gmock/gmock.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <future>

#include "forbidden_call.hpp"
#include "scratch_sysfs.hpp"

namespace weft::detail {
namespace {

using testing::FieldsAre;

class Places : public testing::Test {
 protected:
  [[nodiscard]] Closeness between(const Place& from, const Place& to) const {
    return closeness(site_of(from, sysfs.path()), site_of(to, sysfs.path()));
  }

  test::ScratchSysfs sysfs;
  const std::string upper_switch = "pci0000:10/0000:10:01.0/0000:11:00.0";
  const std::string lower_switch = upper_switch + "/0000:12:00.0/0000:13:00.0";
  const Place gpu{0, lower_switch + "/0000:14:00.0/0000:1b:00.0"};
};

TEST_F(Places, AGpuIsNearestToItsSwitchThenToItsRootComplexThenToItsNode) {
  EXPECT_EQ(between(gpu, {0, lower_switch + "/0000:14:01.0/0000:1c:00.0"}), Closeness::pci_switch);
  EXPECT_EQ(between(gpu, {0, upper_switch + "/0000:12:01.0/0000:1d:00.0"}), Closeness::pci_switches);
  EXPECT_EQ(between(gpu, {0, "pci0000:10/0000:10:02.0/0000:1e:00.0"}), Closeness::root_complex);
  EXPECT_EQ(between(gpu, {0, "pci0000:40/0000:40:01.0/0000:41:00.0"}), Closeness::node);
  EXPECT_EQ(between(gpu, {1, "pci0000:80/0000:80:01.0/0000:81:00.0"}), Closeness::machine);
}

TEST_F(Places, AFolderAboveTwoRootComplexesBringsThemNoNearer) {
  const Place first{0, "platform/soc/pci0000:00/0000:00:01.0"};
  EXPECT_EQ(between(first, {0, "platform/soc/pci0001:00/0001:00:01.0"}), Closeness::node);
  EXPECT_EQ(between(first, {0, "platform/soc/pci0000:00/0000:00:02.0"}), Closeness::root_complex);
}

TEST_F(Places, NodesCountWhereAVirtualMachineShowsOneFlatBus) {
  EXPECT_EQ(between({0, "pci0000:00/0000:00:04.0"}, {1, "pci0000:00/0000:00:05.0"}), Closeness::machine);
}

TEST_F(Places, AnUnknownPlaceIsEquallyFarFromAll) {
  for (const Place& other : {gpu, Place{1, ""}, Place{}}) EXPECT_EQ(between({}, other), Closeness::unknown);
}

TEST_F(Places, APciAddressIsFoundHoweverItIsSpelled) {
  sysfs.add_pci(gpu.pci_path, 3);
  for (const char* address : {"0000:1b:00.0", "0000:1B:00.0", "00000000:1B:00.0"}) {
    EXPECT_THAT(place_of_pci(address, sysfs.path()), FieldsAre(3, gpu.pci_path)) << address;
  }
  for (const char* address : {"0000:1c:00.0", "", ".."}) {
    EXPECT_THAT(place_of_pci(address, sysfs.path()), FieldsAre(-1, "")) << address;
  }
}

/// Keeps this thread on its core, and so on its node, which it returns.
int settle_on_this_node() {
  cpu_set_t cores{};
  CPU_SET(::sched_getcpu(), &cores);
  EXPECT_EQ(::sched_setaffinity(0, sizeof cores, &cores), 0);
  unsigned node = 0;
  EXPECT_EQ(::getcpu(nullptr, &node), 0);
  return static_cast<int>(node);
}

TEST(HostPlace, MemoryWithoutAPageLiesWithTheThreadAndGetsNoPage) {
  std::async(std::launch::async, [] {
    const int node = settle_on_this_node();
    void* page = ::mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ASSERT_NE(page, MAP_FAILED);
    unsigned char before = 0;
    unsigned char after = 0;
    ASSERT_EQ(::mincore(page, 1, &before), 0);
    EXPECT_EQ(place_of_host(page).numa_node, node);
    ASSERT_EQ(::mincore(page, 1, &after), 0);
    EXPECT_EQ(after, before);
    ::munmap(page, 1);
    EXPECT_EQ(place_of_host(page).numa_node, node);
    EXPECT_EQ(place_of_host(nullptr).numa_node, node);
    EXPECT_EQ(site_of_host(nullptr), site_of({node, {}}));
  }).get();
}

TEST(HostPlace, TheThreadStandsInWhereTheKernelMayNotBeAsked) {
  const auto ask_under_filter = [] {
    const int node = settle_on_this_node();
    if (!test::forbid_system_call(SYS_move_pages)) return false;
    EXPECT_EQ(place_of_host(&node).numa_node, node);
    return true;
  };
  if (!std::async(std::launch::async, ask_under_filter).get()) {
    GTEST_SKIP() << "this system does not let a thread set a seccomp filter";
  }
}

}  // namespace
}  // namespace weft::detail
