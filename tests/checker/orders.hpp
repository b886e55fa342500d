// What the checker's program tells its nodes, and what they report. Both are plain bytes, so they can cross processes.
//
// One node owns a pool of blocks, and the others are its peers, which put into the pool and read from it.
#pragma once

#include <weft/weft.hpp>

#include <array>
#include <bitset>
#include <chrono>
#include <cstdint>

namespace weft::checker {

using namespace std::chrono_literals;
using Duration = std::chrono::nanoseconds;

using NodeIndex = std::size_t;
inline constexpr NodeIndex owner = 0;
inline constexpr NodeIndex most_nodes = 4;

inline constexpr std::size_t pool_blocks = 12;
inline constexpr std::size_t most_blocks_in_move = 6;
inline constexpr std::size_t most_moves_of_peer = 4;  ///< In flight at once.

/// Orders are numbered from 1. Every byte that one writes bears its number as a stamp.
using Number = std::uint8_t;
/// The stamp of a peer's buffer once the future of its put or read has ended.
inline constexpr Number poison = 255;
/// No order has this number. It stands for a run of zeroes.
inline constexpr Number wiped = 0;
using Stamps = std::bitset<256>;

template <class T, std::size_t Capacity>
class Few {
 public:
  void push_back(T item) { items_.at(size_++) = item; }
  [[nodiscard]] const T* data() const noexcept { return items_.data(); }
  [[nodiscard]] const T* begin() const noexcept { return data(); }
  [[nodiscard]] const T* end() const noexcept { return data() + size_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  const T& operator[](std::size_t index) const { return items_.at(index); }

 private:
  std::array<T, Capacity> items_{};
  std::uint32_t size_ = 0;
};

using Blocks = Few<std::uint32_t, pool_blocks>;
using KeyBytes = Few<std::byte, 512>;

enum class Verb : std::uint8_t {
  // For the owner.
  share_counters,  ///< Gives the key of a region with a counter for each number.
  renew,           ///< Releases the pool `subject`, writes all blocks of the next, and gives its key.
  grant,           ///< Gives a key to `blocks` of the pool `subject`.
  revoke,          ///< The grant `subject`.
  write,           ///< Stores to `blocks`, as an application that reuses them.
  look,            ///< At `blocks`.
  await_counter,   ///< Of the move `subject`.
  cut,             ///< Ends all connections without waiting.
  // For a peer.
  connect,  ///< Leaves its connection, if it has one, and makes another.
  put,      ///< With no blocks and a note, it is a bare note.
  read,
  notify,
  flush,
  cancel,  ///< The call `subject`.
  audit,   ///< Checks that its free buffers hold only poison.
  // For either.
  idle,
};

enum class Form : std::uint8_t { single, list, pages };
enum class SignalKind : std::uint8_t { none, counter, note };
enum class Leaving : std::uint8_t { close, cut, drop };
enum class MemoryKind : std::uint8_t { heap, allocated, gpu, gpu_virtual, gpu_pool };

struct Order {
  Verb verb = Verb::idle;
  Number number = 0;
  Number subject = 0;
  Blocks blocks{};
  Form form = Form::single;  ///< Of a move or a grant.
  /// If not zero, the node stands still this long after it has begun the order, wherever it then is.
  Duration stop_after{};

  // Of a put or a read, which are the moves.
  Number key = 0;  ///< The order that gave its key.
  KeyBytes key_bytes{};
  bool is_table_key = false;
  Blocks places{};  ///< Where `blocks` lie among those of the key.
  SignalKind signal = SignalKind::none;
  KeyBytes counters{};
  bool must_be_visible = false;
  Duration timeout{};  ///< Zero for none.

  Leaving leaving = Leaving::close;
  MemoryKind memory = MemoryKind::heap;  ///< Of the next pool. If the last had this kind, it is registered again.
};

inline constexpr Errc no_failure{};  // NOLINT(bugprone-invalid-enum-default-initialization): no error has code 0.

struct Report {
  enum class Kind : std::uint8_t {
    ended,      ///< Each order ends once.
    signalled,  ///< At the owner, the move's note has come or its counter has moved.
    spoiled,    ///< The move's buffer was written after its future had ended.
    broke,      ///< At the owner, a connection has ended, though nobody had closed or lost it.
  };

  Kind kind = Kind::ended;
  Number number = 0;
  Number last_order = 0;  ///< The last that the node had begun.
  Errc failure = no_failure;
  bool is_outcome_unknown = false;
  Few<char, 240> message{};
  KeyBytes key_bytes{};
  /// What a look, a read, or the owner at a put's signal has found in each of its blocks.
  std::array<Stamps, pool_blocks> seen{};
};

}  // namespace weft::checker
