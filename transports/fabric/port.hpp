// One libfabric endpoint with all that belongs to it, and the memory that it knows. Any thread may call, since any
// thread may end a key.
//
// Closing a registration stops a card at once. A provider in software checks a key only when a request begins, and
// nothing but closing the endpoint stops it after that. So a key is *lent* to a peer, which returns it when it has no
// request under way, and a port in software closes when a key ends that is still lent. Such a port serves one peer,
// while a card's serves all the peers of a worker.
//
// EFA and Slingshot wait for an endpoint's requests when it closes, perhaps for as long as a peer is stopped. So a
// thread of its own closes such a port, which is *closed* at once and *quiet* only later.
#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <weft/metrics.hpp>

#include <map>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "engine/memory/mapping.hpp"
#include "engine/memory/region_state.hpp"
#include "transports/api/slow_task.hpp"
#include "transports/fabric/library.hpp"
#include "transports/fabric/wire.hpp"

namespace weft::detail::fabric {

/// A send, a receive, a write or a read, in libfabric's terms.
struct Work {
  enum class Kind : std::uint8_t { send, receive, write, read };

  fi_context2 context{};  ///< The provider's, until the completion. It comes first, so that its address is this one's.
  Kind kind = Kind::send;
  iovec local{};
  void* descriptor = nullptr;
  fi_addr_t peer = FI_ADDR_UNSPEC;
  std::uint64_t address = 0;
  std::uint64_t key = 0;
  Mark mark;
};

struct Completion {
  Work* work;          ///< Null for a mark.
  std::uint64_t size;  ///< Of a message that was received, or a mark's data.
  int error;
};

class Port : public std::enable_shared_from_this<Port>, Immovable {
 public:
  /// The way into the memory behind a key.
  struct Loan {
    std::uint64_t base;  ///< What to add to an offset.
    std::uint64_t key;
  };

  /// Throws. It holds `kept` for as long as it lives, which may be longer than its worker.
  Port(const Device& device, TaskThreads& threads, std::shared_ptr<void> kept);
  ~Port() { close(); }

  /// Nothing is posted or completes from then on. It does not wait for the provider.
  void close() noexcept;
  [[nodiscard]] bool is_closed() const noexcept { return is_closed_; }
  /// Whether it has closed, and the provider touches no memory any more.
  [[nodiscard]] bool is_quiet() const noexcept { return is_quiet_; }
  void close_and_wait() noexcept;
  /// An eventfd that rings at each of those two, and when a slow registration has ended.
  [[nodiscard]] int bell() const noexcept { return bell_.get(); }

  /// Whether a card moves the bytes and checks the keys.
  [[nodiscard]] bool is_card() const noexcept { return is_card_; }
  /// Whether even host memory has to be registered before it is sent or filled.
  [[nodiscard]] bool needs_descriptors() const noexcept { return has_mode(FI_MR_LOCAL); }
  /// Whether a write or a read that has no descriptor is refused, or has its buffer pinned for it alone.
  [[nodiscard]] bool wants_descriptors() const noexcept { return needs_descriptors() || takes_descriptors_; }
  [[nodiscard]] std::uint64_t largest_request() const noexcept { return info_->ep_attr->max_msg_size; }
  [[nodiscard]] bool is_shm() const noexcept { return is_shm_; }
  [[nodiscard]] bool carries_marks() const noexcept { return carries_marks_; }
  /// How many writes or reads one request takes. Only software gains by more than one, as it makes fewer system calls.
  [[nodiscard]] std::size_t most_joined() const noexcept { return most_joined_; }
  /// The longest message that has left when `inject` returns, or 0. Such a provider keeps the order of messages.
  [[nodiscard]] std::size_t most_injected() const noexcept { return most_injected_; }
  [[nodiscard]] const RawAddress& address() const noexcept { return address_; }
  /// Removes the file by which the peer has found a port of the shm provider, so that a crash leaves none.
  void on_peer_attached() const noexcept;

  /// Throws if the provider does not take the address. None is ever removed, since EFA would then number its messages
  /// afresh while the peer does not.
  fi_addr_t add_peer(const RawAddress& peer);
  /// For two ports of the provider shm in this process, and one pair at a time. Each has to send before the other has
  /// heard of it, or the provider leaves one without the other's base address.
  static void introduce(Port& one, Port& other);

