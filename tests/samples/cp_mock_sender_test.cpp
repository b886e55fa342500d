// Whatever a sender says to `weft cp`, nothing lands outside the target, and no damaged byte lands at all.
#include "cp/copy.hpp"
#include "cp/crc32c.hpp"
#include "samples/fixtures.hpp"
#include "support/wait.hpp"

namespace weft::test {
namespace {

using apps::cp::Entry;
using apps::cp::Kind;
using apps::cp::Letter;
using apps::cp::Link;
using apps::cp::Manifest;

Entry folder_entry(const std::string& path) { return {.path = path, .kind = Kind::folder, .mode = 0755}; }
Entry file_entry(const std::string& path, std::uint64_t size = 0) { return {.path = path, .size = size}; }
Entry link_entry(const std::string& path, const std::string& to) {
  return {.path = path, .kind = Kind::link, .link = to};
}

class MockSender : public ::testing::Test {
 protected:
  MockSender() {
    scratch.write("victim", "untouched");
    std::filesystem::create_directory(target);
    before = survey_of(scratch.path());
  }

  /// The sender's part, without any check of its own. Gives what the receiver had against it.
  static std::string play(const Link& link, const Letter& manifest, const std::string& chunk = {}) {
    return attempt([&] {
             link.converse([&] {
               link.send(manifest);
               std::ignore = link.receive();
               if (!chunk.empty()) must(link.peer.send(apps::cp::chunk_tag, chunk));
               link.send({});
               std::ignore = link.receive();
             });
           })
        .message();
  }

  std::string push(const SampleServer& server, const Letter& manifest, const std::string& chunk = {}) const {
    const Link link{context, worker, must(worker.connect(server.address))};
    link.send(apps::cp::Request{false, "", {.replacing = apps::cp::Replacing::anything}}.to_letter());
    return play(link, manifest, chunk);
  }

