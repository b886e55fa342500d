// Which key-table entries a GPU is copying through, so that their owner can tell when it has stopped.
//
// The GPU itself marks its work as done, on a board in shared memory. So the owner never has to wait for the worker
// that started the work, which may be asleep, stopped, or the very thread that is asking.
//
// Nor does it wait for a kernel that has not begun, whose process may be stopped just before the launch. It vetoes
// that. Each of the three stores and then loads, so one of any two sees the other:
//
//   the worker   publishes the kernel's ticket      checks the key
//   the kernel   says on the board that it runs     looks for a veto, and then copies nothing
//   the owner    withdraws the key                  finds the ticket
//                vetoes the ticket                  waits if the board says that a kernel runs
#pragma once

#include <array>
#include <atomic>

#include "engine/support/containers.hpp"
#include "engine/support/system.hpp"

namespace weft::detail {

/// Names one piece of GPU work: a line of the board, and the count that the line reaches when it is done.
using Ticket = std::uint64_t;

/// One for each process. Each stream has a line.
struct CompletionBoard {
  static constexpr std::uint32_t capacity = 4096;
  static constexpr Ticket done = 0;
  static constexpr Ticket not_started = ~Ticket{0};

  struct alignas(cache_line) Line {
    std::uint64_t count;
    std::uint64_t begun;  ///< What `count` will be after the latest kernel that has looked for a veto.
  };
  std::array<Line, capacity> lines;
  std::atomic<std::uint8_t> has_kernels;  ///< On any of its GPUs.

  static constexpr Ticket ticket(std::uint32_t line, std::uint64_t count) noexcept { return count * capacity + line; }
  /// Acquire: the work's writes to host memory happen before whatever follows.
  [[nodiscard]] std::uint64_t count(std::uint64_t line) const noexcept {
    return __atomic_load_n(&lines[line].count, __ATOMIC_ACQUIRE);
  }
  [[nodiscard]] bool is_done(Ticket ticket) const noexcept { return count(ticket % capacity) >= ticket / capacity; }
  /// Whether a kernel that has looked for a veto is still running on the ticket's line.
  [[nodiscard]] bool is_running(Ticket ticket) const noexcept {
    // Sequentially consistent: it follows the veto.
    const std::uint64_t begun = __atomic_load_n(&lines[ticket % capacity].begun, __ATOMIC_SEQ_CST);
    return begun > count(ticket % capacity);
  }
};

/// One for each process, which the peers that it trusts write to. For each line of its board, the count up to which
/// kernels must not copy. The worker checks the keys of a vetoed kernel again, and repeats what is still allowed.
struct Vetoes {
  std::array<std::uint64_t, CompletionBoard::capacity> counts;

  // Sequentially consistent, as the file's head explains.
  void add(Ticket ticket) noexcept {
    const std::atomic_ref word{counts[ticket % CompletionBoard::capacity]};
    const std::uint64_t count = ticket / CompletionBoard::capacity;
    for (std::uint64_t seen = word; seen < count && !word.compare_exchange_weak(seen, count);) continue;
  }
  [[nodiscard]] bool cover(Ticket ticket) const noexcept {
    return __atomic_load_n(&counts[ticket % CompletionBoard::capacity], __ATOMIC_SEQ_CST) >=
           ticket / CompletionBoard::capacity;
  }
};

/// Written by one worker, and read by any thread of the owner. It starts zeroed, and may lie in shared memory.
struct UseTable {
  static constexpr std::uint32_t capacity = 4096;
  static constexpr std::uint32_t most_jobs = 256;
  /// A job has a use for each of its keys.
  static constexpr std::uint32_t most_for_a_job = capacity - most_jobs;

  struct Use {
    std::atomic<std::uint64_t> entry;
    std::atomic<Ticket> ticket;
    std::atomic<std::uint8_t> heeds_veto;  // Not a bool, since the peer can put any value there.
  };
  std::atomic<std::uint32_t> extent;  ///< No use lies beyond.
  std::array<Use, capacity> uses;

  /// `entry` 0 asks about any. It vetoes the kernels that it finds, if it is given the `vetoes` of that board.
  [[nodiscard]] bool is_using(std::uint64_t entry, const CompletionBoard& board,
                              Vetoes* vetoes = nullptr) const noexcept {
    // Sequentially consistent: these follow the withdrawal, and pair with `Uses::begin` and `Uses::announce`.
    for (const Use& use : std::span{uses}.first(std::min(extent.load(), capacity))) {
      if (const std::uint64_t used = use.entry.load(); used == 0 || (entry != 0 && used != entry)) continue;
      const Ticket ticket = use.ticket.load();
      if (board.is_done(ticket)) continue;
      if (vetoes == nullptr || use.heeds_veto.load() == 0) return true;
      vetoes->add(ticket);
      if (board.is_running(ticket)) return true;
    }
    return false;
  }
};

/// The writer's side.
class Uses {
 public:
  explicit Uses(UseTable& table) noexcept : table_(table) {}

  [[nodiscard]] bool has_room(std::size_t uses) const noexcept {
    return extent_ - free_.size() + uses <= UseTable::capacity;
  }
  /// At most `UseTable::capacity` at once. Check afterwards that the entry still lives. With the ticket `done`,
  /// the use holds nobody up until it is announced.
  std::uint32_t begin(std::uint64_t entry, Ticket ticket = CompletionBoard::not_started) {
    if (free_.empty()) {
      free_.push_back(extent_++);
      table_.extent = extent_;
    }
    const std::uint32_t use = free_.back();
    free_.pop_back();
    // Sequentially consistent: either the owner sees this, or the check that follows sees the withdrawal.
    table_.uses[use].ticket.store(ticket, std::memory_order_release);
    table_.uses[use].entry = entry;
    return use;
  }
  /// Before a launch: the ticket of a kernel that heeds vetoes, or else `not_started`. Check afterwards that the entry
  /// still lives.
  void announce(std::uint32_t use, Ticket ticket) noexcept {
    table_.uses[use].heeds_veto.store(ticket != CompletionBoard::not_started ? 1 : 0, std::memory_order_relaxed);
    table_.uses[use].ticket = ticket;  // Sequentially consistent, as in `begin`. It also publishes the flag.
  }
  // Release, in both: the owner may free the memory as soon as it sees the work done.
  void started(std::uint32_t use, Ticket ticket) noexcept {
    table_.uses[use].ticket.store(ticket, std::memory_order_release);
  }
  void end(std::uint32_t use) {
    table_.uses[use].entry.store(0, std::memory_order_release);
    free_.push_back(use);
  }

 private:
  UseTable& table_;
  std::uint32_t extent_ = 0;
  PoolVector<std::uint32_t> free_;
};

}  // namespace weft::detail
