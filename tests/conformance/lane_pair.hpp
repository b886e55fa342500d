// The fixture of the conformance suite: the two ends of one transport's lane, made by the real handshake, with no
// worker and no protocol above them. One thread drives both, so a test decides which end gets to run.
#pragma once

#include "support/pattern.hpp"
#include "support/wait.hpp"
#include "transports/api/gpu.hpp"
#include "transports/api/transport.hpp"

#include <gmock/gmock.h>

#include <deque>
#include <map>

namespace weft::test {

class Allocation;

/// A region of any kind of memory, which starts zeroed.
class LaneBuffer {
 public:
  LaneBuffer(const Context& context, detail::MemoryKind kind, std::size_t size, Access access = Access::read_write);

  [[nodiscard]] Bytes contents() const;
  void assign(const Bytes& bytes) const;
  [[nodiscard]] detail::Handle key() const { return detail::decode_key(region.key()).handle; }

 private:
  Bytes heap_;
  std::shared_ptr<Allocation> on_gpu_;

 public:
  Region region;
};

/// One combination that a lane's capabilities allow for a chunk.
struct ChunkWay {
  detail::Route route;
  detail::MemoryKind local;
  detail::MemoryKind remote;
  std::uint32_t path;

  [[nodiscard]] bool is_write() const noexcept { return route.direction == detail::Direction::write; }
};

/// A chunk, with the segments that it points to and what the sink has heard of it.
struct TestChunk : detail::Chunk {
  std::vector<detail::Segment> segments;
  std::array<detail::Ref<detail::RegionState>, 1> local_region;
  std::optional<detail::ChunkStatus> status;
  bool is_released = false;
};

/// Records what a lane reports, and fails the test if a report breaks a rule that holds at all times.
class RecordingSink final : public detail::LaneSink {
 public:
  explicit RecordingSink(const detail::EventLoop& loop) noexcept : loop_(loop) {}

  std::vector<Bytes> frames;
  unsigned rooms = 0;
  std::uint64_t sent_mark = 0;
  unsigned chunks_in_flight = 0;
  Error loss;
  bool is_closing = false;  ///< Set by whoever calls `close`.
  bool is_closed = false;
  /// Called after each frame or completion, from inside the lane's poller.
  std::function<void()> then;

 private:
  void check_call() const;
  bool on_frame(detail::Bytes frame) override;
  void on_room() override;
  void on_sent(std::uint64_t mark) override;
  void on_chunk(detail::Chunk& chunk, detail::ChunkStatus status) override;
  void on_released(detail::Chunk& chunk) override;
  void on_change() override { check_call(); }
  void on_path_lost(const std::string& /*reason*/) override { check_call(); }
  void on_fallback(const std::string& /*reason*/) override { check_call(); }
  void on_lost(const Error& cause) override;
  void on_closed() override;

  const detail::EventLoop& loop_;
};

/// One end: what a worker would give its lanes, and the lanes of one connection.
class LaneEnd {
 public:
  explicit LaneEnd(const Settings& settings);
  [[nodiscard]] detail::Environment environment();

  void start();
  void close();
  /// Sends the pattern for `seed`. False if the lane is busy.
  bool try_send(std::size_t size, std::uint64_t seed, detail::Urgency urgency = detail::Urgency::now);
  /// `extents` say where each segment lies, and are the same on both sides.
  TestChunk& post(const ChunkWay& way, const LaneBuffer& local, const detail::Handle& key,
                  const std::vector<detail::Extent>& extents);

  Context context;
  detail::EventLoop loop;
  std::vector<detail::WorkerTransport> transports;
  std::unique_ptr<detail::GpuQueue> gpu_queue;
  std::deque<TestChunk> chunks;
  RecordingSink sink{loop};
  std::uint64_t committed_mark = 0;  ///< The highest that `commit` has returned.
  std::unique_ptr<detail::Lane> lane;

 private:
  void on_gpu_idle() {}
};

/// The parameter is a transport's name. A transport that cannot run on this machine skips, and says why.
class LanePair : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  void TearDown() override;

  /// Makes both ends afresh. Their lanes are not started.
  void handshake();
  /// The same, and starts them.
  void connect();
  /// Drives these ends, or both, until `is_done`. False at the deadline.
  [[nodiscard]] bool drive_until(const std::function<bool()>& is_done, std::initializer_list<LaneEnd*> ends = {});
  /// Drives them for some rounds, so that a call that must not come has had its chance.
  void settle(std::initializer_list<LaneEnd*> ends = {});
  /// Drives both ends until the chunk has completed.
  detail::ChunkStatus outcome(const TestChunk& chunk);
  /// Calls `body` for each route of `a`'s lane, with each pair of memory kinds and each path that the route allows.
  void for_each_way(const std::function<void(const ChunkWay&)>& body);
  /// Drives both ends until the way's path is up.
  void await_path(const ChunkWay& way);
  /// Zeroed memory that lasts until the ends are made afresh.
  LaneBuffer& buffer(const LaneEnd& end, detail::MemoryKind kind, std::size_t size, Access access = Access::read_write);
  [[nodiscard]] const detail::Capabilities& limits() const { return a->lane->capabilities(); }

  std::unique_ptr<LaneEnd> a;  ///< The connecting side.
  std::unique_ptr<LaneEnd> b;

 private:
  void disconnect();
  std::deque<LaneBuffer> buffers_;
};

/// For the cases about frames.
class FrameLanePair : public LanePair {
 protected:
  void SetUp() override;
};

/// Of every transport that is registered, the example among them.
std::vector<std::string> transport_names();

}  // namespace weft::test

#define WEFT_ON_EVERY_TRANSPORT(suite)                                                \
  INSTANTIATE_TEST_SUITE_P(Transports, suite, ::testing::ValuesIn(transport_names()), \
                           [](const auto& instance) { return instance.param; })
