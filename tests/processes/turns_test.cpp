// Heavy work gives way to light work and to other peers. These cases count what overtakes what, and time nothing.
#include "processes/party.hpp"

#include <algorithm>
#include <thread>

namespace weft::test {
namespace {

/// Both ends are inline workers of this thread, so that nothing moves while a case queues its work.
class Turns : public Pair {
 protected:
  static constexpr std::uint16_t slow_id = 1;

  static void work_a_while() {
    for (const auto end = std::chrono::steady_clock::now() + 100us; std::chrono::steady_clock::now() < end;) {
    }
  }
  /// A handler that takes only the header is run from a queue, and one that takes it all from the lane.
  void handle_slowly(bool takes_header) {
    const auto handle = [this](const Endpoint& source) {
      work_a_while();
      handled.push_back(source);
    };
    if (takes_header) {
      b->worker.on_active_header(slow_id, [handle](auto /*header*/, Claim claim) { handle(claim.message().source); });
    } else {
      b->worker.on_active_message(slow_id, [handle](const ActiveMessage& message) { handle(message.source); });
    }
  }
  static void flood(const Side& sender, std::size_t count) {
    for (std::size_t sent = 0; sent < count; ++sent) sender.peer.send_active(slow_id, {});
    for (int turn = 0; turn < 8; ++turn) sender.worker.progress();
  }
  void expect_light_work_to_pass(bool takes_header) {
    constexpr std::size_t count = 1500;
    const Guest& other = add_peer();
    handle_slowly(takes_header);
    flood(*a, count);
    must(other.peer.send(Tag{1}, {}));
    must(b->worker.receive(Tag{1}));
    EXPECT_TRUE(fails(b->worker.receive(Tag{2}).timeout(1ms), Errc::timed_out));
    EXPECT_LT(handled.size(), 200U);
    EXPECT_TRUE(eventually([&] { return handled.size() == count; }));
  }

  std::vector<Endpoint> handled;
};

TEST_P(Turns, AMessageAndADeadlineOvertakeAFloodOfSlowHandlers) { expect_light_work_to_pass(false); }
TEST_P(Turns, AMessageAndADeadlineOvertakeAFloodOfSlowHeaderHandlers) { expect_light_work_to_pass(true); }

TEST_P(Turns, EveryFloodingPeerIsServedLongBeforeAnyIsDone) {
  constexpr std::size_t peers = 6, each = 200;
  std::vector<const Guest*> guests(peers);
  for (const Guest*& guest : guests) guest = &add_peer();
  handle_slowly(false);
  for (const Guest* guest : guests) flood(*guest, each);
  ASSERT_TRUE(eventually([&] { return handled.size() == peers * each; }));
  for (const Guest* guest : guests) EXPECT_GT(std::ranges::count(std::span{handled}.first(each), guest->at_b), 5);
}

TEST_P(Turns, AFloodThatTheLaneHasToHoldBackArrivesWhole) {
  constexpr std::size_t count = 500;
  const Bytes payload = pattern(8 * KiB, 1);
  std::size_t intact = 0;
  b->worker.on_active_message(slow_id, [&](const ActiveMessage& message) {
    work_a_while();
    intact += std::ranges::equal(message.payload, payload) ? 1 : 0;
  });
  std::vector<Future<void>> sends(count);
  for (Future<void>& send : sends) send = a->peer.send_active(slow_id, {}, payload);
  EXPECT_TRUE(all_succeed(sends));
  EXPECT_TRUE(eventually([&] { return intact == count; }));
}

TEST_P(Turns, APeerThatWaitsBehindItsOwnSlowHandlersLosesNoPath) {
  if (lane() == "verbs") GTEST_SKIP() << "a card acknowledges without its worker";
  connect({{"path_timeout", "200ms"}});
  std::size_t count = 0;
  b->worker.on_active_message(slow_id, [&](const ActiveMessage& /*message*/) {
    std::this_thread::sleep_for(1ms);
    ++count;
  });
  flood(*a, 600);
  ASSERT_TRUE(eventually([&] { return count == 600; }));
  EXPECT_EQ(a->peer.metrics().paths_lost, 0U);
}

// A kernel's delayed acknowledgements look like life too, so this is strictest on a route with `quickack 1`.
TEST_P(Turns, AWorkerWhoseSlowHandlersHoldAnAcknowledgementUpLosesNoPath) {
  if (lane() == "verbs") GTEST_SKIP() << "a card acknowledges without its worker";
  connect({{"path_timeout", "200ms"}});
  std::size_t count = 0;
  b->worker.on_active_message(slow_id, [&](const ActiveMessage& message) {
    if (++count == 1) message.source.send(Tag{1}, {});
    std::this_thread::sleep_for(1ms);
  });
  flood(*a, 900);
  ASSERT_TRUE(eventually([&] { return count == 900; }));
  EXPECT_EQ(b->peer.metrics().paths_lost, 0U);
}

WEFT_ON_LINKS(Turns, links(Mode::inline_progress));

class Priorities : public Pair {
 protected:
  static constexpr std::size_t part = MiB, parts = 48;

