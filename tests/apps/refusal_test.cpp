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

TEST(Refusal, AWrongValueForAKernel) {
  expect_refusals("perf --local -t put_bw -a cuda ", {{"-a rocm", "expected cuda or cuda:ID"},
                                                      {"-a cuda:0:1", "expected cuda or cuda:ID"},
                                                      {"-a cuda,cuda,cuda", "or one a side"},
                                                      {"-a cuda:x", "-a id 'x'"},
                                                      {"-m cuda,cuda,host", "expected host or cuda"},
                                                      {"-m cuda-managed", "expected host or cuda"},
                                                      {"-L wave", "expected thread, warp, block or grid"},
                                                      {"-F 0", "-F '0'"},
                                                      {"-Y any", "expected single, random"},
                                                      {"-Y single:1", "expected single, random"},
                                                      {"-Y random:", "-Y seed ''"},
                                                      {"-T 1025", "from 1 to 1024"},
                                                      {"-T 32:0", "-T blocks '0'"},
                                                      {"-T 1:2:3", "THREADS:BLOCKS"}});
}

TEST(Refusal, WhatAKernelCannotDo) {
  expect_refusals("perf --local -a cuda ", {{"-t tag_bw", "a kernel cannot post tag_bw"},
                                            {"-t get", "a kernel cannot post ucp_get"},
                                            {"-t fadd", "a kernel cannot post ucp_fadd"},
                                            {"-t put_bw -m host,cuda", "a kernel sends from GPU memory"},
                                            {"-t put_single_bw -s 8,8", "takes one size"},
                                            {"-t put_bw -F 2 -O 66", "32 times -F"},
                                            {"-t put_bw -s 8,8 -T 1024:5", "5120 device lists"},
                                            {"-t put_partial_bw -s 8:5000 -T 1024", "elements for all posters"},
                                            {"-t put_bw -s 2G -T 1024", "1 TiB for all posters"}});
}

TEST(Refusal, AKernelsFlagWithoutAKernel) {
  for (const std::string flag : {"-L warp", "-F 4", "-Y single", "-T 32:4", "-t put_multi_bw"}) {
    EXPECT_TRUE(refused(weft_command("perf --local -t put_bw -m cuda " + flag), "needs -a cuda")) << flag;
  }
}

TEST(Refusal, CudaWhereThereIsNone) {
  for (const std::string flags : {"tag_bw -m cuda", "put_lat -m host,cuda", "get -m cuda,host -T 2", "add -a cuda",
                                  "put_lat -a cuda", "put_lat -a cuda --mode threaded"}) {
    const Finished run = weft_command("perf --local -t " + flags, {"CUDA_VISIBLE_DEVICES=-1"});
    EXPECT_TRUE(refused(run, "cannot use GPU 0: ")) << flags;
    EXPECT_EQ(run.out, "") << flags;
  }
}

TEST(Refusal, BothSidesLearnWhichHasNoCuda) {
  const Variables hidden{"CUDA_VISIBLE_DEVICES=-1"};
  for (const bool at_server : {true, false}) {
    PerfServer server{"", hidden};
    const std::string kinds = at_server ? " -m host,cuda" : " -m cuda,host";
    const Finished client = weft_command("perf 127.0.0.1 -t put_bw -p " + server.port + kinds, hidden);
    EXPECT_TRUE(refused(client, at_server ? "weft: at the server: cannot use GPU 0" : "weft: cannot use GPU 0"));
    EXPECT_TRUE(
        refused(server.finish(), at_server ? "weft: cannot use GPU 0" : "weft: at the client: cannot use GPU 0"));
  }
}

TEST(Refusal, MoreMemoryThanTheMachineHas) {
  EXPECT_TRUE(refused(weft_command("perf --local -t tag_bw -s 1024G -O 65536 --verify"), "more memory than"));
}

TEST(Refusal, AWrongSetting) {
  for (const std::string command :
       {"info", "demo --small", "perf -p 0", "perf --local -t tag_lat", "perf --local -t put_lat -a cuda"}) {
    EXPECT_TRUE(refused(weft_command(command, {"WEFT_PATHS=65"}), "WEFT_PATHS")) << command;
  }
}

TEST(Refusal, APortInUse) {
  const PerfServer first;
  EXPECT_TRUE(refused(weft_command("perf -p " + first.port), "127.0.0.1:" + first.port));
  for (const std::string test : {"tag_lat", "put_lat -a cuda"}) {
    EXPECT_TRUE(refused(weft_command("perf --local -p " + first.port + " -t " + test), "127.0.0.1:" + first.port));
  }
}

TEST(Refusal, NobodyListens) {
  const std::string port = PerfServer{}.port;
  EXPECT_TRUE(refused(weft_command("perf 127.0.0.1 -t tag_lat -p " + port), "127.0.0.1:" + port));
  EXPECT_TRUE(refused(weft_command("info 127.0.0.1:" + port), "127.0.0.1:" + port));
}

}  // namespace
}  // namespace weft::test
