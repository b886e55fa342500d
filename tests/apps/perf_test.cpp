// `weft perf` runs every test, every way, and what it moves is right.
#include <gmock/gmock.h>
#include <sched.h>

#include <tuple>

#include "apps/damaging_relay.hpp"
#include "apps/program.hpp"
#include "support/lanes.hpp"

namespace weft::test {
namespace {

using ::testing::Combine;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using ::testing::Values;
using ::testing::ValuesIn;
using Words = std::vector<std::string>;

Words lanes() { return {"shm", "tcp"}; }
Words atomic_tests() { return {"ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"}; }
Words payload_tests() {
  return {"tag_lat",    "tag_bw",  "tag_sync_lat", "tag_sync_bw", "ucp_put_lat",
          "ucp_put_bw", "ucp_get", "ucp_am_lat",   "ucp_am_bw"};
}

/// The first parameter is the lane. Workers sleep unless a case says otherwise, to be kind to a busy machine.
template <class... More>
class OnLane : public ::testing::TestWithParam<std::tuple<std::string, More...>> {
 protected:
  [[nodiscard]] const std::string& lane() const { return std::get<0>(this->GetParam()); }
  [[nodiscard]] Variables variables() const { return {"WEFT_TRANSPORTS=" + lane()}; }

  [[nodiscard]] std::map<std::string, std::string> measure(const std::string& flags) const {
    const Finished run = weft_command("perf --local --json -E sleep -w 3 " + flags, variables());
    EXPECT_TRUE(ran_cleanly(run)) << flags;
    auto result = json_fields(run.out);
    const bool has_route = result["size"] != "0" || result["protocol"] == "eager";  // An empty put needs none.
    EXPECT_THAT(result["route"], StartsWith(has_route ? lane() : "")) << flags;
    EXPECT_GT(std::stod(result["messages_per_s"]), 0) << flags;
    return result;
  }
};

const auto joined_name = [](const auto& parameters) {
  return std::apply([](const auto&... word) { return ((word + '_') + ...); }, parameters.param) + "run";
};

class PerfEveryWay : public OnLane<std::string, std::string, std::string> {};

TEST_P(PerfEveryWay, MovesWhatItWasAskedTo) {
  const auto& [lane_name, test, mode, memory] = GetParam();
  const bool atomic = ::testing::Value(atomic_tests(), ::testing::Contains(test));
  const std::string iterations = emulated ? "10" : "70";
  const std::string flags =
      "--verify -n " + iterations + " -t " + test + " --mode " + mode + " --memory " + memory + " -s ";
  for (const std::string& size : atomic ? Words{"8"} : Words{"13", "300001"}) {
    auto result = measure(flags + size);
    EXPECT_EQ(result["test"], test);
    EXPECT_EQ(result["size"], size);
    EXPECT_EQ(result["iterations"], iterations);
    EXPECT_EQ(result["mode"], mode);
    EXPECT_EQ(result["memory"], memory);
    EXPECT_EQ(result["verified"], "true");
  }
}

INSTANTIATE_TEST_SUITE_P(Payloads, PerfEveryWay,
                         Combine(ValuesIn(lanes()), ValuesIn(payload_tests()), Values("inline", "threaded"),
                                 Values("library", "heap")),
                         joined_name);
INSTANTIATE_TEST_SUITE_P(Atomics, PerfEveryWay,
                         Combine(ValuesIn(lanes()), ValuesIn(atomic_tests()), Values("inline", "threaded"),
                                 Values("library", "heap")),
                         joined_name);
// Each run starts two processes, which is slow in an emulated guest. So on verbs every test runs one way.
INSTANTIATE_TEST_SUITE_P(PayloadsOneWay, PerfEveryWay,
                         Combine(ValuesIn(and_verbs()), ValuesIn(payload_tests()), Values("inline"), Values("heap")),
                         joined_name);
INSTANTIATE_TEST_SUITE_P(AtomicsOneWay, PerfEveryWay,
                         Combine(ValuesIn(and_verbs()), ValuesIn(atomic_tests()), Values("threaded"),
                                 Values("library")),
                         joined_name);

class PerfFlags : public OnLane<> {};

TEST_P(PerfFlags, PollingWithoutVerifyingRunsEveryTest) {
  for (const Words& tests : {payload_tests(), atomic_tests()}) {
    for (const std::string& test : tests) {
      auto result = measure("-E poll -n 20 -t " + test);
      EXPECT_EQ(result["wait"], "poll");
      EXPECT_EQ(result["verified"], "false");
    }
  }
}

TEST_P(PerfFlags, AListIsOneOperation) {
  for (const std::string test : {"put_lat", "put_bw", "get"}) {
    for (const std::string memory : {" --memory library", " --memory heap"}) {
      auto result = measure(std::string{"--verify -n 10 -O 1 -s 576:1500,1,0,70k -t "}.append(test).append(memory));
      EXPECT_EQ(result["test"], "ucp_" + test);
      EXPECT_EQ(result["elements"], "1503");
      EXPECT_EQ(result["size"], std::to_string(576 * 1500 + 1 + 70 * 1024));
      EXPECT_EQ(result["iterations"], "10");
    }
  }
}

TEST_P(PerfFlags, EmptyPayloadsWork) {
  for (const std::string test : {"tag_lat", "tag_bw", "am_bw", "put_lat"}) {
    EXPECT_EQ(measure("--verify -n 20 -s 0 -t " + test)["size"], "0");
  }
}

TEST_P(PerfFlags, TheWindowMayBeAnySize) {
  for (const std::string test : {"tag_bw -s 100k", "am_bw -s 100k", "put_bw -s 1k:3", "get -s 100k", "cswap"}) {
    for (const std::string window : {"1", "7", "100"}) {
      EXPECT_EQ(measure(std::string{"--verify -n 30 -t "}.append(test).append(" -O ").append(window))["window"],
                window);
    }
  }
}

TEST_P(PerfFlags, ReceivesMayBeWildcardsOrLate) {
  for (const std::string test : {"tag_lat", "tag_bw -s 200k", "tag_sync_lat -s 200k", "tag_sync_bw --mode threaded"}) {
    for (const std::string flags : {" -C", " -U", " -C -U"}) {
      EXPECT_EQ(measure(std::string{"--verify -n 40 -t "}.append(test).append(flags))["iterations"], "40");
    }
  }
}

TEST_P(PerfFlags, PairsAddUp) {
  for (const std::string test : {"tag_bw", "put_lat", "am_lat --mode threaded", "fadd"}) {
    auto result = measure("--verify -n 40 -T 3 -t " + test);
    EXPECT_EQ(result["pairs"], "3");
    EXPECT_EQ(result["iterations"], "120");
  }
}

TEST_P(PerfFlags, WorkersMayBePinned) {
  const std::string cpu = std::to_string(sched_getcpu());
  const std::string flags = "-t tag_lat -n 10 -c " + cpu + ',' + cpu + " --mode ";
  for (const std::string mode : {"inline", "threaded"}) EXPECT_EQ(measure(flags + mode)["iterations"], "10");
}

TEST_P(PerfFlags, ASweepRunsEachPowerOfTwo) {
  for (const std::string test : {"tag_bw", "am_lat", "get -T 2"}) {
    const Finished run =
        weft_command("perf --local --sweep --json --verify -E sleep -n 5 -s 300k -t " + test, variables());
    ASSERT_TRUE(ran_cleanly(run));
    std::size_t size = 1;
    for (const std::string& line : split(run.out)) {
      EXPECT_EQ(json_fields(line)["size"], std::to_string(size));
      size *= 2;
    }
    EXPECT_EQ(size, 512 * 1024);
  }
}

TEST_P(PerfFlags, AServerServesOneRunAndEnds) {
  PerfServer server{"", variables()};
  EXPECT_TRUE(ran_cleanly(weft_command("perf localhost -m host,host -t tag_bw -n 50 -p " + server.port, variables())));
  EXPECT_TRUE(ran_cleanly(server.finish()));
}

INSTANTIATE_TEST_SUITE_P(Lanes, PerfFlags, Combine(ValuesIn(lanes())), joined_name);

class PerfPeerDies : public OnLane<std::string> {
 protected:
  /// Starts a run with no end, and waits for its first progress line.
  void SetUp() override {
    Variables quiet = variables();
    quiet.emplace_back("WEFT_LOG=off");
    server_.emplace("", quiet);
    const std::string flags = " -v -E sleep -w 1 -n 1000000000000 -t " + std::get<1>(GetParam());
    client_.emplace(weft_path(), "perf 127.0.0.1 -p " + server_->port + flags, quiet);
    ASSERT_THAT(split(client_->await_line(2), ','), ::testing::SizeIs(8));
  }

