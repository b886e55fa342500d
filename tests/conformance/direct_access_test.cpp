// What `DirectAccess` promises: it does all of an operation or nothing, and never goes beyond a key.
#include "conformance/lane_pair.hpp"

namespace weft::test {
namespace {

class Direct : public LanePair {
 protected:
  static constexpr std::size_t size = 4 * KiB;

  struct TestAtomic final : detail::LaneAtomic {
    TestAtomic(const detail::Handle& handle, std::uint64_t at) : LaneAtomic(handle, at, {.operand = 5}) {}
    void on_outcome(Outcome outcome, std::uint64_t /*before*/) override { outcomes.push_back(outcome); }
    std::vector<Outcome> outcomes;
  };

  void SetUp() override {
    LanePair::SetUp();
    if (a && a->lane && a->lane->direct() == nullptr) GTEST_SKIP() << GetParam() << " has no direct access";
  }
  /// Tries the ways in the order that a put or read does.
  bool try_copy(detail::Direction direction, const detail::Handle& key, const detail::Segment& segment) {
    detail::DirectAccess& direct = *a->lane->direct();
    return direct.cached_mapping().try_copy(direction, key, segment) || direct.copy_now(direction, key, segment);
  }
  /// Whether 5 was added, in either way.
  bool try_add(const detail::Handle& key, std::uint64_t offset) {
    TestAtomic atomic{key, offset};
    std::uint64_t before = 0;
    if (a->lane->direct()->atomic_now(key, offset, atomic.request, before)) return true;
    if (!a->lane->direct()->post_atomic(atomic)) return false;
    EXPECT_TRUE(drive_until([&] { return !atomic.outcomes.empty(); }));
    settle();
    EXPECT_EQ(atomic.outcomes.size(), 1U);
    return atomic.outcomes == std::vector{TestAtomic::Outcome::applied};
  }
  /// A lane may need a first try, and some turns, to reach a key directly.
  void warm_up(const detail::Handle& key) {
    std::byte scratch{};
    for (int round = 0; round < 2; ++round) {
      try_copy(detail::Direction::read, key, {&scratch, 0, 1});
      settle();
    }
  }
};
WEFT_ON_EVERY_TRANSPORT(Direct);

TEST_P(Direct, ACopyOrAnAtomicIsWholeOrChangesNothing) {
  for (const auto kind : {detail::MemoryKind::heap, detail::MemoryKind::shared}) {
    const LaneBuffer& remote = buffer(*b, kind, size);
    warm_up(remote.key());
    // There are more of these than a lane lets through its cached mapping in one go.
    for (std::size_t offset = 8; offset < size; offset += 8) {
      Bytes source = pattern(7, offset);
      Bytes copy(7);
      const std::span<std::byte> there = remote.region.bytes().subspan(offset, 7);
      const bool is_written = try_copy(detail::Direction::write, remote.key(), {source.data(), offset, 7});
      ASSERT_TRUE(is_written ? holds(there, offset) : untouched(there));
      if (try_copy(detail::Direction::read, remote.key(), {copy.data(), offset, 7})) {
        ASSERT_TRUE(std::ranges::equal(copy, there));
      }
    }
    const bool is_added = try_add(remote.key(), 0);
    EXPECT_EQ(load_word(remote.region.bytes()), is_added ? 5U : 0U);
  }
}

TEST_P(Direct, DeclinesWhatTheKeyDoesNotAllow) {
  LaneBuffer& remote = buffer(*b, detail::MemoryKind::shared, size);
  const LaneBuffer& read_only = buffer(*b, detail::MemoryKind::shared, size, Access::read);
  Bytes source = pattern(8, 1);
  const auto expect_declined = [&](const detail::Handle& key, std::uint64_t offset) {
    EXPECT_FALSE(try_copy(detail::Direction::write, key, {source.data(), offset, 8})) << "at " << offset;
    EXPECT_FALSE(try_add(key, offset)) << "at " << offset;
  };
  warm_up(read_only.key());
  expect_declined(read_only.key(), 0);
  EXPECT_TRUE(untouched(read_only.contents()));

  const detail::Handle key = remote.key();
  warm_up(key);
  for (const std::uint64_t offset : {size - 7, size, UINT64_MAX - 7}) expect_declined(key, offset);
  EXPECT_FALSE(try_add(key, 4)) << "a word that is not aligned";
  expect_declined({}, 0);
  EXPECT_TRUE(untouched(remote.contents()));

  warm_up(key);
  remote.region.release();
  expect_declined(key, 0);
}

}  // namespace
}  // namespace weft::test
