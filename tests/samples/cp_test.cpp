// `weft cp`, used as cp and scp are.
#include <fcntl.h>
#include <sys/xattr.h>

#include <iomanip>

#include "cp/copy.hpp"
#include "cp/crc32c.hpp"
#include "samples/fixtures.hpp"
#include "support/sanitizers.hpp"

namespace weft::test {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

class Cp : public ::testing::Test {
 protected:
  void TearDown() override { server.stop(); }

  [[nodiscard]] std::string mine(const std::string& name) const { return here.path() + '/' + name; }
  [[nodiscard]] std::string served(const std::string& name) const { return there.path() + '/' + name; }
  [[nodiscard]] std::string remote(const std::string& name) const { return server.address + ':' + name; }

  ScratchFolder here;
  ScratchFolder there;
  SampleServer server{{"cp", "--serve", there.path()}};
};

TEST_F(Cp, ATreeComesBackTheSameOverEachLane) {
  here.write("in/top/weights", patterned_text(8 * MiB + 12345, 1));
  for (const std::string& name :
       Words{"with space", "line\nbreak", "-n", "a:b", "\xff\x01", ".weft-cp-7", "...", std::string(255, 'x')}) {
    here.write("in/top/odd/" + name, name);
  }
  here.write("in/top/odd/empty", "");
  fs::create_directories(mine("in/top/empty/too"));
  fs::create_symlink("../weights", mine("in/top/odd/link"));
  fs::create_symlink("nothing", mine("in/top/dangling"));
  fs::create_symlink("../odd/../odd/empty", mine("in/top/odd/roundabout"));
  fs::create_symlink("empty/too", mine("in/top/shortcut"));
  fs::create_symlink("shortcut/../../weights", mine("in/top/back"));
  fs::create_symlink("loop", mine("in/top/loop"));
  fs::permissions(mine("in/top/odd"), fs::perms{01777});
  fs::permissions(mine("in/top/weights"), fs::perms{0451});
  fs::permissions(mine("in/top/empty/too"), fs::perms{0500});
  const auto original = survey_of(mine("in"), true);

  for (const std::string lane : {"shm", "tcp"}) {
    const Variables only{"WEFT_TRANSPORTS=" + lane};
    fs::create_directory(served(lane));
    fs::create_directory(mine(lane));
    const Finished sent = run_weft({"cp", "-r", mine("in/top"), remote(lane)}, only);
    ASSERT_TRUE(ran_cleanly(sent));
    EXPECT_THAT(sent.out, HasSubstr("created '" + lane + "/top': 10 files, 8.4 MB in "));
    EXPECT_EQ(sent.out.find_first_of("\r\x1b"), std::string::npos);
    EXPECT_EQ(survey_of(served(lane), true), original);
    ASSERT_TRUE(ran_cleanly(run_weft({"cp", remote(lane + "/top"), mine(lane)}, only)));
    EXPECT_EQ(survey_of(mine(lane), true), original);
  }
  fs::create_directory(mine("local"));
  ASSERT_TRUE(ran_cleanly(run_weft({"cp", mine("in/top/"), mine("local")})));
  EXPECT_EQ(survey_of(mine("local"), true), original);
}

TEST_F(Cp, CopiesManySmallFiles) {
  for (std::size_t file = 0; file < 300; ++file) {
    here.write("many/" + std::to_string(file % 7) + '/' + std::to_string(file), patterned_text(file, file));
  }
  ASSERT_TRUE(ran_cleanly(run_weft({"cp", mine("many"), server.address})));
  EXPECT_EQ(survey_of(there.path(), true), survey_of(here.path(), true));
}

TEST_F(Cp, CopiesAFileAbove4GiBAndKeepsItsHoles) {
  if (sanitized) GTEST_SKIP() << "too slow under a sanitizer";
  const std::string source = here.write("huge", "start");
  std::fstream{source}.seekp(4 * GiB + 5) << "end";
  ASSERT_TRUE(ran_cleanly(run_weft({"cp", "-q", source, server.address})));

  struct stat facts{};
  ASSERT_EQ(stat(served("huge").c_str(), &facts), 0);
  EXPECT_EQ(facts.st_size, 4 * GiB + 8);
  EXPECT_LT(facts.st_blocks * 512, 64 * MiB);
  std::ifstream copy{served("huge")};
  std::string bytes(8, '?');
  copy.read(bytes.data(), 8);
  EXPECT_EQ(bytes, std::string("start\0\0\0", 8));
  copy.seekg(4 * GiB).read(bytes.data(), 8);
  EXPECT_EQ(bytes, std::string("\0\0\0\0\0end", 8));
}

TEST_F(Cp, KeepsSmallHolesToo) {
  here.write("top/before", "puts the next file off the blocks of the stream");
  const std::string source = here.write("top/sparse", "");
  for (std::size_t at = 4090; at < 9 * MiB; at += 256 * KiB) std::fstream{source}.seekp(at) << "across blocks";
  fs::resize_file(source, 10 * MiB + 1);
  ASSERT_TRUE(ran_cleanly(run_weft({"cp", mine("top"), server.address})));
  EXPECT_EQ(survey_of(there.path()), survey_of(here.path()));
  struct stat original{};
  struct stat copy{};
  ASSERT_TRUE(stat(source.c_str(), &original) == 0 && stat(served("top/sparse").c_str(), &copy) == 0);
  EXPECT_LE(copy.st_blocks, 2 * original.st_blocks);
}

TEST_F(Cp, WidensNoPermissions) {
  for (const std::string name : {"file", "top/inner"}) {
    fs::permissions(here.write(name, "new"), fs::perms{0755});
    fs::permissions(there.write(name, "old"), fs::perms{0600});
  }
  fs::permissions(mine("top"), fs::perms{0777});
  fs::permissions(served("top"), fs::perms{01770});
  ASSERT_TRUE(ran_cleanly(run_weft({"cp", "--replace", mine("file"), mine("top"), server.address})));
  EXPECT_EQ(fs::status(served("file")).permissions(), fs::perms{0700});
  EXPECT_EQ(fs::status(served("top/inner")).permissions(), fs::perms{0700});
  EXPECT_EQ(fs::status(served("top")).permissions(), fs::perms{01770});
}

TEST_F(Cp, GivesNoGroupTheRightsThatOthersHad) {
  // As after `setfacl -m u:1:rw` on a private file: the owner, that user, the group, the mask, and all others.
  const std::array<std::uint32_t, 11> list{2, 0x60001, ~0U, 0x60002, 1, 0x4, ~0U, 0x60010, ~0U, 0x20, ~0U};
  if (setxattr(here.write("listed", "1").c_str(), "system.posix_acl_access", list.data(), sizeof list, 0) != 0 ||
      chown(there.write("theirs", "old").c_str(), geteuid(), getegid() + 1) != 0) {
    GTEST_SKIP() << "this needs access lists, and the right to change a file's group";
  }
  ASSERT_EQ(fs::status(mine("listed")).permissions(), fs::perms{0660});
  for (const std::string& file : {here.write("theirs", "new"), served("theirs")})
    fs::permissions(file, fs::perms{0640});
  ASSERT_TRUE(ran_cleanly(run_weft({"cp", mine("listed"), mine("theirs"), server.address})));
  EXPECT_EQ(fs::status(served("listed")).permissions(), fs::perms{0600});
  EXPECT_EQ(fs::status(served("theirs")).permissions(), fs::perms{0600});
}

TEST_F(Cp, ReplacesNoFolderThatHoldsASource) {
  there.write("proj/proj/file", "inner");
  there.write("proj/sibling", "precious");
  here.write("proj/file", "other");
  const auto before = survey_of(there.path());
  for (Words words : {Words{served("proj/proj"), there.path()}, Words{served("proj/proj"), server.address},
                      Words{remote("proj/proj"), there.path()}}) {
    words.insert(words.begin(), {"cp", "--replace"});
    EXPECT_TRUE(refused(run_weft(words), "proj/proj' in it is a source"));
  }
  EXPECT_EQ(survey_of(there.path()), before);
  EXPECT_TRUE(refused(run_weft({"cp", "-q", "--replace", mine("proj"), served("proj/sibling"), there.path()}),
                      "sibling' in it is a source"));
  EXPECT_EQ(content_of(served("proj/sibling")), "precious");
}

TEST_F(Cp, DeletesNothingInAMountedVolume) {
  // Mounts are seen only by the script, and go with it.
  const auto in_own_mounts = [&](const std::string& script) {
    const Words words{"unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, weft_path(), here.path()};
    return Program{"/usr/bin/env", words}.finish();
  };
  here.write("volume/precious", "kept");
  here.write("new/file", "new");
  here.write("old/deep/file", "old");
  if (in_own_mounts(R"(cd "$1" && mount --bind volume old/deep)").status != 0)
    GTEST_SKIP() << "this system lets users make no mount namespace";
  const auto before = survey_of(here.path());
  for (const std::string mount : {"--bind volume old/deep", "-t tmpfs none old/deep", "--bind volume old",
                                  "--bind volume/precious old/deep/file"}) {
    EXPECT_TRUE(refused(in_own_mounts(R"(cd "$1" && mount )" + mount + R"( && "$0" cp -T --replace new old)"),
                        mount.substr(mount.rfind(' ') + 1) + "' is a mounted volume"));
    EXPECT_EQ(survey_of(here.path()), before);
  }

  here.write(".weft-cp-0/~lock", "");
  here.write(".weft-cp-0/copy/file", "abandoned");
  EXPECT_TRUE(ran_cleanly(in_own_mounts(R"(cd "$1" && mount --bind volume .weft-cp-0/copy && "$0" cp new/file .)")));
  EXPECT_EQ(content_of(mine("volume/precious")), "kept") << "a sweep spares it too";
}

TEST_F(Cp, PrintsTheChecksumOfTheFile) {
  EXPECT_THAT(run_weft({"cp", here.write("file", "123456789"), server.address}).out, HasSubstr("CRC-32C e3069283\n"));
  for (const std::size_t size : {std::size_t{0}, apps::cp::chunk_size, apps::cp::chunk_size + 13}) {
    const std::string content = patterned_text(size, size);
    std::ostringstream sum;
    sum << "CRC-32C " << std::hex << std::setfill('0') << std::setw(8)
        << apps::cp::portable_crc32c(std::as_bytes(std::span{content}));
    EXPECT_THAT(run_weft({"cp", here.write("file", content), server.address}).out, HasSubstr(sum.str()));
    EXPECT_TRUE(content_of(served("file")) == content);
  }
}

TEST_F(Cp, SpreadsTheDataOverAllPaths) {
  const Context context{Settings{{"transports", "tcp"}, {"paths", "3"}}};
  const Worker worker{context};
  const apps::cp::Link link{context, worker, worker.connect(server.address).get()};
  there.write("file", patterned_text(12 * MiB, 1));
  link.send(apps::cp::Request{true, "file", {}}.to_letter());
  apps::cp::receive_copy(link, apps::cp::place_of(here.path()), {}, true);
  const Metrics metrics = link.peer.metrics();  // On tcp it is the receiver that starts the chunks.
  EXPECT_GE(metrics.paths.size(), 2);
  for (const PathMetrics& path : metrics.paths) EXPECT_GT(path.bytes, 0) << path.name;
}

TEST_F(Cp, NamesTheTargetAsCpDoes) {
  const std::string file = here.write("file", "1");
  const std::string other = here.write("folder/other", "2");
  const std::string port = split(server.address, ':').back();
  fs::create_directory(served("in"));
  fs::create_symlink(file, mine("alias"));
  const std::vector<std::pair<Words, std::string>> cases{
      {{file, remote("renamed")}, "renamed"},
      {{file, server.address + "/in"}, "in/file"},
      {{"-P", port, file, other, "127.0.0.1:"}, "other"},
      {{mine("alias"), remote("in/")}, "in/alias"},
      {{mine("folder"), remote("new/")}, "new/other"},
      {{mine("folder"), remote("new")}, "new/folder/other"},
  };
  for (auto [words, made] : cases) {
    words.insert(words.begin(), "cp");
    EXPECT_TRUE(ran_cleanly(run_weft(words)));
    EXPECT_TRUE(fs::is_regular_file(fs::symlink_status(served(made)))) << made;
  }

  EXPECT_TRUE(refused(run_weft({"cp", mine("missing"), file, remote("new")}), "missing': No such file"));
  EXPECT_EQ(content_of(served("new/file")), "1") << "the sources after one that fails are still copied";
}

TEST_F(Cp, ReplacesAFileAndSaysSoButAFolderOnlyIfTold) {
  there.write("file", "old");
  there.write("folder/precious", "old");
  const std::string file = here.write("file", "new");
  here.write("folder/fresh", "new");
  const auto before = survey_of(there.path());
  EXPECT_TRUE(refused(run_weft({"cp", "-n", file, server.address}), "'file' exists"));
  EXPECT_TRUE(refused(run_weft({"cp", "-rf", mine("folder"), server.address}), "--replace"));
  EXPECT_TRUE(refused(run_weft({"cp", "--replace", "-T", file, remote("folder")}), "is a folder"));
  EXPECT_EQ(survey_of(there.path()), before);

  EXPECT_THAT(run_weft({"cp", file, server.address}).out, HasSubstr("replaced 'file'"));
  EXPECT_THAT(run_weft({"cp", "--replace", "-T", mine("folder"), remote("folder")}).out,
              HasSubstr("replaced 'folder'"));
  EXPECT_EQ(survey_of(there.path()), survey_of(here.path()));
}

TEST_F(Cp, KeepsTheFirstOfTwoSourcesWithOneName) {
  here.write("rank0/shard", "0");
  there.write("rank1/shard", "1");
  const std::string first = mine("rank0/shard");
  EXPECT_TRUE(refused(run_weft({"cp", "-q", first, served("rank1/shard"), server.address}), "just copied"));
  EXPECT_TRUE(refused(run_weft({"cp", "-q", first, remote("rank1/shard"), here.path()}), "just copied"));
  EXPECT_EQ(content_of(served("shard")), "0");
  EXPECT_EQ(content_of(mine("shard")), "0");
}

TEST_F(Cp, ReplacesALocalLinkAndNotWhatItPointsTo) {
  here.write("old/weights", "old");
  there.write("new/weights", "new");
  for (const auto& [source, link] : {std::pair{served("new"), "latest"}, std::pair{remote("new"), "latest/"}}) {
    fs::remove_all(mine("latest"));
    fs::create_directory_symlink("old", mine("latest"));
    ASSERT_TRUE(ran_cleanly(run_weft({"cp", "-T", "--replace", source, mine(link)})));
    EXPECT_EQ(content_of(mine("latest/weights")), "new");
    EXPECT_EQ(content_of(mine("old/weights")), "old");
  }
  fs::create_directory_symlink("old", mine("door"));
  ASSERT_TRUE(ran_cleanly(run_weft({"cp", remote("new"), mine("door")})));
  EXPECT_EQ(content_of(mine("old/new/weights")), "new") << "without -T, a link to a folder is copied into";
}

TEST_F(Cp, AVisitorDoesNotUseUpTheOneCopy) {
  SampleServer once{{"cp", "--serve", there.path(), "--once"}};
  EXPECT_TRUE(ran_cleanly(run_weft({"info", once.address})));
  EXPECT_TRUE(ran_cleanly(run_weft({"cp", here.write("file", "1"), once.address})));
  EXPECT_TRUE(ran_cleanly(once->finish()));
}

TEST_F(Cp, SaysSoWhileNobodyTakesItsRequest) {
  const PerfServer other;
  Program client{weft_path(), Words{"cp", here.write("file", "1"), "127.0.0.1:" + other.port}};
  EXPECT_THAT(client.await_line(1), HasSubstr("is not a `weft cp` server"));
}

TEST_F(Cp, RefusesWithOneClearLineAndChangesNothing) {
  const std::string file = here.write("outside/file", "secret");
  fs::create_directory_symlink(mine("outside"), served("door"));
  fs::create_symlink(file, served("window"));
  fs::create_directory(mine("linked"));
  fs::create_symlink("../outside/file", mine("linked/out"));
  fs::create_directory(mine("piped"));
  ASSERT_EQ(mkfifo(mine("piped/pipe").c_str(), 0600), 0);
  const std::string intruder = here.write("intruder", "x");
  const auto before = std::pair{survey_of(here.path()), survey_of(there.path())};

  const std::vector<std::pair<Words, std::string>> cases{
      {{intruder, remote("../intruder")}, "stays inside"},
      {{intruder, remote(mine("absolute"))}, "stays inside"},
      {{intruder, remote("door/intruder")}, "no symbolic link is followed"},
      {{intruder, remote("door/")}, "cannot copy into 'door'"},
      {{intruder, remote("window")}, "'window' exists"},
      {{intruder, remote("no/where")}, "cannot open 'no': No such file"},
      {{"--replace", "-T", mine("outside"), remote(".")}, "name the copy"},
      {{remote("door/file"), mine("loot")}, "no symbolic link is followed"},
      {{remote("window"), mine("loot")}, "leads out of the copy"},
      {{remote(".."), mine("loot")}, "stays inside"},
      {{mine("linked"), server.address}, "leads out of the copy"},
      {{mine("piped"), server.address}, "pipe': it is no file"},
      {{remote("a"), remote("b")}, "must be on this machine"},
      {{intruder, here.path()}, "onto itself"},
      {{mine("outside"), mine("outside/copy")}, "into itself"},
      {{intruder, served("window")}, "window' exists"},
      {{"/proc/version", server.address}, "more than its size says"},
      {{intruder}, "name a source and a target"},
      {{"--serve", mine("missing")}, "cannot serve"},
  };
  for (auto [words, complaint] : cases) {
    words.insert(words.begin(), "cp");
    EXPECT_TRUE(refused(run_weft(words), complaint));
  }
  EXPECT_EQ(std::pair(survey_of(here.path()), survey_of(there.path())), before);

  EXPECT_TRUE(ran_cleanly(run_weft({"cp", "--replace", intruder, remote("window")})));
  EXPECT_EQ(content_of(file), "secret") << "the link is replaced, and not what it points to";
  EXPECT_TRUE(ran_cleanly(run_weft({"cp", "-L", mine("linked"), server.address})));
  EXPECT_FALSE(fs::is_symlink(served("linked/out")));
  EXPECT_EQ(content_of(served("linked/out")), "secret");
}

TEST_F(Cp, DrawsABarOnATerminal) {
  const apps::File terminal{posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK)};
  std::array<char, 4096> text{};
  if (!terminal || unlockpt(*terminal) != 0 || ptsname_r(*terminal, text.data(), text.size()) != 0) {
    GTEST_SKIP() << "this system has no pseudo-terminals";
  }
  const Words words{"-c",           R"(exec "$0" cp "$1" "$2" >"$3")",
                    weft_path(),    here.write("file", patterned_text(5 * MiB, 1)),
                    server.address, text.data()};
  ASSERT_TRUE(ran_cleanly(Program{"/bin/sh", words}.finish()));
  std::string screen;
  comes_true([&] {
    screen.append(text.data(),
                  static_cast<std::size_t>(std::max<ssize_t>(read(*terminal, text.data(), text.size()), 0)));
    return screen.ends_with('\n');
  });
  EXPECT_THAT(screen, HasSubstr("#---"));
  EXPECT_THAT(screen, HasSubstr("]  15% of 5.2 MB"));
  EXPECT_THAT(screen, HasSubstr("###] 100%"));
  EXPECT_THAT(screen, HasSubstr("\r\x1b[Kcreated 'file'"));
}

}  // namespace
}  // namespace weft::test
