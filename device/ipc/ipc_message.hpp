// What the two ends of a cuda_ipc lane tell each other over its Unix socket.
#pragma once

#include "device/cuda/driver.hpp"
#include "engine/memory/key_table.hpp"

namespace weft::detail::cuda {

struct IpcMessage {
  enum class Kind : std::uint8_t {
    board,       ///< Comes first, with the descriptor of the sender's board.
    request,     ///< Asks for the allocation or the memory file behind `key`.
    piece,       ///< Answers with all of it, or for virtual memory, with one physical allocation after the other.
    refusal,     ///< Answers that `key` is no good.
    unmappable,  ///< Answers that the driver will not export it, or with `Refusal::denied`, that the owner will not.
    vetoes,      ///< Comes before a request, with the descriptor of the sender's vetoes, if it trusts the peer.
  };

  Kind kind = Kind::board;
  Sharing sharing = Sharing::other;
  Refusal refusal = Refusal::none;
  std::uint8_t device = 0;  ///< The asker's GPU.
  std::uint32_t result = 0;
  std::uint64_t serial = 0;      ///< The asker's number for its request.
  std::uint64_t allocation = 0;  ///< Its id, or that of a memory file.
  Handle key{};
  std::uint64_t size = 0;
  std::uint64_t piece_offset = 0;
  std::uint64_t piece_size = 0;
  CUuuid gpu{};
  std::array<std::byte, 64> handle{};
};
static_assert(sizeof(IpcMessage) == 144);

}  // namespace weft::detail::cuda
