// Bad input to the command gets one line that names the cause, and status 1.
#include <utility>

#include "apps/program.hpp"

namespace weft::test {
namespace {

void expect_refusals(const std::string& prefix, const std::vector<std::pair<std::string, std::string>>& cases) {
  for (const auto& [arguments, words] : cases) {
    const Finished run = weft_command(prefix + arguments);
    EXPECT_TRUE(refused(run, words)) << arguments;
    EXPECT_EQ(run.out, "") << arguments;
  }
}

TEST(Refusal, AWrongCommandLine) {
  expect_refusals("", {{"", "name a subcommand"},
                       {"fly", "fly"},
                       {"demo --large", "--large"},
                       {"info 127.0.0.1:port", "127.0.0.1:port"},
                       {"perf --local", "name a test with -t"},
                       {"perf --local -t", "-t"},
                       {"perf 127.0.0.1 --local -t tag_bw", "--local starts its own server"},
                       {"perf 127.0.0.1:1 -t tag_bw", "the port goes in -p"},
                       {"perf -p 65536", "-p '65536'"}});
}

TEST(Refusal, AWrongValue) {
  expect_refusals("perf --local -t put_bw ", {{"-t tag_speed", "expected one of tag_lat"},
                                              {"-s 4q", "-s '4q'"},
                                              {"-s 8,,8", "expected a size"},
                                              {"-s 8:0", "-s count '0'"},
                                              {"-s 99999999999G", "1 TiB"},
                                              {"-s 1024G:2", "1 TiB"},
                                              {"-s 1:4194304,1", "4194304 elements"},
                                              {"-n -1", "-n '-1'"},
                                              {"-n 99999999999999999999", "expected a whole number"},
                                              {"-w many", "-w 'many'"},
                                              {"-O 65537", "from 0 to 65536"},
                                              {"-T 0", "from 1 to 256"},
                                              {"-c 0,x", "-c"},
                                              {"-c 1023,1023", "may not run on that CPU"},
                                              {"-E nap", "expected poll or sleep"},
                                              {"-R 101", "from 0 to 100"},
                                              {"-R nan", "from 0 to 100"},
                                              {"-m rocm", "expected host or cuda"},
                                              {"--mode fast", "expected inline or threaded"},
                                              {"--memory stack", "expected library or heap"}});
}

TEST(Refusal, FlagsThatDoNotGoTogether) {
  expect_refusals("perf --local ", {{"-t tag_bw -s 8,8", "tag_bw takes one size"},
                                    {"-t fadd -s 4", "works on 8 bytes"},
                                    {"-t fadd --sweep", "has one size"},
                                    {"-t get --sweep -s 8:2", "the largest size"},
                                    {"-t get -C", "no tagged receive"},
                                    {"-t am_bw -U", "no tagged receive"},
                                    {"-t tag_lat -O 2", "one operation in flight"},
                                    {"-t tag_lat -v --json", "choose one format"},
                                    {"-t tag_lat --bind 127.0.0.1", "only a server"}});
}

TEST(Refusal, AnythingThatNeedsCuda) {
  for (const std::string flag : {"-m cuda", "-m host,cuda", "-a cuda:0", "-L warp", "-F 4", "-Y single", "-T 32:4"}) {
    EXPECT_TRUE(refused(weft_command("perf --local -t put_bw " + flag), "this build has no CUDA support")) << flag;
  }
}

TEST(Refusal, MoreMemoryThanTheMachineHas) {
  EXPECT_TRUE(refused(weft_command("perf --local -t tag_bw -s 1024G -O 65536 --verify"), "more memory than"));
}

TEST(Refusal, AWrongSetting) {
  for (const std::string command : {"info", "demo --small", "perf -p 0", "perf --local -t tag_lat"}) {
    EXPECT_TRUE(refused(weft_command(command, {"WEFT_PATHS=65"}), "WEFT_PATHS")) << command;
  }
}

TEST(Refusal, APortInUse) {
  const PerfServer first;
  EXPECT_TRUE(refused(weft_command("perf -p " + first.port), "127.0.0.1:" + first.port));
  EXPECT_TRUE(refused(weft_command("perf --local -t tag_lat -p " + first.port), "127.0.0.1:" + first.port));
}

TEST(Refusal, NobodyListens) {
  const std::string port = PerfServer{}.port;
  EXPECT_TRUE(refused(weft_command("perf 127.0.0.1 -t tag_lat -p " + port), "127.0.0.1:" + port));
  EXPECT_TRUE(refused(weft_command("info 127.0.0.1:" + port), "127.0.0.1:" + port));
}

}  // namespace
}  // namespace weft::test
