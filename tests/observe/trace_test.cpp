// WEFT_TRACE: a file of Chrome's trace events, with a span for each operation.
#include <gmock/gmock.h>
#include <unistd.h>

#include <csignal>
#include <map>

#include "support/scratch_folder.hpp"
#include "support/setting_refusal.hpp"
#include "support/traffic.hpp"

namespace weft::test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::SizeIs;
using ::testing::UnorderedElementsAre;

/// The lines of an operation's two events, joined.
struct TracedSpan {
  std::string events;

  /// The first value of that name from `from` on, without quotes.
  [[nodiscard]] std::string field(const std::string& name, std::size_t from = 0) const {
    const std::size_t key = events.find('"' + name + "\":", from);
    if (key == std::string::npos) return "-";
    const std::size_t at = key + name.size() + 3;
    if (events[at] == '"') return events.substr(at + 1, events.find('"', at + 1) - at - 1);
    return events.substr(at, events.find_first_of(",}", at) - at);
  }
  [[nodiscard]] double began_us() const { return std::stod(field("ts")); }
  [[nodiscard]] double ended_us() const { return std::stod(field("ts", events.find('\n'))); }
  [[nodiscard]] std::string summary() const {
    return field("name") + ' ' + field("size") + ' ' + field("protocol") + ' ' + field("outcome");
  }
};

/// In the order of their beginnings. It also checks that the file is JSON, and that each end has one beginning.
std::vector<TracedSpan> read_trace(const std::string& path) {
  const std::string member = R"("[a-z0-9]+":("([^"\\]|\\["\\])*"|(0|[1-9][0-9]*)(\.[0-9]+)?))";
  const std::string outer = "(" + member + R"(|"[a-z0-9]+":\{)" + member + "(," + member + ")*\\})";
  const auto is_object = ::testing::MatchesRegex("\\{" + outer + "(," + outer + ")*\\}");
  std::vector<std::string> lines;
  std::ifstream file{path};
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  EXPECT_TRUE(lines.size() >= 3 && lines.front() == "[" && lines.back() == "]") << path;

  std::vector<TracedSpan> spans;
  std::map<std::string, std::size_t> open;
  for (std::size_t index = 1; index + 1 < lines.size(); ++index) {
    TracedSpan event{lines[index]};
    EXPECT_EQ(event.events.ends_with(','), index + 2 < lines.size()) << event.events;
    if (event.events.ends_with(',')) event.events.pop_back();
    if (index < 40 || index + 3 > lines.size()) {
      EXPECT_THAT(event.events, is_object);
    }
    const std::string id = event.field("name") + event.field("local");
    if (event.field("ph") == "b") {
      EXPECT_TRUE(open.emplace(id, spans.size()).second) << event.events;
      spans.push_back(event);
    } else if (event.field("ph") == "e") {
      spans.at(open.at(id)).events += '\n' + event.events;
      open.erase(id);
    }
  }
  return spans;
}

std::vector<std::string> summaries(const std::vector<TracedSpan>& spans) {
  std::vector<std::string> all(spans.size());
  std::ranges::transform(spans, all.begin(), &TracedSpan::summary);
  return all;
}

class Tracing : public Pair {
 protected:
  void SetUp() override {}
  void trace(Settings settings = {}) { connect(settings.set("trace", path), {}); }
  std::vector<TracedSpan> end_and_read() {
    a.reset();
    return read_trace(path);
  }

  ScratchFolder folder;
  std::string path = folder.path() + "/trace.json";
};

