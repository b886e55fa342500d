// One node of the checker. It carries out orders through the public API, and reports what it sees.
#pragma once

#include "checker/orders.hpp"

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <variant>

namespace weft::checker {

/// A region, and the application's own way to its bytes.
class Memory {
 public:
  virtual ~Memory() = default;
  /// The bytes as they are now, on the host. Changes count after `commit`.
  virtual std::span<std::byte> view(std::size_t offset, std::size_t size) { return region.slice(offset, size).bytes(); }
  virtual void commit(std::size_t /*offset*/, std::size_t /*size*/) {}

  Region region;
};
std::unique_ptr<Memory> host_memory(const Context& context, MemoryKind kind, std::size_t size);

/// What differs between a simulated node and a real one.
class Surroundings {
 public:
  virtual void report(const Report& report) = 0;
  /// Connects to the owner.
  virtual Future<Endpoint> dial() = 0;
  virtual void stop_after(Duration delay) = 0;
  virtual std::unique_ptr<Memory> make_memory(const Context& context, MemoryKind kind, std::size_t size) {
    return host_memory(context, kind, size);
  }

 protected:
  ~Surroundings() = default;
};

struct Part {
  NodeIndex node = owner;
  std::size_t block_size = 0;
  MemoryKind memory = MemoryKind::heap;  ///< Of a peer's buffers, or of the owner's counters.
};

class Player {
 public:
  Player(Surroundings& surroundings, const Part& part, const Settings& settings, Mode mode);

  void obey(const Order& order);
  /// Reports what has completed. It drives no worker.
  void poll();
  /// For the owner: a peer has connected.
  void adopt(const Endpoint& peer) { peers_.emplace_back(peer, peer.closed()); }

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] const Worker& worker() const { return *worker_; }
  void destroy_worker() { worker_.reset(); }

 private:
  /// What a note holds, and what the owner knows of a counter.
  struct Signalled {
    Number number;
    Blocks blocks;
  };
  /// A peer's local side of one move.
  struct Buffer {
    std::size_t first_block = 0;
    bool is_busy = false;
    Number last_move = 0;
    Blocks blocks{};  ///< Of the pool, which its own stand for.
  };
  struct Running {
    Number number;
    Future<void> future;
    Buffer* buffer = nullptr;
    bool is_read = false;
  };

  Future<void> begin(const Order& order, Report& report);
  void conclude(Running& running);
  void send(Report report, const Error& failure = {});
  void write_block(Memory& memory, std::size_t place, std::size_t block, Number number) const;
  Stamps read_block(Memory& memory, std::size_t place, std::size_t block, bool skips_zeroes = false) const;

  // As the owner.
  void renew(const Order& order);
  KeyBytes grant(const Order& order);
  void look(const Blocks& blocks, Report& report);
  void poll_signals();
  void poll_peers();

  // As a peer.
  Future<void> connect(Leaving leaving);
  Buffer& prepare(const Order& order);
  Future<void> move(const Order& order, const Buffer& buffer);
  [[nodiscard]] Signal signal_of(const Order& order) const;
  void audit(Buffer& buffer);

  Surroundings& surroundings_;
  std::size_t block_size_;
  Number last_order_ = 0;
  Context context_;
  std::list<Running> running_;

  std::unique_ptr<Memory> counters_;
  std::unique_ptr<Memory> pool_;
  MemoryKind pool_kind_{};
  std::map<Number, std::variant<Grant, PageGrant>> grants_;
  std::list<std::pair<Endpoint, Future<void>>> peers_;  // Each with its end.
  Future<Note> next_note_;
  std::list<std::pair<Signalled, Future<std::uint64_t>>> awaited_counters_;

  std::unique_ptr<Memory> local_;
  std::array<Buffer, most_moves_of_peer> buffers_;
  Endpoint endpoint_;

  std::optional<Worker> worker_;  // Last, so that the memory outlives its operations.
};

}  // namespace weft::checker