  /// 0, or libfabric's positive error number. `FI_EAGAIN` asks for a `poll` and another try. Several
  /// must be alike in kind, peer and mark, and only the first completes.
  int post(std::span<Work* const> joined) noexcept;
  /// Sends without a completion. False has sent nothing.
  bool inject(Bytes message, fi_addr_t peer) noexcept;
  /// Drives the provider, and returns how many of `out` it has filled.
  std::size_t poll(std::span<Completion> out) noexcept;
  /// What becomes readable when `poll` is due, after `may_sleep` has said yes. -1 if the provider has nothing such.
  [[nodiscard]] int wait_fd() const noexcept { return wait_fd_; }
  bool may_sleep() noexcept;
  /// Closes the port if the provider has reported a failure that belongs to no request.
  void check_health() noexcept;

  /// These give the descriptor for local bytes. A region stays registered until it is gone, and other memory until
  /// `forget(owner)`. Nothing in place of a result means that a thread registers it: ask again after the bell.
  Result<std::optional<void*>> describe(const RegionState& region, RdmaMetrics& metrics);
  Result<void*> describe(const void* owner, std::span<std::byte> memory, bool is_written, RdmaMetrics& metrics);
  Result<std::optional<Loan>> lend(const KeyTable::Pin& pin, RdmaMetrics& metrics);
  void take_back(const KeyTable::Pin& pin) noexcept;
  void forget(const void* owner) noexcept;

 private:
  struct Close {
    template <class Object>
    void operator()(Object* object) const noexcept {
      fi_close(&object->fid);
    }
  };
  template <class Object>
  using Owned = std::unique_ptr<Object, Close>;

  /// It costs half of a mutex when it is free, and a worker that spins on `poll` lets a waiter in.
  class Lock {
   public:
    void lock() noexcept {
      // Relaxed: it only gives way. Acquire: pairs with `unlock`.
      if (waiters_.load(std::memory_order_relaxed) != 0 || is_held_.exchange(true, std::memory_order_acquire)) wait();
    }
    void unlock() noexcept { is_held_.store(false, std::memory_order_release); }

   private:
    [[gnu::noinline]] void wait() noexcept;

    std::atomic<bool> is_held_{false};
    std::atomic<unsigned> waiters_{0};
  };
  using Held = std::unique_lock<Lock>;

  /// It refers to nothing of the memory's owner, who may free that while a thread registers it.
  struct Pinning {
    std::span<std::byte> memory;
    std::uint64_t access;
    std::optional<GpuAllocation> gpu;
  };
  struct Registration {
    Owned<fid_mr> region;
    Error failure;
    std::uint64_t loans = 0;
    const SlowTask* task = nullptr;  ///< While that makes it.
  };
  class Registering;

  [[nodiscard]] bool has_mode(int bit) const noexcept { return (info_->domain_attr->mr_mode & bit) != 0; }
  void check(std::int64_t status, const char* what) const;
  void offer_descriptors_to_cxi();
  void open_queue();
  void set_options(const std::string& provider);
  fi_addr_t add_peer(const RawAddress& peer, Held& held);
  void close(Held& held) noexcept;
  void finish_closing(Held& held) noexcept;
  Result<Registration*> registration(Attachments& attachments, const Pinning& what, Held& held, RdmaMetrics& metrics);
  std::uint64_t draw_key();
  Owned<fid_mr> pin_memory(const Pinning& what, std::uint64_t key) const;
  Owned<fid_mr> register_memory(const Pinning& what, Held* to_let_go);
  Owned<fid_mr> register_with_fresh_key(const Pinning& what, Held* to_let_go = nullptr);
  void occupy_stale_keys();

  const std::shared_ptr<void> kept_;
  const std::string name_;
  const std::shared_ptr<fi_info> info_;
  const bool drives_card_;
  const bool is_shm_;
  const unsigned forks_;
  TaskThreads& threads_;
  const Fd bell_ = make_event_fd();
  Lock lock_;
  std::atomic<bool> is_closed_{false};
  std::atomic<bool> is_quiet_{false};
  bool carries_marks_ = false;
  std::size_t most_joined_ = 1;
  std::size_t most_injected_ = 0;
  std::array<std::uint64_t, 32> random_keys_{};
  std::size_t random_keys_left_ = 0;
  bool is_card_ = false;
  bool reaches_gpus_ = false;
  bool takes_descriptors_ = false;
  int wait_fd_ = -1;
  RawAddress address_;
  Mapping spare_page_;  ///< What the registrations that occupy stale keys open.

  Owned<fid_fabric> fabric_;
  Owned<fid_eq> events_;
  Owned<fid_domain> domain_;
  Owned<fid_cq> queue_;
  Owned<fid_av> peers_;
  std::map<RawAddress, fi_addr_t> known_peers_;
  std::unordered_map<const void*, Registration> registrations_;
  Owned<fid_ep> endpoint_;
  /// The provider's keys that ended while they were lent. A peer may still use one, so no memory in use may have it.
  std::unordered_set<std::uint64_t> stale_keys_;
};

}  // namespace weft::detail::fabric
