// Rails and paths for described devices, the hints file, and reading a mock of sysfs. No hardware is needed.
#include "transports/topology/topology.hpp"

#include "engine/support/text.hpp"
#include "support/scratch_folder.hpp"
#include "support/setting_refusal.hpp"
#include "transports/connect/transport_list.hpp"

#include <gmock/gmock.h>

#include <map>

namespace weft::detail {
namespace {

using testing::_;
using testing::AllOf;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

constexpr std::uint64_t default_chunk = 128 << 10;

DeviceDescription connectx9(double link_gbps, double lane_gbps) { return {"ib0", 0x15b3, 4133, link_gbps, lane_gbps}; }
DeviceDescription plain(const std::string& name, double link_gbps) { return {name, 0, 0, link_gbps, 0}; }

class TopologyTest : public testing::Test {
 protected:
  HintTable site(std::string_view text) { return load_hints(folder.write("hints.conf", text)); }

  test::ScratchFolder folder;
  HintTable built_in = load_hints("");
  Config config;
};

using Hints = TopologyTest;
using HintsFile = TopologyTest;
using Rails = TopologyTest;
using Sysfs = TopologyTest;

TEST_F(Hints, ConnectX9AtXdrReadsOnFourPathsAndPutsOnTwo) {
  EXPECT_THAT(hints_for(connectx9(800, 200), built_in, config),
              FieldsAre(2, 4, default_chunk, HasSubstr("ConnectX-9")));
}

TEST_F(Hints, TheSpeedOfOneLaneCountsAndNotTheTotal) {
  EXPECT_EQ(hints_for(connectx9(400, 200), built_in, config).read_paths, 4U);
  EXPECT_EQ(hints_for(connectx9(800, 100), built_in, config).read_paths, 2U);
  EXPECT_EQ(hints_for(connectx9(800, 0), built_in, config).read_paths, 2U);
}

TEST_F(Hints, OtherDevicesKeepTheDefaults) {
  for (const DeviceDescription& device :
       {DeviceDescription{"ib0", 0x15b3, 4131, 800, 200}, {"ib0", 0x8086, 4133, 800, 200}, plain("lo", 0)}) {
    EXPECT_THAT(hints_for(device, built_in, config), FieldsAre(2, 2, default_chunk, "the defaults"));
  }
}

TEST_F(Hints, ExplicitSettingsWinOverEveryRule) {
  const HintTable table = site("[all]\npaths = 6\nread_paths = 8\nmin_chunk = 1M\n");
  config.paths = 1;
  EXPECT_THAT(hints_for(connectx9(800, 200), table, config), FieldsAre(1, 1, 1 << 20, HasSubstr("WEFT_PATHS")));
  config.min_chunk = 4096;
  EXPECT_THAT(hints_for(connectx9(800, 200), table, config), FieldsAre(1, 1, 4096, "WEFT_PATHS, WEFT_MIN_CHUNK"));
}

TEST_F(Hints, ReadsNeverGetFewerPathsThanPuts) {
  EXPECT_THAT(hints_for(connectx9(800, 200), site("[wide]\npaths = 6"), config), FieldsAre(6, 6, _, _));
  EXPECT_THAT(hints_for(plain("lo", 0), site("[narrow]\npaths = 1"), config), FieldsAre(1, 1, _, _));
}

TEST_F(HintsFile, ALaterRuleOverridesOnlyTheHintsThatItNames) {
  const HintTable table = site("[first]\nmin_chunk = 64k\nread_paths = 3\n[second]\nread_paths = 8\n");
  EXPECT_THAT(hints_for(connectx9(800, 200), table, config),
              FieldsAre(2, 8, 64 << 10, AllOf(HasSubstr("[second]"), HasSubstr("hints.conf:4"))));
}

TEST_F(HintsFile, ARuleNeedsAllItsConditions) {
  const HintTable table = site(
      "\ufeff[ Our cards ] # rack 7\r\nName = \"eth1\"\r\npci_vendor = 0x14E4\r\npci-device = 5968\r\n"
      "min_lane_gbps = 12.5\r\nmin_link_gbps = 50 Gb/s\r\nPATHS = 3\r\n");
  EXPECT_EQ(hints_for({"eth1", 0x14e4, 5968, 50, 12.5}, table, config).paths, 3U);
  for (const DeviceDescription& near_miss : {DeviceDescription{"eth2", 0x14e4, 5968, 50, 12.5},
                                             {"eth1", 0x14e5, 5968, 50, 12.5},
                                             {"eth1", 0x14e4, 5969, 50, 12.5},
                                             {"eth1", 0x14e4, 5968, 40, 12.5},
                                             {"eth1", 0x14e4, 5968, 50, 12}}) {
    EXPECT_EQ(hints_for(near_miss, table, config).paths, 2U);
  }
}

TEST_F(HintsFile, ReadsTheSameHoweverItWasSavedOrTyped) {
  const std::string plainly = "[rule]\nname = eth1\npci_vendor = 0x14e4\npaths = 3\nmin_chunk = 4096\n";
  for (const std::string& bytes : std::initializer_list<std::string>{
           plainly,
           "\ufeff[rule]\r\nname=eth1\r\npci_vendor=5348\r\npaths=3\r\nmin_chunk=4k",
           "[rule]\rname = eth1\r\npci_vendor = 0x14e4\npaths = 3\rmin_chunk = 4KiB\r",
           "[RULE]\nNAME = ETH1\nPCI_Vendor = 0X14E4\nPaths = 3\nMin-Chunk = 4 KB\n",
           "\n [ rule ] # ours\n \t\n\tname = eth1  \npci_vendor = 0x14e4 ; id\npaths = 3\nmin_chunk = 4 k\n\n",
           "[rule]\nname = 'eth1'\npci_vendor = '0x14e4'\npaths = \"3\"\nmin_chunk = \"4 KiB\"\n",
       }) {
    SCOPED_TRACE(bytes);
    const HintTable table = site(bytes);
    EXPECT_THAT(hints_for({"eth1", 0x14e4}, table, config), FieldsAre(3U, 3U, 4096U, testing::_));
    EXPECT_EQ(hints_for({"eth2", 0x14e4}, table, config).paths, 2U);
    EXPECT_EQ(hints_for({"eth1", 0x14e5}, table, config).paths, 2U);
  }
}

TEST_F(HintsFile, AWrongLineIsNamedWithItsNumber) {
  const std::map<std::string, std::string> causes{
      {"read_paths = 0", "1..64"},
      {"read_paths = 256", "1..64"},
      {"min_chunk = 1k", "4 KiB..64 MiB"},
      {"pci_vendor = 15b3", "0xffff"},
      {"pci_device = 0x11025", "0xffff"},
      {"min_link_gbps = fast", "Gb/s"},
      {"name = eth0,eth1", "one device"},
      {"name = eth*", "one device"},
      {"read_path = 4", "Did you mean read_paths?"},
      {"paths = 3", "set twice"},
      {"[unfinished", "closing ] is missing"},
      {"[empty]\nname = lo", "gives no hint"},
  };
  for (const auto& wrong : causes) {
    EXPECT_THAT(test::setting_refusal([&] { site("[rule]\npaths = 2\n" + wrong.first); }),
                AllOf(HasSubstr("hints.conf:3"), HasSubstr(wrong.second)));
  }
  EXPECT_THAT(test::setting_refusal([&] { site("paths = 2"); }),
              AllOf(HasSubstr("hints.conf:1"), HasSubstr("belongs to no rule")));
}

TEST_F(HintsFile, OneThatIsMissingIsAnError) {
  EXPECT_THAT(test::setting_refusal([&] { load_hints(folder.path() + "/absent"); }),
              AllOf(HasSubstr("WEFT_HINTS_FILE"), HasSubstr("/absent")));
}

TEST_F(Rails, ADeviceOrFolderThatDoesNotExistIsNamedWithItsLine) {
  for (const char* line : {"net_devices = no_such_card", "shm_directory = /no/such/folder"}) {
    TransportList transports;
    const Config named =
        resolve_config({{"config_file", folder.write("weft.conf", concat("\n", line))}}, transports.names());
    EXPECT_THAT(test::setting_refusal([&] { transports.open(named); }), HasSubstr("weft.conf:2"));
  }
}

TEST_F(Rails, TheFastestComeFirstAndTiesKeepTheirOrder) {
  const std::vector devices{plain("a", 0), plain("b", 100), plain("c", 400), plain("d", 100)};
  EXPECT_THAT(rank_rails(devices, config), ElementsAre(2, 1, 3, 0));
  config.net_devices = {"a", "d", "absent"};
  EXPECT_THAT(rank_rails(devices, config), ElementsAre(3, 0));
}

TEST_F(Rails, AutoIsTwoDevicesHoweverManyPathsEachHas) {
  EXPECT_EQ(rail_limit(config), 2U);
  config.paths = 8;
  EXPECT_EQ(rail_limit(config), 2U);
  config.max_rails = 5;
  EXPECT_EQ(rail_limit(config), 5U);
}

TEST_F(Sysfs, LaneSpeedComesFromTheInterfacesOwnRdmaPort) {
  folder.write("class/net/eth1/speed", "800000\n");
  folder.write("class/net/eth1/dev_port", "1\n");
  folder.write("class/net/eth1/device/vendor", "0x15b3\n");
  folder.write("class/net/eth1/device/device", "0x1025\n");
  folder.write("class/net/eth1/device/infiniband/mlx5_0/ports/1/rate", "400 Gb/sec (4X NDR)\n");
  folder.write("class/net/eth1/device/infiniband/mlx5_0/ports/2/rate", "800 Gb/sec (4X XDR)\n");
  const DeviceDescription device = describe_interface("eth1", folder.path());
  EXPECT_THAT(device, FieldsAre("eth1", 0x15b3, 0x1025, 800, 200));
  EXPECT_EQ(hints_for(device, built_in, config).read_paths, 4U);
}

TEST_F(Sysfs, TheRdmaPortStandsInForAnUnknownLinkSpeed) {
  folder.write("class/net/ib0/speed", "-1\n");
  folder.write("class/net/ib0/device/infiniband/mlx4_0/ports/1/rate", "2.5 Gb/sec (1X SDR)\n");
  EXPECT_THAT(describe_interface("ib0", folder.path()), FieldsAre("ib0", 0, 0, 2.5, 2.5));
}

TEST_F(Sysfs, WhatIsMissingOrUnreadableStaysZero) {
  folder.write("class/net/eth0/speed", "2500\n");
  folder.write("class/net/eth0/device/infiniband/odd/ports/1/rate", "10 Gb/sec (0X)\n");
  folder.write("class/net/down/speed/is_a_folder", "");
  EXPECT_THAT(describe_interface("eth0", folder.path()), FieldsAre("eth0", 0, 0, 2.5, 0));
  EXPECT_THAT(describe_interface("down", folder.path()), FieldsAre("down", 0, 0, 0, 0));
  EXPECT_THAT(describe_interface("absent", folder.path()), FieldsAre("absent", 0, 0, 0, 0));
}

}  // namespace
}  // namespace weft::detail
