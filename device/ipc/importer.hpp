// The peer's memory as this process's GPUs can reach it. Mappings are kept by the allocation's id, which the driver
// never gives out again, so one cannot be taken for that of a later allocation at the same address.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <unordered_set>

#include "device/cuda/driver_thread.hpp"
#include "device/ipc/gpu_access.hpp"
#include "device/ipc/monitor_page.hpp"

namespace weft::detail::cuda {

/// Tells the owner, when it is destroyed, that a request to unmap has been carried out.
class UnmapReceipt : Immovable {
 public:
  UnmapReceipt(std::shared_ptr<local::PeerLink> link, std::uint64_t request) noexcept
      : link_(std::move(link)), request_(request) {}
  ~UnmapReceipt() {
    std::atomic<std::uint64_t>& done = MonitorPage::mine(*link_).unmaps_done[request_ % MonitorPage::unmap_slots];
    if (done <= request_) done = request_ + 1;
  }

 private:
  std::shared_ptr<local::PeerLink> link_;
  std::uint64_t request_;
};

class Importer : Immovable {
 public:
  /// `send` passes a request to the peer, or throws.
  Importer(std::shared_ptr<local::PeerLink> link, std::function<void(const IpcMessage&)> send)
      : link_(std::move(link)), send_(std::move(send)) {}

  /// Whether the owner is sure to refuse a mapping for this key, or could not take it back for lack of the vetoes.
  [[nodiscard]] bool is_withheld(const KeyView& view) const noexcept {
    return (!link_->is_trusted_by_peer() && !local::PeerLink::opens_whole_file(view)) ||
           (!link_->trusts_peer() && view.is_guarded != 0);
  }

  // For the worker.
  /// After `asked_for`, try again when a message has come, or a task of the mapping thread has ended. The key may die
  /// at any time: check it when using it.
  GpuAccess reach(const Handle& key, KeyView view, std::uint8_t device) {
    if (view.allocation == 0) return GpuAccess::refused(Refusal::denied);
    const bool is_file = view.sharing == Sharing::memory_file;
    if (!is_file && !is_mappable(view.sharing)) return GpuAccess::unmappable(why_private(view.sharing));

    if (is_withheld(view)) return GpuAccess::unmappable(untrusted);

    const Name name{view.allocation, is_file ? any_gpu : device};
    std::unique_lock lock{mutex_};
    const auto place = known_.find(name);
    if (place == known_.end())
      return !is_file && freed_.contains(view.allocation) ? GpuAccess::refused(Refusal::freed)
                                                          : ask(key, view, name, device, lock);
    Known& known = place->second;
    const Import::State state = known.import ? known.import->state() : Import::State::mapping;
    if (state == Import::State::whole) {
      if (!view.map({known.import->data(), known.import->size()})) return GpuAccess::refused(Refusal::out_of_bounds);
      GpuAccess found = GpuAccess::mapped(view, known.import->reachability());
      found.import = known.import;
      return found;
    }
    if (state == Import::State::failed) fail(known, known.import->failure().message());
    if (known.refused_key == key) return GpuAccess::refused(Refusal::gone);
    if (!known.failure.empty() && Clock::now() < known.retry_at) return GpuAccess::unmappable(known.failure);
    return known.refused_key || !known.failure.empty() ? ask(key, view, name, device, lock) : GpuAccess::asked_for();
  }

  void on(const IpcMessage& message, Fd descriptor) {
    take_unmap_requests();  // What the peer had at that address before has to go first.
    std::unique_lock lock{mutex_};
    const auto place = known_.find({message.allocation, message.device});
    if (place == known_.end() || place->second.serial != message.serial || !place->second.failure.empty()) return;
    Known& known = place->second;
    if (message.kind == IpcMessage::Kind::refusal) {
      if (message.refusal == Refusal::freed && message.device != any_gpu) return forget(message.allocation, true);
      // A key that has died is seen to be dead from here too, so only the other refusals need to be remembered.
      if (!link_->their_keys().is_live(message.key.id())) return static_cast<void>(known_.erase(place));
      known.refused_key = message.key;
      return;
    }
    const Result<void> begun = attempt([&] {
      if (message.refusal == Refusal::denied) Error{Errc::access_denied, untrusted}.raise();
      if (message.kind != IpcMessage::Kind::piece)
        failure_of(static_cast<CUresult>(message.result % 1000), "have the peer export it").raise();
      if (!known.import) known.import = std::make_shared<Import>(Device::get(known.device), message);
    });
    if (!begun) return fail(known, begun.message());
    auto task = [import = known.import, message, file = std::make_shared<Fd>(std::move(descriptor)),
                 waiting = pieces_waiting_] { import->add(message, *file); };
    lock.unlock();
    DriverThread::mapping().add(std::move(task));
  }

