// `weft check`, between two processes on loopback.
#include <gmock/gmock.h>

#include <sstream>

#include "apps/program.hpp"
#include "common/conversation.hpp"

namespace weft::test {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

/// Its PATH is a scratch folder, so that it finds only the tools that a test puts there.
class CheckCommand : public ::testing::Test {
 protected:
  [[nodiscard]] Variables variables(const std::string& transports = "tcp") const {
    return {"PATH=" + folder.path(), "WEFT_TRANSPORTS=" + transports};
  }
  std::string listen(const Variables& its_variables) {
    server.emplace(weft_path(), "check --listen 127.0.0.1:0", its_variables);
    return split(server->await_line(1), ' ').back();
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
  // A mock, which needs some listener as its server, and whose reads fail.
  const std::string mock = folder.write("ucx_perftest",
                                        "#!/bin/sh\ncase \"$*\" in\n"
                                        "*ucp_get*) echo no memory >&2; exit 1;;\n"
                                        "*127.0.0.1) echo a,b; echo 10,1.0,2.0,3.5,4.0,5.5,6,7;;\n"
                                        "*) for port; do :; done; exec '" +
                                            weft_path() + "' perf -p $port;;\nesac\n");
  std::filesystem::permissions(mock, std::filesystem::perms::owner_all);
  const Finished run = weft_command("check --quick --report " + report_path + ' ' + listen(variables()), variables());
  EXPECT_TRUE(ran_cleanly(run));
  EXPECT_TRUE(ran_cleanly(server->finish()));
  EXPECT_EQ(run.out, report() + "The report is in " + report_path + '\n');
  EXPECT_THAT(report(), AllOf(HasSubstr("== The server, 127.0.0.1:"), HasSubstr("tcp: usable"), HasSubstr("rendezvous"),
                              HasSubstr("ok       host: puts of 64 scattered pages (tcp"),
                              HasSubstr("skipped  verbs: on this host, left out by WEFT_TRANSPORTS"),
                              HasSubstr("skipped  GPU memory: on this host, "), HasSubstr("17 passed, 0 failed")));
  EXPECT_THAT(report(), AllOf(ContainsRegex("puts of 1 MiB by Weft: [0-9.]+ MiB/s"),
                              HasSubstr("puts of 1 MiB by ucx_perftest: 5.50 MiB/s. Weft is "),
                              HasSubstr("one way by ucx_perftest: 3.50 us"),
                              HasSubstr("skipped  reads of 1 MiB by ucx_perftest: at the server: no memory"),
                              HasSubstr("skipped  puts of 1 MiB by ib_write_bw: it is not in this host's PATH")));
}

TEST_F(CheckCommand, HostsWithNoLaneInCommonFailWithAWholeReport) {
  const Finished run =
      weft_command("check --quick --report " + report_path + ' ' + listen(variables()), variables("shm"));
  EXPECT_TRUE(refused(run, "checks failed: see " + report_path));
  EXPECT_TRUE(ran_cleanly(server->finish()));
  EXPECT_THAT(report(),
              AllOf(ContainsRegex("FAILED   host: swap: [^\n]*WEFT_TRANSPORTS"), HasSubstr("\n0 passed, 22 failed")));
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
