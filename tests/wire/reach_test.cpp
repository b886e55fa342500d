// Where the target's worker checks a key, a peer gets at what was exported to it, and at nothing else.
#include <bit>
#include <set>

#include "engine/pages/table_state.hpp"
#include "transports/local/unix_socket.hpp"
#include "transports/shm/copier.hpp"
#include "wire/target.hpp"

namespace weft::test {
namespace {

using namespace detail;

class PeerReach : public WireTarget {
 protected:
  struct Place {
    Handle key;
    std::uint64_t offset;
  };

  template <class Head>
  static Head head_of(const Wire& bytes) {
    Head head;
    std::memcpy(&head, bytes.data(), sizeof head);
    return head;
  }

  /// Tries to write 8 bytes in each way that there is.
  void expect_no_write(const Place& place, Refusal refusal) {
    const PackedExtent extent{place.offset, 8};
    tcp_mock.send(wire(Packed{.is_last = 1, .key = place.key}, extent, filler(8)));
    EXPECT_EQ(tcp_mock.await<Answer>().refusal, refusal);
    tcp_mock.send(wire(Atomic{.is_signal = 1, .key = place.key, .offset = place.offset, .operand = 1}));
    EXPECT_EQ(tcp_mock.await<Answer>().refusal, refusal);
    tcp_mock.send(wire(Staged{.extents = 1, .key = place.key}, extent, filler(8)));
    EXPECT_NE(tcp_mock.await<Answer>().refusal, Refusal::none);
    tcp_mock.send_to_lane(wire(tcp::Record{.type = tcp::Record::Type::write, .extents = 1, .size = 8}, place.key,
                               Extent{place.offset, 8}, filler(8)));
    EXPECT_EQ(head_of<tcp::Record>(tcp_mock.await_record(tcp::Record::Type::done)).refusal, refusal);

    const shm::CopyRequest::Piece piece{reinterpret_cast<std::uintptr_t>(scratch.data()), {place.offset, 8}};
    shm_mock.send_to_lane(wire(shm::CopyRequest{place.key, 0, 1, 0, Direction::write, 0, 0}, piece));
    shm_mock.send(wire(Flush{}));
    shm_mock.await<Answer>();
    EXPECT_EQ(shm::CopyState::unpack(shm_mock.link->mine().remote_copies[0].state).refusal, refusal);
  }

  void expect_no_read(const Place& place, Refusal refusal) {
    tcp_mock.send(wire(Packed{.kind = FrameKind::packed_read, .key = place.key}, PackedExtent{place.offset, 8}));
    EXPECT_EQ(tcp_mock.await(FrameKind::packed_data), wire(PackedData{.refusal = refusal}));
    tcp_mock.send(wire(Atomic{.key = place.key, .offset = place.offset}));
    EXPECT_EQ(tcp_mock.await(FrameKind::answer), wire(Answer{.refusal = refusal}));
    tcp_mock.send_to_lane(wire(tcp::Record{.type = tcp::Record::Type::read, .extents = 1, .size = 8}, place.key,
                               Extent{place.offset, 8}));
    EXPECT_EQ(head_of<tcp::Record>(tcp_mock.await_record(tcp::Record::Type::done)).refusal, refusal);
  }

  void expect_nothing(const Place& place, Refusal refusal) {
    expect_no_write(place, refusal);
    expect_no_read(place, refusal);
  }

