// Cutting the packets of a failover lane into records, when a peer has made them wrongly.
#include <gtest/gtest.h>

#include "transports/failover/packets.hpp"

namespace weft::detail::failover {
namespace {

/// A packet whose one record claims a size of `claimed`, and has `actual` bytes.
std::vector<std::byte> packet_claiming(std::uint64_t number, std::uint32_t claimed, std::size_t actual) {
  std::vector<std::byte> packet(sizeof number + sizeof(RecordHead) + actual);
  put_bytes(put_bytes(packet.data(), bytes_of(number)), bytes_of(RecordHead{RecordType::frame, claimed}));
  return packet;
}

TEST(BadPackets, AreRefusedBeforeAnyRecordLeavesItsPacket) {
  for (const std::vector<std::byte>& bad :
       {std::vector<std::byte>(7), std::vector<std::byte>(8 + 7), packet_claiming(0, 9, 8), packet_claiming(0, 1, 1),
        packet_claiming(0, UINT32_MAX, 8), packet_claiming(0, max_packet, max_packet)}) {
    PacketReceiver receiver;
    unsigned records = 0;
    const auto count = [&](RecordType /*type*/, Bytes /*body*/) {
      ++records;
      return ProtocolViolation{};
    };
    EXPECT_STREQ(receiver.receive(bad, count), malformed_packet);
    EXPECT_EQ(records, 0U);
  }
}

TEST(BadPackets, CannotPileUpAheadOfOneThatNeverComes) {
  PacketReceiver receiver;
  const auto accept = [](RecordType /*type*/, Bytes /*body*/) { return ProtocolViolation{}; };
  std::uint64_t held = 0;
  while (held < 20'000 && receiver.receive(packet_claiming(held + 1, 8, 8), accept) == nullptr) ++held;
  EXPECT_EQ(held, 16'384U);
}

}  // namespace
}  // namespace weft::detail::failover
