// Batches the writes and counter additions that GPU kernels post through one device list to one peer.
//
// One batch is in flight while the next fills, so batches grow with the load. Its writes go as one put that signals the
// first addition, and the other additions follow when that has completed. After a failure nothing more is sent.
#pragma once

#include <weft/device/handles.hpp>
#include <weft/endpoint.hpp>

#include "device/actor/batch.hpp"
#include "device/ipc/import.hpp"
#include "engine/memory/region_state.hpp"

namespace weft::detail::cuda {

device::Status status_for(const Error& cause) noexcept;
/// Tells kernels, unless they have been told something else before.
void announce(std::uint64_t& peer_status, device::Status status) noexcept;

class PostBatcher : Immovable {
 public:
  /// `peer` is empty for the context's own memory. Kernels learn of a refusal or a loss from `mine`, which is this
  /// peer's status, and from `whole`, which is the list's.
  PostBatcher(Endpoint peer, device::detail::PeerStatus& mine, device::detail::PeerStatus& whole) noexcept
      : peer_(std::move(peer)), mine_(mine), whole_(whole) {}

  [[nodiscard]] Peer* peer() const noexcept;
  std::vector<RemoteRegion> keys;
  /// Those that kernels write through themselves, so that nothing refuses them when one has died.
  std::vector<std::pair<Handle, std::shared_ptr<const Import>>> mapped_keys;

  /// The batch that takes operations now. Batches are numbered from 1.
  Batch& filling() {
    if (!filling_) filling_ = std::make_shared<Batch>();
    return *filling_;
  }
  [[nodiscard]] std::uint64_t filling_number() const noexcept { return started_ + 1; }
  [[nodiscard]] bool is_done(std::uint64_t number) const noexcept { return number <= finished_; }
  [[nodiscard]] bool is_idle() const noexcept { return started_ == finished_ && (!filling_ || filling_->empty()); }
  /// The batch does not wait for more.
  void hurry() noexcept { is_hurried_ = true; }
  /// Says whether it has moved on.
  bool advance(Clock::time_point now, std::chrono::nanoseconds timeout);

  /// Takes no more operations.
  void refuse(const Error& cause);
  /// An operation that was posted will not arrive.
  void lose(const Error& cause);
  [[nodiscard]] const Error& refusal() const noexcept { return refusal_; }
  [[nodiscard]] const Error& loss() const noexcept { return loss_; }
  /// For a worker that stops. What is on its way keeps its memory by itself.
  void abandon(const Error& cause);

 private:
  void send(Clock::time_point now);
  void send_additions();
  [[nodiscard]] const RemoteState* key_state(std::uint32_t key) const noexcept;
  [[nodiscard]] Signal signal_for(const Batch::Addition& addition) const;
  bool collect(Clock::time_point now, std::chrono::nanoseconds timeout);

  Endpoint peer_;
  device::detail::PeerStatus& mine_;
  device::detail::PeerStatus& whole_;
  std::shared_ptr<Batch> filling_;
  std::shared_ptr<Batch> flying_;
  PoolVector<Future<void>> futures_;
  std::uint64_t started_ = 0;
  std::uint64_t finished_ = 0;
  std::size_t most_segments_ = 0;  // In a recent batch.
  std::size_t next_addition_ = 0;
  bool is_hurried_ = false;
  Clock::time_point filling_since_;
  Clock::time_point sent_at_;
  Clock::time_point looked_at_;
  Error refusal_;
  Error loss_;
};

}  // namespace weft::detail::cuda