  TcpMock tcp_mock{worker, mocks};
  ShmMock shm_mock{worker, mocks};
};

TEST_F(PeerReach, AKeyOpensItsOwnBytesWithItsOwnRights) {
  const Grant part = heap.grant(64, 64, Access::read_write);
  const Handle given = handle_in(part.key());
  const Handle whole = handle_in(heap.key());
  for (const std::uint64_t offset : {std::uint64_t{64}, std::uint64_t{57}, UINT64_MAX - 7, UINT64_MAX - 63})
    expect_nothing({given, offset}, Refusal::out_of_bounds);
  for (const Handle& forged : {Handle{}, Handle{whole.slot, whole.generation, given.secret},
                               Handle{whole.slot, whole.generation, whole.secret ^ 1U},
                               Handle{whole.slot, whole.generation + 2, whole.secret}, Handle{UINT32_MAX, 1, 0}}) {
    expect_nothing({forged, 0}, Refusal::gone);
  }
  const Grant to_read = heap.grant(0, 64, Access::read);
  const Grant to_write = heap.grant(0, 64, Access::write);
  expect_no_write({handle_in(to_read.key()), 0}, Refusal::denied);
  expect_no_read({handle_in(to_write.key()), 0}, Refusal::denied);

  // The next grant takes the place of the one that has gone.
  Grant first = heap.grant();
  const Handle gone = handle_in(first.key());
  first = {};
  const Grant next = heap.grant();
  ASSERT_EQ(handle_in(next.key()).slot, gone.slot);
  expect_nothing({gone, 0}, Refusal::gone);
  expect_nothing({{gone.slot, handle_in(next.key()).generation, gone.secret}, 0}, Refusal::gone);
  EXPECT_EQ(heap_bytes, filler(large, 'h'));
}

TEST_F(PeerReach, AGrantOfPagesOpensNothingBetweenThem) {
  const PageTable table{heap, {{"kv", 2}, {"block", 8}}, 64};
  const PageGrant grant{table.select({{"block", std::array{6, 1}}}), Access::read_write};
  const RemotePageTable granted = mocks.import_table(grant.key());
  const Handle given = RemoteState::of(Internals::state(granted)->regions.at(0).get())->handle;
  for (const std::uint64_t offset : {0, 56, 128, 6 * 64 - 8, 7 * 64, 8 * 64, 10 * 64})
    expect_nothing({given, offset}, Refusal::out_of_bounds);
  EXPECT_EQ(heap_bytes, filler(large, 'h'));
  tcp_mock.send(wire(Packed{.is_last = 1, .key = given}, PackedExtent{9 * 64 + 56, 8}, filler(8)));
  EXPECT_EQ(tcp_mock.await<Answer>().refusal, Refusal::none);
  tcp_mock.send(wire(Packed{.is_last = 1, .key = given}, PackedExtent{9 * 64 + 57, 8}, filler(8)));
  EXPECT_EQ(tcp_mock.await<Answer>().refusal, Refusal::out_of_bounds);
}

TEST_F(PeerReach, AnotherPeersRendezvousIsOutOfReach) {
  TcpMock other{worker, mocks};
  const Handle known = handle_in(pool.key());
  Future<void> send = other.endpoint.send(Tag{1}, heap_bytes);
  const auto offer = other.await<ReadyToSend>();
  Future<Message> receive = other.endpoint.receive(Tag{2}, heap_bytes);
  other.send(wire(ReadyToSend{.tag = 2, .size = large, .send_id = 1}));
  const auto landing = other.await<ClearToSend>();

  // Slots, generations and ids can all be guessed.
  for (const Handle& window : {offer.window, landing.window}) {
    ASSERT_TRUE(window);
    expect_nothing({{window.slot, window.generation, known.secret}, 0}, Refusal::gone);
  }
  tcp_mock.send(
      wire(ClearToSend{.protocol = Protocol::fragments, .send_id = offer.send_id, .size = 8, .window = known}));
  tcp_mock.send(wire(Receipt{.send_id = offer.send_id}));
  tcp_mock.send(wire(Sent{.send_id = 1, .window_id = landing.window.id()}));
  tcp_mock.send(wire(Withdraw{.send_id = 1}));
  tcp_mock.send(wire(Flush{}));
  while (tcp_mock.frames.empty()) {
    worker.progress();
    tcp_mock.listen();
  }
  EXPECT_EQ(std::exchange(tcp_mock.frames, {}), std::deque<Wire>{wire(Answer{})});
  EXPECT_FALSE(send.ready());
  EXPECT_FALSE(receive.ready());

  // Even its own peer can use a window in one direction only.
  expect_no_write({offer.window, 0}, Refusal::denied);
  expect_no_read({landing.window, 0}, Refusal::denied);
  EXPECT_EQ(heap_bytes, filler(large, 'h'));
}

TEST_F(PeerReach, AFileIsGivenOnlyForAKeyThatOpensAllOfItForGood) {
  using Letter = shm::ControlMessage;
  const Handle key = handle_in(pool.key());
  const std::uint64_t file = shm_mock.link->their_keys().view_of(key).file();
  // As a peer that could not read the owner's secret.
  (&shm_mock.link->shared<local::PeerLink::Header>())[-1].proofs[shm_mock.link->side()] = 0;
  const Grant grant = pool.grant();
  for (const Handle& shown :
       {Handle{key.slot, key.generation, 0}, handle_in(heap.key()), handle_in(grant.key()), key}) {
    shm_mock.send_letter(wire(Letter{Letter::Kind::request, file, shown}));
    Letter answer{};
    local::Received received;
    while (answer.kind != Letter::Kind::file && answer.kind != Letter::Kind::refusal) {
      worker.progress();
      received = local::receive_message(shm_mock.link->socket(), std::as_writable_bytes(std::span{&answer, 1}));
    }
    EXPECT_EQ(static_cast<bool>(received.descriptors[0]), shown == key);
  }
}

TEST_F(PeerReach, APayloadThatWasNeverSentShowsNothingOld) {
  const Wire confidential = filler(large, 'c');
  Future<void> earlier = bystander.send(Tag{1}, confidential);
  must(worker.receive(Tag{1}));
  must(earlier);

  for (const std::size_t size : {large, 32 * MiB + 5}) {
    Future<OwnedMessage> receive = worker.receive(Tag{2});
    tcp_mock.send(wire(ReadyToSend{.tag = 2, .size = size, .send_id = 1}));
    tcp_mock.send(wire(Sent{.send_id = 1, .window_id = tcp_mock.await<ClearToSend>().window.id()}));
    const OwnedMessage message = must(receive);
    for (const auto part : {message.bytes.first(large), message.bytes.last(large)})
      EXPECT_EQ(std::memcmp(part.data(), filler(large, 0).data(), large), 0);
  }
}

/// It cannot prove that they are random, but a counter, a constant or a seeded generator would fail it.
TEST_F(PeerReach, SecretsDifferInEveryBitAndBetweenContexts) {
  constexpr unsigned count = 2000;
  std::set<std::uint64_t> seen;
  std::array<unsigned, 64> flips{};
  std::uint64_t last = 0;
  for (unsigned index = 0; index < count; ++index) {
    const Grant grant = (index % 2 == 0 ? pool : at_mock).grant();
    const std::uint64_t secret = handle_in(grant.key()).secret;
    seen.insert(secret);
    for (unsigned bit = 0; bit < 64; ++bit) flips[bit] += (secret ^ last) >> bit & 1U;
    last = secret;
  }
  EXPECT_EQ(seen.size(), count);
  for (const unsigned flipped : flips) EXPECT_NEAR(flipped, count / 2.0, count / 10.0);  // Nine standard deviations.
}

}  // namespace
}  // namespace weft::test
