// A line: one queue pair on a rail, for packets or for chunks. It is never mended: a new one takes its place.
#pragma once

#include "transports/lane.hpp"
#include "transports/untrusted.hpp"
#include "transports/verbs/queue_pair.hpp"

namespace weft::detail::verbs {

class Descriptor;

class LineSink {
 public:
  virtual void on_packet(Bytes packet) = 0;
  virtual void on_offence(Offence offence) = 0;
  /// A line for packets has credits or room again, or has had sends acknowledged.
  virtual void on_send_progress() = 0;
  virtual void on_moved(Chunk& chunk, const Descriptor& target, ChunkStatus status) = 0;
  virtual void on_released(Chunk& chunk) = 0;
  /// With no outcome, it was not applied, and another line may take it.
  virtual void on_atomic(LaneAtomic& atomic, std::optional<LaneAtomic::Outcome> outcome, std::uint64_t before) = 0;
  /// The peer's card has refused a door of `target`.
  virtual void on_shut_door(const Descriptor& target) = 0;
  /// A slower way has to stand in.
  virtual void on_detour(const std::string& reason) = 0;

 protected:
  ~LineSink() = default;
};

class Line : protected QueuePair::Owner, Immovable {
 public:
  struct Wiring {
    LineSink& sink;
    Callback on_news;  ///< Its first request has completed, or it has a fault. Only take note.
  };

  virtual ~Line() {
    pair_->stop();
    CompletionQueue& queue = pair_->queue();
    if (pair_->address().credits != 0) queue.bury(std::move(pair_));
  }

  [[nodiscard]] QueuePair& pair() const noexcept { return *pair_; }
  /// Once its pair has been stopped and has drained: hands back the work that it may, and says whether that was all.
  /// Until `is_shut_at_peer`, what it wrote may still land.
  virtual bool give_back(bool /*is_shut_at_peer*/, ChunkStatus /*status*/) { return true; }

 protected:
  Line(const QueuePair::Site& site, const Wiring& wiring, bool takes_packets)
      : loop_(site.hub.loop),
        sink_(wiring.sink),
        on_news_(wiring.on_news),
        pair_(std::make_unique<QueuePair>(site, static_cast<Owner&>(*this), takes_packets)) {}

  void on_fault() final { on_news_(); }
  void note_completion() {
    if (!std::exchange(has_completed_, true)) on_news_();
  }

  EventLoop& loop_;
  LineSink& sink_;

 private:
  Callback on_news_;
  bool has_completed_ = false;
  std::unique_ptr<QueuePair> pair_;
};

}  // namespace weft::detail::verbs
