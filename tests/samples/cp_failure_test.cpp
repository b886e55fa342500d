// `weft cp` leaves the target whole or as it was, whatever happens in the middle.
#include <weft/result.hpp>

#include <sys/syscall.h>

#include "samples/fixtures.hpp"

namespace weft::test {
namespace {

/// A copy that is to replace a file or a folder, and is larger than what can be in flight.
struct Replacement {
  Replacement(bool is_folder, long call, std::size_t size = 33 * MiB)
      : file{here.write(is_folder ? "top/file" : "top", std::string(size, 'n'))} {
    std::filesystem::last_write_time(file, {});
    there.write(is_folder ? "top/old" : "top", "old");
    before = survey_of(there.path());
    server.emplace(Words{"cp", "--serve", there.path()}, Variables{}, &gate);
    gate.hold(call);
    client.emplace(weft_path(), Words{"cp", "--replace", here.path() + "/top", server->address});
    gate.await_held();
  }

  [[nodiscard]] bool is_as_before() const { return survey_of(there.path()) == before; }

  ScratchFolder here;
  ScratchFolder there;
  std::string file;
  std::map<std::string, std::string> before;
  CallGate gate{{SYS_pwrite64, SYS_fsync, SYS_renameat2, SYS_mkdirat}};
  std::optional<SampleServer> server;
  std::optional<Program> client;
};

/// Returns when the program has taken the signal, which it catches only once.
void interrupt(pid_t program, int signal) {
  ::kill(program, signal);
  comes_true([&] {
    const std::string status = content_of("/proc/" + std::to_string(program) + "/status");
    return (std::stoull(status.substr(status.find("SigCgt:") + 7), nullptr, 16) >> (signal - 1) & 1) == 0;
  });
}

using CpFailure = GatedTest;

TEST_F(CpFailure, AKilledSenderLeavesNothing) {
  Replacement copy{true, SYS_pwrite64};
  EXPECT_FALSE(copy.is_as_before()) << "the workshop is there";
  copy.client->kill();
  copy.gate.release();
  EXPECT_TRUE(comes_true([&] {
    const Result<bool> tidy = attempt([&] { return copy.is_as_before(); });  // Files vanish as it looks.
    return tidy && *tidy;
  }));
  copy.server->stop();
}

TEST_F(CpFailure, AnInterruptedSenderEndsByItsSignalAndLeavesNothing) {
  std::signal(SIGINT, SIG_DFL);  // A shell has its background jobs ignore it, and the client would inherit that.
  Replacement copy{true, SYS_pwrite64};
  interrupt(copy.client->pid(), SIGINT);
  copy.gate.release();
  const Finished finished = copy.client->finish();
  EXPECT_EQ(finished.status, -SIGINT);
  EXPECT_EQ(finished.err, "weft: interrupted\n");
  copy.server->stop();
  EXPECT_TRUE(copy.is_as_before());
}

TEST_F(CpFailure, AnInterruptedReceiverLeavesNothing) {
  Replacement copy{true, SYS_pwrite64};
  interrupt((*copy.server)->pid(), SIGTERM);
  copy.gate.release();
  EXPECT_TRUE(refused(copy.client->finish(), "says: interrupted"));
  EXPECT_EQ((*copy.server)->finish().status, 0);
  EXPECT_TRUE(copy.is_as_before());
}

TEST_F(CpFailure, AKilledReceiverLeavesNothingOfAFile) {
  Replacement copy{false, SYS_fsync, 100};
  (*copy.server)->kill();
  EXPECT_TRUE(refused(copy.client->finish(), copy.server->address));
  EXPECT_TRUE(copy.is_as_before());
}

TEST_F(CpFailure, AKilledReceiversWorkshopIsSweptButNoLiveOne) {
  Replacement copy{true, SYS_renameat2, 100};
  const auto with_workshop = survey_of(copy.there.path());
  SampleServer{{"cp", "--serve", copy.there.path()}}.stop();
  EXPECT_EQ(survey_of(copy.there.path()), with_workshop);

  (*copy.server)->kill();
  EXPECT_TRUE(refused(copy.client->finish(), "the target may be complete"));
  EXPECT_EQ(content_of(copy.there.path() + "/top/old"), "old");
  ASSERT_TRUE(ran_cleanly(run_weft({"cp", copy.file, copy.there.path()})));
  std::filesystem::remove(copy.there.path() + "/file");
  EXPECT_TRUE(copy.is_as_before());
}

TEST_F(CpFailure, AFullOrBrokenDiskIsReportedAndLeavesNothing) {
  const std::vector<std::tuple<bool, long, int, std::string>> cases{
      {false, SYS_pwrite64, ENOSPC, "cannot write 'top': No space left"},
      {true, SYS_pwrite64, ENOSPC, "cannot write 'top/file': No space left"},
      {false, SYS_fsync, EIO, "cannot sync 'top': Input/output error"},
      {true, SYS_renameat2, EINVAL, "cannot replace 'top' in one step"},
  };
  for (const auto& [is_folder, call, error, complaint] : cases) {
    Replacement copy{is_folder, call, 100};
    copy.gate.release(error);
    EXPECT_TRUE(refused(copy.client->finish(), complaint));
    EXPECT_TRUE(copy.is_as_before());
    copy.server->stop();
  }
}

TEST_F(CpFailure, SyncsEverythingThenRenamesThenSyncsTheName) {
  Replacement copy{true, SYS_renameat2, 100};
  copy.gate.release();
  ASSERT_TRUE(ran_cleanly(copy.client->finish()));
  std::vector<long> calls = copy.gate.calls();
  std::erase(calls, SYS_mkdirat);
  EXPECT_THAT(calls, ::testing::ElementsAre(SYS_pwrite64, SYS_fsync, SYS_fsync, SYS_renameat2, SYS_fsync));
  EXPECT_EQ(survey_of(copy.there.path()), survey_of(copy.here.path()));
}

TEST_F(CpFailure, ASourceThatChangesIsNotCopied) {
  // The receiver makes its workshop before the sender reads, and writes after it has.
  using Change = void (*)(const std::string&);
  const std::vector<std::tuple<long, std::size_t, Change>> cases{
      {SYS_pwrite64, 33 * MiB, [](const std::string& file) { std::fstream{file} << "changed"; }},
      {SYS_mkdirat, 100, [](const std::string& file) { std::filesystem::resize_file(file, 50); }},
      {SYS_mkdirat, 100, [](const std::string& file) { std::ofstream{file + "2"} << "added"; }},
  };
  for (const auto& [call, size, change] : cases) {
    Replacement copy{true, call, size};
    change(copy.file);
    copy.gate.release();
    EXPECT_TRUE(refused(copy.client->finish(), "changed while it was being copied"));
    copy.server->stop();
    EXPECT_TRUE(copy.is_as_before());
  }
}

TEST_F(CpFailure, AFolderThatAppearsMeanwhileIsKept) {
  ScratchFolder here;
  ScratchFolder there;
  here.write("top/file", "new");
  CallGate gate{{SYS_fsync}};
  SampleServer server{{"cp", "--serve", there.path(), "--once"}, {}, &gate};
  gate.hold(SYS_fsync);
  Program client{weft_path(), Words{"cp", here.path() + "/top", server.address}};
  gate.await_held();
  there.write("top/theirs", "theirs");
  gate.release();
  EXPECT_TRUE(refused(client.finish(), "'top' exists"));
  EXPECT_TRUE(refused(server->finish(), "'top' exists"));
  EXPECT_THAT(survey_of(there.path()), ::testing::ElementsAre(::testing::Key("/top"), ::testing::Key("/top/theirs")));
}

TEST_F(CpFailure, AFetchSeesNothingOfAnUploadIntoItsFolder) {
  Replacement upload{true, SYS_fsync, 100};
  const ScratchFolder fetched;
  ASSERT_TRUE(ran_cleanly(run_weft({"cp", upload.server->address + ":.", fetched.path() + "/all"})));
  EXPECT_EQ(survey_of(fetched.path() + "/all"), upload.before);
  upload.gate.release();
  EXPECT_TRUE(ran_cleanly(upload.client->finish()));
}

TEST_F(CpFailure, AWorkshopThatAppearsInTheSourceIsNoChange) {
  Replacement copy{true, SYS_mkdirat, 100};
  copy.here.write("top/.weft-cp-0/copy", "half");
  copy.gate.release();
  EXPECT_TRUE(ran_cleanly(copy.client->finish()));
  EXPECT_THAT(survey_of(copy.there.path()),
              ::testing::ElementsAre(::testing::Key("/top"), ::testing::Key("/top/file")));
}

TEST_F(CpFailure, AServerThatCanStartNoThreadGoesOn) {
  ScratchFolder here;
  const ScratchFolder there;
  CallGate gate{{SYS_clone3}};
  SampleServer server{{"cp", "--serve", there.path()}, {"WEFT_TRANSPORTS=tcp"}, &gate};
  gate.hold(SYS_clone3);
  Program first{weft_path(), Words{"cp", here.write("first", "1"), server.address}};
  gate.release(EAGAIN);
  EXPECT_TRUE(ran_cleanly(first.finish()));
  EXPECT_TRUE(ran_cleanly(run_weft({"cp", here.write("second", "2"), server.address})));
  EXPECT_THAT(server.stop().err, ::testing::HasSubstr("cannot start a thread"));
  EXPECT_EQ(survey_of(there.path()), survey_of(here.path()));
}

TEST_F(CpFailure, AStoppedClientIsDroppedAndASlowOneIsNot) {
  ScratchFolder here;
  ScratchFolder there;
  there.write("top/file", std::string(33 * MiB, 'n'));
  SampleServer server{{"cp", "--serve", there.path(), "--patience", "1"}};
  std::array<CallGate, 2> gates{CallGate{{SYS_pwrite64}}, CallGate{{SYS_pwrite64}}};
  std::array<std::optional<Program>, 2> clients;
  for (const std::size_t index : {0U, 1U}) {
    const Words words{"cp", server.address + ":top", here.path() + '/' + std::to_string(index)};
    gates[index].hold(SYS_pwrite64);
    gates[index].guard([&] { clients[index].emplace(weft_path(), words); });
    gates[index].await_held();
  }
  const std::string threads = "/proc/" + std::to_string(server->pid()) + "/task";
  const auto count = [&] { return std::distance(std::filesystem::directory_iterator{threads}, {}); };
  const auto with_both = count();
  ::kill(clients[1]->pid(), SIGSTOP);
  EXPECT_TRUE(comes_true([&] { return count() < with_both; }));
  gates[0].release();
  EXPECT_TRUE(ran_cleanly(clients[0]->finish()));
  EXPECT_THAT(server.stop().err, ::testing::HasSubstr("has stopped answering"));
}

TEST_F(CpFailure, TheTargetsFolderIsNotListed) {
  ScratchFolder here;
  ScratchFolder there;
  CallGate gate{{SYS_getdents64}};
  SampleServer server{{"cp", "--serve", there.path()}, {}, &gate};
  const auto listings_for = [&](const std::string& name) {
    const std::size_t before = gate.calls().size();
    EXPECT_TRUE(ran_cleanly(run_weft({"cp", here.write(name, "1"), server.address})));
    return gate.calls().size() - before;
  };
  const std::size_t when_empty = listings_for("first");
  for (int file = 0; file < 1000; ++file) there.write(std::string(200, 'x') + std::to_string(file), "");
  EXPECT_LE(listings_for("second"), when_empty);
  server.stop();
}

}  // namespace
}  // namespace weft::test
