// What the flags for GPUs come to, how the buffers are laid out for them, and what is reported. None of it needs a GPU.
#include <gmock/gmock.h>

#include <algorithm>
#include <iostream>
#include <sstream>

#include "apps/program.hpp"
#include "perf/buffers.hpp"
#include "perf/report.hpp"

namespace weft::test {
namespace {

namespace perf = apps::perf;

/// The first run that the server would make of these flags.
perf::Plan planned(const std::string& arguments) {
  perf::Flags flags;
  const std::map<std::string, std::optional<std::string>*> values{
      {"-t", &flags.test},     {"-s", &flags.sizes},        {"-n", &flags.iterations},  {"-O", &flags.window},
      {"-T", &flags.pairs},    {"-m", &flags.memory_kinds}, {"-a", &flags.accelerator}, {"-L", &flags.level},
      {"-Y", &flags.channels}, {"-F", &flags.flow_control}};
  const std::vector<std::string> words = split(arguments, ' ');
  for (std::size_t at = 0; at < words.size(); ++at) {
    if (words[at] == "--verify") flags.verify = true;
    if (words[at] == "--local") flags.local = true;
    if (values.contains(words[at])) *values.at(words[at]) = words.at(at + 1);
  }
  const std::vector<std::uint64_t> wire = perf::read_plan(flags).encode();
  return perf::Plan::decode(std::as_bytes(std::span{wire})).runs().front();
}

TEST(PerfPlan, TheKernelsFlagsReachTheServer) {
  const perf::Plan run = planned("-t put_bw -a cuda:1,cuda:2 -L warp -T 96:5 -F 8 -Y random:18446744073709551615");
  EXPECT_EQ(run.client_gpu, 1);
  EXPECT_EQ(run.server_gpu, 2);
  EXPECT_EQ(run.posting.level, perf::Level::warp);
  EXPECT_EQ(run.posters(), 15);
  EXPECT_EQ(run.pairs, 1);
  EXPECT_EQ(run.posting.flow_window, 8);
  EXPECT_EQ(run.posting.channel_choice, perf::ChannelChoice::random);
  EXPECT_EQ(run.posting.seed, UINT64_MAX);
  EXPECT_EQ(planned("-t put_bw -a cuda:3").server_gpu, 3);
}

TEST(PerfPlan, TheFirstKindOfMemoryIsTheOneThatTheClientPostsWith) {
  const auto kinds = [](const std::string& flags) {
    const perf::Plan run = planned(flags);
    return std::string{run.source_on_gpu ? "cuda" : "host"} + " to " + (run.target_on_gpu ? "cuda" : "host");
  };
  EXPECT_EQ(kinds("-t tag_bw"), "host to host");
  EXPECT_EQ(kinds("-t tag_bw -m cuda"), "cuda to cuda");
  EXPECT_EQ(kinds("-t put_bw -m cuda,host"), "cuda to host");
  EXPECT_EQ(kinds("-t get -m cuda,host"), "host to cuda");
  EXPECT_EQ(kinds("-t put_bw -a cuda"), "cuda to cuda");
}

TEST(PerfPlan, TheTestAndTheSizesChooseTheKernelsCall) {
  const std::map<std::string, std::string> calls{{"put_bw", "put_single"},
                                                 {"put_lat -s 8,8", "put_multi"},
                                                 {"put_bw -s 1k:4", "put_multi"},
                                                 {"ucp_put_single_lat", "put_single"},
                                                 {"ucp_put_multi_bw", "put_multi"},
                                                 {"put_partial_bw -s 256:8", "put_multi_partial"},
                                                 {"add", "counter_inc"}};
  for (const auto& [test, call] : calls) EXPECT_EQ(perf::name(planned("-a cuda -t " + test).verb()), call) << test;
}

TEST(PerfPlan, OnlyEqualElementsInCudaMemoryGoAsPages) {
  EXPECT_TRUE(planned("-t get -m cuda -s 576:9").paged());
  for (const std::string flags : {"-s 576:9", "-m cuda,host -s 576:9", "-m cuda -s 576:9,8", "-m cuda -s 0:9",
                                  "-m cuda -s 576", "-a cuda -s 576:9"}) {
    EXPECT_FALSE(planned("-t put_bw " + flags).paged()) << flags;
  }
}

TEST(PerfPlan, AKernelHasWholeWindowsInFlight) {
  const auto windows = [](const std::string& flags) {
    const perf::Plan run = planned("-a cuda -t " + flags);
    return std::to_string(run.window) + " by " + std::to_string(run.posting.flow_window);
  };
  EXPECT_EQ(windows("put_bw"), "32 by 4");
  EXPECT_EQ(windows("put_bw -F 5"), "30 by 5");
  EXPECT_EQ(windows("put_bw -F 256"), "256 by 256");
  EXPECT_EQ(windows("put_bw -F 16 -O 3"), "3 by 3");
  EXPECT_EQ(windows("put_lat -F 16"), "1 by 1");
  EXPECT_EQ(windows("put_bw --verify -s 1M -T 32"), "2 by 2");
}

TEST(PerfPlan, SlowRunsHaveFewerIterationsByDefault) {
  const std::map<std::string, std::uint64_t> counts{
      {"tag_bw -s 1G", 1'000'000},         {"tag_bw -m cuda", 10'000},          {"tag_lat -m cuda", 2'000},
      {"put_bw -m cuda -s 32k:32768", 10}, {"put_lat -a cuda --local", 10'000}, {"put_lat -a cuda", 500},
      {"put_bw -a cuda -s 1M", 32},        {"put_bw -a cuda -T 1024:4", 1024},  {"put_bw -a cuda -s 1M -n 777", 777}};
  for (const auto& [flags, count] : counts) EXPECT_EQ(planned("-t " + flags).iterations, count) << flags;
}

TEST(PerfLayout, PostersLieSideBySide) {
  const perf::Layout layout{planned("-t put_bw -a cuda -s 24 -T 5:2 --verify"), perf::Role::client};
  for (std::size_t poster = 0; poster < 10; ++poster) EXPECT_EQ(layout.offset(0, 0, poster), poster * 24);
  EXPECT_GE(layout.offset(1, 0, 0), 240);
}

TEST(PerfLayout, NoTwoElementsOfAnyPostersTouch) {
  const perf::Plan run = planned("-t put_bw -a cuda -s 128:3,1,300 -T 4 -O 2 --verify");
  const perf::Layout layout{run, perf::Role::server};
  std::vector<std::pair<std::size_t, std::size_t>> ranges{{layout.counter_offset(), SIZE_MAX}};
  for (std::size_t index = 0; index < 40; ++index) {
    const std::size_t start = layout.offset(index / 20, index % 5, index / 5 % 4);
    ranges.emplace_back(start, start + run.sizes[index % 5]);
  }
  std::ranges::sort(ranges);
  for (std::size_t at = 1; at < ranges.size(); ++at) EXPECT_LT(ranges[at - 1].second, ranges[at].first);
}

std::string reported(const std::string& flags, perf::Format format, std::uint64_t iterations, int milliseconds) {
  perf::Measurement measurement{.start = {}, .end = {}, .iterations = iterations, .samples = {}};
  measurement.end += std::chrono::milliseconds{milliseconds};
  const perf::Plan run = planned(flags);
  const std::ostringstream text;
  std::streambuf* const before = std::cout.rdbuf(text.rdbuf());
  perf::Report{{.format = format}}.result(run, {&measurement, 1}, {{"put_single", "queued"}, 16});
  std::cout.rdbuf(before);
  return text.str();
}

TEST(PerfReport, RatesCountEveryPosterAndLatencyIsOfAnIteration) {
  const std::string flags = "-a cuda -m cuda,host -L warp -T 64:4 -Y random:3 -s 1k -t ";
  const auto stream = json_fields(reported(flags + "put_bw", perf::Format::json, 1024, 2000));
  const std::map<std::string, std::string> expected{{"iterations", "1024"},
                                                    {"posters", "8"},
                                                    {"messages_per_s", "4096.000"},
                                                    {"mib_per_s", "4.00000"},
                                                    {"latency_us", "1953.125000"},
                                                    {"level", "warp"},
                                                    {"threads", "64"},
                                                    {"blocks", "4"},
                                                    {"flow_control", "4"},
                                                    {"channel_choice", "random"},
                                                    {"seed", "3"},
                                                    {"channels", "16"},
                                                    {"source_memory", "cuda"},
                                                    {"target_memory", "host"},
                                                    {"route", "queued"}};
  EXPECT_THAT(stream, ::testing::IsSupersetOf(expected));

  const auto ping_pong = json_fields(reported(flags + "put_lat", perf::Format::json, 1000, 2000));
  EXPECT_EQ(ping_pong.at("latency_us"), "1000.000000");
  EXPECT_EQ(ping_pong.at("messages_per_s"), "8000.000");
}

TEST(PerfReport, NoTimeOrNoIterationsGiveZeros) {
  for (const auto& [iterations, milliseconds] : {std::pair{0, 0}, {0, 5}, {5, 0}}) {
    const std::string lines = reported("-t put_bw -a cuda -T 32", perf::Format::csv, iterations, milliseconds);
    EXPECT_THAT(split(lines).at(1), ::testing::MatchesRegex("[05](,0\\.0+){7}"));
  }
}

TEST(PerfReport, TheTableNamesTheKernelAndTheMemory) {
  EXPECT_THAT(reported("-t put_bw -a cuda -m cuda,host -L block -Y random", perf::Format::table, 1, 1),
              ::testing::StartsWith("ucp_put_bw, 8 bytes, window 32, kernel of 256:1 threads:blocks, block level, flow "
                                    "control 4, channel random:0, inline, poll, cuda to library memory\n"));
}

}  // namespace
}  // namespace weft::test
