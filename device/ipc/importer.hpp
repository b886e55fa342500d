// The peer's memory as this process's GPUs can reach it. Mappings are kept by the allocation's id, which the driver
// never gives out again, so one cannot be taken for that of a later allocation at the same address.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <unordered_set>

#include "device/ipc/gpu_access.hpp"
#include "device/ipc/monitor_page.hpp"

namespace weft::detail::cuda {

class Importer : Immovable {
 public:
  /// `send` passes a request to the peer, or throws.
  Importer(std::shared_ptr<local::PeerLink> link, std::function<void(const IpcMessage&)> send)
      : link_(std::move(link)), send_(std::move(send)) {}

  // For the worker.
  /// After `asked_for`, try again when a message has come, or a task of the mapping thread has ended. The key may die
  /// at any time: check it when using it.
  GpuAccess reach(const Handle& key, KeyView view, std::uint8_t device);
  void on(const IpcMessage& message, Fd descriptor);
  /// Each piece that waits for the mapping thread holds a descriptor, so no more messages should be read for now.
  [[nodiscard]] bool is_congested() const noexcept { return pieces_waiting_.use_count() > 64; }
  /// A check has found that the mapping no longer shows the owner's memory.
  void on_stale(std::uint64_t allocation, RangeState state);

  // For the monitor.
  void take_unmap_requests();
  /// Unmaps the memory files that the peer has freed.
  void sweep();

 private:
  /// An allocation and this process's GPU, or a memory file and `any_gpu`.
  using Name = std::pair<std::uint64_t, std::uint8_t>;
  static constexpr std::uint8_t any_gpu = UINT8_MAX;

  struct Known {
    std::uint64_t serial = 0;
    std::uint8_t device = 0;
    std::shared_ptr<Import> import;
    std::string failure;
    Clock::time_point retry_at;
    Handle refused_key;
  };

  GpuAccess ask(const Handle& key, const KeyView& view, const Name& name, std::uint8_t device,
                std::unique_lock<std::mutex>& lock);
  // These need the lock.
  static void fail(Known& known, std::string reason);
  void forget(std::uint64_t allocation, bool is_freed, const std::shared_ptr<void>& token = {});

  std::shared_ptr<local::PeerLink> link_;
  std::function<void(const IpcMessage&)> send_;
  std::shared_ptr<int> pieces_waiting_ = std::make_shared<int>();  // Each holds a copy.
  std::uint64_t last_serial_ = 0;

  std::mutex mutex_;
  std::map<Name, Known> known_;
  std::atomic<std::uint64_t> unmaps_taken_{0};
  // The latest allocations that were freed, so that using one again fails without its owner's worker.
  std::unordered_set<std::uint64_t> freed_;
  std::deque<std::uint64_t> freed_in_order_;
};

}  // namespace weft::detail::cuda
