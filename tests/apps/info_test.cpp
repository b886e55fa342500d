// `weft info`, and the command's own help.
#include <gmock/gmock.h>

#include <weft/context.hpp>

#include "apps/program.hpp"
#include "support/lanes.hpp"

namespace weft::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

std::string printed(const std::string& arguments, const Variables& variables = {}) {
  const Finished run = weft_command(arguments, variables);
  EXPECT_TRUE(ran_cleanly(run));
  return run.out;
}

TEST(Info, NamesTheVersionAndTheTransports) {
  const std::string title = "Weft " + std::string{version()} + '\n';
  EXPECT_THAT(printed("info"), AllOf(HasSubstr(title), HasSubstr("shm: usable"), HasSubstr("tcp: usable")));
  EXPECT_EQ(printed("--version"), title);
}

TEST(Info, SaysWhyCudaIsNotUsable) {
  EXPECT_THAT(printed("info", {"CUDA_VISIBLE_DEVICES=-1"}),
              ::testing::ContainsRegex("\ncuda_ipc: not usable\n  [^\n]+\n"));
}

TEST(Info, GivesAReasonAndAFixForEachTransportThatIsNotUsable) {
  for (const Variables& variables :
       {Variables{"CUDA_VISIBLE_DEVICES=-1"}, Variables{"WEFT_TRANSPORTS=tcp"}, Variables{"WEFT_TRANSPORTS=shm"}}) {
    const std::string text = printed("info", variables);
    for (const std::string name : {"shm", "tcp", "fabric", "verbs", "cuda_ipc"}) {
      EXPECT_THAT(text, ::testing::ContainsRegex('\n' + name + ": (usable\n  [^\n]|not usable\n(  [^\n]+\n)+  fix: )"));
    }
  }
  EXPECT_THAT(printed("info", {"WEFT_TRANSPORTS=tcp"}), HasSubstr("fix: add shm to WEFT_TRANSPORTS"));
}

TEST(Info, TriesTheSocketOfSharedMemory) {
  ScratchFolder folder;
  const std::string too_long = std::string(100, 'x');
  folder.write(too_long + "/file", "");
  EXPECT_THAT(printed("info", {"WEFT_SHM_DIRECTORY=" + folder.path() + '/' + too_long}),
              AllOf(HasSubstr("shm: not usable"), HasSubstr("fix: set WEFT_SHM_DIRECTORY")));
}

TEST(Info, ListsTheInterfacesEvenIfASettingNamesAWrongOne) {
  const Finished run = weft_command("info", {"WEFT_NET_DEVICES=missing0"});
  EXPECT_TRUE(refused(run, "missing0"));
  EXPECT_THAT(run.out, HasSubstr("lo 127.0.0.1"));
}

TEST(Info, ListsEverySettingWithItsValueAndSource) {
  const std::string listing = printed("info --settings", {"WEFT_PATHS=3"});
  EXPECT_THAT(listing, HasSubstr("# From: environment\nWEFT_PATHS=3\n"));
  for (const SettingInfo& setting : Context{}.settings()) {
    EXPECT_THAT(listing, AllOf(::testing::ContainsRegex("\n#?" + setting.name + '='), HasSubstr(setting.help)));
  }
  ScratchFolder folder;
  EXPECT_THAT(printed("info --settings", {"WEFT_CONFIG_FILE=" + folder.write("weft.conf", listing)}),
              HasSubstr("WEFT_PATHS=3"));
}

TEST(SecretCommand, MakesAPrivateFileThatServesAndNeverOverwrites) {
  const ScratchFolder folder;
  const auto secret_in = [](const std::string& path) {
    std::string text;
    std::ifstream{path} >> text;
    return text;
  };
  const std::string file = folder.path() + "/one";
  const std::string other = folder.path() + "/other";
  EXPECT_THAT(printed("secret " + file), HasSubstr("set WEFT_SECRET_FILE"));
  printed("secret " + other);
  const std::string secret = secret_in(file);
  EXPECT_THAT(secret, AllOf(::testing::MatchesRegex("[0-9a-f]{64}"), ::testing::Ne(secret_in(other))));
  EXPECT_EQ(std::filesystem::status(file).permissions(), std::filesystem::perms{0600});
  EXPECT_TRUE(refused(weft_command("secret " + file), file + ": File exists"));
  EXPECT_EQ(secret_in(file), secret);

  const PerfServer server{"", {"WEFT_SECRET_FILE=" + file}};
  EXPECT_THAT(printed("info 127.0.0.1:" + server.port, {"WEFT_SECRET_FILE=" + file}), HasSubstr("secret proved"));
}

TEST(Info, ExplainsAPeerWithoutUsingUpItsRun) {
  PerfServer server{"--bind 127.0.0.2"};
  for (const std::string& lane : all_lanes()) {
    EXPECT_THAT(printed("info 127.0.0.2:" + server.port, {"WEFT_TRANSPORTS=" + lane}),
                AllOf(HasSubstr(lane), HasSubstr("eager"), HasSubstr("rendezvous")));
  }
  // The paths that come up after the handshake are in the table too.
  EXPECT_THAT(printed("info 127.0.0.2:" + server.port, {"WEFT_TRANSPORTS=tcp", "WEFT_PATHS=3"}),
              HasSubstr("tcp 3 paths"));
  EXPECT_THAT(printed("perf 127.0.0.2 -t tag_lat -n 5 -E sleep -p " + server.port), HasSubstr("eager"));
  EXPECT_EQ(server.finish().status, 0);
}

TEST(Help, ListsTheSubcommandsAndTheTests) {
  EXPECT_THAT(printed("--help"), AllOf(HasSubstr("info"), HasSubstr("perf"), HasSubstr("demo")));
  EXPECT_THAT(printed("perf --help"), AllOf(HasSubstr("--verify"), HasSubstr("ucp_cswap")));
}

}  // namespace
}  // namespace weft::test