  ScratchFolder scratch;
  const std::string target = scratch.path() + "/target";
  std::map<std::string, std::string> before;
  Context context;
  Worker worker{context};
};

TEST_F(MockSender, NoNameEscapesTheTarget) {
  SampleServer server{{"cp", "--serve", target}};
  const std::string victim = scratch.path() + "/victim";
  const std::string zero(1, '\0');
  const Entry top = folder_entry("");
  const std::vector<std::pair<Manifest, std::string>> cases{
      {{"..", {top}}, "not a plain name"},
      {{"", {top}}, "not a plain name"},
      {{"../victim", {file_entry("")}}, "not a plain name"},
      {{victim, {file_entry("")}}, "not a plain name"},
      {{".." + zero + "x", {top}}, "'..\\x00x': it is not a plain name"},
      {{".weft-cp-1", {top}}, "reserved"},
      {{std::string(300, 'x'), {top}}, "too long"},
      {{"a", {}}, "no entries"},
      {{"a", {file_entry("/../../../escaped")}}, "not a plain name"},
      {{"a", {top, file_entry("/../../../escaped")}}, "not a plain name"},
      {{"a", {top, folder_entry("/.."), file_entry("/../x")}}, "not a plain name"},
      {{"a", {top, file_entry("/.." + zero)}}, "not a plain name"},
      {{"a", {top, file_entry("sibling")}}, "not a plain name"},
      {{"a", {top, file_entry(victim)}}, "not a plain name"},
      {{"a", {top, top}}, "not a plain name"},
      {{"a", {link_entry("", "victim")}}, "leads out"},
      {{"a", {top, link_entry("/l", victim)}}, "leads out"},
      {{"a", {top, link_entry("/l", "..")}}, "leads out"},
      {{"a", {top, link_entry("/l", ".." + zero + "x")}}, "leads out"},
      {{"a", {top, link_entry("/here", "."), link_entry("/l", "here/..")}}, "leads out"},
      {{"a", {top, folder_entry("/d"), link_entry("/l", "d/up/.."), link_entry("/d/up", "..")}}, "leads out"},
      {{"a", {top, link_entry("/l", "missing/../x")}}, "leads out"},
      {{"a", {top, link_entry("/l", "l/..")}}, "leads out"},
      {{"a", {top, link_entry("/here", "."), file_entry("/here/x")}}, "not a plain name in a folder"},
      {{"a", {top, link_entry("/l", "."), folder_entry("/l"), link_entry("/l/up", "..")}}, "File exists"},
      {{"a", {top, link_entry("/l", "x"), file_entry("/l")}}, "File exists"},
      {{"a", {top, {.path = "/x", .kind = Kind{7}}}}, "no file, folder or link"},
      {{"a", {{.path = "", .kind = Kind::folder, .size = 1}}}, "no file, folder or link"},
      {{"a", {top, file_entry("/x", ~0ULL), file_entry("/y", 1)}}, "too large"},
  };
  for (const auto& [manifest, complaint] : cases) {
    EXPECT_THAT(push(server, manifest.to_letter()), ::testing::HasSubstr(complaint));
    ASSERT_EQ(survey_of(scratch.path()), before) << complaint;
  }
  EXPECT_THAT(push(server, Letter{}.add("a").add(~0ULL)), ::testing::HasSubstr("cut short"));

  EXPECT_EQ(push(server, Manifest{"a", {{.path = "", .mode = 06755}}}.to_letter()), "");
  EXPECT_EQ(std::filesystem::status(target + "/a").permissions(), std::filesystem::perms{0755}) << "never setuid";
  server.stop();
}

TEST_F(MockSender, AServerCannotMakeItsClientEscapeEither) {
  const Listener listener = worker.listen();
  Program client{weft_path(), Words{"cp", listener.address() + ":file", target}};
  const Link link{context, worker, must(listener.accept())};
  std::ignore = link.receive();
  play(link, Manifest{"../victim", {file_entry("")}}.to_letter());
  EXPECT_TRUE(refused(client.finish(), "refusing '../victim'"));
  EXPECT_EQ(survey_of(scratch.path()), before);
}

TEST_F(MockSender, ASenderKeepsAnyOfferedWindowWithinItsOwnLimits) {
  constexpr std::size_t chunks = 6;
  scratch.write("target/file", std::string(chunks * apps::cp::chunk_size, 'x'));
  SampleServer server{{"cp", "--serve", target}};
  for (const std::uint64_t window : {std::uint64_t{0}, std::uint64_t{5}, UINT64_MAX}) {
    const Link link{context, worker, must(worker.connect(server.address))};
    link.converse([&] {
      link.send(apps::cp::Request{true, "file", {}}.to_letter());
      std::ignore = link.receive();
      link.send({});
      link.send(Letter{}.add(window));
      std::uint32_t sum = 0;
      for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
        const OwnedMessage message = must(worker.receive(Match{apps::cp::chunk_tag}.from(link.peer)));
        sum = apps::cp::crc32c(std::span{message.bytes}.first(apps::cp::chunk_size), sum);
        EXPECT_TRUE(std::ranges::equal(std::span{message.bytes}.last(sizeof sum), std::as_bytes(std::span{&sum, 1})));
      }
      std::ignore = link.receive();
      link.send(Letter{}.add("here").add(false));
    });
  }
  server.stop();
}

TEST_F(MockSender, DamageIsCaughtByTheChecksum) {
  SampleServer server{{"cp", "--serve", target}};
  const Letter manifest = Manifest{"a", {file_entry("", 4)}}.to_letter();
  const std::uint32_t sum = apps::cp::crc32c(std::as_bytes(std::span{"data", 4}));
  const std::string seal{reinterpret_cast<const char*>(&sum), sizeof sum};
  EXPECT_THAT(push(server, manifest, "dada" + seal), ::testing::HasSubstr("checksum"));
  EXPECT_THAT(push(server, manifest, "dat"), ::testing::HasSubstr("checksum"));
  EXPECT_THAT(push(server, manifest, "data" + seal + "more"), ::testing::HasSubstr("says: "));
  for (const std::string& letter : Words{"short", "long enough to have a checksum"}) {
    const Link link{context, worker, must(worker.connect(server.address))};
    must(link.peer.send(apps::cp::letter_tag, letter));
    const std::string complaint = attempt([&] { link.converse([&] { std::ignore = link.receive(); }); }).message();
    EXPECT_THAT(complaint, ::testing::HasSubstr(letter == "short" ? "cut short" : "checksum"));
  }
  EXPECT_EQ(survey_of(scratch.path()), before);

  EXPECT_EQ(push(server, manifest, "data" + seal), "");
  EXPECT_EQ(content_of(target + "/a"), "data");
  server.stop();
}

}  // namespace
}  // namespace weft::test
