// The stager and the delegator, as a striper sees them, and the GPU server that is their other end.
#include "actors/staging/software_lane.hpp"
#include "protocols/fixture.hpp"

namespace weft::detail {
namespace {

class RecordingGpuLane final : public GpuLane {
 public:
  DelegatedChunk* served = nullptr;
  bool maps_gpu_memory = true;

 private:
  void start(LaneSink& /*sink*/) override {}
  void post(Chunk& /*chunk*/) override {}
  bool abandon(Chunk& /*chunk*/) override { return true; }
  void close() override {}
  [[nodiscard]] Sharing sharing_of(const Handle& /*key*/) const noexcept override { return Sharing::private_pool; }
  [[nodiscard]] bool trusts_peer() const noexcept override { return true; }
  [[nodiscard]] bool can_map(Sharing /*sharing*/) const noexcept override { return maps_gpu_memory; }
  [[nodiscard]] bool lacks_kernel_for(const Chunk& /*chunk*/) const override { return false; }
  [[nodiscard]] bool peer_has_kernels() const noexcept override { return true; }
  void serve(DelegatedChunk& chunk) override { served = &chunk; }
};

/// A base, so that the lane is made before the `GpuServer` that is given it.
struct WithGpuLane {
  RecordingGpuLane gpu_lane;
};

/// Lends one chunk of local GPU memory to a software lane.
class SoftwareLaneTest : protected WithGpuLane, public ProtocolTest, LaneSink {
 protected:
  SoftwareLaneTest() : ProtocolTest(&gpu_lane) {}
  void TearDown() override {
    lose_peer_and_close();
    ProtocolTest::TearDown();
    EXPECT_TRUE(is_closed);
  }

  void start(std::unique_ptr<Lane> made) {
    software = std::move(made);
    software->start(*this);
  }
  void post(Direction direction, MemoryKind their_kind) {
    const auto is_for_chunk = [&](const Route& route) { return route.remote.has(their_kind); };
    chunk.direction = direction;
    chunk.method = std::ranges::find_if(software->capabilities().routes, is_for_chunk)->method;
    chunk.key = their_key;
    chunk.location = {MemoryKind::cuda, 0};
    chunk.range = {&segment, 0, segment.size, 1};
    chunk.regions = {&region, 1};
    software->post(chunk);
  }
  void finish_gpu_job(const Error& failure = {}) {
    gpu.finish_job(failure);
    turn();
  }
  /// Says whether the chunk's bytes are free.
  bool abandon() {
    const bool is_free = software->abandon(chunk);
    turn();
    return is_free;
  }
  void lose_peer_and_close() {
    lose_peer();
    software->close();
    turn();
  }

  std::unique_ptr<Lane> software;
  const Ref<RegionState> region = domain->wrap(gpus.memory, gpus.allocation);
  const Segment segment{gpus.memory.data(), 0, chunk_size};
  Chunk chunk;
  std::optional<ChunkStatus> status;
  std::vector<std::string> fallbacks;
  bool is_closed = false;

