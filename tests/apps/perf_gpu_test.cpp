// `weft perf` on a real GPU: with its memory, and posting from kernels.
#include <gmock/gmock.h>

#include <deque>

#include "apps/program.hpp"

namespace weft::test {
namespace {

/// Empty if the command can use a GPU.
std::string why_perf_has_no_gpu() {
  const std::string info = weft_command("info").out;
  if (info.find("cuda_ipc: usable") == std::string::npos) return "`weft info` finds no GPU:\n" + info;
  // Any other failure is for the cases to report.
  const std::string refusal = weft_command("perf --local -t put_bw -a cuda:255").err;
  return refusal.find("no CUDA support") == std::string::npos ? "" : refusal;
}

class PerfOnGpu : public ::testing::Test {
 protected:
  struct Trial {
    std::string flags;
    std::string route = {};       ///< How it starts, where the case depends on it.
    std::string transports = {};  ///< All, by default.
  };

  void SetUp() override {
    static const std::string reason = why_perf_has_no_gpu();
    if (!reason.empty()) GTEST_SKIP() << reason;
  }

  /// Starting CUDA takes longer than a trial does, so they run side by side.
  static void expect_to_pass(const std::string& common, const std::vector<Trial>& trials) {
    std::deque<Program> programs;
    for (const Trial& trial : trials) {
      Variables variables{"WEFT_CHANNELS=5"};
      if (!trial.transports.empty()) variables.push_back("WEFT_TRANSPORTS=" + trial.transports);
      programs.emplace_back(weft_path(), "perf --local --json " + common + ' ' + trial.flags, variables);
    }
    for (std::size_t index = 0; index < trials.size(); ++index) {
      const Trial& trial = trials[index];
      SCOPED_TRACE("WEFT_TRANSPORTS=" + trial.transports + " weft perf --local " + common + ' ' + trial.flags);
      expect_result(programs[index].finish(), trial.route);
    }
  }

 private:
  static void expect_result(const Finished& run, const std::string& route) {
    ASSERT_TRUE(ran_cleanly(run));
    ASSERT_THAT(split(run.out), ::testing::Not(::testing::IsEmpty()));
    auto result = json_fields(split(run.out).back());
    EXPECT_GT(std::stod(result["messages_per_s"]), 0) << run.out;
    EXPECT_GT(std::stod(result["percentile_latency_us"]), 0) << run.out;
    EXPECT_THAT(result["route"], ::testing::StartsWith(route)) << run.out;
    if (result.contains("posters")) {
      EXPECT_EQ(result["channels"], "5") << run.out;
    }
  }

