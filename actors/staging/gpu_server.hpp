// Serves a peer's staged chunks and atomics on this context's GPU memory, and the chunks that it delegates.
#pragma once

#include <memory>

#include "actors/wire/frames.hpp"

namespace weft::detail {

class Peer;

class GpuServer : Immovable {
 public:
  explicit GpuServer(Peer& peer) noexcept;
  ~GpuServer();

  ProtocolViolation on(const Staged& frame, Bytes rest);
  ProtocolViolation on(const Delegated& frame, Bytes extents);
  /// For a word that is in GPU memory.
  ProtocolViolation on(const Atomic& frame);
  /// The connection has ended. The peer is held until the GPU has finished what it began.
  void end();

 private:
  class InFlight;
  class Task;
  class ChunkTask;
  class AtomicTask;
  class DelegatedTask;
  InFlight& in_flight();
  void start_atomics();

  Peer& peer_;
  std::shared_ptr<InFlight> in_flight_;
  List<ChunkTask> chunks_;
  List<AtomicTask> waiting_atomics_;
  unsigned chunk_count_ = 0;
  std::size_t waiting_count_ = 0;
  unsigned running_atomics_ = 0;
  std::size_t delegated_count_ = 0;
};

}  // namespace weft::detail
