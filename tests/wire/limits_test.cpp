// The stated limits, just within them and just past them. bad_frames_test.cpp has the receivers' refusals.
#include "wire/target.hpp"

namespace weft::test {
namespace {

using namespace detail;
using StatedLimits = WireTarget;

TEST_F(StatedLimits, AHeaderMayHave4096Bytes) {
  std::size_t seen = 0;
  worker.on_active_message(1, [&](const ActiveMessage& message) { seen = message.header.size(); });
  EXPECT_TRUE(fails(bystander.send_active(1, filler(4097)), Errc::limit_exceeded, "the limit is 4096"));
  EXPECT_TRUE(succeeds(bystander.send_active(1, filler(4096))));
  EXPECT_TRUE(succeeds(bystander.flush()));
  EXPECT_EQ(seen, 4096U);
}

TEST_F(StatedLimits, AListPastTheLimitIsRefusedUnread) {
  constexpr std::size_t limit = std::size_t{1} << 27U;
  const RemoteRegion target = context.import_key(pool.key());
  // Only the first element is ever looked at, so the rest takes no memory.
  const Mapping room = Mapping::anonymous((limit + 1) * sizeof(Element));
  auto* elements = new (room.data()) Element{heap.slice(0, 8), target.slice(0, 9)};
  EXPECT_TRUE(fails(bystander.put(std::span<const Element>{elements, limit + 1}), Errc::limit_exceeded,
                    "134217729 elements, and the limit is 134217728"));
  EXPECT_TRUE(fails(bystander.read(std::span<const Element>{elements, limit + 1}), Errc::limit_exceeded));
  std::destroy_at(elements);

  const PageTable mine{heap.slice(0, large), 4 * KiB};
  const RemotePageTable theirs{target.slice(0, large), 4 * KiB};
  const std::span indices{reinterpret_cast<const std::uint32_t*>(room.data()), limit + 1};
  EXPECT_TRUE(fails(bystander.put(mine[indices], theirs[indices]), Errc::limit_exceeded, "134217729 pages"));
}

TEST_F(StatedLimits, AReceiverHoldsAllThatItsCreditsAllow) {
  on_each_lane([&](MockPeer& mock) {
    for (unsigned count = 0; count < 16; ++count) mock.send(wire(Eager{.tag = count}, filler(KiB)));
    mock.send(wire(Flush{}));
    mock.await<Answer>();
    EXPECT_EQ(mock.endpoint.metrics().unexpected_bytes, 16 * KiB);
    for (unsigned count = 0; count < 16; ++count) EXPECT_EQ(must(mock.endpoint.receive(Tag{count}, scratch)).size, KiB);
  });
}

TEST_F(StatedLimits, ASenderWithoutCreditWaitsUntilItsDeadline) {
  for (unsigned count = 0; count < 16; ++count) must(bystander.send(Tag{1}, "within"));
  Future<void> past = bystander.send(Tag{1}, "past");
  past.timeout(10ms);
  EXPECT_TRUE(fails(past, Errc::timed_out, "Nothing was sent"));
}

}  // namespace
}  // namespace weft::test
