// The target's side of packed puts, packed reads and atomics: it checks each against its key, and carries it out.
#pragma once

#include "actors/staging/gpu_server.hpp"
#include "actors/wire/outbox.hpp"

namespace weft::detail {

class MemoryServer final : public Outbox::Source, Immovable {
 public:
  MemoryServer(Outbox& outbox, KeyTable& keys, const Capabilities& lane) noexcept
      : outbox_(outbox), keys_(keys), max_frame_(lane.max_frame), has_shared_frames_(lane.has_shared_frames) {}
  ~MemoryServer() { waiting_.clear_and_dispose(std::default_delete<WaitingRead>{}); }

  ProtocolViolation on(const Packed& frame, Bytes rest) {
    return frame.kind == FrameKind::packed_put ? put(frame, rest) : read(frame, rest);
  }
  /// One on GPU memory is checked here and passed on.
  ProtocolViolation on(const Atomic& frame, GpuServer& gpu_server);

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

  Outbox& outbox_;
  KeyTable& keys_;
  std::size_t max_frame_;
  bool has_shared_frames_;
  List<WaitingRead> waiting_;
  unsigned waiting_count_ = 0;
  std::uint64_t refused_put_ = 0;
};

}  // namespace weft::detail
