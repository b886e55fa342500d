// The fixture's steps, and the clock that only `wait` moves.
#include "protocols/fixture.hpp"

namespace weft::detail {
namespace {

std::chrono::nanoseconds test_time = std::chrono::seconds{1};

Config test_config(std::uint64_t messages, std::uint64_t bytes) {
  Config config = resolve_config({});
  config.max_unexpected = messages;
  config.eager_credit = bytes;
  config.log = LogLevel::error;
  return config;
}

}  // namespace

ProtocolTest::ProtocolTest(GpuLane* gpu_lane)
    : config(test_config(message_credit, byte_credit)),
      peer({*executor, *domain, config, nullptr, 1, "the peer", their_domain->id, lane}, *this, gpu),
      gpu_server(router, gpu_lane) {
  gpus.is_freed = false;
  gpus.memory.fill(std::byte{'g'});
  executor->loop().force_housekeeping(true);
  router.add_lane(lane);
  router.update_routes();
}

void ProtocolTest::TearDown() {
  lose_peer();
  dispatcher.stop({Errc::closed, "the test is over"});
  while (!gpu.is_idle()) gpu.finish_job();
  while (!lane.chunks.empty()) complete_chunk(ChunkStatus::dropped);
  turn();
  EXPECT_EQ(peer.state(), Lifecycle::State::gone);
  EXPECT_TRUE(rma.inflight().empty());
  EXPECT_TRUE(rma.fence().is_open());
  EXPECT_TRUE(queue.is_idle());
  EXPECT_TRUE(peer.requests().empty());
  EXPECT_FALSE(peer.has_handles);
}

void ProtocolTest::turn() {
  for (int count = 0; count < 8; ++count) executor->turn();
}

void ProtocolTest::wait(std::chrono::nanoseconds time) {
  test_time += time;
  turn();
}

void ProtocolTest::lose_peer() {
  peer.lifecycle().on_lost({Errc::peer_lost, "it died"});
  turn();
}

void ProtocolTest::on_ended(const Error& cause) {
  router.close();
  rma.inflight().end(cause);
  queue.end(cause);
  inbox.end(cause);
  gpu_server.end();
  peer.on_idle();
}

void ProtocolTest::give_room() {
  lane.has_room = true;
  peer.outbox().pump_soon();
  turn();
}

void ProtocolTest::complete_chunk(ChunkStatus status, Refusal refusal) {
  Chunk& chunk = *lane.chunks.at(0);
  lane.chunks.pop_front();
  chunk.refusal = refusal;
  if (status == ChunkStatus::failed) chunk.failure = {Errc::gpu_failure, "the chunk failed"};
  router.striper(0).on(chunk, status);
  peer.on_idle();
  turn();
}

void ProtocolTest::answer(const Answer& frame) {
  PendingRequest* request = peer.requests().find(frame.id);
  if (request == nullptr) throw std::logic_error{"no request waits for the answer"};
  request->on_answer(frame);
  turn();
}

std::span<std::byte> ProtocolTest::behind(const Handle& key) const {
  const KeyTable::Pin pin{domain->keys, key, Access::none, KeyTable::Reach::gpu_too};
  if (!pin) throw std::logic_error{"the key is not open"};
  return {pin->data, pin->size};
}

Future<void> ProtocolTest::put(std::size_t size, const Signal& signal, Completion completion) {
  const ConstBuffer source{local.data(), size};

  return start_rma({peer, rma, Direction::write, signal, completion}, source, remote.slice(0, size));
}

Future<void> ProtocolTest::read(std::size_t size) {
  return start_rma({peer, rma, Direction::read, Signal{}}, MutableBuffer{local.data(), size}, remote.slice(0, size));
}

}  // namespace weft::detail

// The linker takes this in place of the standard library's, so that no test waits for a timer.
// NOLINTNEXTLINE(bugprone-std-namespace-modification)
std::chrono::steady_clock::time_point std::chrono::steady_clock::now() noexcept {
  return time_point{weft::detail::test_time};
}
