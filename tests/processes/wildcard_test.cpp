// The address that a listener on all of a host's addresses gives to peers.
#include "processes/far_host.hpp"

namespace weft::test {
namespace {

/// The host that a new worker tells of, after a check that the address leads to it and is the one in its metadata.
std::string advertised_host(const std::string& wildcard, const Settings& settings = {}) {
  const Side side{settings, Mode::threaded};
  const Listener listener = side.worker.listen(wildcard);
  const Metadata metadata = side.context.import_metadata(side.worker.metadata(listener));
  EXPECT_EQ(metadata.address, listener.address());
  EXPECT_TRUE(succeeds(side.worker.connect(metadata)));
  return metadata.address.substr(0, metadata.address.rfind(':'));
}

TEST(WildcardListener, TellsAnAddressThatOtherHostsCanReach) {
  on_private_network([](const Network& network) {
    EXPECT_EQ(advertised_host("0.0.0.0:0"), "127.0.0.1");
    const FarHost far{network, 2};
    EXPECT_EQ(advertised_host("*:0"), "10.77.0.1");
    network.ip("route add default via 10.77.1.2");
    EXPECT_EQ(advertised_host("0.0.0.0:0"), "10.77.1.1");
    EXPECT_EQ(advertised_host("0.0.0.0:0", {{"net_devices", "rail0"}}), "10.77.0.1");
  });
}

}  // namespace
}  // namespace weft::test
