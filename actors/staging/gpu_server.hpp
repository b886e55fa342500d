// Does the GPU work that a peer asks for: copies between this context's GPU memory and the peer's staging buffer
// (`Staged`), copies through a mapping of the peer's memory (`Delegated`), and atomics on GPU memory.
#pragma once

#include "actors/transfer/transfer_router.hpp"
#include "transports/api/gpu_lane.hpp"

namespace weft::detail {

class GpuServer : Immovable {
 public:
  /// `gpu_lane` is null if the connection has none.
  GpuServer(TransferRouter& router, GpuLane* gpu_lane) noexcept;
  ~GpuServer();

  ProtocolViolation on(const Staged& frame, Bytes rest);
  ProtocolViolation on(const Delegated& frame, Bytes extents);
  /// Takes an atomic on GPU memory, whose key and word have been checked.
  ProtocolViolation on(const Atomic& frame);
  /// The connection has ended. The peer is held until the GPU has finished what it began.
  void end();

 private:
  struct KeyUses;
  class Task;
  class ChunkTask;
  class AtomicTask;
  class DelegatedTask;
  Uses& uses();
  void start_atomics();

  PeerServices& peer_;
  TransferRouter& router_;
  GpuLane* gpu_lane_;
  std::shared_ptr<KeyUses> key_uses_;
  List<ChunkTask> chunks_;
  List<AtomicTask> waiting_atomics_;
  std::size_t chunk_count_ = 0;
  std::size_t atomic_count_ = 0;
  unsigned running_atomics_ = 0;
  std::size_t delegated_count_ = 0;
};

}  // namespace weft::detail
