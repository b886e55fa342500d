// GPU memory that is gone, too short or in the wrong place gets an error, and leaves the CUDA context working.
#include "gpu/support/gpu_pair.hpp"

namespace weft::test {
namespace {

class GpuBadInput : public GpuPair {
 protected:
  static constexpr std::size_t size = 2 * MiB;

  void SetUp() override {
    GpuPair::SetUp();
    if (IsSkipped()) return;
    // Weft allocates at first use, and might be given an address that a test has just freed.
    expect_still_working();
    target = far->make(Kind::gpu, 2 * size);
    remote = import(target);
  }
  void TearDown() override {
    if (!IsSkipped() && !HasFailure()) {
      expect_still_working();
      EXPECT_TRUE(untouched(far->contents(target)));
      EXPECT_TRUE(far->run([](Party& party) { return static_cast<bool>(nothing_waits(party.worker)); }));
    }
    GpuPair::TearDown();
  }

  void expect_refused_everywhere(MutableBuffer buffer, std::initializer_list<Errc> allowed,
                                 std::string_view words = {}) {
    const Endpoint& peer = here->peer;
    EXPECT_TRUE(fails(peer.send(Tag{1}, buffer).timeout(5s), allowed, words));
    EXPECT_TRUE(fails(peer.send_sync(Tag{1}, buffer).timeout(5s), allowed, words));
    EXPECT_TRUE(fails(peer.send_active(1, {}, buffer).timeout(5s), allowed, words));
    EXPECT_TRUE(fails(peer.put(buffer, remote.slice(0, buffer.size())), allowed, words));
    EXPECT_TRUE(fails(peer.read(buffer, remote.slice(0, buffer.size())), allowed, words));
    EXPECT_TRUE(fails(here->worker.receive(Tag{1}, buffer).timeout(5s), allowed, words));
  }

