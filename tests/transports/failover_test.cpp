// Two failover lanes over scripted members. Side `a` connects, and side `b` listens.
#include <gmock/gmock.h>

#include <thread>

#include "lane_fixture.hpp"
#include "scripted_lanes.hpp"
#include "transports/failover/failover_lane.hpp"

namespace weft::detail::failover {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class Failover : public LaneFixture {
 protected:
  struct Side {
    std::shared_ptr<CountingPool> pool = std::make_shared<CountingPool>();
    RecordingSink sink;
    ScriptedBackup* backup = nullptr;
    ScriptedPrimary* primary = nullptr;
    std::unique_ptr<StartingLane> lane;

    [[nodiscard]] ScriptedLink& link(std::size_t index = 0) const { return primary->links.at(index); }
    [[nodiscard]] Error setup_failure() const {
      return attempt([&] { lane->await_resume(); }).failure();
    }
    [[nodiscard]] std::vector<std::string> paths_up() const {
      std::vector<std::string> names;
      for (const Path& path : lane->capabilities().paths) {
        if (path.is_up) names.push_back(path.name);
      }
      return names;
    }
  };

  void TearDown() override {
    for (Side* side : {&a, &b}) {
      side->lane.reset();
      EXPECT_EQ(side->pool->in_use, 0U) << "packets have leaked";
    }
  }

  void make_lanes(const Error& fallback_ban = {}) {
    for (Side* side : {&a, &b}) {
      auto backup = std::make_unique<ScriptedBackup>(loop);
      side->backup = backup.get();
      const auto make_primary = [&](ControlChannel& control) {
        auto primary = std::make_unique<ScriptedPrimary>(loop, control, *side->pool);
        side->primary = primary.get();
        return primary;
      };
      side->lane = make_lane(environment, {std::move(backup), make_primary, side->pool, side == &a, fallback_ban});
    }
  }

  void start_lanes() {
    for (Side* side : {&a, &b}) {
      ASSERT_TRUE(side->lane->await_ready());
      ASSERT_FALSE(side->setup_failure());
      side->lane->start(side->sink);
    }
    exchange();
  }

  void connect_on_a_rail(const Error& fallback_ban = {}) {
    make_lanes(fallback_ban);
    use_links(0);
    exchange();
    start_lanes();
  }

  void use_links(std::optional<std::size_t> index) {
    for (Side* side : {&a, &b}) side->primary->use_link(index ? &side->link(*index) : nullptr);
  }

  void run_deferred() {
    while (loop.turn()) continue;
  }

  static void deliver(std::deque<Block>& packets, LaneSink& to) {
    for (const Block& packet : std::exchange(packets, {})) to.on_frame(packet.bytes());
  }

  /// Delivers and acknowledges everything in both directions, until nothing more is sent.
  void exchange() {
    for (bool has_moved = true; std::exchange(has_moved, false);) {
      run_deferred();
      for (const auto& [from, to] : {std::pair{&a, &b}, {&b, &a}}) {
        for (ScriptedLink& link : from->primary->links) {
          if (link.outgoing.empty()) continue;
          has_moved = true;
          link.acknowledged += link.outgoing.size();
          deliver(link.outgoing, *to->primary->sink);
          from->primary->sink->on_room();
        }
        has_moved |= !from->backup->outgoing.empty();
        deliver(from->backup->outgoing, *to->backup->sink);
      }
    }
  }

