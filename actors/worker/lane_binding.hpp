// One lane of a peer, with its striper: it passes what the lane says on to the actor that it concerns.
#pragma once

#include "actors/worker/peer.hpp"

namespace weft::detail {

class Peer::LaneBinding final : public LaneSink {
 public:
  LaneBinding(Peer& peer, std::unique_ptr<Lane> attached) : lane(std::move(attached)), striper(*lane), peer_(peer) {}

  [[gnu::cold, gnu::noinline]] void end_for(ProtocolViolation violation) { on_lost(error_for(violation)); }

  std::unique_ptr<Lane> lane;
  Striper striper;
  bool is_closed = false;

 private:
  bool on_frame(Bytes frame) override;
  void on_room() override { peer_.outbox.on_room(); }
  void on_sent(std::uint64_t mark) override { peer_.send_queue.on_sent(mark); }
  void on_chunk(Chunk& chunk, ChunkStatus status) override { striper.on(chunk, status); }
  void on_released(Chunk& chunk) override { Striper::on_released(chunk); }
  void on_change() override {
    peer_.select();
    striper.on_change();
  }
  void on_path_lost(const std::string& reason) override;
  void on_fallback(const std::string& reason) override { peer_.note_fallback(reason); }
  void on_lost(const Error& cause) override;
  void on_closed() override {
    is_closed = true;
    peer_.review_soon();
  }
  [[nodiscard]] std::uint64_t small_messages() const noexcept override {
    using enum OperationKind;
    std::uint64_t count = 0;
    for (const OperationKind kind : {send, receive, active_send, active_receive})
      count += peer_.metrics.usual(kind).operations;
    return count;
  }

  Peer& peer_;
};

}  // namespace weft::detail
