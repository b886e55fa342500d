// The payload of a small message from GPU memory, copied to the host so that it can go eagerly.
#pragma once

#include "actors/transfer/arguments.hpp"
#include "actors/worker/peer.hpp"
#include "actors/worker/worker_core.hpp"

namespace weft::detail {

class HostCopy final : public Pooled, Immovable {
 public:
  /// Copies overlap for this many messages that wait in line. It bounds the pinned memory of a long one.
  static constexpr unsigned most_ahead = 128;

  /// `on_done` is called once, from the loop. Until then this must not be destroyed.
  HostCopy(Peer& peer, const HeldBytes& payload, Callback on_done) : peer_(peer), job_(on_done), failed_(on_done) {
    peer.hold();
    ++peer.send_queue.downloads;
    const std::uint8_t device = payload.gpu()->device;
    if (Result<PinnedBlock> bytes = try_pin(device, payload.size)) {
      bytes_ = std::move(*bytes);
      const GpuCopy copy{bytes_.data(), payload.data, payload.size};
      peer.worker.gpu().copy(job_, device, GpuMove::to_host, {&copy, 1});
    } else {
      job_.failure = bytes.failure();
      peer.loop.defer(failed_);
    }
  }
  ~HostCopy() {
    --peer_.send_queue.downloads;
    peer_.let_go();
  }

  [[nodiscard]] bool is_running() const noexcept { return job_.is_running() || failed_.is_linked(); }
  [[nodiscard]] const Error& failure() const noexcept { return job_.failure; }
  [[nodiscard]] std::byte* data() const noexcept { return bytes_.data(); }

 private:
  Peer& peer_;
  PinnedBlock bytes_;
  GpuJob job_;
  Deferred failed_;
};

}  // namespace weft::detail
