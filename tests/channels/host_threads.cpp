// Host threads in place of a kernel's: a block is a few threads on a barrier.
#include "channels/machine.hpp"
#include "channels/player.hpp"

#include <algorithm>
#include <atomic>
#include <barrier>
#include <deque>
#include <thread>
#include <vector>

namespace weft::test::machine {
namespace {

/// What the threads of one block have in common.
struct Meeting {
  struct Agree {
    Meeting* meeting;
    void operator()() const noexcept { meeting->agreed = meeting->offered.exchange(0, std::memory_order_relaxed); }
  };

  explicit Meeting(std::uint32_t threads) : size(threads), barrier(threads, Agree{this}) {}

  std::uint32_t size;
  std::atomic<std::uint64_t> offered = 0;  // Relaxed: the barrier orders it.
  std::uint64_t agreed = 0;
  std::barrier<Agree> barrier;
};

class HostBlock {
 public:
  static constexpr bool spans_grid = false;

  HostBlock(Meeting& meeting, std::uint32_t rank) : meeting_(meeting), rank_(rank) {}
  HostBlock(const HostBlock&) = delete;
  HostBlock& operator=(const HostBlock&) = delete;
  /// As on a GPU, a thread that has left holds up no barrier.
  ~HostBlock() { meeting_.barrier.arrive_and_drop(); }

  [[nodiscard]] std::uint32_t rank() const { return rank_; }
  [[nodiscard]] std::uint32_t size() const { return meeting_.size; }
  void sync() const { meeting_.barrier.arrive_and_wait(); }
  [[nodiscard]] std::uint64_t share(std::uint64_t value) const {
    if (value != 0) meeting_.offered.store(value, std::memory_order_relaxed);
    sync();
    return meeting_.agreed;
  }

 private:
  Meeting& meeting_;
  std::uint32_t rank_;
};

class HostGrid : public HostBlock {
 public:
  static constexpr bool spans_grid = true;

  HostGrid(Meeting& meeting, std::uint32_t rank, std::uint32_t block, std::uint32_t blocks, std::uint64_t launch)
      : HostBlock(meeting, rank), block_(block), blocks_(blocks), launch_(launch) {}

  [[nodiscard]] std::uint32_t block() const { return block_; }
  [[nodiscard]] std::uint32_t blocks() const { return blocks_; }
  [[nodiscard]] std::uint64_t launch() const { return launch_; }
  std::uint32_t next_call() { return calls_++; }

 private:
  std::uint32_t block_;
  std::uint32_t blocks_;
  std::uint64_t launch_;
  std::uint32_t calls_ = 0;
};

}  // namespace

bool is_real() { return false; }

std::uint32_t resident_blocks(Level /*level*/, std::uint32_t /*threads*/) { return 4; }

void play(const Shape& shape, const Script& script) {
  static std::atomic<std::uint64_t> launches = 0;
  const std::uint64_t launch = ++launches;
  std::deque<Meeting> meetings;
  for (std::uint32_t block = 0; block < shape.blocks; ++block) meetings.emplace_back(shape.threads);

  const auto play_one = [&](std::uint32_t block, std::uint32_t rank) {
    if (shape.level == Level::thread) {
      device::Thread group;
      Player{group, script, block, block * shape.threads + rank}.play();
    } else if (shape.level == Level::grid) {
      HostGrid group{meetings[block], rank, block, shape.blocks, launch};
      Player{group, script, block, 0}.play();
    } else {
      HostBlock group{meetings[block], rank};
      Player{group, script, block, block}.play();
    }
  };
  // As on a GPU, further blocks start only when earlier ones have ended.
  const std::uint32_t resident = std::min(shape.blocks, resident_blocks(shape.level, shape.threads));
  std::vector<std::jthread> threads(std::size_t{resident} * shape.threads);
  for (std::uint32_t i = 0; i < threads.size(); ++i) {
    threads[i] = std::jthread{[&, i] {
      for (std::uint32_t block = i / shape.threads; block < shape.blocks; block += resident)
        play_one(block, i % shape.threads);
    }};
  }
}

}  // namespace weft::test::machine
