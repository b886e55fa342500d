// A frame that Weft would never send ends its connection, on every lane, and says why.
#include "wire/target.hpp"

namespace weft::test {
namespace {

using namespace detail;
using BadFrames = WireTarget;

constexpr Location nowhere{static_cast<MemoryKind>(200)};
constexpr std::uint64_t first_id = std::uint64_t{1} << 32U | 1U;

TEST_F(BadFrames, EndTheirConnection) {
  const Handle key = handle_in(heap.key());
  const Packed read{.kind = FrameKind::packed_read, .key = key};
  const Wire announcement = wire(ReadyToSend{.size = large, .send_id = first_id});
  std::vector<Wire> held_signals;
  for (std::uint32_t tally = 1; tally <= 33; ++tally)
    held_signals.push_back(wire(EarlySignal{.tally = tally, .chunk_bytes = 1}, filler(64 * KiB)));
  const std::vector<std::pair<std::vector<Wire>, std::string>> cases{
      {{Wire{}}, "an empty frame"},
      {{filler(64)}, "an unknown kind of frame"},
      {{wire(FrameKind::atomic, filler(54))}, "cut short"},
      {{wire(Eager{.space = static_cast<Space>(3)})}, "an unknown kind of message"},
      {{wire(Eager{.header_size = 1}, filler(1))}, "a tagged message with a header"},
      {{wire(Eager{.space = Space::active, .header_size = 9}, filler(8))}, "longer than its frame"},
      {{wire(Eager{.space = Space::active, .header_size = 4097}, filler(4097))}, "the limit of 4096 bytes"},
      {{wire(ReadyToSend{.space = Space::active, .header_size = 4097, .send_id = first_id}, filler(4097))},
       "the limit of 4096 bytes"},
      {{wire(Eager{.space = Space::active, .tag = 1 << 16})}, "more than 16 bits"},
      {{wire(Eager{.space = Space::note}, filler(1))}, "an unknown kind of message"},
      {{wire(NotePart{.note_size = 64 * KiB + 1})}, "the limit of 64 KiB"},
      {{wire(NotePart{.note_size = 8}, filler(9))}, "parts do not add up"},
      {{wire(NotePart{.note_size = 8}, filler(4)), wire(NotePart{.note_size = 9}, filler(4))}, "parts do not add up"},
      {std::vector(3, wire(NotePart{.note_size = 64 * KiB}, filler(64 * KiB))), "WEFT_EAGER_CREDIT"},
      {std::vector(17, wire(NotePart{})), "WEFT_MAX_UNEXPECTED"},
      {std::vector(17, wire(Eager{})), "WEFT_MAX_UNEXPECTED"},
      {{wire(Eager{}, filler(16 * KiB)), wire(Eager{}, filler(1))}, "WEFT_EAGER_CREDIT"},
      {{wire(ReadyToSend{.has_payload = 1, .size = 16 * KiB + 1, .send_id = first_id}, filler(16 * KiB + 1))},
       "WEFT_EAGER_CREDIT"},
      {{wire(ReadyToSend{.has_payload = 1, .size = UINT64_MAX, .send_id = first_id})}, "do not add up"},
      {{wire(ReadyToSend{.space = Space::note, .send_id = first_id})}, "an unknown kind of message"},
      {{wire(ReadyToSend{.source = nowhere, .size = large, .send_id = first_id})}, "an unknown kind of memory"},
      {{wire(ReadyToSend{.send_id = 0})}, "an id that is out of range"},
      {{wire(ReadyToSend{.send_id = first_id + 1})}, "an id that is out of range"},
      {{announcement, announcement}, "two messages under one id"},
      {{wire(Credit{.messages = 1})}, "more credit than was spent"},
      {{wire(Credit{.note_bytes = 1})}, "more credit than was spent"},
      {{wire(Credit{.bytes = UINT64_MAX})}, "more credit than was spent"},
      {{wire(Credit{.further_bytes = max_grown_credit})}, "the limit of 64 MiB"},
      {{wire(Receipt{.protocol = Protocol::staging})}, "an unknown kind of receipt"},
      {{wire(Receipt{.fate = static_cast<Receipt::Fate>(5)})}, "an unknown kind of receipt"},
      {{wire(Answer{.refusal = static_cast<Refusal>(7)})}, "an unknown kind of refusal"},
      {{wire(Packed{.key = key}, PackedExtent{0, 9}, filler(8))}, "longer than its frame"},
      {{wire(read, filler(11))}, "a list element that is cut short"},
      {{wire(read, PackedExtent{0, large})}, "more at once than a frame holds"},
      {std::vector(240, wire(read, PackedExtent{0, 64 * KiB}, filler(5000 * sizeof(PackedExtent), 0))),
       "more reads unanswered than the limit"},
      {{wire(EarlySignal{}, filler(64 * KiB + 1))}, "the limit of 64 KiB"},
      {{wire(EarlySignal{.is_counter = 1}, filler(8))}, "a counter signal of the wrong size"},
      {std::vector(17, wire(EarlySignal{})), "WEFT_MAX_UNEXPECTED"},
      {held_signals, "more signals waiting than the limit"},
      {{wire(PackedData{.id = first_id})}, "a read that was not asked for"},
      {{wire(Atomic{.operation = static_cast<AtomicKind>(3), .key = key})}, "an unknown kind of atomic"},
      {{wire(Atomic{.operation = AtomicKind::swap, .is_signal = 1, .key = key})}, "an unknown kind of atomic"},
      {{wire(Staged{.extents = UINT32_MAX, .key = key})}, "a staged chunk"},
      {{wire(Staged{.extents = 1, .key = key}, PackedExtent{0, 8}, filler(7))}, "a staged chunk"},
      {{wire(Staged{.extents = 1, .key = key, .window = key}, PackedExtent{0, UINT32_MAX})}, "a staged chunk"},
      {{wire(Delegated{.key = key}, filler(19))}, "delegated a chunk whose"},
      {{wire(Delegated{.key = key}, DelegatedExtent{0, 0, 8})}, "has no cuda_ipc lane"},
  };
  for (const auto& bad : cases) {
    on_each_lane([&](MockPeer& mock) {
      const auto offend = [&] {
        for (const Wire& frame : bad.first) mock.send(frame);
      };
      expect_cut_off(mock, offend, bad.second);
    });
  }
  EXPECT_EQ(heap_bytes, filler(large, 'h'));
}

TEST_F(BadFrames, FailTheSendThatTheyAnswer) {
  struct Case {
    std::size_t size;
    ClearToSend answer;
    std::string words;
  };
  const Handle window = handle_in(at_mock.key());
  for (Case bad : std::vector<Case>{{large, {.protocol = Protocol::fetch, .size = large}, "an unknown protocol"},
                                    {large, {.destination = nowhere, .size = large}, "an unknown kind of memory"},
                                    {large, {.size = large + 1}, "more than it has"},
                                    {large, {.size = 0}, "none of a message"},
                                    {8, {.size = 8}, "a payload that it already has"}}) {
    on_each_lane([&](MockPeer& mock) {
      Future<void> send = mock.endpoint.send_sync(Tag{1}, pool.slice(0, bad.size));
      bad.answer.send_id = mock.await<ReadyToSend>().send_id;
      bad.answer.window = window;
      expect_cut_off(mock, [&] { mock.send(wire(bad.answer)); }, bad.words);
      EXPECT_TRUE(fails(send, Errc::protocol_error, bad.words));
    });
  }
}

TEST_F(BadFrames, CannotOverfillARead) {
  TcpMock mock{worker, mocks};
  Future<void> read = mock.endpoint.read(heap.slice(0, 8), remote(8));
  const Wire frame = mock.await(FrameKind::packed_read);
  Packed request;
  std::memcpy(&request, frame.data(), sizeof request);
  expect_cut_off(mock, [&] { mock.send(wire(PackedData{.id = request.id}, filler(9))); }, "the wrong number of bytes");
  EXPECT_TRUE(fails(read, Errc::protocol_error));
  EXPECT_EQ(heap_bytes, filler(large, 'h'));
}

TEST_F(BadFrames, CannotPileUpRepliesThatAreNeverRead) {
  worker.on_active_message(1, [](const ActiveMessage&) {});
  // A message that is handled at once needs no room, but its credit has to go back.
  for (const Wire& request : {wire(Flush{}), wire(Eager{.space = Space::active, .tag = 1})}) {
    ShmMock mock{worker, mocks};
    detail::Peer::of(mock.endpoint)->outbox().most_replies = 1000;  // The real limit takes seconds to reach.
    const auto offend = [&] {
      for (unsigned count = 0; count < 100'000 && !mock.is_cut_off(); ++count) mock.send(request);
    };
    expect_cut_off(mock, offend, "more replies unread than the limit");
  }
}

TEST_F(BadFrames, CannotUseUpIdsForEver) {
  ShmMock mock{worker, mocks};
  const auto offend = [&] {
    for (std::uint64_t id = 1; id < 70'000 && !mock.is_cut_off(); ++id) {
      mock.send(wire(ReadyToSend{.size = large, .send_id = id}));
      mock.send(wire(Withdraw{.send_id = id}));
    }
  };
  expect_cut_off(mock, offend, "an id that is out of range");
}

}  // namespace
}  // namespace weft::test
