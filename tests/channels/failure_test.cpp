// When a peer, a worker or a key goes, kernels get a status. None spins for ever.
#include "channels/rig.hpp"
#include "support/freeze.hpp"

#include <thread>

namespace weft::test {
namespace {

constexpr Part small_part{0, 0, 0, 2000};

void destroy_worker(Side& side) { const Worker doomed = std::move(side.worker); }

class Failures : public Rig {
 protected:
  /// Puts go on until `blow` has struck. They must end with one of the statuses, and so must all later ones.
  void strike_while_putting(const std::function<void()>& blow, Status status, Status or_else) {
    Launch launch{shape(), {put(list, small_part, {tally}).until(status, or_else), mark(), rest(500us)}, 10'000};
    launch.await_mark();
    blow();
    EXPECT_TRUE(launch.finish());
    EXPECT_TRUE(plays(shape(),
                      {put(list, small_part).gives(status, or_else), increment(list, {tally}).gives(status, or_else)}));
  }
};

TEST_P(Failures, PutsEndWhenThePeerClosesTheEndpoint) {
  prepare(small_part.size);
  strike_while_putting([&] { EXPECT_TRUE(succeeds(b->peer.close())); }, Status::closed, Status::closed);
}

TEST_P(Failures, PutsEndWhenThePeersWorkerIsDestroyed) {
  prepare(small_part.size);
  // Bytes that meet a closed socket can reset the connection before the farewell is read.
  strike_while_putting([&] { destroy_worker(*b); }, Status::closed, Status::peer_lost);
}

TEST_P(Failures, PutsEndWhenTheirOwnWorkerIsDestroyed) {
  prepare(small_part.size);
  strike_while_putting([&] { destroy_worker(*a); }, Status::closed, Status::closed);
  EXPECT_TRUE(fails(list.flush(), Errc::closed));
}

TEST_P(Failures, PutsEndWhenTheRegionIsReleased) {
  prepare(small_part.size);
  strike_while_putting([&] { target.release(); }, Status::stale_key, Status::stale_key);
  EXPECT_TRUE(delivers(a->peer, b->worker));
}

WEFT_WAITING_IN_SCENES(Failures, some_scenes());

using Revocation = Failures;

TEST_P(Revocation, EndsThePutsAndNothingLandsAfterIt) {
  prepare(small_part.size);
  Grant grant = target.grant();
  list = list_to(a->import(grant));
  const auto revoke = [&] {
    EXPECT_TRUE(succeeds(grant.revoke()));
    catch_up(b->worker);
    if (!ends_in_gpu(route())) clear(target.bytes());
  };
  strike_while_putting(revoke, Status::revoked, Status::revoked);
  // The host can clear GPU memory only now that the kernel has ended.
  if (ends_in_gpu(route())) overwrite(target.bytes(), Bytes(target.size()));
  EXPECT_TRUE(plays(shape(), {put(list, small_part).gives(Status::revoked)}));
  EXPECT_TRUE(fails(list.flush(), Errc::revoked));
  EXPECT_TRUE(is_as_expected());
}

WEFT_WAITING_IN_SCENES(Revocation, scenes({Route::shm_to_gpu, Route::shm_to_host, Route::tcp_to_host},
                                          {Level::thread, Level::grid}));

using ConcurrentRefusal = Rig;

TEST_P(ConcurrentRefusal, ACounterNeverFollowsDataThatWasRefused) {
  prepare(small_part.size);
  for (int attempt = 0; attempt < 10; ++attempt) {
    Grant grant = target.grant();
    list = list_to(a->import(grant));
    Launch launch{shape(),
                  {mark(), hold(), put(list, small_part).no_delay().with_request().gives(Status::ok, Status::revoked),
                   wait_request(list).gives(Status::revoked), increment(list, {tally}).gives(Status::revoked)}};
    launch.await_mark();
    EXPECT_TRUE(succeeds(grant.revoke()));
    launch.let_go();
    ASSERT_TRUE(launch.finish());
  }
  EXPECT_TRUE(is_as_expected());
  EXPECT_EQ(word_at(words), 0);
}

WEFT_IN_SCENES(ConcurrentRefusal, scenes({Route::mapped}, below_grid));

using FreedTarget = Rig;

TEST_P(FreedTarget, FailsTheRequestAndTheFlush) {
  prepare(small_part.size);
  std::optional<GpuMemory> memory{small_part.size};
  const Region doomed = b->context.register_memory(memory->bytes());
  list = list_to(a->import(doomed));
  memory.reset();
  EXPECT_TRUE(plays(shape(), {put(list, small_part, {tally}).with_request().gives(Status::ok, Status::stale_key),
                              wait_request(list).gives(Status::stale_key)}));
  EXPECT_TRUE(fails(list.flush(), Errc::stale_key));
  EXPECT_EQ(word_at(words), 0);
}

WEFT_WAITING_IN_SCENES(FreedTarget, scenes({Route::shm_to_gpu, Route::tcp_to_gpu}, {Level::block}));

using FreedMemory = Rig;

TEST_P(FreedMemory, EmptiesTheHandlesThatWouldTouchIt) {
  prepare(small_part.size);
  std::optional<GpuMemory> local{small_part.size}, remote{small_part.size};
  const Region mine = a->context.register_memory(local->bytes());
  const Region theirs = b->context.register_memory(remote->bytes());
  const DeviceList from_freed = list_of({{mine, a->import(target)}}), to_freed = list_to(a->import(theirs));
  const DeviceCounters in_freed = must(make_device_counters(a->worker, mine.slice(0, 8)));
  local.reset();
  remote.reset();
  constexpr Status refused = Status::invalid_argument;
  EXPECT_TRUE(plays(shape(), {put(from_freed, small_part).gives(refused), put(to_freed, small_part).gives(refused),
                              read_counter(in_freed, 0, 0).gives(refused), reset_counter(in_freed, 0).gives(refused),
                              put(list, small_part, {tally})}));
  expect(small_part);
  EXPECT_TRUE(has_arrived(1));
}

WEFT_IN_SCENES(FreedMemory, scenes({Route::mapped}, {Level::block}));

class WaitingKernel : public Rig {
 protected:
  void expect_closed_by(const std::function<void()>& blow) {
    prepare(64);
    Launch launch{shape(), {mark(), wait_counter(counters, 0, 1).gives(Status::closed), wait_counter(counters, 0, 0)}};
    launch.await_mark();
    blow();
    EXPECT_TRUE(launch.finish());
  }
};

TEST_P(WaitingKernel, EndsWhenItsSourceCloses) {
  expect_closed_by([&] { EXPECT_TRUE(succeeds(a->peer.close())); });
}

TEST_P(WaitingKernel, EndsWhenItsWorkerIsDestroyed) {
  expect_closed_by([&] { destroy_worker(*b); });
}

TEST_P(WaitingKernel, GoesOnWhileOneOfItsSourcesIsOpen) {
  prepare(64);
  const auto [other, way_to_other] = add_side(route());
  const Region own = gpu_region(*a, 8);
  const DeviceCounters from_both = must(make_device_counters(a->worker, own));
  const DeviceCounters from_other = must(make_device_counters(a->worker, own, std::array{way_to_other}));
  EXPECT_TRUE(succeeds(other.peer.close()));
  EXPECT_TRUE(plays(shape(), {wait_counter(from_other, 0, 1).gives(Status::closed),
                              wait_counter(from_both, 0, 1).within(20ms).gives(Status::timed_out)}));
}

WEFT_IN_SCENES(WaitingKernel, scenes({Route::mapped, Route::tcp_to_gpu}));

class StuckQueue : public Rig {
 protected:
  static constexpr Part more_than_fits{data, 0, 0, 200'000};
};

TEST_P(StuckQueue, LetsGoWhenTheWorkerIsDestroyed) {
  prepare(more_than_fits.size, smallest_queues());
  const Freeze frozen{b->worker};
  Launch launch{shape(),
                {put(list, small_part).with_request().gives(Status::ok, Status::closed), mark().in_block(0),
                 put(list, more_than_fits).on_channel(1).gives(Status::ok, Status::closed),
                 wait_request(list).gives(Status::closed)}};
  launch.await_mark();
  std::this_thread::sleep_for(20ms);
  destroy_worker(*a);
  EXPECT_TRUE(launch.finish());
}

TEST_P(StuckQueue, FailsWhenThePeerTakesNothingForTheChannelTimeout) {
  prepare(small_part.size, {{"channel_timeout", "100ms"}});
  const Freeze frozen{b->worker};
  // The script's own limit is far longer, and running into it would leave the request pending.
  EXPECT_TRUE(
      plays(shape(), {put(list, small_part, {tally}).with_request(), poll_request(list).gives(Status::timed_out)}));
  EXPECT_TRUE(fails(list.flush(), Errc::timed_out));
}

TEST_P(StuckQueue, IsGivenUpWhenNobodyDrivesTheWorker) {
  prepare(more_than_fits.size, smallest_queues().set("channel_timeout", "50ms"), Mode::inline_progress);
  Shape one_block = shape();
  one_block.blocks = 1;  // In a larger grid, the blocks that found room would succeed.
  EXPECT_TRUE(plays(one_block, {put(list, more_than_fits, {tally}).gives(Status::timed_out)}));
  EXPECT_TRUE(fails(list.flush(), Errc::timed_out));
  catch_up(b->worker);
  EXPECT_EQ(word_at(words), 0);
}

WEFT_IN_SCENES(StuckQueue, scenes(served_routes, {Level::thread, Level::warp, Level::grid}));

using AbandonedQueue = StuckQueue;

TEST_P(AbandonedQueue, IsReplacedForAListMadeRightAfterwards) {
  prepare(more_than_fits.size, smallest_queues().set("channel_timeout", "500ms"), Mode::inline_progress);
  // Some of the first put may still land, so it has a target of its own.
  const Region elsewhere = region_for(route(), *b, more_than_fits.size);
  catch_up(b->worker);
  const DeviceList abandoned = list_to(a->import(elsewhere));
  ASSERT_TRUE(plays(shape(), {put(abandoned, more_than_fits).gives(Status::timed_out)}));
  list = list_to(a->import(target));
  EXPECT_TRUE(plays(shape(), {put(list, small_part, {tally})}));
  expect(small_part);
  EXPECT_TRUE(has_arrived(1));
}

WEFT_IN_SCENES(AbandonedQueue, scenes({Route::tcp_to_host}, {Level::thread}));

using GridFailures = Rig;

TEST_P(GridFailures, AGridThatStoppedAtAFailureLeavesLaterGridsUnharmed) {
  prepare(64, {{"channel_timeout", "1s"}});
  const Shape two_blocks{Level::grid, 2, 2};
  // As in a kernel that returns at its first failure: one block is two calls ahead when the peer goes.
  const Call ahead = increment(list, {tally}).in_block(0);
  Launch launch{two_blocks,
                {ahead, ahead, mark().in_block(0), hold(), increment(list, {tally}).in_block(1).gives(Status::closed)}};
  launch.await_mark();
  EXPECT_TRUE(succeeds(a->peer.close()));
  std::this_thread::sleep_for(200ms);
  launch.let_go();
  EXPECT_TRUE(launch.finish());
  EXPECT_EQ(word_at(words), 0);

  const Region own = gpu_region(*a, 8);
  list = list_of({{{}, a->import(own)}});
  EXPECT_TRUE(plays(two_blocks, {increment(list, {0})}, 1100));
  EXPECT_EQ(word_at(own), 1100);
}

WEFT_IN_SCENES(GridFailures, scenes({Route::mapped}, {Level::grid}));

}  // namespace
}  // namespace weft::test
