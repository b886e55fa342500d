// The target's side of packed puts, packed reads and atomics.
#include "protocols/fixture.hpp"

namespace weft::detail {
namespace {

class ServingMemory : public ProtocolTest {
 protected:
  void ask_to_read(std::uint64_t id) {
    EXPECT_EQ(memory_server.on(Packed{.kind = FrameKind::packed_read, .id = id, .key = key}, join(PackedExtent{8, 4})),
              nullptr);
  }

  const Handle key = domain->keys.expose({local.data(), 64, Access::read_write});
};

TEST_F(ServingMemory, WritesAPutAndAnswersItsLastFrame) {
  memory_server.on(Packed{.id = 1, .key = key}, join(PackedExtent{1, 2}, filled(2, 'a')));
  EXPECT_TRUE(lane.sent.empty());
  memory_server.on(Packed{.is_last = 1, .id = 1, .key = key}, join(PackedExtent{4, 1}, filled(1, 'b')));
  EXPECT_EQ(lane.sent.at(0), join(Answer{.id = 1}));
  EXPECT_EQ(std::string_view(reinterpret_cast<const char*>(local.data()), 6), "laalbl");
}

TEST_F(ServingMemory, RefusesAPutOutOfBoundsAndSkipsItsSignal) {
  memory_server.on(Packed{.id = 1, .key = key}, join(PackedExtent{63, 2}, filled(2, 'a')));
  EXPECT_EQ(lane.sent.at(0), join(Answer{.refusal = Refusal::out_of_bounds, .is_final = 0, .id = 1}));
  memory_server.on(Atomic{.is_signal = 1, .id = 2, .key = key, .operand = 1, .expected = 1});
  EXPECT_EQ(lane.sent.size(), 2U);
  EXPECT_EQ(local, filled(local.size(), 'l'));
}

TEST_F(ServingMemory, AnswersReadsInOrderWhenThereIsRoom) {
  lane.has_room = false;
  ask_to_read(1);
  lane.has_room = true;
  ask_to_read(2);
  give_room();
  EXPECT_EQ(lane.take<PackedData>().id, 1U);
  EXPECT_EQ(lane.sent.at(0), join(PackedData{.id = 2}, filled(4, 'l')));
}

TEST_F(ServingMemory, RefusesAWaitingReadWhoseKeyIsWithdrawn) {
  lane.has_room = false;
  ask_to_read(1);
  domain->keys.withdraw(key);
  give_room();
  EXPECT_EQ(lane.sent.at(0), join(PackedData{.refusal = Refusal::gone, .id = 1}));
}

TEST_F(ServingMemory, DropsWaitingReadsWhenThePeerIsLost) {
  lane.has_room = false;
  ask_to_read(1);
  lose_peer();
  give_room();
  EXPECT_TRUE(lane.sent.empty());
}

TEST_F(ServingMemory, AppliesAnAlignedAtomic) {
  memory_server.on(Atomic{.operation = AtomicKind::swap, .id = 1, .key = key, .offset = 4});
  EXPECT_EQ(lane.take<Answer>().refusal, Refusal::misaligned);
  memory_server.on(Atomic{.operation = AtomicKind::swap, .id = 2, .key = key, .offset = 8, .operand = 1});
  EXPECT_EQ(join(lane.take<Answer>().value), filled(8, 'l'));
  EXPECT_EQ(local[8], std::byte{1});
}

}  // namespace
}  // namespace weft::detail
