// The payload of a small message from GPU memory, copied to the host so that it can go eagerly.
#pragma once

#include "actors/message/send_queue.hpp"
#include "actors/transfer/arguments.hpp"

namespace weft::detail {

class HostCopy final : public Pooled, Immovable {
 public:
  /// Whether a message that is not yet first in the queue may start its copy. The limit bounds the pinned memory.
  static bool may_start_early(const SendQueue& queue) noexcept { return queue.host_copies_ < 128; }

  /// `on_done` is called once, from the loop. Until then the copy must not be destroyed.
  HostCopy(SendQueue& queue, const HeldBytes& payload, Callback on_done)
      : queue_(queue), hold_(queue.peer()), job_(on_done), failed_(on_done) {
    const std::uint8_t device = payload.gpu()->device;
    if (Result<PinnedBlock> bytes = try_pin(device, payload.size)) {
      bytes_ = std::move(*bytes);
      const GpuCopy copy{bytes_.data(), payload.data, payload.size};
      queue.peer().gpu().copy(job_, device, GpuMove::to_host, {&copy, 1});
    } else {
      job_.failure = bytes.failure();
      queue.peer().loop().defer(failed_);
    }
    ++queue_.host_copies_;
  }
  ~HostCopy() { --queue_.host_copies_; }

  [[nodiscard]] bool is_running() const noexcept { return job_.is_running() || failed_.is_linked(); }
  [[nodiscard]] const Error& failure() const noexcept { return job_.failure; }
  [[nodiscard]] std::byte* data() const noexcept { return bytes_.data(); }

 private:
  SendQueue& queue_;
  PeerServices::Hold hold_;
  PinnedBlock bytes_;
  GpuJob job_;
  Deferred failed_;
};

}  // namespace weft::detail