  void SetUp() override {
    if (lane() == "verbs") GTEST_SKIP() << "nothing overtakes what has been posted to a card";
    Pair::SetUp();
  }
  /// Runs `body` for each kind of memory, and with the data in frames.
  void on_every_route(const std::function<void()>& body) {
    for (const auto& [memory, packing] :
         {std::pair{Memory::allocated, "auto"}, {Memory::heap, "auto"}, {Memory::heap, "always"}}) {
      SCOPED_TRACE(::testing::Message() << memory << ", packing " << packing);
      connect({{"packing", packing}});
      here = a->memory(memory, (parts + 1) * part);
      const Region there = b->filled(memory, (parts + 1) * part, 3);
      remote = a->import(there);
      body();
      must(a->peer.flush());
      here = {};
    }
  }
  /// Moves all but the last part, in one operation for each.
  [[nodiscard]] std::vector<Future<void>> start_many(const Endpoint& peer, bool is_put = false) const {
    std::vector<Future<void>> started;
    for (std::size_t at = 0; at < parts * part; at += part) {
      started.push_back(is_put ? peer.put(here.slice(at, part), remote.slice(at, part))
                               : peer.read(here.slice(at, part), remote.slice(at, part)));
    }
    return started;
  }
  [[nodiscard]] Future<void> read_last(const Endpoint& peer, std::size_t size) const {
    return peer.read(here.slice(parts * part, size), remote.slice(parts * part, size));
  }
  /// Both workers take one turn at a time until `awaited` is ready. Returns how many of the others are ready by then.
  std::size_t ahead_of(Future<void> awaited, const std::vector<Future<void>>& others) const {
    for (const auto end = std::chrono::steady_clock::now() + patience;
         !awaited.ready() && std::chrono::steady_clock::now() < end;)
      advance(1);
    const auto ahead = static_cast<std::size_t>(std::ranges::count_if(others, &Future<void>::ready));
    EXPECT_TRUE(succeeds(awaited));
    return ahead;
  }

  Region here;
  RemoteRegion remote;
};

TEST_P(Priorities, ASmallReadAndAnUrgentOneOvertakeEarlierBulkData) {
  on_every_route([&] {
    for (const bool is_put : {false, true}) {
      std::vector<Future<void>> bulk = start_many(a->peer, is_put);
      EXPECT_LT(ahead_of(read_last(a->peer, 16 * KiB), bulk), parts / 3);
      EXPECT_LT(ahead_of(read_last(a->peer.with_priority(Priority::urgent), part), bulk), parts / 2);
      EXPECT_TRUE(all_succeed(bulk));
      EXPECT_TRUE(holds(here.bytes(), 3));
    }
  });
}

TEST_P(Priorities, OneClassKeepsItsOrder) {
  on_every_route([&] {
    std::vector<Future<void>> bulk = start_many(a->peer);
    EXPECT_GT(ahead_of(read_last(a->peer, part), bulk), parts * 3 / 4);
    EXPECT_TRUE(all_succeed(bulk));
  });
}

TEST_P(Priorities, UrgentDataDoesNotStarveTheBackground) {
  on_every_route([&] {
    std::vector<Future<void>> urgent = start_many(a->peer.with_priority(Priority::urgent));
    EXPECT_LT(ahead_of(read_last(a->peer.with_priority(Priority::background), part), urgent), parts * 3 / 4);
    EXPECT_TRUE(all_succeed(urgent));
    EXPECT_TRUE(holds(here.bytes(), 3));
  });
}

TEST_P(Priorities, AnUrgentMessageOvertakesBulkDataButMatchesInOrder) {
  on_every_route([&] {
    Bytes first(8), second(part);
    const Bytes payload = pattern(part, 5);
    Future<Message> earlier = b->worker.receive(Tag{1}, first), later = b->worker.receive(Tag{1}, second);
    std::vector<Future<void>> bulk = start_many(a->peer, true);
    a->peer.with_priority(Priority::background).send(Tag{1}, std::span{payload}.first(8));
    EXPECT_LT(ahead_of(a->peer.with_priority(Priority::urgent).send(Tag{1}, payload), bulk), parts / 2);
    EXPECT_EQ(must(earlier).size, 8U);
    EXPECT_EQ(must(later).source, b->peer.with_priority(Priority::urgent));
    EXPECT_TRUE(holds(second, 5));
  });
}

TEST_P(Priorities, AnUrgentCounterStillFollowsAllEarlierData) {
  const Region source = a->filled(Memory::heap, 8 * MiB, 9), target = b->memory(Memory::heap, 8 * MiB);
  const Region counter = b->memory(Memory::heap, 8);
  Future<void> bulk = a->peer.put(source, a->import(target));
  Future<void> signal = a->peer.with_priority(Priority::urgent).put({}, RemoteSlice{}, Signal::add(a->import(counter)));
  must(b->worker.wait_counter(counter, 1));
  EXPECT_TRUE(holds(target.bytes(), 9));
  EXPECT_TRUE(succeeds(when_all(std::move(bulk), std::move(signal))));
}

WEFT_ON_LINKS(Priorities, links(Mode::inline_progress));

}  // namespace
}  // namespace weft::test
