// Peers on one machine but in different network namespaces, as containers are.
#include "processes/far_host.hpp"
#include "support/scratch_folder.hpp"

#include <gmock/gmock.h>

namespace weft::test {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;

void expect_read_by(const std::string& route, Side& side, const RemoteRegion& remote) {
  const Region local = side.memory(Memory::heap, remote.size());
  ASSERT_TRUE(succeeds(side.peer.read(local, remote)));
  EXPECT_TRUE(holds(local.bytes(), FarHost::seed));
  EXPECT_EQ(used(side.peer.metrics(), "read", route).bytes, remote.size()) << describe(side.peer.metrics());
}

TEST(Containers, GetTcpAndAreToldWhy) {
  on_private_network([](const Network& network) {
    const FarHost far{network, 1};
    Side side{{}, Mode::threaded};
    expect_read_by("tcp", side, far.connect(side, {}).value());
    EXPECT_THAT(side.peer.explain(), HasSubstr("shm"));
    EXPECT_THAT(side.peer.explain(), ContainsRegex("namespace|WEFT_SHM_DIRECTORY"));
  });
}

TEST(Containers, CannotConnectIfOnlyShmIsAllowed) {
  on_private_network([](const Network& network) {
    const FarHost far{network, 1};
    const Settings settings{{"transports", "shm"}};
    Side side{settings, Mode::threaded};
    EXPECT_TRUE(fails(far.connect(side, settings), Errc::unreachable, "shm"));
  });
}

TEST(Containers, GetShmThroughASharedFolderAndLeaveNothingInIt) {
  on_private_network([](const Network& network) {
    set_secret_of_hosts(nullptr);  // The folder shows that both are one user's.
    const ScratchFolder folder;
    {
      const FarHost far{network, 1};
      const Settings settings{{"shm_directory", folder.path()}};
      Side side{settings, Mode::threaded};
      expect_read_by("shm mapped", side, far.connect(side, settings).value());
      EXPECT_LT(network.bytes_received("rail0"), 64 * KiB);
    }
    EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
  });
}

}  // namespace
}  // namespace weft::test