TEST_P(Tracing, EachOperationIsASpanWithItsPeerSizeWayAndOutcome) {
  trace({{"rendezvous_protocol", "fragments"}});
  const std::string peer = a->peer.name();
  const Region local = a->memory(Memory::allocated, 256 * KiB);
  const Region target = b->memory(Memory::allocated, 64);
  const RemoteRegion remote = a->import(target);
  Bytes buffer(64);
  Future<Message> receive = a->worker.receive(Tag{2}, buffer);
  must(a->peer.send(Tag{1}, local.slice(0, 8)));
  must(a->peer.put(local.slice(0, 64), remote, Signal::note(1)));
  must(a->peer.read(local.slice(0, 32), remote.slice(0, 32)));
  must(a->peer.swap(remote.slice(0, 8), 1));
  must(a->peer.flush());
  EXPECT_TRUE(fails(a->peer.send(Tag{3}, local).timeout(1ms), Errc::timed_out));
  EXPECT_TRUE(fails(a->peer.put(local.slice(0, 1), remote), Errc::length_mismatch));
  catch_up(a->worker);
  Sends from_b;
  from_b.add(b->peer, Tag{2}, 5, 1);
  must(receive);

  const std::vector<TracedSpan> spans = end_and_read();
  ASSERT_THAT(summaries(spans), ElementsAre("receive 5 eager ok", "send 8 eager ok", "put 64 put ok", "read 32 read ok",
                                            "atomic 8 atomic ok", "flush 0 none ok", "send 262144 none timed out",
                                            "put 0 none length mismatch"));
  for (const TracedSpan& span : spans) {
    EXPECT_EQ(span.field("peer"), peer) << span.events;
    EXPECT_EQ(span.field("lane"), lane()) << span.events;
    // The receive was in flight beside all the others.
    EXPECT_GE(span.began_us(), spans[0].began_us());
    EXPECT_GE(span.ended_us(), span.began_us());
    EXPECT_LE(span.ended_us(), spans[0].ended_us());
  }
  EXPECT_THAT(spans[6].field("error"), HasSubstr("the deadline passed"));
}

TEST_P(Tracing, AFloodIsWrittenWholeOrUpToTheLimit) {
  for (const bool is_limited : {false, true}) {
    trace({{"trace_limit", is_limited ? "64k" : "1G"}});
    std::vector<std::string> lines;
    a->context.on_log([&](LogLevel /*level*/, std::string_view text) { lines.emplace_back(text); });
    const std::size_t count = emulated ? 300 : 1500;
    std::vector<Future<void>> sends(count);
    for (Future<void>& send : sends) send = a->peer.send(Tag{1}, {});
    EXPECT_TRUE(all_succeed(sends));
    EXPECT_EQ(used(a->peer.metrics(), "eager").operations, count);

    const std::vector<TracedSpan> spans = end_and_read();
    if (is_limited) {
      EXPECT_LE(std::filesystem::file_size(path), 64 * KiB);
      EXPECT_GT(spans.size(), 50U);
      EXPECT_THAT(lines, Contains(HasSubstr("WEFT_TRACE_LIMIT")).Times(1));
    } else {
      EXPECT_THAT(summaries(spans), Contains("send 0 eager ok").Times(static_cast<int>(count)));
    }
    std::filesystem::remove(path);
  }
}

WEFT_ON_EVERY_LINK(Tracing);

TEST(TraceFiles, NoContextWritesOverAnother) {
  ScratchFolder folder;
  const std::string empty = folder.write("t.json", "");
  // One with no worker leaves nothing.
  for (const std::string& path : {empty, folder.path() + "/idle.json"}) const Context idle{{{"trace", path}}};
  const Side first{{{"trace", empty}}, Mode::inline_progress};
  for (const std::string& path : {empty, empty, folder.path()})
    const Side later{{{"trace", path}}, Mode::inline_progress};
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator{folder.path()}) {
    names.push_back(entry.path().filename());
    EXPECT_THAT(read_trace(entry.path()), SizeIs(0));
  }
  const std::string pid = std::to_string(::getpid());
  EXPECT_THAT(names,
              UnorderedElementsAre("t.json", "t." + pid + ".json", "t." + pid + ".2.json", "weft." + pid + ".json"));
}

TEST(TraceFiles, APathThatCannotBeWrittenIsRefused) {
  const ScratchFolder folder;
  const std::string path = folder.path() + "/missing/t.json";
  EXPECT_THAT(setting_refusal([&] { const Context context{{{"trace", path}}}; }),
              HasSubstr("WEFT_TRACE: cannot write \"" + path));
}

TEST(TraceFilesDeathTest, AKilledProcessLeavesAWholeFileWithWhatWasInFlight) {
  const ScratchFolder folder;
  const std::string path = folder.path() + "/t.json";
  const auto work_and_die = [&] {
    const Context context{{{"trace", path}}};
    const Worker worker{context, Mode::inline_progress};
    const Listener listener = worker.listen();
    const Endpoint peer = must(worker.connect(listener.address()));
    must(peer.send(Tag{1}, pattern(8, 1)));
    const Future<void> unmatched = peer.send_sync(Tag{2}, {});
    static_cast<void>(std::raise(SIGKILL));
  };
  EXPECT_EXIT(work_and_die(), ::testing::KilledBySignal(SIGKILL), "");
  EXPECT_THAT(summaries(read_trace(path)), ElementsAre("send 8 eager ok", "send 0 - -"));
}

}  // namespace
}  // namespace weft::test
