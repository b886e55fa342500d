// What `weft info` says on real machines: each kind of memory's cards, and what is misconfigured.
#include <gmock/gmock.h>

#include "inventories.hpp"

namespace weft::detail::verbs {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

/// Each problem, joined with the fix that has to follow it.
std::vector<std::string> problems_of(const Inventory& host) {
  const std::vector<std::string> lines = host.survey().details;
  std::vector<std::string> problems;
  for (std::size_t at = 0; at < lines.size(); ++at) {
    if (!lines[at].starts_with("problem: ")) continue;
    EXPECT_THAT(lines.at(at + 1), StartsWith("fix: "));
    problems.push_back(lines[at] + ' ' + lines[at + 1]);
  }
  return problems;
}

auto is_problem(const std::string& cause, const std::string& fix) {
  return ElementsAre(AllOf(HasSubstr(cause), HasSubstr(fix)));
}

/// A bridge's configuration space as root reads it: another capability, and then ACS with that control word.
std::string config_with_acs(char control) {
  std::string config(4096, '\0');
  config.replace(0x100, 4, "\x01\x00\x81\x14", 4);
  config.replace(0x148, 4, "\x0d\x00\x01\x00", 4);
  config[0x148 + 4] = 0x1f;
  config[0x148 + 6] = control;
  return config;
}

TEST(InventorySurvey, ADgxNamesTheCardsOfEachGpuAndNodeWithTheReason) {
  const DgxH100 host{1};
  const TransportSurvey survey = host.survey();
  EXPECT_TRUE(survey.is_usable);
  EXPECT_THAT(survey.details, Contains(StartsWith("GPU 5 at 0000:c3:00.0 uses mlx5_9:1 (behind its PCIe switches, 400 "
                                                  "Gb/s); spares: mlx5_6:1, mlx5_10:1, mlx5_11:1, ")));
  EXPECT_THAT(survey.details, Contains(StartsWith("memory on NUMA node 1 uses mlx5_6:1 (on its NUMA node, 400 Gb/s), "
                                                  "mlx5_9:1 (on its NUMA node, 400 Gb/s); spares: mlx5_10:1")));
  EXPECT_THAT(survey.details, Contains(StartsWith("GPU ")).Times(8));
  EXPECT_THAT(survey.details, Contains(HasSubstr("run `weft info` as root")));
  EXPECT_THAT(problems_of(host), IsEmpty());
}

TEST(InventorySurvey, AcsCountsOnlyWhereItRedirectsBetweenAGpuAndItsCard) {
  DgxH100 host{1};
  const std::filesystem::path bridge = std::filesystem::path("devices/" + DgxH100::path_of_card(1)).parent_path();
  host.sysfs.write(bridge.parent_path().parent_path() / "config", config_with_acs(0x1d));  // The root port.
  host.sysfs.write(bridge / "config", config_with_acs(0x01));
  EXPECT_THAT(problems_of(host), IsEmpty());
  host.sysfs.write(bridge / "config", config_with_acs(0x1d));
  EXPECT_THAT(problems_of(host), is_problem("problem: 0000:3f:00.0: ACS", "setpci"));
  std::string endless = config_with_acs(0x1d);
  endless.replace(0x102, 2, "\x01\x10", 2);
  host.sysfs.write(bridge / "config", endless);
  EXPECT_THAT(problems_of(host), IsEmpty());
}

TEST(InventorySurvey, GpuMemoryNeedsPeerMemoryOrDmaBuf) {
  DgxH100 host{1};
  host.sysfs.write("proc/sys/kernel/osrelease", "5.4.0-196-generic\n");
  EXPECT_THAT(problems_of(host), is_problem("older than 5.12", "modprobe nvidia-peermem"));
  host.sysfs.write("module/nvidia/taint", "POE\n");
  EXPECT_THAT(problems_of(host), is_problem("proprietary", "open kernel module"));
  host.sysfs.write("module/nvidia_peermem/taint", "OE\n");
  EXPECT_THAT(problems_of(host), IsEmpty());
}

TEST(InventorySurvey, ATranslatingIommuAndASmallBarAreNamed) {
  DgxH100 host{1};
  const std::string type = "devices/" + DgxH100::path_of_card(2) + "/iommu_group/type";
  host.sysfs.write(type, "DMA-FQ\n");
  EXPECT_THAT(problems_of(host), is_problem("mlx5_4:1: the IOMMU", "iommu=pt"));
  host.sysfs.write(type, "identity\n");
  const std::string resource = "devices/" + list_gpus_in(host.sysfs.path()).at(3).pci_path + "/resource";
  const std::string first = "0x00000000de000000 0x00000000deffffff 0x0000000000040200\n";
  host.sysfs.write(resource, first + "0x0000022000000000 0x000002200fffffff 0x000000000014220c\n");
  EXPECT_THAT(problems_of(host), is_problem("GPU 3 (256 MiB): BAR1", "Resizable BAR"));
  host.sysfs.write(resource, first + "0x0000022000000000 0x0000023fffffffff 0x000000000014220c\n");
  EXPECT_THAT(problems_of(host), IsEmpty());
}

TEST(InventorySurvey, AGb300ShowsDataDirectAndWhatItNeeds) {
  Gb300Tray host{1};
  // ACS has to stay on there.
  host.sysfs.write("devices/" + Inventory::pci_path(9, {0, 1, 2}, 1) + "/config", config_with_acs(0x15));
  EXPECT_THAT(
      host.survey().details,
      AllOf(Contains(StartsWith("GPU 1 at 0009:06:00.0 uses mlx5_0:1 (behind its PCIe switches by Data Direct, 800")),
            Contains(AllOf(StartsWith("mlx5_0:1"), HasSubstr("Data Direct at 0009:03:00.0")))));
  EXPECT_THAT(problems_of(host), IsEmpty());

  const std::string group = "devices/" + Gb300Tray::path_of_gpu(0x18) + "/iommu_group";
  std::filesystem::remove(host.sysfs.path() + '/' + group);
  host.sysfs.link(group, "iommu_groups/99");
  EXPECT_THAT(problems_of(host), is_problem("GPU 2: the GPU and its card's Data Direct function", "rdma_topo"));
  for (PortFacts& port : host.facts) port.direct_path.clear();
  EXPECT_THAT(problems_of(host), is_problem("0019:03:00.0: no port uses these Data Direct", "rdma-core"));
}

TEST(InventorySurvey, AP5IsRefusedOnceWithTheCauseAndTheLaneThatServesIt) {
  const AwsP5 host{1};
  const auto names_the_way =
      AllOf(StartsWith("rdmap79s0:1 and 31 more: AWS's EFA has no RC queue pairs"), HasSubstr("`fabric` lane"));
  EXPECT_THAT(host.survey(),
              testing::FieldsAre(false, ElementsAre(names_the_way, StartsWith("fix: install libfabric"))));
  const Result<PortOffer> offer = attempt([&] { return host.offer(); });
  EXPECT_EQ(offer.error(), Errc::unreachable);
  EXPECT_THAT(std::string{offer.message()}, names_the_way);
}

TEST(InventorySurvey, AStorageServerKeepsItsFrontEndCardAsASpare) {
  const StorageServer host{1};
  EXPECT_THAT(host.survey().details, Contains("memory on NUMA node 1 uses mlx5_2:1 (on its NUMA node, 400 Gb/s), "
                                              "mlx5_1:1 (on another socket, 400 Gb/s); spares: mlx5_0:1"));
  EXPECT_THAT(problems_of(host), IsEmpty());
}

TEST(InventorySurvey, ASmallMtuANarrowSlotAndALostNodeAreNamed) {
  StorageServer host{1};
  host.card("mlx5_1").mtu = 3;
  EXPECT_THAT(problems_of(host), is_problem("mlx5_1:1: the MTU is below 4096", "mtu 4200"));
  host.card("mlx5_1").mtu = 5;

  const std::string card = "devices/" + Inventory::pci_path(0, {0xb7, 0xb8});
  host.sysfs.write(card + "/current_link_speed", "32.0 GT/s PCIe\n");
  host.sysfs.write(card + "/current_link_width", "8\n");
  EXPECT_THAT(problems_of(host), is_problem("mlx5_2:1 (32 GT/s x8): the PCIe link is slower", "slot"));
  host.sysfs.write(card + "/current_link_width", "16\n");
  host.sysfs.write(card + "/numa_node", "-1\n");
  EXPECT_THAT(problems_of(host), is_problem("mlx5_2:1: the NUMA node is unknown", "numa_node"));
}

TEST(InventorySurvey, TwoCardsOnOneSubnetMustNotAnswerArpForEachOther) {
  StorageServer host{1};
  for (const char* name : {"all", "eth0", "eth1", "eth2", "eth3"})
    host.sysfs.write(concat("proc/sys/net/ipv4/conf/", name, "/arp_ignore"), "0\n");
  EXPECT_THAT(problems_of(host), IsEmpty());
  host.number = 9;
  host.add_roce("mlx5_3", Inventory::pci_path(0, {0xc7, 0xc8}), 1, 400, "10.2.1");
  EXPECT_THAT(problems_of(host), is_problem("eth2, eth3: they share a subnet", "arp_ignore=1"));
  host.sysfs.write("proc/sys/net/ipv4/conf/all/arp_ignore", "1\n");
  EXPECT_THAT(problems_of(host), IsEmpty());
}

TEST(InventorySurvey, APodShowsHowFarItsFunctionIsAndItsLockedMemory) {
  Pod pod{1, 2, "mlx5_23"};
  pod.locked_memory_limit = 64 << 10;
  // A virtual function has no link of its own.
  const std::string function = "devices/" + pod.ports().at(0).pci_path;
  pod.sysfs.write(function + "/current_link_speed", "Unknown\n");
  pod.sysfs.write(function + "/current_link_width", "0\n");
  EXPECT_THAT(pod.survey().details,
              AllOf(Contains("GPU 2 at 0000:52:00.0 uses mlx5_23:1 (behind its PCIe switches, 400 Gb/s)"),
                    Contains("GPU 7 at 0000:df:00.0 uses mlx5_23:1 (on another socket, 400 Gb/s)")));
  EXPECT_THAT(problems_of(pod), is_problem("only 64 KiB can be locked", "--ulimit memlock=-1"));
}

}  // namespace
}  // namespace weft::detail::verbs
