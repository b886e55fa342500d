// What travels on a tcp lane's sockets: records, each a head and what its type says follows.
#pragma once

#include <cstdint>

#include "engine/memory/key_table.hpp"
#include "transports/net/iovecs.hpp"

namespace weft::detail::tcp {

inline constexpr std::size_t max_frame = 136 * kib;
inline constexpr std::uint64_t max_chunk = 64 * mib;
/// Chunks that one end may have in flight on one socket, and on one of a long link.
inline constexpr unsigned path_depth = 64;
inline constexpr unsigned long_path_depth = 1024;
/// More than a jumbo frame holds, and less than TCP sends before its first acknowledgement.
inline constexpr std::size_t probe_size = 12 * kib;

/// The most that one system call may move, if a socket may move `budget` bytes in a turn. The slack keeps a record's
/// head from leaving a few bytes for another call.
constexpr std::uint64_t with_header_slack(std::uint64_t budget) noexcept { return budget + 24 * kib; }

struct Record {
  enum class Type : std::uint8_t {
    // These are numbered in one sequence, which any socket may carry. `size` bytes follow.
    frame,
    socket_closed,  ///< A `SocketId`: the sender has closed that socket, and asks the receiver to close it too.
    socket_fenced,  ///< A `SocketId`: the answer. Nothing more from that socket will reach memory.
    goodbye,        ///< The sender closes on purpose.
    // These belong to their socket. Answers come in the order of the requests.
    ping,
    pong,   ///< Also sent unasked, to acknowledge.
    write,  ///< A `Handle`, `extents` extents, and `size` bytes.
    read,   ///< A `Handle` and `extents` extents.
    data,   ///< The `size` bytes of a read. Its `done` follows.
    done,
    probe,  ///< `probe_size` bytes, which ask for an `echo` of as many.
    echo,
  };

  Type type = Type::frame;
  Refusal refusal = Refusal::none;
  std::uint16_t extents = 0;
  std::uint32_t size = 0;
  std::uint32_t number = 0;        ///< Of a numbered record. In a write: its tally.
  std::uint32_t acknowledged = 0;  ///< In numbered records and pongs: how many numbered ones the sender has had.

  [[nodiscard]] bool is_numbered() const noexcept { return type <= Type::goodbye; }
  [[nodiscard]] std::size_t padding() const noexcept { return type >= Type::probe ? probe_size : 0; }
};
static_assert(sizeof(Record) == 16);

struct SocketId {
  std::uint32_t index;
  std::uint32_t epoch;  ///< Counts the dials for that index.
};

/// Compares numbers that wrap.
constexpr bool is_before(std::uint32_t left, std::uint32_t right) noexcept {
  return static_cast<std::int32_t>(left - right) < 0;
}

}  // namespace weft::detail::tcp