 private:
  void on_chunk(Chunk& /*chunk*/, ChunkStatus completion) override { EXPECT_FALSE(std::exchange(status, completion)); }
  void on_fallback(const std::string& reason) override { fallbacks.push_back(reason); }
  void on_closed() override { is_closed = true; }
  bool on_frame(Bytes /*frame*/) override { return true; }
  void on_room() override {}
  void on_sent(std::uint64_t /*mark*/) override {}
  void on_change() override {}
  void on_path_lost(const std::string& /*reason*/) override {}
  void on_lost(const Error& /*cause*/) override {}
};

class StagedChunks : public SoftwareLaneTest {
 protected:
  StagedChunks() { start(make_stager(router)); }
};

TEST_F(StagedChunks, AWriteToHostMemoryIsGatheredAndThenCrosses) {
  post(Direction::write, MemoryKind::heap);
  EXPECT_TRUE(lane.chunks.empty());
  finish_gpu_job();
  EXPECT_EQ(*lane.chunks.at(0)->range.first->local, std::byte{'g'});
  complete_chunk();
  EXPECT_EQ(status, ChunkStatus::done);
}

TEST_F(StagedChunks, AReadOfGpuMemoryIsFilledByThePeerAndThenScattered) {
  post(Direction::read, MemoryKind::cuda);
  const auto request = lane.take<Staged>();
  std::ranges::fill(behind(request.window), std::byte{'p'});
  answer({.id = request.id});
  EXPECT_FALSE(status || is_open(request.window));
  finish_gpu_job();
  EXPECT_EQ(status, ChunkStatus::done);
  EXPECT_EQ(gpus.memory[chunk_size - 1], std::byte{'p'});
}

TEST_F(StagedChunks, PassOnARefusal) {
  post(Direction::read, MemoryKind::cuda);
  answer({.refusal = Refusal::denied, .id = lane.take<Staged>().id});
  EXPECT_EQ(status, ChunkStatus::refused);
  EXPECT_EQ(chunk.refusal, Refusal::denied);
}

TEST_F(StagedChunks, PassOnAFailureOfTheGpu) {
  post(Direction::write, MemoryKind::heap);
  finish_gpu_job({Errc::gpu_failure, "it fell off the bus"});
  EXPECT_EQ(status, ChunkStatus::failed);
}

TEST_F(StagedChunks, AbandonedWhileGatheringDoNotCross) {
  post(Direction::write, MemoryKind::heap);
  EXPECT_FALSE(abandon());
  finish_gpu_job();
  EXPECT_EQ(status, ChunkStatus::dropped);
  EXPECT_TRUE(lane.chunks.empty());
}

TEST_F(StagedChunks, AbandonedWhileCrossingAreNotScattered) {
  post(Direction::read, MemoryKind::heap);
  EXPECT_TRUE(abandon());
  EXPECT_FALSE(status);
  complete_chunk();
  EXPECT_EQ(status, ChunkStatus::dropped);
  EXPECT_TRUE(gpu.is_idle());
}

TEST_F(StagedChunks, AbandonedWithThePeerCloseTheWindowAndAwaitTheAnswer) {
  post(Direction::read, MemoryKind::cuda);
  const auto request = lane.take<Staged>();
  EXPECT_TRUE(abandon());
  EXPECT_FALSE(status || is_open(request.window));
  answer({.id = request.id});
  EXPECT_EQ(status, ChunkStatus::dropped);
}

TEST_F(StagedChunks, AbandonedWhileScatteringKeepTheirBytesUntilDone) {
  post(Direction::read, MemoryKind::heap);
  complete_chunk();
  EXPECT_FALSE(abandon());
  finish_gpu_job();
  EXPECT_EQ(status, ChunkStatus::done);
}

TEST_F(StagedChunks, LoseTheirPeerWhileGathering) {
  post(Direction::write, MemoryKind::cuda);
  lose_peer_and_close();
  EXPECT_FALSE(is_closed);
  finish_gpu_job();
  EXPECT_EQ(status, ChunkStatus::dropped);
}

TEST_F(StagedChunks, LoseTheirPeerWhileCrossing) {
  post(Direction::read, MemoryKind::heap);
  lose_peer_and_close();
  EXPECT_FALSE(is_closed);
  complete_chunk(ChunkStatus::dropped);
  EXPECT_EQ(status, ChunkStatus::dropped);
}

TEST_F(StagedChunks, LoseTheirPeerWhileItHasThem) {
  post(Direction::read, MemoryKind::cuda);
  lose_peer_and_close();
  EXPECT_EQ(status, ChunkStatus::dropped);
}

class DelegatedChunks : public SoftwareLaneTest {
 protected:
  DelegatedChunks() { start(make_delegator(peer, gpu_lane)); }
  void post_bounced(Direction direction) {
    gpu_lane.maps_gpu_memory = false;
    post(direction, MemoryKind::cuda);
  }
};

TEST_F(DelegatedChunks, OpenTheirOwnBytesUntilThePeerHasCopied) {
  post(Direction::write, MemoryKind::cuda);
  const auto request = lane.take<Delegated>();
  EXPECT_EQ(lane.tail, join(DelegatedExtent{0, 0, chunk_size}));
  EXPECT_EQ(behind(request.window).data(), gpus.memory.data());
  answer({.id = request.id});
  EXPECT_EQ(status, ChunkStatus::done);
  EXPECT_FALSE(is_open(request.window));
}

TEST_F(DelegatedChunks, AWriteThatThePeerCannotMapIsGatheredFirst) {
  post_bounced(Direction::write);
  EXPECT_TRUE(lane.sent.empty());
  finish_gpu_job();
  const std::span<std::byte> window = behind(lane.take<Delegated>().window);
  EXPECT_NE(window.data(), gpus.memory.data());
  EXPECT_EQ(copy_of(window), filled(chunk_size, 'g'));
}

TEST_F(DelegatedChunks, AReadThatThePeerCannotMapIsScatteredAfterwards) {
  post_bounced(Direction::read);
  const auto request = lane.take<Delegated>();
  std::ranges::fill(behind(request.window), std::byte{'p'});
  answer({.id = request.id});
  finish_gpu_job();
  EXPECT_EQ(status, ChunkStatus::done);
  EXPECT_EQ(gpus.memory[0], std::byte{'p'});
}

TEST_F(DelegatedChunks, AreUnusableIfThePeerDeclines) {
  post(Direction::write, MemoryKind::cuda);
  answer({.id = lane.take<Delegated>().id, .value = Delegated::declined});
  EXPECT_EQ(status, ChunkStatus::unusable);
  EXPECT_EQ(fallbacks.size(), 1U);
}

TEST_F(DelegatedChunks, AbandonedWhileGatheringAskNothing) {
  post_bounced(Direction::write);
  EXPECT_FALSE(abandon());
  finish_gpu_job();
  EXPECT_EQ(status, ChunkStatus::dropped);
  EXPECT_TRUE(lane.sent.empty());
}

TEST_F(DelegatedChunks, AbandonedWithThePeerWaitUntilItsCopyHasEnded) {
  struct CopyingPeer final : DirectPeer {
    [[nodiscard]] bool is_using(std::uint64_t /*entry*/) const noexcept override { return is_copying; }
    bool is_copying = true;
  };
  const auto copier = std::make_shared<CopyingPeer>();
  domain->keys.add(copier);
  post(Direction::write, MemoryKind::cuda);
  EXPECT_FALSE(abandon());
  EXPECT_FALSE(is_open(lane.take<Delegated>().window));
  lose_peer_and_close();
  EXPECT_FALSE(status);
  copier->is_copying = false;
  wait(std::chrono::milliseconds{1});
  EXPECT_EQ(status, ChunkStatus::dropped);
}

TEST_F(DelegatedChunks, LoseTheirPeerWhileItHasThem) {
  post(Direction::read, MemoryKind::cuda);
  lose_peer_and_close();
  EXPECT_EQ(status, ChunkStatus::dropped);
}

TEST_F(DelegatedChunks, LoseTheirPeerWhileScattering) {
  post_bounced(Direction::read);
  answer({.id = lane.take<Delegated>().id});
  lose_peer_and_close();
  EXPECT_FALSE(is_closed);
  finish_gpu_job();
  EXPECT_EQ(status, ChunkStatus::dropped);
}

class ServingGpuMemory : protected WithGpuLane, public ProtocolTest {
 protected:
  ServingGpuMemory() : ProtocolTest(&gpu_lane) {}

