// `weft check`, between two processes on loopback.
#include <gmock/gmock.h>

#include <sstream>

#include "apps/program.hpp"
#include "common/conversation.hpp"
#include "simulated_verbs/control.hpp"

namespace weft::test {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

/// Its PATH is a scratch folder, so that it finds only the tools that a test puts there.
class CheckCommand : public ::testing::Test {
 protected:
  [[nodiscard]] Variables variables(const std::string& transports = "tcp") const {
    return {"PATH=" + folder.path(), "WEFT_TRANSPORTS=" + transports, "CUDA_VISIBLE_DEVICES="};
  }
  std::string listen(const Variables& its_variables) {
    server.emplace(weft_path(), "check --listen 127.0.0.1:0", its_variables);
    return split(server->await_line(1), ' ').back();
  }
  /// A script with those `case` branches for its arguments. For any others it is a server, and listens on the last.
  void mock(const std::string& tool, const std::string& branches) {
    const std::string server_branch = "*) for port; do :; done; exec '" + weft_path() + "' perf -p $port;;";
    std::filesystem::permissions(
        folder.write(tool, "#!/bin/sh\ncase \"$*\" in " + branches + server_branch + " esac\n"),
        std::filesystem::perms::owner_all);
  }
  [[nodiscard]] std::string report() const {
    std::ostringstream text;
    text << std::ifstream{report_path}.rdbuf();
    return text.str();
  }

  ScratchFolder folder;
  std::string report_path = folder.path() + "/report";
  std::optional<Program> server;
};

TEST_F(CheckCommand, VerifiesEachOperationComparesAndSaysWhatItSkipped) {
  mock("ucx_perftest",
       "*ucp_get*) echo no memory >&2; exit 1;; *127.0.0.1) echo a,b; echo 10,1.0,2.0,3.5,4.0,5.5,6,7;;");
  const Finished run = weft_command("check --quick --report " + report_path + ' ' + listen(variables()), variables());
  EXPECT_TRUE(ran_cleanly(run));
  EXPECT_TRUE(ran_cleanly(server->finish()));
  EXPECT_EQ(run.out, report() + "The report is in " + report_path + '\n');
  EXPECT_THAT(report(),
              AllOf(HasSubstr("== The server, 127.0.0.1:"), HasSubstr("tcp: usable"), HasSubstr("rendezvous"),
                    HasSubstr("ok       host: puts of 64 scattered pages (tcp"),
                    HasSubstr("skipped  verbs: on this host, left out by WEFT_TRANSPORTS"),
                    ContainsRegex("skipped  GPU memory: [^\n]*cannot use GPU 0"), HasSubstr("17 passed, 0 failed")));
  EXPECT_THAT(report(), AllOf(ContainsRegex("puts of 1 MiB by Weft: [0-9.]+ MiB/s"),
                              HasSubstr("puts of 1 MiB by ucx_perftest: 5.50 MiB/s. Weft is "),
                              HasSubstr("one way by ucx_perftest: 3.50 us"),
                              HasSubstr("skipped  reads of 1 MiB by ucx_perftest: at the server: no memory"),
                              HasSubstr("skipped  puts of 1 MiB by ib_write_bw: it is not in this host's PATH")));
}

TEST_F(CheckCommand, HostsWithNoLaneInCommonFailWithAWholeReport) {
  const Finished run =
      weft_command("check --quick --report " + report_path + ' ' + listen(variables()), variables("shm"));
  EXPECT_TRUE(refused(run, "the check has failed: see " + report_path));
  EXPECT_TRUE(ran_cleanly(server->finish()));
  EXPECT_THAT(report(), AllOf(ContainsRegex("FAILED   connecting: [^\n]*WEFT_TRANSPORTS"),
                              HasSubstr("\n0 passed, 1 failed, 1 skipped")));
}

class SimulatedCheck : public CheckCommand {
 protected:
  void SetUp() override {
    if (!simulated_verbs::is_present()) GTEST_SKIP() << "it runs under weft_simulated_fabric";
  }
  [[nodiscard]] Variables with_cards(const std::string& setting) const {
    Variables all = variables("verbs,tcp");
    all.push_back(setting);
    return all;
  }
};

TEST_F(SimulatedCheck, RunsOnTheCardsAndGivesPerftestWeftsOwnPortAndGid) {
  const bool has_gpu = std::getenv("SIMULATED_CUDA_RDMA") != nullptr;  // NOLINT(concurrency-mt-unsafe)
  const auto on = [&](const std::string& card) {
    Variables all = with_cards("WEFT_NET_DEVICES=" + card);
    if (has_gpu) std::erase(all, "CUDA_VISIBLE_DEVICES=");
    return all;
  };
  mock("ib_write_bw", "*'-d sim1 -i 1 -x 3 '*127.0.0.1) echo ' 11750.25';; *127.0.0.1) exit 1;;");
  const std::string address = listen(on("sim0"));
  EXPECT_TRUE(ran_cleanly(weft_command("check --quick --report " + report_path + ' ' + address, on("sim1"))));
  EXPECT_THAT(report(), AllOf(HasSubstr("ok       host: reads of 1 MiB (verbs"),
                              HasSubstr(has_gpu ? "34 passed, 0 failed" : "17 passed, 0 failed"),
                              HasSubstr("on sim1:1 here and sim0:1 there"),
                              HasSubstr("puts of 1 MiB by ib_write_bw: 11750.25 MiB/s")));
  if (!has_gpu) return;
  EXPECT_THAT(report(),
              AllOf(HasSubstr("ok       GPU: reads of 1 MiB (verbs"), HasSubstr("skipped  GPU: a kernel's puts"),
                    ContainsRegex("puts of 1 MiB between GPUs by Weft: [0-9.]+ MiB/s")));
}

TEST_F(SimulatedCheck, FailsIfTcpStandsInForCardsThatBothHostsHave) {
  const std::string address = listen(with_cards("WEFT_GID_INDEX=0"));  // RoCE v1.
  EXPECT_EQ(
      weft_command("check --quick --report " + report_path + ' ' + address, with_cards("WEFT_GID_INDEX=auto")).status,
      1);
  EXPECT_THAT(report(), AllOf(HasSubstr("the peer is on another fabric"),
                              HasSubstr("FAILED   host: swap: both hosts have RDMA, but it went by tcp")));
}

TEST_F(CheckCommand, RefusesWhatItCannotRun) {
  EXPECT_TRUE(refused(weft_command("check"), "--listen"));
  const std::string address = listen(variables());
  EXPECT_TRUE(refused(weft_command("check --report " + folder.path() + "/absent/report " + address, variables()),
                      "cannot write the report"));

  // The server still waits, until a client names a step that it does not have.
  const Worker worker{Context{Settings{{"transports", "tcp"}}}};
  const Endpoint peer = worker.connect(address).get();
  peer.send_sync(Tag{0x6368'6563'6b01}, std::string_view{}).get();
  EXPECT_THAT(apps::hear(worker, peer), HasSubstr("tcp: usable"));
  std::ignore = peer.send(apps::text_tag, std::string_view{"\1\77\1\1"}).result();
  EXPECT_TRUE(refused(server->finish(), "not this version of weft check"));
}

}  // namespace
}  // namespace weft::test
