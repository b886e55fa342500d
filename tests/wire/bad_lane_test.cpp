// What a peer can get wrong below the frames: tcp's records, and shm's ring, remote copies, control messages and files.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

#include "transports/local/unix_socket.hpp"
#include "transports/shm/copier.hpp"
#include "transports/shm/ping_pong_slot.hpp"
#include "wire/target.hpp"

namespace weft::test {
namespace {

using namespace detail;
using BadRecords = WireTarget;
using BadSharedMemory = WireTarget;
using tcp::Record;
using RecordType = Record::Type;
using shm::ControlMessage;

Wire times(std::size_t count, const Wire& part) {
  Wire whole;
  while (count-- != 0) extend(whole, part);
  return whole;
}

TEST_F(BadRecords, EndTheirConnection) {
  const Handle key = handle_in(heap.key());
  const auto write = [&](std::uint32_t size, Extent extent) {
    return wire(Record{.type = RecordType::write, .extents = 1, .size = size}, key, extent);
  };
  const std::vector<std::pair<Wire, std::string>> cases{
      {filler(16), "an unknown kind of record"},
      {wire(Record{.size = tcp::max_frame + 1}), "a frame above the limit"},
      {wire(Record{.type = RecordType::write, .size = tcp::max_chunk + 1}), "a chunk above the limit"},
      {wire(Record{.type = RecordType::read, .extents = 1025}), "the limit of 1024 elements"},
      {wire(Record{.number = 1}), "skipped a record"},
      {wire(Record{.type = RecordType::pong, .acknowledged = 1000}), "never sent"},
      {wire(Record{.type = RecordType::socket_closed}), "no valid socket"},
      {wire(Record{.type = RecordType::socket_closed, .size = 8}, tcp::SocketId{UINT32_MAX, 0}), "no valid socket"},
      {write(0, {0, 0}), "a list element that is empty"},
      {write(8, {0, UINT64_MAX}), "larger than a chunk"},
      {write(9, {0, 8}), "do not add up"},
      {wire(Record{.type = RecordType::data, .size = 8}), "no read has asked for"},
      {wire(Record{.type = RecordType::done}), "a chunk that was not sent"},
      {times(5000, wire(Record{.type = RecordType::read, .extents = 1, .size = large}, key, Extent{0, large})),
       "more answers unread than the limit"},
  };
  for (const auto& bad : cases) {
    TcpMock mock{worker, mocks};
    expect_cut_off(mock, [&] { mock.send_to_lane(bad.first); }, bad.second);
  }
  EXPECT_EQ(heap_bytes, filler(large, 'h'));
}

TEST_F(BadRecords, FailTheReadThatTheyAnswer) {
  for (const auto& bad : std::vector<std::pair<Record, std::string>>{
           {{.type = RecordType::data, .size = large + 1}, "no read has asked for"},
           {{.type = RecordType::done}, "without its data"},
           {{.type = RecordType::done, .refusal = static_cast<Refusal>(9)}, "an unknown kind of refusal"}}) {
    TcpMock mock{worker, mocks};
    Future<void> read = mock.endpoint.read(heap.slice(0, large), remote(large));
    mock.await_record(RecordType::read);
    expect_cut_off(mock, [&] { mock.send_to_lane(wire(bad.first)); }, bad.second);
    EXPECT_TRUE(fails(read, Errc::protocol_error, bad.second));
  }
}

TEST_F(BadRecords, FramesWaitForAPeerThatReadsButNeverAcknowledges) {
  constexpr std::size_t each = 127 * KiB;
  TcpMock mock{worker, mocks};
  const Wire request =
      wire(Packed{.kind = FrameKind::packed_read, .key = handle_in(heap.key())}, PackedExtent{0, each});
  const auto is_answered = [&] {
    mock.send(request);
    for (unsigned turn = 0; turn < 1000 && mock.frames.empty(); ++turn) {
      worker.progress(10us);
      mock.listen();
    }
    return !std::exchange(mock.frames, {}).empty();
  };
  std::size_t kept = 0;
  while (kept < 80 * MiB && is_answered()) kept += each;
  EXPECT_GE(kept, 60 * MiB);
  EXPECT_LE(kept, 64 * MiB);

  mock.send_to_lane(wire(Record{.type = RecordType::pong, .acknowledged = mock.frames_heard}));
  EXPECT_EQ(mock.await(FrameKind::packed_data).size(), sizeof(PackedData) + each);
}

/// The answer to a read whose key has gone is finished from zeros, which take memory.
TEST_F(BadRecords, UnreadAnswersForARevokedKeyAreNotAllMadeUp) {
  const auto resident = [] {
    std::int64_t pages = 0;
    std::ifstream{"/proc/self/statm"} >> pages >> pages;
    return pages * ::sysconf(_SC_PAGESIZE);
  };
  constexpr unsigned reads = 40, extents = 16;
  TcpMock mock{worker, mocks};
  Grant grant = heap.grant();
  mock.send_to_lane(times(reads, wire(Record{.type = RecordType::read, .extents = extents, .size = extents * large},
                                      handle_in(grant.key()), times(extents, wire(Extent{0, large})))));
  while (worker.progress(1ms)) continue;
  must(grant.revoke());
  const std::int64_t before = resident();
  for (unsigned ping = 0; ping < reads; ++ping) {
    mock.send_to_lane(wire(Record{.type = RecordType::ping}));  // Each has the worker try to send again.
    while (worker.progress(1ms)) continue;
  }
  EXPECT_LT(resident() - before, reads * extents * large / 3.0);
}

TEST_F(BadSharedMemory, EndsItsConnection) {
  using Piece = shm::CopyRequest::Piece;
  const auto remote_copy = [&](std::uint8_t index, Direction direction, const Wire& pieces) {
    return [&, index, direction, pieces](ShmMock& mock) {
      mock.send_to_lane(wire(shm::CopyRequest{handle_in(heap.key()), 0, 1, index, direction, 0, 0}, pieces));
    };
  };
  const auto letter = [](const Wire& bytes) { return [bytes](ShmMock& mock) { mock.send_letter(bytes); }; };
  const auto overtake = [&](ShmMock& mock) {
    mock.link->incoming().slots_read = 1U << 30U;
    for (unsigned count = 0; count <= shm::slot_count; ++count) mock.send(wire(Flush{}));
  };
  const std::vector<std::pair<std::function<void(ShmMock&)>, std::string>> cases{
      {[](ShmMock& mock) { mock.write({}, shm::max_frame + 1); }, "a frame above the limit"},
      {overtake, "a place in the ring"},
      {remote_copy(0, Direction::write, filler(1)), "cut short"},
      {remote_copy(shm::max_remote_copies, Direction::write, {}), "an id that is out of range"},
      {remote_copy(0, static_cast<Direction>(2), {}), "a direction that does not exist"},
      {remote_copy(0, Direction::read, {}), "a direction that does not exist"},
      {remote_copy(0, Direction::write, times(1025, wire(Piece{}))), "the limit of 1024 elements"},
      {remote_copy(0, Direction::write, times(1024, wire(Piece{0, {0, large}}))), "the limit of 128 MiB"},
      {letter(filler(1)), "a letter that is cut short"},
      {letter(filler(sizeof(ControlMessage))), "of an unknown kind"},
  };
  for (const auto& bad : cases) {
    ShmMock mock{worker, mocks};
    expect_cut_off(mock, [&] { bad.first(mock); }, bad.second);
  }
  EXPECT_EQ(heap_bytes, filler(large, 'h'));
}

/// The peer's key table says that a region lies in a file, and the peer sends some other.
TEST_F(BadSharedMemory, AFileThatCouldShrinkOrIsTooShortIsNeverTouched) {
  const Handle key = handle_in(at_mock.key());
  const std::uint64_t file_id = KeyView::of(Internals::core(mocks)->domain->keys.public_table(), key).file();
  const Fd unsealed{::memfd_create("unsealed", MFD_CLOEXEC)};
  ASSERT_EQ(::ftruncate(unsealed.get(), large), 0);
  {
    ShmMock mock{worker, mocks};
    mock.send_letter(wire(ControlMessage{ControlMessage::Kind::file, file_id, {}}), unsealed.get());
    while (mock.endpoint.metrics().fallbacks == 0) worker.progress(1ms);
    EXPECT_NE(mock.endpoint.explain().find("not a sealed memory file"), std::string::npos);
    ASSERT_EQ(::ftruncate(unsealed.get(), 0), 0);
    Future<void> put = mock.endpoint.put(heap.slice(0, 8), remote(8));
    mock.await(FrameKind::packed_put);
  }
  ShmMock mock{worker, mocks};
  const Fd short_file = make_memory_file("short", 4 * KiB);
  mock.send_letter(wire(ControlMessage{ControlMessage::Kind::file, file_id, {}}), short_file.get());
  EXPECT_TRUE(fails(mock.endpoint.put(heap.slice(0, large), remote(large)), Errc::stale_key));
  struct stat status{};
  ASSERT_EQ(::fstat(short_file.get(), &status), 0);
  EXPECT_EQ(status.st_blocks, 0) << "the holes in a peer's file were filled";
}

TEST_F(BadSharedMemory, AReplySlotThatHoldsMoreThanItCanEndsItsConnection) {
  ShmMock mock{worker, mocks};
  const auto pass = [&] {
    shm::PingPongSlot slot{mock.link->ping_pong_slot(), mock.link->side()};
    slot.reserve(shm::PingPongSlot::largest_frame + 1);
    slot.commit(0);
    mock.wake_worker();
  };
  expect_cut_off(mock, pass, "an empty frame");
}

TEST_F(BadSharedMemory, ABellMustBeAnEventFd) {
  std::array<int, 2> ends{};
  ASSERT_EQ(::pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK), 0);
  ::close(ends[0]);  // Ringing this one would raise SIGPIPE.
  const Fd pipe{ends[1]};
  ShmMock mock{worker, mocks};
  mock.send_letter(wire(ControlMessage{ControlMessage::Kind::counter_bell, 0, {}}), pipe.get());
  const RegionState& region = *RegionState::of(Internals::state(at_mock).get());
  mock.send_letter(wire(ControlMessage{ControlMessage::Kind::file, region.file_id(), {}}), region.file());
  must(mock.endpoint.put(heap.slice(0, large), remote(large)));
  ++region.domain().keys.public_table().sleeping_watchers;
  must(mock.endpoint.fetch_add(remote(8), 1));
  ControlMessage letter{};
  while (local::receive_message(mock.link->socket(), std::as_writable_bytes(std::span{&letter, 1})).size != 0) continue;
  EXPECT_EQ(letter.kind, ControlMessage::Kind::counter_moved);
}

}  // namespace
}  // namespace weft::test
