// Context::on_log: what it is told, and that nothing it does can harm a worker.
#include <gmock/gmock.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "support/forwarded.hpp"
#include "support/traffic.hpp"

namespace weft::test {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::StartsWith;

/// Keeps a context's lines as "level: text".
class LogBook {
 public:
  explicit LogBook(Context context) : context_(std::move(context)) {
    context_.on_log([this](LogLevel level, std::string_view text) {
      constexpr std::array names{"off: ", "error: ", "warning: ", "info: ", "debug: "};
      const std::scoped_lock lock{mutex_};
      lines_.push_back(names.at(static_cast<std::size_t>(level)) + std::string{text});
    });
  }
  LogBook(const LogBook&) = delete;
  LogBook& operator=(const LogBook&) = delete;
  ~LogBook() { context_.on_log({}); }

  std::vector<std::string> lines() {
    const std::scoped_lock lock{mutex_};
    return lines_;
  }
  bool has(const std::string& level, const std::string& words) {
    return ::testing::Value(lines(), Contains(AllOf(StartsWith(level), HasSubstr(words))));
  }

 private:
  Context context_;
  std::mutex mutex_;
  std::vector<std::string> lines_;
};

/// An address that was a listener's a moment ago.
std::string closed_address(const Worker& worker) {
  const Listener listener = worker.listen();
  listener.close();
  return listener.address();
}

using Logging = Pair;

TEST_P(Logging, EachLevelHasItsLinesAndStandardErrorGetsNone) {
  Side side{on_lane({{"log", "debug"}}), mode()};
  LogBook book{side.context};
  ::testing::internal::CaptureStderr();
  side.worker.on_active_message(1, [](const ActiveMessage& /*message*/) { throw std::runtime_error{"two\nlines"}; });
  side.peer = must(side.worker.connect(listener.address()));
  const Endpoint at_b = must(listener.accept());
  must(at_b.send_active(1, {}));
  must(at_b.flush());
  const std::string nobody = closed_address(side.worker);
  EXPECT_TRUE(fails(side.worker.connect(nobody), Errc::connection_refused));
  must(side.peer.close());

  const std::array<std::pair<std::string, std::string>, 6> expected{
      {{"debug", "is endpoint 1"},
       {"info", "listening on " + nobody},
       {"info", "connected to " + side.peer.name() + " over " + lane()},
       {"error", "threw: two lines"},
       {"warning", "connect to " + nobody},
       {"info", "closed"}}};
  for (const auto& line : expected) {
    EXPECT_TRUE(eventually([&] { return book.has(line.first, line.second); }))
        << line.second << " in " << ::testing::PrintToString(book.lines());
  }
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");
}

TEST_P(Logging, ACallbackMayThrowAndMayCallWeft) {
  const std::string nobody = closed_address(b->worker);
  std::atomic<int> depth{0};
  std::atomic<int> calls{0};
  a->context.on_log([&](LogLevel /*level*/, std::string_view /*text*/) {
    EXPECT_EQ(++depth, 1);
    EXPECT_EQ(a->worker.metrics().endpoints_opened, 1U);
    EXPECT_TRUE(succeeds(a->peer.send(Tag{9}, {})));
    // This makes another line, whose callback makes another, and so on.
    EXPECT_TRUE(fails(a->worker.connect(nobody), Errc::connection_refused));
    --depth;
    ++calls;
    throw std::runtime_error{"the logger is broken"};
  });
  EXPECT_TRUE(fails(a->worker.connect(nobody), Errc::connection_refused));
  EXPECT_TRUE(eventually([&] { return calls == 2; }));
  EXPECT_TRUE(delivers(a->peer, b->worker));
  a->context.on_log([](LogLevel /*level*/, std::string_view /*text*/) {});
  EXPECT_EQ(calls, 2);
}

WEFT_ON_EVERY_LINK(Logging);

using LoggingOfLosses = ForwardedPair;

TEST_P(LoggingOfLosses, ALostPeerIsAWarningToTheCallbackAndNothingToStandardError) {
  connect_through_proxy();
  LogBook book{a->context};
  ::testing::internal::CaptureStderr();
  proxy.reset();
  EXPECT_TRUE(fails(a->peer.closed(), Errc::peer_lost));
  EXPECT_TRUE(fails(b->peer.closed(), Errc::peer_lost));
  EXPECT_TRUE(eventually([&] { return book.has("warning", a->peer.name() + ": the peer was lost"); }));
  EXPECT_EQ(a->worker.metrics().endpoints_lost, 1U);
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");
}

WEFT_ON_LINKS(LoggingOfLosses, links("tcp"));

TEST(LogCallback, FollowsTheLevelAndGivesStandardErrorBackWhenRemoved) {
  for (const std::string level : {"off", "info"}) {
    const Side side{{{"log", level}}, Mode::inline_progress};
    {
      LogBook book{side.context};
      closed_address(side.worker);
      EXPECT_EQ(book.lines().size(), level == "info" ? 1U : 0U);
    }
    ::testing::internal::CaptureStderr();
    const std::string address = closed_address(side.worker);
    EXPECT_EQ(::testing::internal::GetCapturedStderr(), level == "info" ? "weft: listening on " + address + '\n' : "");
  }
}

TEST(LogCallback, ReplacingItWaitsForTheOldOne) {
  const Side side{{{"log", "info"}}, Mode::inline_progress};
  std::atomic<bool> has_begun{false};
  std::atomic<bool> has_ended{false};
  side.context.on_log([&](LogLevel /*level*/, std::string_view /*text*/) {
    has_begun = true;
    has_begun.notify_all();
    std::this_thread::sleep_for(30ms);
    has_ended = true;
  });
  std::thread remover{[&] {
    has_begun.wait(false);
    side.context.on_log({});
    EXPECT_TRUE(has_ended);
  }};
  closed_address(side.worker);
  remover.join();
}

}  // namespace
}  // namespace weft::test
