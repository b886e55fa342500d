// Taking memory back from another process that is using it.
#include "processes/holdings.hpp"
#include "processes/party.hpp"
#include "processes/tripwire.hpp"

namespace weft::test {
namespace {

using RevokeUnderLoad = Processes;

TEST_P(RevokeUnderLoad, NothingLandsOnceItHasCompleted) {
  Host host{on_lane()};
  const Child child{[](const Channel& parent) {
    Visitor visitor{parent};
    const Region source = visitor.filled(Memory::allocated, large_size, 1);
    while (const std::optional<std::string> key = parent.next_command()) {
      const RemoteRegion target = visitor.context.import_key(*key);
      const auto put = [&] { return wait(visitor.peer.put(source, target, {}, Completion::visible_at_target)); };
      ASSERT_TRUE(succeeds(put()));
      parent.tell("writing");
      const auto deadline = std::chrono::steady_clock::now() + patience;
      Result<void> outcome;
      while (outcome && std::chrono::steady_clock::now() < deadline) outcome = put();
      EXPECT_TRUE(fails(outcome, Errc::revoked));
      parent.tell("refused");
    }
  }};
  host.admit(child);

  for (const Memory kind : all_memory) {
    // The same pages go to one request after another.
    const Region pages = host.memory(kind, large_size);
    for (int request = 0; request < 10; ++request) {
      Grant grant = pages.grant();
      tell_key(child, host, grant.key());
      child.await("writing");
      must(grant.revoke());
      clear(pages.bytes());
      child.await("refused");
      ASSERT_TRUE(untouched(pages.bytes())) << kind << ", request " << request;
    }
  }
}

WEFT_ON_EVERY_LANE(RevokeUnderLoad);

/// A peer has stopped in the middle of an access through a grant. Its parameter is the size of the pieces of its list.
class RevokeWithAStoppedWriter : public ::testing::TestWithParam<std::size_t> {
 protected:
  void SetUp() override {
    if (!has_rseq()) GTEST_SKIP() << "without rseq, a peer never writes through a grant by itself";
    child.emplace([](const Channel& parent) {
      const Visitor visitor{parent, Mode::inline_progress};
      const RemoteRegion target = hear_key(parent, visitor);
      const auto piece = hear_choice<std::size_t>(parent);
      const Region source = visitor.context.register_memory(map_pattern(long_size, 1));
      std::vector<Element> list;
      for (std::size_t at = 0; at + piece <= long_size; at += std::max<std::size_t>(2 * piece, KiB))
        list.emplace_back(source.slice(at, piece), target.slice(at, piece));
      lay_tripwire_in(source.bytes());
      EXPECT_TRUE(fails(visitor.peer.put(list), {Errc::revoked, Errc::closed, Errc::peer_lost}));
    });
    host.admit(*child);
    tell_key(*child, host, grant.key());
    tell_choice(*child, GetParam());
    child->await_stop();
    ASSERT_FALSE(untouched(pages.bytes()));
  }
  void expect_nothing_to_land() {
    clear(pages.bytes());
    child->finish();
    EXPECT_TRUE(untouched(pages.bytes()));
  }

  // With one path the writer's own core does all the copying.
  Host host{{{"transports", "shm"}, {"paths", "1"}}};
  Region pages = host.memory(Memory::allocated, long_size);
  Grant grant = pages.grant();
  std::optional<Child> child;
};

TEST_P(RevokeWithAStoppedWriter, CompletesAndNoByteLandsWhenTheWriterGoesOn) {
  ASSERT_TRUE(succeeds(grant.revoke()));
  expect_nothing_to_land();
}

TEST_P(RevokeWithAStoppedWriter, DoesSoAfterTheConnectionIsCut) {
  static_cast<void>(wait(host.peer.close().timeout(1ms)));
  ASSERT_TRUE(succeeds(grant.revoke()));
  expect_nothing_to_land();
}

INSTANTIATE_TEST_SUITE_P(Pieces, RevokeWithAStoppedWriter, ::testing::Values(8, 40, 3000, long_size));

TEST(RevokeWithAStoppedPeer, ItsAtomicIsNotApplied) {
  if (!has_rseq()) GTEST_SKIP() << "without rseq, a peer never writes through a grant by itself";
  Host host{{{"transports", "shm"}}};
  const Region words = host.memory(Memory::allocated, 4 * KiB);
  Grant grant = words.grant();
  Child child{[](const Channel& parent) {
    const Visitor visitor{parent, Mode::inline_progress};
    const RemoteRegion target = hear_key(parent, visitor);
    must(visitor.peer.put("", target.slice(8, 1)));
    EXPECT_EQ(must(visitor.peer.fetch_add(target.slice(0, 8), 5)), 0U);
    EXPECT_EQ(must(visitor.peer.swap(target.slice(0, 8), 6)), 5U);
    EXPECT_EQ(must(visitor.peer.compare_swap(target.slice(0, 8), 5, 9)), 6U);
    EXPECT_EQ(must(visitor.peer.compare_swap(target.slice(0, 8), 6, 7)), 6U);
    lay_tripwire_over(mapped_regions().at(0));
    EXPECT_TRUE(fails(visitor.peer.fetch_add(target.slice(0, 8), 1), Errc::revoked));
  }};
  host.admit(child);
  tell_key(child, host, grant.key());
  child.await_stop();
  ASSERT_TRUE(succeeds(grant.revoke()));
  child.finish();
  EXPECT_EQ(load_word(words.bytes(), 0), 7U);
}

TEST(RevokeWithAStoppedPeer, ItsReadFailsAndShowsNothingThatWasWrittenAfterwards) {
  Host host{{{"transports", "shm"}, {"paths", "1"}}};
  const Region pages = host.memory(Memory::allocated, long_size);
  Grant grant = pages.grant();
  Child child{[](const Channel& parent) {
    const Visitor visitor{parent, Mode::inline_progress};
    const RemoteRegion source = hear_key(parent, visitor);
    const std::span<std::byte> room = map_pattern(long_size, 1);
    clear(room);
    lay_tripwire_in(room);
    EXPECT_TRUE(fails(visitor.peer.read(room, source), Errc::revoked));
    EXPECT_TRUE(untouched(room));
  }};
  host.admit(child);
  tell_key(child, host, grant.key());
  child.await_stop();
  ASSERT_TRUE(succeeds(grant.revoke()));
  fill(pages.bytes(), 2);
  child.finish();
}

}  // namespace
}  // namespace weft::test
