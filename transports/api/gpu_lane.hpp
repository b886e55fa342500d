// The cuda_ipc lane, as far as the actors know it beyond `Lane`: it also copies for a peer that cannot do so itself.
#pragma once

#include "transports/api/gpu.hpp"

namespace weft::detail {

/// A chunk of the peer's transfer. Its local bytes lie behind a key, and its own key is a window of the peer's.
class DelegatedChunk : public Chunk {
 public:
  /// Called just before each launch. Unless it refuses, the local bytes are in use from then on, and `on_started`
  /// follows.
  virtual Refusal begin_use() = 0;
  virtual void on_started(Ticket ticket) noexcept = 0;
  /// Called in place of the sink's `on_chunk`.
  virtual void on_end(ChunkStatus status) = 0;

 protected:
  ~DelegatedChunk() = default;
};

class GpuLane : public Lane {
 public:
  static constexpr std::string_view name = "cuda_ipc";
  /// A smaller operation between a GPU and the host is staged. The copy engines start sooner than a kernel does where
  /// two processes share a GPU, and nothing has to be pinned for it.
  static constexpr std::uint64_t least_with_host = 64 * kib;

  /// How the memory behind one of the peer's keys can be shared.
  [[nodiscard]] virtual Sharing sharing_of(const Handle& key) const noexcept = 0;
  /// Whether each end's GPUs reach such memory of the other end.
  [[nodiscard]] virtual bool can_map(Sharing sharing) const noexcept = 0;
  /// Whether the peer may map this side's memory through a window.
  [[nodiscard]] virtual bool trusts_peer() const noexcept = 0;
  /// Whether this side must leave a chunk to the peer: it writes through a grant or a window, which only a kernel may,
  /// and this process has loaded none.
  [[nodiscard]] virtual bool lacks_kernel_for(const Chunk& chunk) const = 0;
  /// False only if the peer is another process, and is known to have loaded none.
  [[nodiscard]] virtual bool peer_has_kernels() const noexcept = 0;
  /// Like `post`, for a chunk that the peer has delegated to this side.
  virtual void serve(DelegatedChunk& chunk) = 0;
};

/// The GPU whose kernels reach all of a chunk's local bytes: the one that holds them, or for which they are pinned.
std::optional<std::uint8_t> gpu_that_reaches(const Chunk& chunk) noexcept;

}  // namespace weft::detail
