// Describing an RDMA port from what its device and sysfs say: its GID, its problem and its line of text.
#include <gmock/gmock.h>

#include "described_ports.hpp"
#include "scratch_sysfs.hpp"

namespace weft::detail::verbs {
namespace {

using testing::AllOf;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::Not;

class RdmaPort : public testing::Test {
 protected:
  RdmaPort() {
    roce.gids = {
        {0, gid_from("fe80::1"), Fabric::roce_v1, "eth0"},     {1, gid_from("fe80::1"), Fabric::roce_v2, "eth0"},
        {2, gid_from("2001:db8::1"), Fabric::roce_v1, "eth0"}, {3, gid_from("2001:db8::1"), Fabric::roce_v2, "eth0"},
        {4, gid_from("192.0.2.1"), Fabric::roce_v1, "eth0"},   {5, gid_from("192.0.2.1"), Fabric::roce_v2, "eth0"}};
    add_address("eth0", "192.0.2.1", "255.255.255.192");
    add_address("eth0", "2001:db8::1", "ffff:ffff:ffff::");
  }

  void add_address(const std::string& interface, const std::string& ip, const std::string& mask) {
    interfaces.push_back({interface, resolve_at_once({ip}).at(0), resolve_at_once({mask}).at(0)});
  }
  PortDescription describe(const PortFacts& facts) { return describe_port(facts, interfaces, config, sysfs.path()); }
  std::string text(const PortFacts& facts) { return port_text(describe(facts), load_hints(""), config); }