  Block target;
  RemoteRegion remote;
};

TEST_P(GpuBadInput, AFreedPointerIsRefused) {
  for (const Kind kind : {Kind::gpu, Kind::virtual_shared, Kind::pool_private}) {
    // Whether or not Weft has seen it alive.
    for (const bool was_used : {false, true}) {
      SCOPED_TRACE(::testing::Message{} << kind << (was_used ? ", used before" : ", never used"));
      Allocation& memory = (*here)[near->make(kind, size)];
      if (was_used) must(here->peer.read(memory.span().first(64), remote.slice(0, 64)));
      memory.free();
      for (const std::size_t length : {std::size_t{8}, size}) {
        expect_refused_everywhere(memory.span().first(length), {Errc::invalid_argument}, "freed");
      }
      EXPECT_TRUE(fails(attempt([&] { return here->context.register_memory(memory.span()); }), Errc::invalid_argument,
                        "freed"));
    }
  }
}

TEST_P(GpuBadInput, ARegionWhoseMemoryWasFreedIsRefusedEvenIfItsAddressIsInUseAgain) {
  Allocation& memory = (*here)[near->make(Kind::gpu, size, 1)];
  const Region& region = memory.region();
  const PageTable mine{region, 4096};
  const RemotePageTable theirs{remote, 4096};
  const std::array pages{0, 1};
  memory.free();
  for (int round = 0; round < 2; ++round) {
    SCOPED_TRACE(round == 0 ? "freed" : "allocated again");
    expect_refused_everywhere(region.slice(0, 64), {Errc::invalid_argument}, "freed");
    const std::array list{Element{region.slice(0, 64), remote.slice(0, 64)}};
    for (const Verb verb : all_verbs) {
      EXPECT_TRUE(fails(post(here->peer, verb, list), Errc::invalid_argument, "freed"));
      EXPECT_TRUE(fails(post(here->peer, verb, mine[pages], theirs[pages]), Errc::invalid_argument, "freed"));
    }
    EXPECT_TRUE(fails(here->worker.wait_counter(region.slice(0, 8), 1).timeout(5s), Errc::invalid_argument, "freed"));
    near->make(Kind::gpu, size, 2);
  }
}

TEST_P(GpuBadInput, APeersRegionWhoseMemoryWasFreedIsStale) {
  for_each_way(std::array{gpu_to_gpu, Pairing{Kind::heap, Kind::gpu}}, [&](Verb verb, Pairing pairing) {
    const Move move = prepare(verb, pairing, scattered(3, {1000}));
    must(start(move));
    far->run([block = move.remote](Party& party) { party[block].free(); });
    EXPECT_TRUE(fails(start(move), Errc::stale_key));
    EXPECT_TRUE(fails(here->peer.fetch_add(move.key.slice(0, 8), 1), Errc::stale_key));
    const Block successor = far->make(Kind::gpu, move.remote.size);
    EXPECT_TRUE(fails(start(move), Errc::stale_key));
    EXPECT_TRUE(untouched(far->contents(successor)));
  });
}

TEST_P(GpuBadInput, AVirtualRangeThatHasLostAPieceIsRefusedAtBothEnds) {
  for (const std::size_t piece : {1, 2}) {
    SCOPED_TRACE(::testing::Message{} << "without piece " << piece << " of 0 to 2");
    Allocation& memory = (*here)[near->make(Kind::virtual_shared, 3 * size)];
    const Region& region = memory.region();
    memory.unmap_granule(piece);
    expect_refused_everywhere(region.slice(piece * size, 64), {Errc::invalid_argument}, "freed");

    const Pairing pairing{Kind::gpu, Kind::virtual_shared};
    const Move move = prepare(Verb::put, pairing, {{0, 0, 100}, {100, size, 100}, {200, 2 * size, 100}});
    must(start(move));
    far->run([block = move.remote, piece](Party& party) { party[block].unmap_granule(piece); });
    EXPECT_TRUE(fails(start(move), Errc::stale_key));
  }
}

TEST_P(GpuBadInput, AReceiveWhoseBufferWasFreedWhileItWaitedLeavesTheMessage) {
  for (const std::size_t length : small_and_large) {
    SCOPED_TRACE(length);
    const Block source = far->make(Kind::gpu, length, 1);
    const Block doomed = near->make(Kind::gpu, length), spare = near->make(Kind::gpu, length);
    Future<Message> receive = here->worker.receive(Tag{1}, (*here)[doomed].span());
    catch_up(here->worker);
    (*here)[doomed].free();
    const Started send = far->start([=](Party& party) { return party.peer.send(Tag{1}, party[source].span()); });
    EXPECT_TRUE(fails(receive, Errc::invalid_argument, "freed"));
    ASSERT_TRUE(succeeds(here->worker.receive(Tag{1}, (*here)[spare].span())));
    EXPECT_TRUE(holds(near->contents(spare), 1));
    EXPECT_TRUE(succeeds(outcome(send)));
  }
}

TEST_P(GpuBadInput, APayloadFreedAfterItsAnnouncementFailsBothEndsAndMakesWayForTheNext) {
  const Block doomed = far->make(Kind::gpu, large_size, 1), next = far->make(Kind::gpu, large_size, 2);
  const Block landing = near->make(Kind::gpu, large_size);
  const auto send = [&](Block block) {
    return far->start([=](Party& party) { return party.peer.send(Tag{1}, party[block].span()); });
  };
  const Started failing = send(doomed);
  ASSERT_TRUE(succeeds(outcome(far->start([](Party& party) { return party.peer.flush(); }))));
  far->run([=](Party& party) { party[doomed].free(); });
  EXPECT_TRUE(fails(here->worker.receive(Tag{1}, (*here)[landing].span()), Errc::stale_key, "freed")) << report();
  EXPECT_FALSE(succeeds(outcome(failing)));

  const Started following = send(next);
  ASSERT_TRUE(succeeds(here->worker.receive(Tag{1}, (*here)[landing].span()))) << report();
  EXPECT_TRUE(holds(near->contents(landing), 2));
  EXPECT_TRUE(succeeds(outcome(following)));
}

TEST_P(GpuBadInput, PageIndicesInGpuMemoryAreRefused) {
  const PageTable mine{(*here)[near->make(Kind::gpu, size, 1)].region(), 4096};
  const RemotePageTable theirs{remote, 4096};
  const std::array on_host{0, 1};
  const std::span on_gpu{reinterpret_cast<const int*>((*here)[near->make(Kind::gpu, 8)].span().data()), on_host.size()};
  for (const Verb verb : all_verbs) {
    EXPECT_TRUE(fails(post(here->peer, verb, mine[on_gpu], theirs[on_host]), Errc::invalid_argument, "host memory"));
    EXPECT_TRUE(fails(post(here->peer, verb, mine[on_host], theirs[on_gpu]), Errc::invalid_argument, "host memory"));
  }
}

TEST_P(GpuBadInput, ARangePastTheEndOfItsAllocationIsRefused) {
  for (const Kind kind : {Kind::gpu, Kind::virtual_shared, Kind::pool_private}) {
    SCOPED_TRACE(kind);
    std::byte* data = (*here)[near->make(kind, size, 1)].span().data();
    for (const MutableBuffer buffer : {MutableBuffer{data, size + 1}, MutableBuffer{data + size - 4, 8}}) {
      expect_refused_everywhere(buffer, {Errc::out_of_bounds});
      EXPECT_TRUE(fails(attempt([&] { return here->context.register_memory(buffer); }), Errc::out_of_bounds));
    }
  }
}

TEST_P(GpuBadInput, AHeaderANoteOrAKeyInGpuMemoryIsRefused) {
  const std::span<std::byte> bytes = (*here)[near->make(Kind::gpu, 32, 1)].span();
  EXPECT_TRUE(fails(here->peer.send_active(1, bytes), Errc::invalid_argument));
  EXPECT_TRUE(
      fails(attempt([&] { must(post(here->peer, Verb::put, {}, Signal::note(bytes))); }), Errc::invalid_argument));
  EXPECT_TRUE(fails(attempt([&] { return here->context.import_key(bytes); }), Errc::invalid_argument));
}

TEST_P(GpuBadInput, OneBadElementRejectsTheWholeList) {
  const Region& on_gpu = (*here)[near->make(Kind::gpu, 128, 1)].region();
  const Region& on_host = (*here)[near->make(Kind::heap, 128, 1)].region();
  const RemoteRegion remote_host = import(far->make(Kind::heap, 64));
  const auto put_with = [&](const Slice& local, const RemoteSlice& there) {
    return here->peer.put(std::array{Element{on_gpu.slice(0, 64), remote.slice(0, 64)}, Element{local, there}});
  };
  EXPECT_TRUE(fails(put_with(on_host.slice(0, 64), remote.slice(64, 64)), Errc::mixed_memory, "element 1"));
  EXPECT_TRUE(fails(put_with(on_gpu.slice(0, 64), remote_host), Errc::mixed_memory, "element 1"));
  EXPECT_TRUE(fails(put_with(on_gpu.slice(65, 64), remote.slice(64, 64)), Errc::out_of_bounds, "element 1"));
  EXPECT_TRUE(
      fails(put_with(on_gpu.slice(0, 64), remote.slice(remote.size() - 63, 64)), Errc::out_of_bounds, "element 1"));
}

TEST_P(GpuBadInput, ReadOnlyGpuMemoryIsNotWritten) {
  const Block block = near->make(Kind::gpu, 64, 1);
  const Region region = here->context.register_read_only((*here)[block].span());
  EXPECT_TRUE(fails(here->peer.read(region, remote.slice(0, 64)), Errc::access_denied));
  EXPECT_TRUE(holds(near->contents(block), 1));
}

WEFT_ON_ROUTES(GpuBadInput, (std::vector<Route>{{"shm,cuda_ipc", Mode::inline_progress, Place::same_process},
                                                {"shm,cuda_ipc", Mode::threaded, Place::other_process},
                                                {"tcp", Mode::threaded, Place::same_process}}));

}  // namespace
}  // namespace weft::test
