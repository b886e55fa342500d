// The stager and the delegator, and their base. To a striper each is one more lane, but it has no transport of its own:
// it turns each chunk into a job, which uses the GPU and the connection's other lanes. The peer's `GpuServer` answers.
#pragma once

#include "actors/transfer/transfer_router.hpp"
#include "engine/support/assert.hpp"
#include "transports/api/gpu_lane.hpp"

namespace weft::detail {

struct Staging {
  /// Chunks that one side may have in flight.
  static constexpr unsigned depth = 16;
  static constexpr std::uint64_t max_chunk = 4 * mib;
  static constexpr std::size_t max_segments = 4096;
  /// A write this small travels in the request, which saves a round trip.
  static constexpr std::uint64_t most_carried = 16 * kib;
};

struct Delegation {
  static constexpr std::uint64_t max_chunk = 64 * mib;
  static constexpr std::size_t max_segments = 2048;
  /// A chunk takes one request for each of its local regions, and so never more than this.
  static constexpr std::size_t most_requests = max_segments;
};

std::unique_ptr<Lane> make_stager(TransferRouter& router);
std::unique_ptr<Lane> make_delegator(PeerServices& peer, GpuLane& gpu_lane);

class SoftwareLane : public Lane {
 public:
  void start(LaneSink& sink) final { sink_ = &sink; }

  bool abandon(Chunk& chunk) final {
    chunk.is_abandoned = true;
    return std::ranges::find_if(jobs_, [&](const Job& job) { return &job.chunk == &chunk; })->abandon();
  }

  void close() final {
    is_closing_ = true;
    for (Job& job : jobs_) job.abandon();
    peer_.loop().defer(report_);
  }

 protected:
  static constexpr KindSet any_memory{MemoryKind::heap, MemoryKind::shared, MemoryKind::cuda};

  /// A chunk that passes through a contiguous buffer gathers, if it is a write, or scatters, if it is a read.
  class Job : public Link<Job>, public Pooled {
   public:
    virtual ~Job() = default;
    /// Says whether the chunk's local bytes are free. It may be called more than once.
    virtual bool abandon() = 0;

    Chunk& chunk;

   protected:
    enum class State : std::uint8_t {
      waiting,
      gathering,    ///< This side's GPU copies the segments into the buffer.
      crossing,     ///< The bytes are on their way to or from the peer.
      withdrawing,  ///< The windows are closed, but a copy through one may still be running.
      scattering,   ///< This side's GPU copies the buffer into the segments.
      done,
    };

    Job(SoftwareLane& lane, Chunk& lent) noexcept : chunk(lent), peer_(lane.peer_), lane_(lane) {
      lane.jobs_.push_back(*this);
    }

    [[nodiscard]] bool is_write() const noexcept { return chunk.direction == Direction::write; }
    /// The copies between the chunk's segments and a contiguous `buffer`: into that for a write, out of it for a read.
    [[nodiscard]] CopyList copies_through(std::byte* buffer) const {
      CopyList copies;
      copies.reserve_more(chunk.range.count);
      chunk.range.for_each([&](const Segment& segment) {
        copies.add(is_write() ? buffer : segment.local, is_write() ? segment.local : buffer, segment.size);
        buffer += segment.size;
      });
      return copies;
    }
    /// Has the GPU gather or scatter.
    void copy_on_gpu(std::uint8_t device, GpuMove move, std::byte* buffer, bool needs_kernel) {
      state_ = is_write() ? State::gathering : State::scattering;
      peer_.gpu().copy(gpu_job_, device, move, copies_through(buffer).all(),
                       needs_kernel && chunk.range.count > 1 ? CopyWay::by_kernel : CopyWay::cheapest);
    }
    virtual void cross() = 0;
    /// Has the lane delete the job and complete its chunk, at the end of the turn.
    void finish(ChunkStatus status) noexcept {
      WEFT_ASSERT(state_ != State::done);
      state_ = State::done;
      status_ = status;
      peer_.loop().defer(lane_.report_);
    }
    void fail(const Error& cause) {
      chunk.failure = cause;
      finish(ChunkStatus::failed);
    }

    PeerServices& peer_;
    State state_ = State::waiting;
    ChunkStatus status_ = ChunkStatus::done;  ///< What the chunk will complete with, as far as is known.

   private:
    friend SoftwareLane;
    void on_gpu() {
      WEFT_ASSERT(state_ == State::gathering || state_ == State::scattering);
      if (gpu_job_.failure) return fail(gpu_job_.failure);
      state_ == State::gathering&& status_ == ChunkStatus::done ? cross() : finish(status_);
    }

    SoftwareLane& lane_;
    GpuJob gpu_job_{Callback::to<&Job::on_gpu>(this)};
  };

  explicit SoftwareLane(PeerServices& peer) noexcept : peer_(peer) {}

  /// Called when jobs have been deleted, which may have made room for those that wait.
  virtual void start_jobs() {}

  PeerServices& peer_;
  List<Job> jobs_;
  std::vector<std::string> fallbacks_;  ///< The sink is told of these before the next completion.

 private:
  void report() {
    for (const std::string& reason : std::exchange(fallbacks_, {})) sink_->on_fallback(reason);
    const auto is_complete = [](const Job& job) { return job.state_ == Job::State::done; };
    // The sink may post or abandon chunks, so the search starts over after each.
    for (auto at = jobs_.begin(); (at = std::ranges::find_if(jobs_, is_complete)) != jobs_.end();) {
      Chunk& chunk = at->chunk;
      const ChunkStatus status = at->status_;
      delete &*at;
      sink_->on_chunk(chunk, status);
    }
    start_jobs();
    if (is_closing_ && jobs_.empty()) sink_->on_closed();
  }

  LaneSink* sink_ = nullptr;
  bool is_closing_ = false;
  Deferred report_{Callback::to<&SoftwareLane::report>(this)};
};

}  // namespace weft::detail
