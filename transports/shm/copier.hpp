// The copies of an shm lane: those that this end makes for itself, and those that it makes at the peer's request.
//
// A remote copy is a chunk that one end asks the other to copy. It lets two cores share a large transfer, and it is how
// heap memory is written: only ever by its owner. The request travels as a frame, and its state is a word in shared
// memory. That word is also the `Permit` for the copy, so the requester can stop one that has begun.
//
// Nothing stops a pull that is inside the kernel. If one outlasts its grace period, the requester takes its source back
// and marks it as overdue. The puller then wipes what it has read, and until it has, the chunk counts as in flight.
#pragma once

#include "transports/shm/control_socket.hpp"

namespace weft::detail::shm {

enum Method : std::uint8_t {
  by_mapping,       ///< The remote memory is mapped here.
  by_peer_mapping,  ///< The local memory is mapped there.
  by_pull,          ///< Neither: the owner of the destination calls process_vm_readv.
};

/// The shared word of one remote copy: a ticket that tells it from earlier ones in its slot, a phase, and once it is
/// over, how it went.
struct CopyState {
  enum Phase : std::uint8_t { idle, posted, copying, withdrawn, over, overdue };
  Phase phase = idle;
  ChunkStatus status = ChunkStatus::done;
  Refusal refusal = Refusal::none;
  std::uint32_t ticket = 0;

  [[nodiscard]] std::uint64_t pack() const noexcept {
    return (std::uint64_t{ticket} << 32U) | (static_cast<unsigned>(refusal) << 16U) |
           (static_cast<unsigned>(status) << 8U) | phase;
  }
  static CopyState unpack(std::uint64_t word) noexcept {
    return {static_cast<Phase>(word & 7U), static_cast<ChunkStatus>((word >> 8U) & 7U),
            static_cast<Refusal>((word >> 16U) & 7U), static_cast<std::uint32_t>(word >> 32U)};
  }
};

/// The frame that asks for a remote copy. Pieces follow it.
struct CopyRequest {
  struct Piece {
    std::uint64_t place;  ///< In the requester's memory: an offset in `file`, or an address if there is none.
    Extent extent;
  };
  Handle key;
  std::uint64_t file;
  std::uint32_t ticket;
  std::uint8_t index;
  Direction direction;  ///< As the requester sees it.
  std::uint8_t is_streaming;
  std::uint8_t unused;
};
static_assert(sizeof(CopyRequest) == 32 && sizeof(CopyRequest::Piece) == 24);

class Copier : Immovable {
 public:
  struct Outcome {
    ChunkStatus status = ChunkStatus::done;
    Refusal refusal = Refusal::none;
    int pull_error = 0;                     ///< Set if the kernel has stopped allowing process_vm_readv.
    ProtocolViolation violation = nullptr;  ///< Set if the peer's request is malformed.
    const char* fallback = nullptr;         ///< Why the chunk is unusable, if that has not been reported elsewhere.
  };

  Copier(KeyTable& keys, const RingLink& link, PeerMemory& memory, ControlSocket& control) noexcept
      : keys_(keys), link_(link), memory_(memory), control_(control) {}

  /// Nothing if the chunk must wait for its memory file, which has been asked for.
  std::optional<Outcome> copy(const Chunk& chunk);
  /// Does what the peer asks in `frame`, unless it has taken the request back.
  Outcome copy_for_peer(Bytes frame, bool may_pull);
  /// Whether the last request that was served asked for bulk data.
  [[nodiscard]] bool has_served_bulk() const noexcept { return has_served_bulk_; }

  static std::size_t request_size(const Chunk& chunk) noexcept {
    return sizeof(CopyRequest) + chunk.range.count * sizeof(CopyRequest::Piece);
  }
  static void write_request(std::byte* frame, const Chunk& chunk, std::size_t index, std::uint32_t ticket) noexcept;

 private:
  Outcome serve(const CopyRequest& request, Bytes pieces, const Permit& permit, bool may_pull);
  Outcome pull(const Permit* permit);
  [[nodiscard]] bool is_overdue(const CopyRequest& request) const noexcept;

  KeyTable& keys_;
  const RingLink& link_;
  PeerMemory& memory_;
  ControlSocket& control_;
  bool has_served_bulk_ = false;
  PoolVector<iovec> local_;
  PoolVector<iovec> remote_;
};

}  // namespace weft::detail::shm
