// A put's signal travels beside its data: it takes one trip, and is raised once, after all the data, or not at all.
#include "rdma/support/verbs_pair.hpp"

#include <random>
#include <set>

namespace weft::test {
namespace {

/// `a` has cards 0 and 1, and `b` has 2 and 3. Writes reach memory only when something pushes them out.
class SimulatedEarlySignal : public SimulatedPair {
 protected:
  static constexpr std::size_t size = MiB, one_chunk = 32 * KiB;

  void SetUp() override {
    SimulatedPair::SetUp();
    if (IsSkipped()) return;
    simulated_verbs::change([](simulated_verbs::Fabric& fabric) {
      fabric.card_count = 4;
      fabric.liberties = {.delays_writes = true, .reads_pass_relaxed_writes = true, .linger = 1h};
    });
    const auto on = [](const char* cards) {
      return Settings{{"transports", "verbs,tcp"}, {"net_devices", cards}, {"paths", "2"}, {"packing", "never"}};
    };
    connect_rails(on("sim0,sim1"), on("sim2,sim3"), 2);
    local = a->filled(Memory::heap, size, 1);
    target = b->memory(Memory::heap, size);
    grant = target.grant();
    remote = a->import(grant);
    ASSERT_TRUE(eventually([&] {
      must(a->peer.put(local, remote));
      return paths_used(a->peer.metrics()) == 4;
    }));
    settle();
    clear(target.bytes());
  }

  static void change_routes(const std::function<void(simulated_verbs::Route&, unsigned from, unsigned to)>& edit) {
    simulated_verbs::change([&](simulated_verbs::Fabric& fabric) {
      for (unsigned from = 0; from < 4; ++from) {
        for (unsigned to = 0; to < 4; ++to) edit(fabric.routes[from][to], from, to);
      }
    });
  }
  static void hold_from_a(bool is_held) {
    change_routes([&](auto& route, unsigned from, unsigned /*to*/) { route.is_held = is_held && from < 2; });
  }
  /// Has `a` give its cards all of a put and its signal, none of which leaves yet. A path that has seemed slow takes
  /// less at a time, so a large put, which must have a note, may need more than one try.
  Future<void> post_held(const Signal& signal, std::size_t bytes = size) {
    Future<void> put;
    EXPECT_TRUE(eventually([&] {
      hold_from_a(true);
      take_card_log();
      put = a->peer.put(local.slice(0, bytes), remote.slice(0, bytes), signal);
      for (int turn = 0; turn < 4; ++turn) a->worker.progress();
      if (take_card_log().bytes_written == bytes || bytes != size) return true;
      hold_from_a(false);
      must(put);
      must(b->worker.next_note());
      settle();
      clear(target.bytes());
      return false;
    }));
    return put;
  }
  template <class T>
  [[nodiscard]] bool reaches_b_alone(const Future<T>& future) const {
    return drive_until(b->worker, [&] { return future.ready(); });
  }
  static void take_down(unsigned card) {
    simulated_verbs::change([&](simulated_verbs::Fabric& fabric) { fabric.cards[card].is_up = false; });
  }
  void expect_no_further_note() {
    must(a->peer.notify(99));
    EXPECT_EQ(must(b->worker.next_note()).id(), 99U);
  }

