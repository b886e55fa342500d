// The base of the stager and the delegator. To a striper each is one more lane, but it has no transport of its own: it
// turns each chunk into a job, which uses the GPU and the connection's other lanes.
#pragma once

#include "actors/peer/peer_services.hpp"
#include "engine/support/assert.hpp"

namespace weft::detail {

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
  class Job : public Link<Job>, public Pooled {
   public:
    virtual ~Job() = default;
    /// Says whether the chunk's local bytes are free. It may be called more than once.
    virtual bool abandon() = 0;

    Chunk& chunk;

   protected:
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
    /// Has the lane delete the job and complete its chunk, at the end of the turn.
    void complete(ChunkStatus status) noexcept {
      WEFT_ASSERT(!status_);
      status_ = status;
      peer_.loop().defer(lane_.report_);
    }

    PeerServices& peer_;

   private:
    friend SoftwareLane;
    SoftwareLane& lane_;
    std::optional<ChunkStatus> status_;
  };

  explicit SoftwareLane(PeerServices& peer) noexcept : peer_(peer) {}

  /// Jobs have been deleted, which may have made room for others.
  virtual void on_jobs_done() {}

  PeerServices& peer_;
  List<Job> jobs_;
  std::vector<std::string> fallbacks_;  ///< The sink is told of these before the next completion.

 private:
  void report() {
    for (const std::string& reason : std::exchange(fallbacks_, {})) sink_->on_fallback(reason);
    const auto is_complete = [](const Job& job) { return job.status_.has_value(); };
    // The sink may post or abandon chunks, so the search starts over after each.
    for (auto at = jobs_.begin(); (at = std::ranges::find_if(jobs_, is_complete)) != jobs_.end();) {
      Chunk& chunk = at->chunk;
      const ChunkStatus status = *at->status_;
      delete &*at;
      sink_->on_chunk(chunk, status);
    }
    on_jobs_done();
    if (is_closing_ && jobs_.empty()) sink_->on_closed();
  }

  LaneSink* sink_ = nullptr;
  bool is_closing_ = false;
  Deferred report_{Callback::to<&SoftwareLane::report>(this)};
};

}  // namespace weft::detail
