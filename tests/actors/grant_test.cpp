// Grants: keys for one request, which the owner of the memory can take back.
#include "support/freeze.hpp"
#include "support/traffic.hpp"

namespace weft::test {
namespace {

class Grants : public Pair {
 protected:
  Future<void> put_visibly(ConstBuffer source, const RemoteSlice& remote) const {
    return a->peer.put(source, remote, {}, Completion::visible_at_target);
  }
};

TEST_P(Grants, OpenOnlyTheirOwnBytes) {
  for (const Memory kind : all_memory) {
    const Region pool = b->memory(kind, 3 * small_size);
    const Grant grant = pool.grant(small_size, small_size, Access::read_write);
    const RemoteRegion remote = a->import(grant);
    EXPECT_EQ(remote.size(), small_size);

    const Bytes source = pattern(small_size, 1);
    EXPECT_TRUE(fails(put_visibly(source, remote.slice(1, small_size)), Errc::out_of_bounds));
    must(put_visibly(source, remote));
    EXPECT_TRUE(untouched(pool.bytes().first(small_size)));
    EXPECT_TRUE(holds(pool.bytes().subspan(small_size, small_size), 1));
    EXPECT_TRUE(untouched(pool.bytes().last(small_size)));
  }
}

TEST_P(Grants, CanNarrowRightsButNotWidenThem) {
  for (const Memory kind : all_memory) {
    const Region pool = b->filled(kind, small_size, 1);
    const Grant grant = pool.grant(0, small_size, Access::read);
    Bytes copy(small_size);
    EXPECT_TRUE(fails(put_visibly(copy, a->import(grant)), Errc::access_denied));
    must(a->peer.read(copy, a->import(grant)));
    EXPECT_TRUE(holds(copy, 1));

    const Region readable = b->memory(kind, small_size, Access::read);
    EXPECT_TRUE(fails(attempt([&] { return readable.grant(0, 8, Access::read_write); }), Errc::access_denied));
    EXPECT_TRUE(fails(attempt([&] { return readable.grant(1, small_size, Access::read); }), Errc::out_of_bounds));
  }
}

TEST_P(Grants, FailEveryUseAfterTheirRevocation) {
  for (const Memory kind : all_memory) {
    for (const std::size_t size : small_and_large) {
      const Region pool = b->memory(kind, size);
      Grant grant = pool.grant();
      const RemoteRegion remote = a->import(grant);
      Bytes bytes = pattern(size, 1);
      must(put_visibly(bytes, remote));
      must(grant.revoke());

      fill(bytes, 2);
      EXPECT_TRUE(fails(a->peer.put(bytes, remote), Errc::revoked));
      EXPECT_TRUE(fails(a->peer.fetch_add(remote.slice(0, 8), 1), Errc::revoked));
      EXPECT_TRUE(fails(a->peer.put(ConstBuffer{}, a->import(pool).slice(0, 0), Signal::add(remote.slice(0, 8)),
                                    Completion::visible_at_target),
                        Errc::revoked));
      EXPECT_TRUE(holds(pool.bytes(), 1)) << kind;
      EXPECT_TRUE(fails(a->peer.read(bytes, remote), Errc::revoked));
      EXPECT_TRUE(succeeds(grant.revoke()));
    }
  }
}

TEST_P(Grants, LetThePagesOfAnAbortedRequestGoToTheNextOne) {
  const Region aborted = a->filled(Memory::allocated, long_size, 1);
  const Region next = a->filled(Memory::allocated, long_size, 2);
  for (const Memory kind : all_memory) {
    const Region pool = b->memory(kind, long_size);
    for (const int steps : race_steps) {
      Grant first = pool.grant();
      auto put = put_visibly(aborted, a->import(first));
      advance(steps);
      must(first.revoke());
      const bool landed = holds(pool.bytes(), 1);
      clear(pool.bytes());

      const Result<void> result = wait(put);
      EXPECT_TRUE(result ? ::testing::AssertionResult{landed} : fails(result, Errc::revoked));
      settle();
      EXPECT_TRUE(untouched(pool.bytes())) << kind << " after " << steps << " steps";

      const Grant second = pool.grant();
      must(put_visibly(next, a->import(second)));
      EXPECT_TRUE(holds(pool.bytes(), 2));
    }
  }
}

TEST_P(Grants, NeverShowAReaderWhatWasWrittenAfterTheirRevocation) {
  const Region copy = a->memory(Memory::allocated, long_size);
  for (const Memory kind : all_memory) {
    const Region pool = b->memory(kind, long_size);
    for (const int steps : race_steps) {
      fill(pool.bytes(), steps);
      Grant grant = pool.grant();
      auto read = a->peer.read(copy, a->import(grant));
      advance(steps);
      must(grant.revoke());
      clear(pool.bytes());

      const Result<void> result = wait(read);
      EXPECT_TRUE(result ? holds(copy.bytes(), steps) : fails(result, Errc::revoked)) << kind;
    }
  }
}

TEST_P(Grants, AreRevokedWithoutAnyWorker) {
  for (const Memory kind : all_memory) {
    const Region pool = b->memory(kind, small_size);
    Grant grant = pool.grant();
    const Bytes source = pattern(small_size, 1);
    must(put_visibly(source, a->import(grant)));
    const Freeze importer{a->worker};
    const Freeze owner{b->worker};
    EXPECT_TRUE(succeeds(grant.revoke()));
  }
}

TEST_P(Grants, EndWhenTheyAreDroppedOrTheirRegionIs) {
  const Bytes source = pattern(small_size, 1);
  for (const Memory kind : all_memory) {
    Region pool = b->memory(kind, small_size);
    const RemoteRegion dropped = a->import(pool.grant());
    EXPECT_TRUE(fails(put_visibly(source, dropped), Errc::revoked));
    EXPECT_TRUE(untouched(pool.bytes()));

    Grant orphan = pool.grant();
    const RemoteRegion remote = a->import(orphan);
    must(put_visibly(source, remote));
    pool.release();
    EXPECT_TRUE(fails(put_visibly(source, remote), {Errc::revoked, Errc::stale_key}));
    EXPECT_TRUE(succeeds(orphan.revoke()));
  }
}

TEST_P(Grants, AreManyAndIndependent) {
  // More than the descriptors that a process usually may have.
  constexpr std::size_t count = 2000;
  for (const Memory kind : all_memory) {
    const Region pool = b->memory(kind, 8 * count);
    std::vector<Grant> grants;
    std::vector<RemoteRegion> remotes(count);
    for (std::size_t i = 0; i < count; ++i) {
      remotes[i] = a->import(grants.emplace_back(pool.grant(8 * i, 8, Access::read_write)));
    }
    for (std::size_t i = 0; i < count; i += 2) must(grants[i].revoke());
    // These may take the revoked ones' places, and must not revive their keys.
    for (std::size_t i = 0; i < count; i += 2) grants[i] = pool.grant();

    std::vector<Future<std::uint64_t>> swaps(count);
    for (std::size_t i = 0; i < count; ++i) swaps[i] = a->peer.swap(remotes[i], i + 1);
    for (std::size_t i = 0; i < count; ++i) {
      ASSERT_TRUE(i % 2 == 0 ? fails(swaps[i], Errc::revoked) : succeeds(swaps[i])) << i;
      ASSERT_EQ(load_word(pool.bytes(), 8 * i), i % 2 == 0 ? 0 : i + 1);
    }
    EXPECT_EQ(must(a->peer.fetch_add(a->import(pool).slice(8, 8), 0)), 2U);
  }
}

WEFT_ON_EVERY_LINK(Grants);

}  // namespace
}  // namespace weft::test
