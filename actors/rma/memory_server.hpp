// The target's side of packed puts, packed reads and atomics: it checks each against its key, and carries it out.
#pragma once

#include "actors/staging/gpu_server.hpp"
#include "actors/transfer/cold_run.hpp"

namespace weft::detail {

class MemoryServer final : public Outbox::Source, Immovable {
 public:
  /// Atomics on GPU memory are checked here, and passed on to `gpu_server`.
  MemoryServer(PeerServices& peer, GpuServer& gpu_server) noexcept
      : Source(peer.outbox()), peer_(peer), gpu_server_(gpu_server) {}
  ~MemoryServer() { waiting_.clear_and_dispose(std::default_delete<WaitingRead>{}); }

  ProtocolViolation on(const Packed& frame, Bytes rest) {
    frame.is_bulk != 0 ? peer_.loop().note_bulk(frame.is_last == 0) : peer_.loop().note_urgent();
    return frame.kind == FrameKind::packed_put ? put(frame, rest) : read(frame, rest);
  }
  ProtocolViolation on(const Atomic& frame);
  /// How many frames of packed puts it has refused.
  [[nodiscard]] std::uint64_t refused_frames() const noexcept { return refused_frames_; }

 private:
  struct WaitingRead : Link<WaitingRead>, Pooled {
    Packed frame;
    std::uint64_t bytes;
    Block extents;
  };

  ProtocolViolation put(const Packed& frame, Bytes elements);
  ProtocolViolation read(const Packed& frame, Bytes extents);
  bool try_answer(const WaitingRead& request);
  bool pump() override;

  PeerServices& peer_;
  GpuServer& gpu_server_;
  List<WaitingRead> waiting_;
  std::uint64_t waiting_charge_ = 0;
  std::uint64_t refused_frames_ = 0;
  std::uint64_t refused_put_ = 0;  // The id of the latest, whose counter signal must not be applied.
  ColdRun puts_;
};

}  // namespace weft::detail