  Side a;
  Side b;
};

TEST_F(Failover, CarriesThePrimarysSetUpOnTheBackupAndIsReadyWithTheFirstRail) {
  make_lanes();
  a.primary->control.send(ScriptedPrimary::Message::greeting, {}, "hello");
  exchange();
  EXPECT_THAT(b.primary->messages, ElementsAre("hello"));
  EXPECT_FALSE(a.lane->await_ready());

  use_links(0);
  exchange();
  ASSERT_NO_FATAL_FAILURE(start_lanes());
  EXPECT_EQ(send_frame(*a.lane, "frame"), 0U);
  EXPECT_EQ(a.link().outgoing.size(), 1U);
  EXPECT_THAT(a.backup->outgoing, IsEmpty());
  EXPECT_THAT(a.paths_up(), ElementsAre("fast path", "fast path"));
  EXPECT_THAT(a.sink.fallbacks, IsEmpty());
}

TEST_F(Failover, BeginsOnTheBackupIfNoRailAnswersInTime) {
  config.connect_timeout = std::chrono::milliseconds{4};
  make_lanes();
  ASSERT_TRUE(run_until([&] { return !a.backup->outgoing.empty(); }));
  exchange();
  ASSERT_NO_FATAL_FAILURE(start_lanes());
  for (const Side* side : {&a, &b}) {
    EXPECT_THAT(side->sink.fallbacks, ElementsAre("slow stands in for fast: no rail came up"));
    EXPECT_THAT(side->paths_up(), ElementsAre("slow path"));
  }
}

TEST_F(Failover, FailsTheHandshakeIfNoRailComesUpAndTheBackupIsBanned) {
  make_lanes({Errc::fallback_forbidden, "it is banned, and "});
  a.primary->use_link(nullptr);
  ASSERT_TRUE(a.lane->await_ready());
  EXPECT_EQ(a.setup_failure().code(), Errc::fallback_forbidden);
  EXPECT_EQ(a.setup_failure().message(), "it is banned, and no rail came up");
}

TEST_F(Failover, HoldsFramesAndALossThatComeBeforeItIsStarted) {
  make_lanes();
  use_links(0);
  exchange();
  a.lane->start(a.sink);
  send_frame(*a.lane, "early");
  a.lane->close();
  exchange();
  b.lane->start(b.sink);
  exchange();
  EXPECT_THAT(b.sink.frames, ElementsAre("early"));
  EXPECT_EQ(b.sink.loss.code(), Errc::closed);
  EXPECT_TRUE(a.sink.is_closed && b.sink.is_closed);
}

TEST_F(Failover, SlowFramesTakeTurnsHoldThePeerBackAndAllComeBeforeItsEnd) {
  constexpr std::size_t count = 100;
  connect_on_a_rail();
  b.sink.work = [] { std::this_thread::sleep_for(std::chrono::microseconds{200}); };
  std::vector<std::string> sent;
  while (sent.size() < count) send_frame(*a.lane, sent.emplace_back(8 * kib + sent.size(), 'x'));
  a.lane->close();
  run_deferred();
  b.primary->undrained = std::exchange(a.link().outgoing, {});
  b.backup->lose(false);
  loop.turn();
  EXPECT_EQ(b.sink.frames.size(), 1U);
  EXPECT_TRUE(b.primary->is_holding_back);
  EXPECT_FALSE(b.sink.loss);
  run_deferred();
  EXPECT_EQ(b.sink.frames, sent);
  EXPECT_FALSE(b.primary->is_holding_back);
  EXPECT_EQ(b.sink.loss.code(), Errc::closed);
}

TEST_F(Failover, ASenderThatAlwaysHasMoreGetsOneSliceOfEachTurn) {
  connect_on_a_rail();
  a.sink.work = [&] {
    std::this_thread::sleep_for(std::chrono::microseconds{200});
    while (a.sink.rooms < 10 && a.lane->frames()->reserve(max_record) != nullptr)
      a.lane->frames()->commit(Urgency::now);
  };
  a.link().credits = 0;
  a.sink.work();
  a.link().credits = SIZE_MAX;
  a.primary->sink->on_room();
  loop.turn();
  EXPECT_EQ(a.sink.rooms, 1U);
  run_deferred();
  EXPECT_EQ(a.sink.rooms, 10U);
}

TEST_F(Failover, FramesArriveOnceAndInOrderWhenTheirLinkDies) {
  for (const std::optional<std::size_t> next : {std::optional<std::size_t>{1}, {}}) {
    connect_on_a_rail();
    b.sink.frames.clear();
    send_frame(*a.lane, "arrived, unacknowledged");
    deliver(a.link().outgoing, *b.primary->sink);
    send_frame(*a.lane, "lost");
    a.link().outgoing.clear();
    use_links(next);
    send_frame(*a.lane, "later");
    exchange();
    EXPECT_THAT(b.sink.frames, ElementsAre("arrived, unacknowledged", "lost", "later"));
  }
}

TEST_F(Failover, AFrameOnANewRailWaitsForOneThatIsStillInTheBackup) {
  connect_on_a_rail();
  use_links({});
  send_frame(*a.lane, "first");
  use_links(1);
  send_frame(*a.lane, "second");
  deliver(a.link(1).outgoing, *b.primary->sink);
  EXPECT_THAT(b.sink.frames, IsEmpty());
  exchange();
  EXPECT_THAT(b.sink.frames, ElementsAre("first", "second"));
}

TEST_F(Failover, AGapThatNeverFillsLosesThePeer) {
  config.path_timeout = std::chrono::milliseconds{1};
  connect_on_a_rail();
  send_frame(*a.lane, "lost");
  a.link().outgoing.clear();
  send_frame(*a.lane, "stuck");
  deliver(a.link().outgoing, *b.primary->sink);
  ASSERT_TRUE(run_until([&] { return b.sink.is_closed; }));
  EXPECT_THAT(b.sink.loss.message(), HasSubstr("messages were lost"));
  EXPECT_THAT(b.sink.frames, IsEmpty());
}

TEST_F(Failover, IsBusyWithoutCreditsAndReportsRoomAndTheMarkLater) {
  connect_on_a_rail();
  a.link().credits = 0;
  std::uint64_t mark = 0;
  std::size_t count = 0;
  for (; a.lane->frames()->reserve(max_record) != nullptr; ++count) mark = a.lane->frames()->commit(Urgency::now);
  run_deferred();
  EXPECT_LT(a.sink.sent_mark, mark);
  EXPECT_EQ(a.sink.rooms, 0U);

  a.link().credits = count;
  a.primary->sink->on_room();
  exchange();
  EXPECT_EQ(a.sink.sent_mark, mark);
  EXPECT_EQ(a.sink.rooms, 1U);
  EXPECT_EQ(b.sink.frames.size(), count);
}

TEST_F(Failover, AFrameOnTheBackupHasLeftOnlyWhenTheBackupSaysSo) {
  connect_on_a_rail();
  use_links({});
  a.backup->is_full = true;
  const std::uint64_t mark = send_frame(*a.lane, "frame");
  a.backup->is_full = false;
  a.backup->next_mark = 700;
  a.backup->sink->on_room();
  run_deferred();
  a.backup->sink->on_sent(699);
  run_deferred();
  EXPECT_LT(a.sink.sent_mark, mark);
  a.backup->sink->on_sent(700);
  run_deferred();
  EXPECT_EQ(a.sink.sent_mark, mark);
}

TEST_F(Failover, ChunksTakeTheBackupsPathsWhileNoRailIsUp) {
  connect_on_a_rail();
  Chunk chunk;
  chunk.path = 1;
  a.lane->post(chunk);
  use_links({});
  a.primary->complete_chunks(ChunkStatus::path_lost);
  EXPECT_THAT(a.sink.fallbacks, ElementsAre("slow stands in for fast: no rail is left"));
  EXPECT_THAT(a.paths_up(), ElementsAre("slow path"));
  EXPECT_EQ(a.lane->capabilities().routes.at(0).name, "slow route");
  EXPECT_EQ(a.lane->capabilities().frame_route, "slow frames");

  chunk.path = 2;
  a.lane->post(chunk);
  EXPECT_EQ(chunk.path, 0U) << "the backup numbers its own paths";
  use_links(0);
  EXPECT_THAT(a.paths_up(), ElementsAre("fast path", "fast path"));
  EXPECT_TRUE(a.lane->abandon(chunk));
  EXPECT_THAT(a.backup->abandoned, ElementsAre(&chunk));
  a.backup->complete_chunks(ChunkStatus::done);
  ASSERT_EQ(a.sink.completions.size(), 2U);
  EXPECT_EQ(a.sink.completions[0].path, 1U);
  EXPECT_EQ(a.sink.completions[1].path, 2U);
}

TEST_F(Failover, AChunkThatNeedsThePrimaryComesBackFromTheBackupAsUnusable) {
  connect_on_a_rail();
  use_links({});
  Chunk chunk;
  chunk.path = 2;
  chunk.method = host_method + 1;
  a.lane->post(chunk);
  EXPECT_TRUE(a.lane->abandon(chunk));
  EXPECT_THAT(a.sink.completions, IsEmpty()) << "a lane must not call its sink from inside `post`";
  run_deferred();
  ASSERT_EQ(a.sink.completions.size(), 1U);
  EXPECT_EQ(a.sink.completions[0].status, ChunkStatus::unusable);
  EXPECT_THAT(a.backup->chunks, IsEmpty());
}

TEST_F(Failover, ReportsTheBackupsLostPathsOnlyWhileItStandsIn) {
  connect_on_a_rail();
  a.backup->sink->on_path_lost("idle socket");
  a.primary->sink->on_path_lost("queue pair");
  use_links({});
  a.backup->sink->on_path_lost("busy socket");
  EXPECT_THAT(a.sink.lost_paths, ElementsAre("queue pair", "busy socket"));
}

TEST_F(Failover, LosesThePeerWithTheLastRailIfTheBackupIsBanned) {
  connect_on_a_rail({Errc::fallback_forbidden, "it is banned, and "});
  a.primary->use_link(nullptr);
  run_deferred();
  EXPECT_EQ(a.sink.loss.code(), Errc::peer_lost);
  EXPECT_EQ(a.sink.loss.message(), "it is banned, and no rail is left");
  EXPECT_TRUE(a.sink.is_closed);
}

TEST_F(Failover, OutlivesASilentBackupAndIsLostWithTheLastRail) {
  config.path_timeout = std::chrono::milliseconds{1};
  connect_on_a_rail();
  a.backup->sink->on_doubt();
  EXPECT_EQ(a.primary->rail_probes, 1U);
  a.backup->lose(true);
  send_frame(*a.lane, "frame");
  exchange();
  EXPECT_THAT(b.sink.frames, ElementsAre("frame"));
  EXPECT_TRUE(b.backup->is_closing) << "the peer must stop reading its sockets too";
  EXPECT_THAT(a.lane->capabilities().remarks, Contains("the slow connection is lost: silence"));
  ASSERT_TRUE(run_until([&] { return a.link().probes > 1; })) << "nothing else would reveal the peer's death";
  EXPECT_FALSE(a.sink.loss);

  a.primary->use_link(nullptr);
  run_deferred();
  EXPECT_EQ(a.sink.loss.message(), "no rail is left, and no slow: silence");
  EXPECT_TRUE(a.sink.is_closed);
}

TEST_F(Failover, ABackupThatThePeerEndsLosesItAfterTheFramesThatCameOnTheRail) {
  connect_on_a_rail();
  Chunk chunk;
  b.lane->post(chunk);
  send_frame(*a.lane, "last");
  b.primary->undrained.swap(a.link().outgoing);
  b.backup->lose(false);
  run_deferred();
  EXPECT_THAT(b.sink.frames, ElementsAre("last"));
  EXPECT_EQ(b.sink.loss.message(), "reset");
  ASSERT_EQ(b.sink.completions.size(), 1U);
  EXPECT_EQ(b.sink.completions[0].status, ChunkStatus::dropped);
  EXPECT_TRUE(b.sink.is_closed);
}

TEST_F(Failover, ClosesTheBackupOnlyAfterItsLastFramesAreAcknowledged) {
  connect_on_a_rail();
  send_frame(*a.lane, "last");
  a.lane->close();
  loop.force_housekeeping(false);  // The limit on the wait must not end it.
  run_deferred();
  EXPECT_EQ(a.link().probes, 1U);
  EXPECT_FALSE(a.backup->is_closing);
  exchange();
  EXPECT_THAT(b.sink.frames, ElementsAre("last"));
  EXPECT_EQ(b.sink.loss.code(), Errc::closed);
  EXPECT_TRUE(a.sink.is_closed && b.sink.is_closed);
}

TEST_F(Failover, SendsWhatADeadLinkNeverAcknowledgesOverTheBackupBeforeItCloses) {
  connect_on_a_rail();
  send_frame(*a.lane, "last");
  a.lane->close();
  ASSERT_TRUE(run_until([&] { return a.sink.is_closed; }));
  deliver(a.backup->outgoing, *b.backup->sink);
  EXPECT_THAT(b.sink.frames, ElementsAre("last"));
  EXPECT_EQ(b.sink.loss.code(), Errc::closed);
}

TEST_F(Failover, AControlMessageThatThePrimaryRejectsEndsTheConnection) {
  connect_on_a_rail();
  a.primary->control.send(ScriptedPrimary::Message::nonsense, Bytes{});
  send_frame(*a.lane, "after");
  exchange();
  EXPECT_EQ(b.sink.loss.code(), Errc::protocol_error);
  EXPECT_THAT(b.sink.loss.message(), HasSubstr("sent nonsense"));
  EXPECT_THAT(b.sink.frames, IsEmpty());
}

TEST_F(Failover, AFrameBeforeTheSetUpHasEndedFailsTheHandshake) {
  make_lanes();
  send_frame(*a.lane, "too early");
  exchange();
  ASSERT_TRUE(b.lane->await_ready());
  EXPECT_EQ(b.setup_failure().code(), Errc::protocol_error);
}

}  // namespace
}  // namespace weft::detail::failover
