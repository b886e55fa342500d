// Everything that the simulated cards hold. One thread owns it.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "orders.hpp"

namespace weft::simulated_verbs {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;

class File {
 public:
  explicit File(int descriptor = -1) noexcept : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File() {
    if (descriptor_ >= 0) ::close(descriptor_);
  }
  [[nodiscard]] int get() const noexcept { return descriptor_; }

 private:
  int descriptor_;
};

/// One open device.
struct Client {
  File socket;
  pid_t process = 0;
  unsigned card = max_cards;  ///< That many for one that only gives a test's orders.
  bool is_dead = false;
  File event_count{};
  std::deque<std::pair<ibv_event_type, std::uint32_t>> events{};
};

/// Where a card's access ends up.
struct Place {
  pid_t process = 0;
  std::uint64_t address = 0;
  std::shared_ptr<File> dma_buf{};  ///< Null for host memory.
  unsigned gpu = 0;
  bool is_relaxed = false;
  bool is_data_direct = false;

  /// These are false if the process has gone.
  [[nodiscard]] bool read(std::span<std::byte> bytes) const;
  [[nodiscard]] bool write(std::span<const std::byte> bytes) const;
};

/// A registration or a window.
struct Key {
  Client* owner = nullptr;
  std::uint32_t domain = 0;
  std::uint32_t key = 0;
  bool is_window = false;
  unsigned access = 0;
  std::uint64_t iova = 0, size = 0;
  Place start{};
  std::uint32_t pair = 0;    ///< Of a window that is bound.
  std::uint32_t region = 0;  ///< Likewise.
  unsigned windows = 0;      ///< Those bound to a registration.
};

struct CompletionQueue {
  Client* owner = nullptr;
  std::shared_ptr<CompletionRing> ring;
  File channel{};
  std::uint64_t cookie = 0;
};

struct ReceiveQueue {
  Client* owner = nullptr;
  std::uint32_t depth = 0;
  std::deque<Request> posted{};
};

struct Work {
  Request request;
  Time not_before;
  std::uint64_t moved = 0;
  ibv_wc_status status = IBV_WC_SUCCESS;
  bool needs_answer = true;
};

struct QueuePair {
  Client* owner = nullptr;
  std::uint32_t number = 0;
  order::MakePair made{};
  ibv_qp_attr attributes{};  ///< Its PSNs count requests, not packets.
  std::uint32_t ece_options = 0;
  ReceiveQueue receives{};
  std::deque<Work> sends{};
  std::size_t applied = 0;  ///< So many of `sends` wait only for their answer.
  Time not_before{};
  unsigned tries = 0;
  unsigned not_ready = 0;
  Time last_write_due{};

  [[nodiscard]] ibv_qp_state state() const noexcept { return attributes.qp_state; }
};

/// A write that has been acknowledged, and that its target does not see yet.
struct LateWrite {
  const Client* owner;
  std::uint32_t pair;
  unsigned card;
  Place place;
  std::vector<std::byte> bytes;
};

struct World {
  Fabric at_first;
  Fabric fabric;
  std::mt19937_64 random;
  std::map<int, Client> clients;      ///< By socket.
  std::map<std::uint32_t, Key> keys;  ///< By all of a key but its last byte.
  std::vector<std::uint32_t> dropped_keys;
  std::map<std::uint32_t, CompletionQueue> completion_queues;
  std::map<std::uint32_t, ReceiveQueue> receive_queues;
  std::map<std::uint32_t, QueuePair> pairs;
  std::uint32_t last_handle = 16;
  std::set<std::uint32_t> busy_pairs;
  std::multimap<Time, LateWrite> late_writes;
  std::vector<LateWrite> hidden_gpu_writes;
  std::array<Time, max_cards> busy_until{};
  std::map<pid_t, std::uint64_t> pinned_bytes;
  Usage totals;
  bool has_complained = false;
};

inline World world;

/// Reports a use of the verbs that a real card would punish, which fails the run.
void complain(const Client& client, std::string_view what);

// objects.cpp
/// Carries out an order. What follows the answer goes to `more`.
Answer obey(Client& client, const Order& order, std::span<const std::byte> rest, File file,
            std::vector<std::byte>& more);
void forget(Client& client);
void set_fabric(const Fabric& fabric);
void raise_event(Client& client, ibv_event_type type, std::uint32_t pair = 0);

// memory.cpp
/// Empty unless `key` gives that queue pair those rights there. Remote rights may come from a window.
std::optional<Place> translate(const QueuePair& pair, std::uint32_t key, std::uint64_t address, std::uint64_t size,
                               unsigned rights);
/// `may_linger` for a write that no completion follows on this side. False if the process has gone.
bool store(QueuePair& pair, const Place& place, std::span<const std::byte> bytes, bool may_linger);
/// First pushes out the writes that this read may not pass.
bool load(const QueuePair& pair, const Place& place, std::span<std::byte> bytes);
void land_writes_of(const QueuePair& pair);
void land_writes_of(const Client& client);
/// Returns when the next is due.
Time land_due_writes();
void flush_gpu_writes(pid_t process);
ibv_wc_status bind_window(QueuePair& pair, const Request& request);
ibv_wc_status invalidate_window(QueuePair& pair, std::uint32_t key);

// traffic.cpp
void post_send(QueuePair& pair, std::span<const Request> requests);
/// Moves it to the error state if it is not there yet, and flushes what it holds.
void break_pair(QueuePair& pair);
/// Gives each queue pair a turn. Returns when there is more to do.
Time move_traffic();

// sysfs.cpp
/// Enters a mount namespace whose /sys/class has room for the cards. False if the system forbids that.
bool make_private_sysfs();
/// Gives each GPU a PCIe switch, on one of two NUMA nodes, and deals the cards out among those in turn.
bool show_gpus_in_sysfs(unsigned gpus, unsigned cards);
void show_in_sysfs(const Fabric& fabric);

}  // namespace weft::simulated_verbs
