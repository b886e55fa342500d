// The queue pair of one path. It turns chunks into RDMA writes and reads.
//
// A write's completion says only that the peer's card has the bytes, and nothing orders two queue pairs. So a chain
// with writes ends in a flush, which cannot pass them: an atomic on a word of the peer's card, or else a strictly
// ordered write and a read, as in gpu_flush.hpp. When that completes they are in memory, and a signal may follow on any
// other queue pair or lane.
//
// A signal that does not wait for that is raised by the peer, once it has counted the *marks* of all the put's chunks.
// A mark is the tally, as the immediate of a chunk's last write. It takes one of the gate's receives. A chunk that
// finds none free goes without, so that no write ever waits for the peer's worker.
#pragma once

#include "transports/verbs/queue_pair.hpp"
#include "transports/verbs/rkey_cache.hpp"

namespace weft::detail::verbs {

class BulkQp final : public QueuePair {
 public:
  explicit BulkQp(const Setup& setup)
      : QueuePair(setup),
        registrar_(setup.resources.registrar),
        worker_paths_(setup.resources.paths),
        registrations_(setup.resources, Callback::to<&BulkQp::unpark>(this)) {
    ++worker_paths_;
  }
  ~BulkQp() override;

  /// These queue work that the caller has checked against `target`. It starts at the next `flush`.
  void submit(Chunk& chunk, const RemoteMemory& target);
  void submit(LaneAtomic& atomic, const RemoteMemory& target);
  void flush();
  void flush_soon() noexcept { loop_.defer(flush_); }
  [[nodiscard]] bool is_idle() const noexcept { return in_flight_.empty(); }

  /// Takes the peer's `marks_taken` or `marks_done`.
  void on(ControlType type, std::uint32_t count) noexcept {
    (type == ControlType::marks_taken ? marks_taken_ : marks_stale_) = count;
  }

  /// Gives up on a chunk of any bulk queue pair. True if its local bytes are free at once.
  static bool abandon(Chunk& chunk);
  bool give_back(bool is_closed_at_peer, ChunkStatus status) override;

 private:
  /// Bytes that a read has left in a buffer, and where they belong.
  struct BounceCopy {
    std::byte* to;
    const std::byte* from;
    std::uint64_t size;
  };
  /// How the card reaches a chunk's segments, from `first` on.
  struct Stretch {
    [[nodiscard]] bool is_copied() const noexcept { return !range && on_demand == nullptr; }

    const Segment* first;
    Ref<RegisteredRange> range;
    const Registration* on_demand;
  };
  /// One chunk or one atomic, which may take many work requests.
  struct Job : Link<Job>, Pooled {
    enum class State : std::uint8_t {
      parked,  ///< Its memory is being registered.
      queued,
      begun,     ///< The card has some of its requests.
      released,  ///< The card is done with it, and it waits for the peer to close its end of the queue pair.
    };
    [[nodiscard]] bool has_begun() const noexcept { return state > State::queued; }
    Job(BulkQp& owner, const RemoteMemory& reply) noexcept : qp(owner), target(&reply) {}
    ~Job() { qp.drop_buffers(*this); }

    BulkQp& qp;
    Ref<const RemoteMemory> target;
    Chunk* chunk = nullptr;
    LaneAtomic* atomic = nullptr;  // Set if `chunk` is not.
    SegmentRange rest;
    ChunkStatus status = ChunkStatus::done;
    State state = State::queued;
    // Sequence numbers: of the request before its first, of its last, and of the end of that chain.
    std::uint32_t before = 0;
    std::uint32_t last = 0;
    std::uint32_t done_at = 0;
    BufferList buffers;
    PoolVector<BounceCopy> bounce_copies;
    PoolVector<Stretch> stretches;
    std::size_t stretch = 0;            // The one that is being chained.
    GpuFlush* gpu_flush = nullptr;      // For a read into GPU memory.
    std::optional<std::uint32_t> mark;  // How many this queue pair had posted, with its own.
  };

  bool try_prepare(Job& job);
  void find_stretches(Job& job);
  void refuse(Job& job, const Error& cause);
  void unpark();
  /// A card with atomics relaxes the order of writes to its host, also for a peer that can send it none.
  [[nodiscard]] bool flushes_by_write(std::uint8_t gpu) const noexcept {
    return gpu != 0 || (peer_.has_atomics != 0 && address().has_atomics == 0);
  }
  /// The places that its chain keeps for the flush.
  [[nodiscard]] unsigned flush_requests(const Job& job) const noexcept {
    return flushes_by_write(job.target->gpu) ? 2 : 1;
  }
  [[nodiscard]] bool has_room_for(const Job& job) const noexcept;
  void chain(Job& job);
  void chain_piece(Job& job);
  void chain_atomic(Job& job);
  void add_mark(Job& job);
  void add_flush();
  ibv_sge local_sge(Job& job, std::byte* data, std::uint64_t size);
  ibv_sge bounce(Job& job, std::byte* data, std::uint64_t size);
  void add_buffer(Job& job);
  void drop_buffers(Job& job) noexcept;
  void finish_copies(Job& job) noexcept;
  void end_chain();
  void on_mark(std::uint32_t immediate) override;
  bool has_port_changed();
  void on_completed() override;
  void complete(Job& job, ChunkStatus status, LaneAtomic::Outcome outcome);
  void check_abandoned();

  Registrar& registrar_;
  unsigned& worker_paths_;
  WorkerResources::TaskWait registrations_;
  const std::uint64_t port_events_ = queue().card().port_events();
  List<Job> parked_;
  List<Job> queued_;
  List<Job> in_chain_;
  List<Job> in_flight_;
  unsigned buffers_held_ = 0;  // By all its jobs.
  // Of the chain that is being built.
  std::uint64_t chain_bytes_ = 0;
  bool has_writes_ = false;
  std::uint8_t gpu_ = 0;  // The target's, as in `RkeyReply`.
  RemoteAddress gpu_word_;
  const Job* last_job_ = nullptr;  // The job whose last request may take another piece.
  std::uint64_t last_size_ = 0;
  // Counts of marks: this side's, and the peer's.
  std::uint32_t marks_posted_ = 0;
  std::uint32_t marks_taken_ = 0;
  std::uint32_t marks_heard_ = 0;
  std::uint32_t marks_stale_ = 0;
  Error fallback_cause_;
  Deferred flush_{Callback::to<&BulkQp::flush>(this)};
  Timer abandon_timer_{Callback::to<&BulkQp::check_abandoned>(this)};
};

}  // namespace weft::detail::verbs
