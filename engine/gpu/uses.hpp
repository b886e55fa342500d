// Which key-table entries a GPU is copying through, so that their owner can tell when it has stopped.
//
// The GPU itself marks its work as done, on a board in shared memory. So the owner never has to wait for the worker
// that started the work, which may be asleep, stopped, or the very thread that is asking.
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
  };
  std::array<Line, capacity> lines;

  static constexpr Ticket ticket(std::uint32_t line, std::uint64_t count) noexcept { return count * capacity + line; }
  /// Acquire: the work's writes to host memory happen before whatever follows.
  [[nodiscard]] std::uint64_t count(std::uint64_t line) const noexcept {
    return __atomic_load_n(&lines[line].count, __ATOMIC_ACQUIRE);
  }
  [[nodiscard]] bool is_done(Ticket ticket) const noexcept { return count(ticket % capacity) >= ticket / capacity; }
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
  };
  std::atomic<std::uint32_t> extent;  ///< No use lies beyond.
  std::array<Use, capacity> uses;

  /// `entry` 0 asks about any.
  [[nodiscard]] bool is_using(std::uint64_t entry, const CompletionBoard& board) const noexcept {
    // Sequentially consistent: these follow the withdrawal, and pair with `Uses::begin`.
    for (const Use& use : std::span{uses}.first(std::min(extent.load(), capacity))) {
      const std::uint64_t used = use.entry.load();
      if (used != 0 && (entry == 0 || used == entry) && !board.is_done(use.ticket.load())) return true;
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
  /// At most `UseTable::capacity` at once. Check afterwards that the entry still lives.
  std::uint32_t begin(std::uint64_t entry) {
    if (free_.empty()) {
      free_.push_back(extent_++);
      table_.extent = extent_;
    }
    const std::uint32_t use = free_.back();
    free_.pop_back();
    // Sequentially consistent: either the owner sees this, or the check that follows sees the withdrawal.
    table_.uses[use].ticket.store(CompletionBoard::not_started, std::memory_order_relaxed);
    table_.uses[use].entry = entry;
    return use;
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
