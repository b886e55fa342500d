// Other users and other hosts, with no secret, and the machine's own name as an address.
#include "processes/far_host.hpp"
#include "support/scratch_folder.hpp"

#include <gmock/gmock.h>
#include <sys/prctl.h>
#include <unistd.h>

namespace weft::test {
namespace {

constexpr const char* way_to_let_in = "Run `weft secret FILE`, copy the file to both, and set WEFT_SECRET_FILE";

TEST(AnotherUser, IsRefusedAsClientAndAsListenerUntilBothSidesAreSetUp) {
  if (::geteuid() != 0) GTEST_SKIP() << "only root can start another user's process";
  const Child child{[](const Channel& parent) {
    ASSERT_EQ(::setuid(4321), 0);
    ::prctl(PR_SET_DUMPABLE, 1);  // LeakSanitizer needs it.
    while (parent.next_command()) {
      const Host host{hear_settings(parent)};
      parent.tell(wait(host.worker.connect(parent.hear())).message());
      parent.tell(host.listener.address());
      parent.await("done");
    }
  }};
  const auto expect = [&](const Settings& here, const Settings& there, const std::string& words) {
    const auto says = words.empty() ? ::testing::Matcher<std::string>{""} : ::testing::HasSubstr(words);
    const Host host{here};
    child.tell("start");
    tell_settings(child, there);
    child.tell(host.listener.address());
    EXPECT_THAT(child.hear(), says);
    EXPECT_THAT(std::string{wait(host.worker.connect(child.hear())).message()}, says);
    child.tell("done");
  };
  const ScratchFolder folder;
  std::filesystem::permissions(folder.path(), std::filesystem::perms::all);
  const Settings open{{"allow", "anyone"}};
  expect({}, {}, way_to_let_in);
  expect({{"shm_directory", folder.path()}}, {{"shm_directory", folder.path()}}, way_to_let_in);
  expect(open, {}, way_to_let_in);
  expect({}, open, way_to_let_in);
  expect(open, open, "");
  expect({{"secret", "ours"}}, {{"secret", "ours"}}, "");
}

TEST(AnotherHost, IsRefusedByDefault) {
  on_private_network([](const Network& network) {
    set_secret_of_hosts(nullptr);
    const FarHost far{network, 1};
    Side side{{}, Mode::threaded};
    EXPECT_TRUE(fails(far.connect(side, {}), Errc::connection_refused, way_to_let_in));
    EXPECT_TRUE(fails(far.connect(side, {{"allow", "anyone"}}), Errc::connection_refused, way_to_let_in));

    Side open{{{"allow", "anyone"}}, Mode::threaded};
    EXPECT_TRUE(fails(far.connect(open, {}), Errc::connection_refused, way_to_let_in));
    ASSERT_TRUE(succeeds(far.connect(open, {{"allow", "anyone"}})));
    EXPECT_THAT(open.peer.explain(), ::testing::HasSubstr("not authenticated: WEFT_ALLOW is anyone\nencrypted"));
  });
}

TEST(OwnName, MeansAllAddressesWhereTheHostsFileMapsItToLoopback) {
  if (const std::optional<std::string> reason = why_no_private_network()) GTEST_SKIP() << *reason;
  ScratchFolder folder;
  std::vector<std::string> launcher = new_network_namespace();
  launcher.insert(launcher.end(),
                  {"--uts", "--mount", "sh", "-c", R"(mount --bind "$0" /etc/hosts && exec "$@")",
                   folder.write("hosts", "127.0.0.1 localhost only-here node2\n127.0.1.1 node1.example node1\n")});
  std::vector<std::string> trial = launcher;
  trial.emplace_back("true");
  if (const std::optional<std::string> failure = failure_of(trial)) GTEST_SKIP() << *failure;
  const Child host{[](const Channel& parent) {
                     const Network network{parent};
                     ASSERT_EQ(::sethostname("node2", 5), 0);
                     const FarHost far{network, 1};
                     const Side side{{}, Mode::threaded};
                     for (const std::string name : {"node1", "node1.example", "node2"}) {
                       const Listener listener = side.worker.listen(name + ":0");
                       EXPECT_THAT(listener.address(), ::testing::StartsWith("10.77.0.1:"));
                       EXPECT_TRUE(succeeds(side.worker.connect(listener.address())));
                       EXPECT_TRUE(succeeds(side.worker.connect(name + ':' + std::to_string(listener.port()))));
                     }
                     for (const std::string name : {"localhost", "only-here", "127.0.1.1"})
                       EXPECT_THAT(side.worker.listen(name + ":0").address(), ::testing::StartsWith("127."));
                   },
                   launcher};
  Network::introduce(host);
}

}  // namespace
}  // namespace weft::test
