// What the two kinds of queue pair on a rail share: one carries packets, and the others chunks. A queue pair that has
// failed is never reset. A new one takes its place.
#pragma once

#include "transports/api/lane.hpp"
#include "transports/api/untrusted.hpp"
#include "transports/verbs/queue_pair.hpp"

namespace weft::detail::verbs {

class RemoteMemory;

class QpSink {
 public:
  virtual void on_packet(Bytes packet) = 0;
  virtual void on_violation(ProtocolViolation violation) = 0;
  /// A packet queue pair has credits or room again, or has had sends acknowledged.
  virtual void on_send_progress() = 0;
  virtual void on_chunk_done(Chunk& chunk, const RemoteMemory& target, ChunkStatus status) = 0;
  virtual void on_released(Chunk& chunk) = 0;
  /// Without an outcome the atomic was not applied, and may be posted on another queue pair.
  virtual void on_atomic(LaneAtomic& atomic, std::optional<LaneAtomic::Outcome> outcome, std::uint64_t before) = 0;
  /// The peer's card has refused an rkey of `target`.
  virtual void on_rkey_refused(const RemoteMemory& target) = 0;
  /// The card cannot reach some local memory, so its bytes are copied.
  virtual void on_copy_fallback(const std::string& reason) = 0;

 protected:
  ~QpSink() = default;
};

class RailQp : protected QueuePair::Owner, Immovable {
 public:
  struct Callbacks {
    QpSink& sink;
    Callback on_change;  ///< The first request has completed, or there is a fault. It must only schedule work.
  };

  virtual ~RailQp() {
    pair_->stop();
    CompletionQueue& queue = pair_->queue();
    if (pair_->address().credits != 0) queue.destroy_when_drained(std::move(pair_));
  }

  [[nodiscard]] QueuePair& pair() const noexcept { return *pair_; }
  /// Call this once the queue pair has stopped and drained. It completes its work with `status`, and says whether that
  /// was
  /// all. Writes that have begun are kept until `is_closed_at_peer`, because until then they may still land.
  virtual bool give_back(bool /*is_closed_at_peer*/, ChunkStatus /*status*/) { return true; }

 protected:
  RailQp(const QueuePair::Setup& setup, const Callbacks& callbacks, bool takes_packets)
      : loop_(setup.resources.loop),
        sink_(callbacks.sink),
        on_change_(callbacks.on_change),
        pair_(std::make_unique<QueuePair>(setup, static_cast<Owner&>(*this), takes_packets)) {}

  void on_fault() final { on_change_(); }
  void note_completion() {
    if (!std::exchange(has_completed_, true)) on_change_();
  }

  EventLoop& loop_;
  QpSink& sink_;

 private:
  Callback on_change_;
  bool has_completed_ = false;
  std::unique_ptr<QueuePair> pair_;
};

}  // namespace weft::detail::verbs
