// The queue pair of one path. It turns chunks into RDMA writes and reads.
//
// A write's completion says only that the peer's card has the bytes, and nothing orders two queue pairs. So a chain
// with writes ends in a small read, which cannot pass them. When that completes they are in memory, and a signal may
// follow on any other queue pair or lane.
#pragma once

#include "transports/verbs/queue_pair.hpp"
#include "transports/verbs/rkey_cache.hpp"

namespace weft::detail::verbs {

/// Copying a bare buffer costs about 0.1 ns a byte. Registering it and taking that back costs about 25 us, and less
/// than a third of that a byte.
inline constexpr std::uint64_t worth_registering = 256 * kib;

class BulkQp final : public QueuePair {
 public:
  explicit BulkQp(const Setup& setup) : QueuePair(setup) {}
  ~BulkQp() override;

  /// These queue work that the caller has checked against `target`. It starts at the next `flush`.
  void submit(Chunk& chunk, const RemoteMemory& target);
  void submit(LaneAtomic& atomic, const RemoteMemory& target);
  void flush();
  void flush_soon() noexcept { loop_.defer(flush_); }
  [[nodiscard]] bool is_idle() const noexcept { return in_flight_.empty(); }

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
  /// One chunk or one atomic, which may take many work requests.
  struct Job : Link<Job>, Pooled {
    enum class State : std::uint8_t {
      queued,
      begun,     ///< The card has some of its requests.
      released,  ///< The card is done with it, and it waits for the peer to close its end of the queue pair.
    };
    [[nodiscard]] bool has_begun() const noexcept { return state != State::queued; }
    Job(BulkQp& owner, const RemoteMemory& reply) noexcept : qp(owner), target(&reply) {}
    ~Job() { qp.queue().buffers().give_back(buffers); }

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
    PoolVector<Registration> registrations;
  };

  struct RemoteAddress {
    std::uint64_t address;
    std::uint32_t key;
  };

  [[nodiscard]] RemoteAddress flush_word() const noexcept { return {peer_.flush_address, peer_.flush_key}; }
  [[nodiscard]] bool has_room_for(const Job& job) const noexcept;
  void chain(Job& job);
  void chain_piece(Job& job);
  void chain_atomic(Job& job);
  ibv_sge local_sge(Job& job, std::byte* data, std::uint64_t size);
  ibv_sge bounce(Job& job, std::byte* data, std::uint64_t size);
  void end_chain();
  void on_completed() override;
  void complete(Job& job, ChunkStatus status, LaneAtomic::Outcome outcome);
  void check_abandoned();

  List<Job> queued_;
  List<Job> in_chain_;
  List<Job> in_flight_;
  // Of the chain that is being built.
  std::uint64_t chain_bytes_ = 0;
  std::optional<RemoteAddress> flush_at_;  // Where its closing read goes, if it has writes.
  const RemoteMemory* gpu_target_ = nullptr;
  const Job* last_job_ = nullptr;  // The job whose last request may take another piece.
  std::uint64_t last_size_ = 0;
  Error fallback_cause_;
  Deferred flush_{Callback::to<&BulkQp::flush>(this)};
  Timer abandon_timer_{Callback::to<&BulkQp::check_abandoned>(this)};
};

}  // namespace weft::detail::verbs
