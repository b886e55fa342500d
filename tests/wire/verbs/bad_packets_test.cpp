// Cutting a verbs lane's packets into records, which needs no card.
#include <gtest/gtest.h>

#include "transports/verbs/packets.hpp"
#include "wire/mock_peer.hpp"

namespace weft::test {
namespace {

namespace verbs = detail::verbs;

Wire packet(std::uint64_t number, std::uint32_t claimed, std::size_t actual) {
  return wire(number, verbs::RecordHead{verbs::RecordType::frame, claimed}, filler(actual));
}

TEST(BadPackets, AreRefusedBeforeAnyRecordLeavesItsPacket) {
  for (const Wire& bad : {filler(7), wire(std::uint64_t{0}, filler(7)), packet(0, 9, 8), packet(0, 1, 1),
                          packet(0, UINT32_MAX, 8), packet(0, verbs::max_packet, verbs::max_packet)}) {
    verbs::PacketReceiver receiver;
    unsigned records = 0;
    EXPECT_FALSE(
        receiver.take(bad, [&](verbs::RecordType /*type*/, detail::Bytes /*body*/) { return ++records != 0; }));
    EXPECT_EQ(records, 0U);
  }
}

TEST(BadPackets, CannotPileUpAheadOfOneThatNeverComes) {
  verbs::PacketReceiver receiver;
  const auto take = [&](std::uint64_t number) {
    return receiver.take(packet(number, 8, 8), [](verbs::RecordType /*type*/, detail::Bytes /*body*/) { return true; });
  };
  std::uint64_t held = 0;
  while (held < 20'000 && take(held + 1)) ++held;
  EXPECT_EQ(held, 16'384U);
}

}  // namespace
}  // namespace weft::test