  Region local;
  Region target;
  Grant grant;
  RemoteRegion remote;
};

TEST_P(SimulatedEarlySignal, APutThatHasSucceededIsInMemoryUnderRelaxedOrdering) {
  Future<void> put = a->peer.put(local, remote);
  ASSERT_TRUE(drive_until(a->worker, [&] { return put.ready(); }));
  EXPECT_TRUE(succeeds(put));
  EXPECT_TRUE(holds(target.bytes(), 1));
}

TEST_P(SimulatedEarlySignal, ANoteOverSeveralPathsAndRailsNeedsNoAnswerFromTheTarget) {
  // How a put is spread depends on how fast each path has seemed.
  EXPECT_TRUE(eventually([&] {
    clear(target.bytes());
    const auto before = simulated_verbs::usage().bytes_sent;
    Future<void> put = post_held(Signal::note(7));
    Future<Note> note = b->worker.next_note();
    hold_from_a(false);
    EXPECT_TRUE(reaches_b_alone(note));
    EXPECT_TRUE(holds(target.bytes(), 1));
    EXPECT_EQ(must(note).id(), 7U);
    EXPECT_TRUE(succeeds(put));
    expect_no_further_note();
    const auto after = simulated_verbs::usage().bytes_sent;
    return HasFailure() || std::min(after[0] - before[0], after[1] - before[1]) > 64 * KiB;
  }));
}

TEST_P(SimulatedEarlySignal, TheTargetMayRevokeItsGrantAsSoonAsItHasTheNote) {
  Future<void> put = post_held(Signal::note(7));
  Future<Note> note = b->worker.next_note();
  hold_from_a(false);
  ASSERT_TRUE(reaches_b_alone(note));
  must(grant.revoke());
  EXPECT_TRUE(succeeds(put));
  EXPECT_EQ(a->peer.metrics().paths_lost, 0U);
}

TEST_P(SimulatedEarlySignal, ACounterTakesOneTripToo) {
  const Region counter = b->memory(Memory::heap, 8);
  Future<std::uint64_t> counted = b->worker.wait_counter(counter, 1);
  Future<void> put = post_held(Signal::add(a->import(counter)), one_chunk);
  hold_from_a(false);
  ASSERT_TRUE(reaches_b_alone(counted));
  EXPECT_TRUE(holds(target.bytes().first(one_chunk), 1));
  EXPECT_TRUE(succeeds(put));
  EXPECT_EQ(load_word(counter.bytes()), 1U);
}

TEST_P(SimulatedEarlySignal, APutWithANoteSucceedsWhileTheTargetsWorkerStandsStill) {
  Future<void> put = a->peer.put(local, remote, Signal::note(7));
  ASSERT_TRUE(drive_until(a->worker, [&] { return put.ready(); }));
  EXPECT_TRUE(succeeds(put));
  Future<void> flushed = a->peer.flush();
  a->worker.progress();
  EXPECT_FALSE(flushed.ready()) << "a flush confirms the note";
  Future<Note> note = b->worker.next_note();
  ASSERT_TRUE(reaches_b_alone(note));
  EXPECT_EQ(must(note).id(), 7U);
  EXPECT_TRUE(succeeds(flushed));
}

TEST_P(SimulatedEarlySignal, MorePutsThanTheTargetHasReceivesForAllLandAndAreAllNoted) {
  constexpr std::size_t puts = 200, piece = 256 * KiB;
  const auto marks = [] { return simulated_verbs::usage().requests[IBV_WR_RDMA_WRITE_WITH_IMM]; };
  take_card_log();
  std::vector<Future<void>> futures;
  futures.reserve(puts);
  for (std::size_t id = 0; id < puts; ++id)
    futures.push_back(a->peer.put(local.slice(0, piece), remote.slice(0, piece), Signal::note(id)));
  std::uint64_t written = 0;
  ASSERT_TRUE(drive_until(a->worker, [&] { return (written += take_card_log().bytes_written) == puts * piece; }));
  EXPECT_LT(marks(), puts);
  std::set<std::uint64_t> ids;
  for (std::size_t id = 0; id < puts; ++id) ids.insert(must(b->worker.next_note()).id());
  EXPECT_EQ(ids.size(), puts);
  EXPECT_TRUE(all_succeed(futures));
  EXPECT_EQ(simulated_verbs::usage().receivers_not_ready, 0U);

  settle();
  Future<void> put = post_held(Signal::note(7));
  Future<Note> note = b->worker.next_note();
  hold_from_a(false);
  EXPECT_TRUE(reaches_b_alone(note)) << "the receives have not come back";
  EXPECT_TRUE(succeeds(put));
}

TEST_P(SimulatedEarlySignal, APathThatDiesBeforeItsDataHasLandedDelaysTheNote) {
  Future<void> put = post_held(Signal::note(7));
  Future<Note> note = b->worker.next_note();
  take_down(1);
  hold_from_a(false);
  EXPECT_EQ(must(note).id(), 7U);
  EXPECT_TRUE(holds(target.bytes(), 1));
  EXPECT_TRUE(succeeds(put));
  expect_no_further_note();
}

TEST_P(SimulatedEarlySignal, APathThatDiesAfterTheNoteDoesNotWriteAgain) {
  const std::span<std::byte> piece = target.bytes().first(one_chunk);
  Future<void> put = post_held(Signal::note(7), piece.size());
  Future<Note> note = b->worker.next_note();
  // The data lands, and its acknowledgement is lost.
  change_routes([](auto& route, unsigned /*from*/, unsigned to) { route = {.is_open = to >= 2}; });
  ASSERT_TRUE(reaches_b_alone(note));
  ASSERT_TRUE(holds(piece, 1));
  fill(piece, 2);
  for (const unsigned card : {0, 1, 2, 3}) take_down(card);
  EXPECT_TRUE(succeeds(put));
  EXPECT_GT(a->peer.metrics().paths_lost, 0U);
  expect_no_further_note();
  EXPECT_TRUE(holds(piece, 2));
}

// Chunks move between rails, and to tcp and back.
TEST_P(SimulatedEarlySignal, WhilePortsComeAndGoNothingIsWrittenAfterItsNote) {
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed)
  for (std::uint64_t round = 1; round <= 18; ++round) {
    const std::size_t bytes = round % 2 == 0 ? one_chunk : size / 2;
    const std::span<std::byte> piece = target.bytes().first(bytes);
    fill(local.bytes().first(bytes), round);
    Future<void> put = a->peer.put(local.slice(0, bytes), remote.slice(0, bytes), Signal::note(round));
    Future<void> reused = b->worker.next_note().then([&](const Note& note) {
      EXPECT_EQ(note.id(), round);
      EXPECT_TRUE(holds(piece, round));
      clear(piece);
    });
    // In every third round, acknowledgements are lost until the ports go down.
    if (round % 3 == 0) change_routes([](auto& route, unsigned /*from*/, unsigned to) { route.is_open = to >= 2; });
    advance(static_cast<int>(random() % 6));
    simulated_verbs::change([&](simulated_verbs::Fabric& fabric) {
      fabric.routes = {};
      for (unsigned card = 0; card < 4; ++card) fabric.cards.at(card).is_up = round % 3 != 0 && random() % 4 != 0;
    });
    ASSERT_TRUE(succeeds(put)) << round;
    must(reused);
    must(a->peer.flush());
    ASSERT_TRUE(untouched(piece)) << round;
    simulated_verbs::change([](simulated_verbs::Fabric& fabric) {
      for (simulated_verbs::Card& card : fabric.cards) card.is_up = true;
    });
    if (random() % 4 != 0) {
      ASSERT_TRUE(eventually([&] { return queue_pairs_up(a->peer.metrics()).size() == 2; })) << a->peer.explain();
    }
  }
  expect_no_further_note();
}

TEST_P(SimulatedEarlySignal, AKeyThatIsRevokedUnderThePutLeavesNoNote) {
  Future<void> put = post_held(Signal::note(7));
  must(grant.revoke());
  hold_from_a(false);
  EXPECT_TRUE(fails(put, Errc::revoked));
  expect_no_further_note();
  EXPECT_TRUE(untouched(target.bytes()));
}

WEFT_ON_VERBS(SimulatedEarlySignal);

}  // namespace
}  // namespace weft::test