  std::optional<PerfServer> server_;
  std::optional<Program> client_;
};

TEST_P(PerfPeerDies, TheClientSaysSo) {
  server_->kill();
  EXPECT_TRUE(refused(client_->finish(), "127.0.0.1:" + server_->port));
}

TEST_P(PerfPeerDies, TheServerSaysSo) {
  client_->kill();
  EXPECT_TRUE(refused(server_->finish(), "127.0.0.1"));
}

INSTANTIATE_TEST_SUITE_P(Lanes, PerfPeerDies,
                         Combine(ValuesIn(lanes()), Values("tag_bw", "put_lat", "put_bw", "am_lat")), joined_name);

class PerfDamagedInTransit : public OnLane<std::string> {};

// The relay also shows that one forwarded port is enough.
TEST_P(PerfDamagedInTransit, VerifyingFailsOnBothSides) {
  Variables in_clear = variables();
  in_clear.emplace_back("WEFT_NETWORK=trusted");  // Or else TLS would find the damage.
  PerfServer server{"", in_clear};
  const DamagingRelay relay{static_cast<std::uint16_t>(std::stoi(server.port)), 30'011};
  const std::string flags = " --verify -E sleep -w 0 -n 8 -s 1M -t " + std::get<1>(GetParam());
  const Finished client = weft_command("perf 127.0.0.1 -p " + std::to_string(relay.port()) + flags, in_clear);
  EXPECT_TRUE(refused(client, "--verify failed in iteration"));
  EXPECT_THAT(client.out, ::testing::Not(HasSubstr("tcp")));  // No result line, which would name the route.
  EXPECT_TRUE(refused(server.finish(), "is not what was sent"));
}

INSTANTIATE_TEST_SUITE_P(Lanes, PerfDamagedInTransit, Combine(Values("tcp"), ValuesIn(payload_tests())), joined_name);

}  // namespace
}  // namespace weft::test