  /// Each piece that waits for the mapping thread holds a descriptor, so no more messages should be read for now.
  [[nodiscard]] bool is_congested() const noexcept { return pieces_waiting_.use_count() > 64; }

  /// A check has found that the mapping no longer shows the owner's memory.
  void on_stale(std::uint64_t allocation, RangeState state) {
    take_unmap_requests();
    const std::scoped_lock lock{mutex_};
    forget(allocation, state != RangeState::not_exported);
  }

  // For the monitor.
  void take_unmap_requests() {
    const MonitorPage& theirs = MonitorPage::theirs(*link_);
    if (theirs.unmaps_asked == unmaps_taken_) return;
    // The owner should not wait for what cannot be done now.
    const bool can_unmap = !DriverThread::unmapping().is_paused();
    const std::scoped_lock lock{mutex_};
    for (std::uint64_t left = std::min(theirs.unmaps_asked - unmaps_taken_, MonitorPage::unmap_slots); left != 0;
         --left) {
      const MonitorPage::Unmap& request = theirs.unmaps[unmaps_taken_ % MonitorPage::unmap_slots];
      const auto receipt = std::make_shared<UnmapReceipt>(link_, unmaps_taken_);
      forget(request.allocation, request.is_freed != 0, can_unmap ? receipt : nullptr);
      MonitorPage::mine(*link_).unmaps_taken = ++unmaps_taken_;
    }
  }

  /// Unmaps the memory files that the peer has freed.
  void sweep() {
    const std::scoped_lock lock{mutex_};
    std::erase_if(known_, [&](const auto& entry) {
      return entry.first.second == any_gpu && !link_->their_keys().is_live(entry.first.first);
    });
  }

 private:
  /// An allocation and this process's GPU, or a memory file and `any_gpu`.
  using Name = std::pair<std::uint64_t, std::uint8_t>;
  static constexpr std::uint8_t any_gpu = UINT8_MAX;
  /// What keeps a mapping from working may pass: a lack of descriptors, or an old mapping that could not be closed.
  static constexpr std::chrono::seconds retry_after{1};
  static constexpr std::size_t most_freed_remembered = 16'384;

  static constexpr const char* untrusted =
      "CUDA would share more than the key opens, and one of the two processes may not read the other. Run both as one "
      "user, in one PID namespace";

  static const char* why_private(Sharing sharing) noexcept {
    if (sharing == Sharing::private_virtual_memory)
      return "it is virtual memory that was not created with CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR";
    if (sharing == Sharing::private_pool)
      return "its stream-ordered pool was not created with a POSIX descriptor handle type, as the default pool is not";
    return "CUDA does not share that kind of memory";
  }

  struct Known {
    std::uint64_t serial = 0;
    std::uint8_t device = 0;
    std::shared_ptr<Import> import;
    std::string failure;
    Clock::time_point retry_at;
    Handle refused_key;
  };

  GpuAccess ask(const Handle& key, const KeyView& view, const Name& name, std::uint8_t device,
                std::unique_lock<std::mutex>& lock) {
    Known& known = known_[name] = {};
    known.serial = ++last_serial_;
    known.device = device;
    lock.unlock();
    const Result<void> sent = attempt([&] {
      send_({.kind = IpcMessage::Kind::request,
             .sharing = view.sharing,
             .device = name.second,
             .serial = last_serial_,
             .allocation = view.allocation,
             .key = key});
    });
    if (sent) return GpuAccess::asked_for();
    lock.lock();
    known_.erase(name);
    return GpuAccess::unmappable(sent.message());
  }

  // These need the lock.
  static void fail(Known& known, std::string reason) {
    known.failure = std::move(reason);
    known.import = nullptr;
    known.retry_at = time_after(retry_after);
  }

  void forget(std::uint64_t allocation, bool is_freed, const std::shared_ptr<void>& token = {}) {
    const auto end = known_.lower_bound({allocation, any_gpu});
    for (auto at = known_.lower_bound({allocation, 0}); at != end; at = known_.erase(at)) {
      if (!at->second.import) continue;
      at->second.import->is_freed = is_freed;
      at->second.import->keep_until_unmapped(token);
    }
    if (!is_freed || !freed_.insert(allocation).second) return;
    freed_in_order_.push_back(allocation);
    if (freed_in_order_.size() <= most_freed_remembered) return;
    freed_.erase(freed_in_order_.front());
    freed_in_order_.pop_front();
  }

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
