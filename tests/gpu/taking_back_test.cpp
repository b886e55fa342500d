// Grants over GPU memory, and an owner that takes its memory back while a peer is using it.
#include "gpu/support/gpu_pair.hpp"

namespace weft::test {
namespace {

class GpuTakingBack : public GpuPair {
 protected:
  RemoteRegion grant(Block block, std::size_t offset, std::size_t size, Access access) {
    return here->context.import_key(far->run([=](Party& party) {
      party.grant = party[block].region().grant(offset, size, access);
      return party.grant.key();
    }));
  }
  void revoke() {
    outcome(far->start([](Party& party) { return party.grant.revoke(); })).value();
  }

  /// Once `take_back` has returned, the owner changes the memory: no put may land in it, and no read may see that.
  void race(const std::function<void(Move&)>& open, const std::function<void(const Move&)>& take_back, Errc refusal) {
    for_each_way(std::array{gpu_to_gpu}, [&](Verb verb, Pairing pairing) {
      Move move = prepare(verb, pairing, scattered(16, {48 * KiB}));
      for (const int steps : gpu_race_steps) {
        SCOPED_TRACE(::testing::Message{} << "after " << steps << " steps");
        if (verb == Verb::read) far->refill(move.remote, move.seed);
        open(move);
        must(start(move));
        std::array transfers{start(move), start(move), start(move)};
        advance(steps);
        take_back(move);
        far->refill(move.remote, verb == Verb::put ? 0 : 1);
        for (Future<void>& transfer : transfers) {
          const Result<void> result = wait(transfer);
          EXPECT_TRUE(result || fails(result, refusal)) << result.message();
        }
        EXPECT_TRUE(fails(start(move), refusal));
        settle();
        // A read that is refused on its way may be padded with zeroes.
        ASSERT_TRUE(verb == Verb::put ? untouched(destination(move)) : partly_equal(destination(move), image(move)));
      }
    });
  }
};

TEST_P(GpuTakingBack, AGrantOpensItsPartWithItsRightsUntilItIsRevoked) {
  const Block source = near->make(Kind::gpu, 1000, 1), pages = far->make(Kind::gpu, 4096);
  const std::span<std::byte> bytes = (*here)[source].span();
  const RemoteRegion part = grant(pages, 1001, 1000, Access::write);
  must(here->peer.put(bytes, part, {}, Completion::visible_at_target));
  EXPECT_EQ(used(here->peer.metrics(), "put", route_for(gpu_to_gpu)).bytes, 1000U) << report();
  near->refill(source, 2);
  EXPECT_TRUE(fails(here->peer.put(bytes, part.slice(1, 1000)), Errc::out_of_bounds));
  EXPECT_TRUE(fails(here->peer.read(bytes, part), Errc::access_denied));
  revoke();
  EXPECT_TRUE(fails(here->peer.put(bytes, part, {}, Completion::visible_at_target), Errc::revoked));

  const RemoteRegion word = grant(pages, 8, 8, Access::read_write);
  revoke();
  EXPECT_TRUE(fails(here->peer.fetch_add(word, 1), Errc::revoked));
  EXPECT_TRUE(equal(far->contents(pages), image_after(Verb::put, {{0, 1001, 1000}}, 1, pages.size)));
}

TEST_P(GpuTakingBack, NothingMovesOnceARevokeHasCompleted) {
  race([&](Move& move) { move.key = grant(move.remote, 0, move.remote.size, Access::read_write); },
       [&](const Move&) { revoke(); }, Errc::revoked);
}

TEST_P(GpuTakingBack, NothingMovesOnceAReleaseHasReturned) {
  race([&](Move& move) { move.key = import(move.remote); },
       [&](const Move& move) { far->run([block = move.remote](Party& party) { party[block].region() = {}; }); },
       Errc::stale_key);
}

TEST_P(GpuTakingBack, MemoryMayBeUnmappedAsSoonAsItsRegionIsReleased) {
  // Unlike cuMemFree, unmapping does not wait for the GPU.
  for_each_way(std::array{Pairing{Kind::gpu, Kind::virtual_shared}}, [&](Verb verb, Pairing pairing) {
    for (const int steps : gpu_race_steps) {
      const Move move = prepare(verb, pairing, scattered(16, {32 * KiB}));
      Future<void> transfer = start(move, Signal::add(move.key.slice(move.remote.size / 8 * 8 - 8, 8)));
      advance(steps);
      far->discard(move.remote);
      const Result<void> result = wait(transfer);
      EXPECT_TRUE(result || fails(result, Errc::stale_key)) << result.message();
    }
  });
  expect_still_working();
}

TEST_P(GpuTakingBack, ALocalRegionMayBeReleasedWhileItsOperationRuns) {
  for_each_way(std::array{gpu_to_gpu}, [&](Verb verb, Pairing pairing) {
    const Move move = prepare(verb, pairing, scattered(16, {32 * KiB}));
    Future<void> transfer = start(move);
    catch_up(here->worker);
    (*here)[move.local].region() = {};
    EXPECT_TRUE(succeeds(transfer));
    EXPECT_TRUE(arrived(move));
  });
}

WEFT_ON_ROUTES(GpuTakingBack, main_routes());

}  // namespace
}  // namespace weft::test