  void stage(Direction direction) {
    EXPECT_EQ(gpu_server.on(Staged{.direction = direction, .extents = 1, .id = 1, .key = key, .window = their_key},
                            join(PackedExtent{0, chunk_size})),
              nullptr);
  }
  DelegatedChunk& delegate() {
    EXPECT_EQ(gpu_server.on(Delegated{.id = 1, .key = key, .window = their_key}, join(DelegatedExtent{8, 0, 16})),
              nullptr);
    return *gpu_lane.served;
  }

  const Handle key = domain->keys.expose(
      {.data = gpus.memory.data(), .size = chunk_size, .access = Access::read_write, .gpu = &gpus.allocation});
};

TEST_F(ServingGpuMemory, FetchesAWriteAndThenCopiesItIn) {
  stage(Direction::write);
  EXPECT_EQ(lane.chunks.at(0)->direction, Direction::read);
  std::fill_n(lane.chunks[0]->range.first->local, chunk_size, std::byte{'p'});
  complete_chunk();
  EXPECT_TRUE(lane.sent.empty());
  gpu.finish_job();
  EXPECT_EQ(lane.sent.at(0), join(Answer{.id = 1}));
  EXPECT_EQ(gpus.memory[0], std::byte{'p'});
}

TEST_F(ServingGpuMemory, CopiesAReadOutAndThenWritesIt) {
  stage(Direction::read);
  gpu.finish_job();
  EXPECT_EQ(*lane.chunks.at(0)->range.first->local, std::byte{'g'});
  complete_chunk();
  EXPECT_EQ(lane.sent.at(0), join(Answer{.id = 1}));
}

TEST_F(ServingGpuMemory, RefusesAWriteToMemoryThatIsFreedMeanwhile) {
  stage(Direction::write);
  gpus.is_freed = true;
  complete_chunk();
  EXPECT_EQ(lane.take<Answer>().refusal, Refusal::freed);
}

TEST_F(ServingGpuMemory, CopiesNothingOfAWriteThatThePeerHasGivenUp) {
  stage(Direction::write);
  complete_chunk(ChunkStatus::refused, Refusal::gone);
  EXPECT_EQ(lane.take<Answer>().refusal, Refusal::gone);
  EXPECT_TRUE(gpu.is_idle());
}

TEST_F(ServingGpuMemory, LosesItsPeerWhileCrossing) {
  stage(Direction::write);
  lose_peer();
  complete_chunk();
  EXPECT_TRUE(gpu.is_idle() && peer_down);
}

TEST_F(ServingGpuMemory, LosesItsPeerWhileCopying) {
  stage(Direction::read);
  lose_peer();
  EXPECT_FALSE(peer_down);
  gpu.finish_job();
  turn();
  EXPECT_TRUE(lane.chunks.empty() && peer_down);
}

TEST_F(ServingGpuMemory, AppliesAnAtomicOnTheGpu) {
  memory_server.on(Atomic{.id = 1, .key = key, .operand = 1});
  EXPECT_TRUE(lane.sent.empty());
  gpu.finish_job();
  EXPECT_EQ(join(lane.take<Answer>().value), filled(8, 'g'));
}

TEST_F(ServingGpuMemory, LendsADelegatedWriteToTheLaneAsARead) {
  DelegatedChunk& chunk = delegate();
  EXPECT_EQ(chunk.direction, Direction::read);
  EXPECT_EQ(chunk.range.first->local, gpus.memory.data() + 8);
  EXPECT_EQ(chunk.begin_use(), Refusal::none);
  EXPECT_FALSE(domain->keys.is_quiet(key));
  chunk.on_end(ChunkStatus::done);
  EXPECT_TRUE(domain->keys.is_quiet(key));
  EXPECT_EQ(lane.sent.at(0), join(Answer{.id = 1}));
}

TEST_F(ServingGpuMemory, HoldsALostPeerUntilTheLaneReturnsADelegatedChunk) {
  DelegatedChunk& chunk = delegate();
  lose_peer();
  EXPECT_FALSE(peer_down);
  chunk.on_end(ChunkStatus::dropped);
  turn();
  EXPECT_TRUE(peer_down);
}

}  // namespace
}  // namespace weft::detail