 protected:
  const std::string verifying_ = "--verify -w 3 -n 40 ";
};

TEST_F(PerfOnGpu, TaggedMessages) {
  expect_to_pass(verifying_ + "-m cuda", {{"-t tag_lat -s 13"},
                                          {"-t tag_bw -s 300001", "cuda_ipc"},
                                          {"-t tag_sync_lat -s 300001 --mode threaded", "cuda_ipc"},
                                          {"-t tag_sync_bw -s 13 -U"}});
}

TEST_F(PerfOnGpu, ActiveMessages) {
  expect_to_pass(verifying_ + "-m cuda",
                 {{"-t am_lat -s 13"}, {"-t am_bw -s 300001 --mode threaded -E sleep", "cuda_ipc"}});
}

TEST_F(PerfOnGpu, PutsAndReads) {
  expect_to_pass(
      verifying_ + "-m cuda",
      {{"-t put_lat -s 13", "cuda_ipc"}, {"-t put_bw -s 300001 -T 2", "cuda_ipc"}, {"-t get -s 300001", "cuda_ipc"}});
}

TEST_F(PerfOnGpu, Atomics) {
  expect_to_pass(verifying_ + "-m cuda", {{"-t add"}, {"-t fadd"}, {"-t swap"}, {"-t cswap"}});
}

TEST_F(PerfOnGpu, PagesAndLists) {
  expect_to_pass(verifying_ + "-m cuda", {{"-t put_bw -s 576:1500", "cuda_ipc"},
                                          {"-t get -s 4k:200", "cuda_ipc"},
                                          {"-t put_lat -s 576:50,1,0,70k", "cuda_ipc"},
                                          {"-t put_bw -s 576:1500", "staged", "tcp"}});
}

TEST_F(PerfOnGpu, HostMemoryOnOneSide) {
  for (const std::string kinds : {"-m host,cuda", "-m cuda,host"}) {
    expect_to_pass(verifying_ + kinds, {{"-t tag_bw -s 300001"},
                                        {"-t am_lat -s 13"},
                                        {"-t put_lat -s 70001 --memory heap", "staged"},
                                        {"-t get -s 1000:30", "staged", "tcp"}});
  }
}

TEST_F(PerfOnGpu, Sweeps) {
  expect_to_pass("--verify --sweep -w 1 -n 3 -s 256k", {{"-t tag_bw -m cuda", "cuda_ipc"},
                                                        {"-t tag_lat -m cuda", "", "tcp"},
                                                        {"-t put_lat -a cuda -L block", "mapped"}});
}

/// The parameter is a level, with a launch shape that has a partial warp.
class PerfFromGpuKernel : public PerfOnGpu, public ::testing::WithParamInterface<std::string> {
 protected:
  const std::string common_ = "-a cuda --verify -w 2 -n 11 -O 6 -F 3 -T 70:2 -L " + GetParam();
};

TEST_P(PerfFromGpuKernel, WritesMappedMemory) {
  expect_to_pass(common_, {{"-Y single -t put_bw -s 40001", "mapped"},
                           {"-Y random:7 -t put_partial_bw -s 576:3,1,0,20k", "mapped"},
                           {"-Y per-thread -t put_bw -s 100,4k -O 1", "mapped"},
                           {"-Y random -t add", "mapped"},
                           {"-Y per-thread -t put_lat -s 24 -O 1", "mapped"}});
}

TEST_P(PerfFromGpuKernel, PostsToTheQueues) {
  expect_to_pass(common_, {{"-Y single -t put_bw -s 100,4k -O 1 -m cuda,host", "queued", "tcp"},
                           {"-Y random:7 -t put_single_bw -s 17001 -m cuda,host", "queued"},
                           {"-Y per-thread -t put_partial_bw -s 576:3,1 --mode threaded", "queued", "shm"},
                           {"-Y per-thread -t add -m cuda,host", "queued"},
                           {"-Y random -t put_lat -s 24 -O 1", "queued", "shm"}});
}

INSTANTIATE_TEST_SUITE_P(Levels, PerfFromGpuKernel, ::testing::Values("thread", "warp", "block", "grid"),
                         [](const auto& level) { return level.param; });

// Verifying launches a kernel for each window, so only these have one that waits for its requests, or plays on.
TEST_F(PerfOnGpu, KernelsRunThroughManyWindows) {
  expect_to_pass("-a cuda -n 500", {{"-t put_bw -T 256:2 -Y random -m cuda,host", "queued"},
                                    {"-t put_multi_bw -s 64:3 -L warp -T 64 -F 1 -m cuda,host -E sleep", "queued"},
                                    {"-t put_bw -s 1M -L grid -T 1024:8", "mapped"},
                                    {"-t put_lat", "mapped"}});
}

TEST_F(PerfOnGpu, KernelsOfTwoProcessesPlayPingPong) {
  PerfServer server;
  EXPECT_TRUE(ran_cleanly(weft_command("perf 127.0.0.1 -a cuda -t put_multi_lat -s 8,8 -n 20 -p " + server.port)));
  EXPECT_TRUE(ran_cleanly(server.finish()));
}

TEST_F(PerfOnGpu, AKernelEndsWhenItsPeerDies) {
  const Variables quiet{"WEFT_LOG=off"};
  PerfServer server{"", quiet};
  Program client{weft_path(), "perf 127.0.0.1 -v -a cuda -t put_lat -w 1 -n 1000000000000 -p " + server.port, quiet};
  ASSERT_THAT(split(client.await_line(2), ','), ::testing::SizeIs(8));
  client.kill();
  EXPECT_TRUE(refused(server.finish(), "ended with the status 'peer lost'"));
}

TEST_F(PerfOnGpu, AGridThatWouldWaitForItselfIsRefused) {
  EXPECT_TRUE(refused(weft_command("perf --local -a cuda -t put_bw -L grid -T 1024:60000"), "the GPU has room for"));
}

}  // namespace
}  // namespace weft::test