  PortFacts roce = active_port("mlx5_0", Fabric::roce_v2, "fe80::1");
  PortFacts infiniband = active_port("mlx5_0", Fabric::infiniband, "fe80::2:c903:1");
  std::vector<Interface> interfaces;
  test::ScratchSysfs sysfs;
  Config config;
  const std::string card = "pci0000:3a/0000:3a:00.0/0000:3b:00.0";
};

TEST_F(RdmaPort, RoceV2ComesBeforeV1AndIpv4BeforeIpv6BeforeLinkLocal) {
  for (const unsigned expected : {5U, 3U, 1U, 4U, 2U, 0U}) {
    const PortDescription port = describe(roce);
    EXPECT_EQ(port.gid_index, expected);
    EXPECT_EQ(port.address.fabric, expected % 2 == 1 ? Fabric::roce_v2 : Fabric::roce_v1);
    EXPECT_EQ(port.problem, "");
    std::erase_if(roce.gids, [&](const GidEntry& entry) { return entry.index == expected; });
  }
  EXPECT_THAT(describe(roce).problem, AllOf(HasSubstr("no usable GID"), HasSubstr("an IP address")));
}

TEST_F(RdmaPort, TheSubnetComesFromTheInterfacesMask) {
  EXPECT_EQ(describe(roce).address.subnet_bits, 96 + 26);
  EXPECT_EQ(describe(infiniband).address.subnet_bits, 64);
  config.gid_index = 3;
  EXPECT_EQ(describe(roce).address.subnet_bits, 48);
}

TEST_F(RdmaPort, TheGidOfAnotherContainerIsPassedOver) {
  roce.gids[1] = {1, gid_from("192.0.2.9"), Fabric::roce_v2, ""};
  EXPECT_EQ(describe(roce).address.gid, gid_from("192.0.2.1"));
}

TEST_F(RdmaPort, NamingAVlanChoosesItsGid) {
  roce.gids.push_back({7, gid_from("198.51.100.1"), Fabric::roce_v2, "eth0.100"});
  add_address("eth0.100", "198.51.100.1", "255.255.255.0");
  EXPECT_EQ(describe(roce).interface, "eth0");
  config.net_devices = {"eth0.100"};
  EXPECT_EQ(describe(roce).gid_index, 7U);
  EXPECT_TRUE(is_allowed(describe(roce), config));
}

TEST_F(RdmaPort, AnIndexThatIsSetWinsAndAnEmptyOneListsTheOthers) {
  config.gid_index = 0;
  EXPECT_EQ(describe(roce).address.gid, gid_from("fe80::1"));
  EXPECT_EQ(describe(roce).address.fabric, Fabric::roce_v1);
  config.gid_index = 6;
  EXPECT_THAT(describe(roce).problem, AllOf(HasSubstr("WEFT_GID_INDEX is 6"), HasSubstr("5 (RoCE v2, 192.0.2.1)")));
}

TEST_F(RdmaPort, APortThatIsNotActiveNamesTheFix) {
  infiniband.lid = 0;
  EXPECT_THAT(describe(infiniband).problem, HasSubstr("subnet manager"));
  infiniband.lid = 7;
  infiniband.state = PortState::link_only;
  EXPECT_THAT(describe(infiniband).problem, HasSubstr("subnet manager"));
  roce.state = infiniband.state = PortState::down;
  EXPECT_THAT(describe(infiniband).problem, AllOf(HasSubstr("is down"), HasSubstr("cable")));
  EXPECT_THAT(text(roce), AllOf(HasSubstr("unusable"), HasSubstr("is down"), HasSubstr("ip link set eth0 up")));
}

TEST_F(RdmaPort, AnObstacleIsAllThatIsSaidOfTheLink) {
  PortFacts other;
  other.device = "efa_0";
  other.obstacle = "it has no RC";
  EXPECT_EQ(text(other), "efa_0:1, unusable, no PCI identity, NUMA node unknown: it has no RC");
}

TEST_F(RdmaPort, SysfsGivesSpeedIdentityPlaceAndInterface) {
  sysfs.add_pci(card, 1);
  sysfs.add_rdma("mlx5_0", card, "800 Gb/sec (4X XDR)\n");
  for (const char* name : {"ib1", "ib1.8001"}) sysfs.write("devices/" + card + "/net/" + name + "/dev_port", "0\n");
  sysfs.write("devices/" + card + "/net/ib0/dev_port", "1\n");
  const PortDescription port = describe(infiniband);
  EXPECT_THAT(port.device, FieldsAre("mlx5_0", 0x15b3, 0x1025, 800, 200));
  EXPECT_EQ(port.address.link_gbps, 800);
  EXPECT_EQ(port.pci_path, card);
  EXPECT_THAT(
      text(infiniband),
      AllOf(HasSubstr("mlx5_0:1 on ib1, active, InfiniBand, 800 Gb/s, MTU 4096, GID 0 is fe80::2:c903:1/64 (LID 7), "
                      "PCI 15b3:1025 at 0000:3b:00.0, NUMA node 1: "),
            HasSubstr("rule for ConnectX-9")));
}

TEST_F(RdmaPort, ASubFunctionHasTheIdentityOfItsCard) {
  sysfs.add_pci(card, 1);
  sysfs.add_rdma("mlx5_0", card + "/mlx5_core.sf.2", "400 Gb/sec (4X NDR)\n");
  EXPECT_THAT(describe(roce).device, FieldsAre("mlx5_0", 0x15b3, 0x1025, 400, 100));
  EXPECT_EQ(describe(roce).numa_node, 1);
}

TEST_F(RdmaPort, ADeviceInSoftwareTakesThePlaceOfItsInterfaceButNotTheIdentity) {
  sysfs.add_pci(card, 1);
  sysfs.link("class/net/eth0/device", card);
  sysfs.write("class/infiniband/rxe0/ports/1/rate", "2.5 Gb/sec (1X SDR)\n");
  roce.device = "rxe0";
  EXPECT_THAT(text(roce),
              HasSubstr("rxe0:1 on eth0, active, RoCE v2, 2.5 Gb/s, MTU 4096, GID 5 is 192.0.2.1/26 (IPv4), "
                        "no PCI identity, NUMA node 1"));
}

TEST_F(RdmaPort, ALinkLocalGidIsUsableAndItsLimitIsTold) {
  EXPECT_THAT(text(roce), Not(HasSubstr("link-local")));
  EXPECT_THAT(text(infiniband), Not(HasSubstr("link-local")));
  roce.gids.resize(2);
  EXPECT_THAT(text(roce), AllOf(HasSubstr("active"), HasSubstr("same Ethernet segment"), HasSubstr("Give eth0 an IP")));
}

TEST_F(RdmaPort, ItIsAllowedByDevicePortOrInterface) {
  const PortDescription port = describe(roce);
  EXPECT_TRUE(is_allowed(port, config));
  for (const char* name : {"mlx5_0", "mlx5_0:1", "eth0"}) {
    config.net_devices = {"other", name};
    EXPECT_TRUE(is_allowed(port, config)) << name;
  }
  config.net_devices = {"mlx5_0:2", "mlx5", "mlx5_01", "eth1"};
  EXPECT_FALSE(is_allowed(port, config));
  EXPECT_THAT(text(roce), HasSubstr("left out by WEFT_NET_DEVICES"));
}

TEST_F(RdmaPort, ALongNameKeepsItsEndOnTheWireAndAllOfItselfHere) {
  roce.device = std::string(60, 'x') + "_12";
  roce.number = 2;
  const PortDescription port = describe(roce);
  EXPECT_THAT(port.address.name.text(), AllOf(testing::SizeIs(32), testing::EndsWith("x_12:2")));
  config.net_devices = {roce.device + ":2"};
  EXPECT_TRUE(is_allowed(port, config));
  EXPECT_THAT(text(roce), HasSubstr(roce.device + ":2"));
}

}  // namespace
}  // namespace weft::detail::verbs
