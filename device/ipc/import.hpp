// One of a peer's allocations or memory files, mapped for this process's GPUs.
//
// The mapping thread maps it. When its last holder lets go, the unmapping thread waits for the copies that have used
// it, and unmaps it.
#pragma once

#include "device/cuda/device.hpp"
#include "device/ipc/ipc_message.hpp"

namespace weft::detail::cuda {

/// What kernels of one GPU can do with some memory.
struct Reachability {
  bool is_on_same_gpu = true;
  bool takes_atomics = true;
  bool needs_primary_context = false;  ///< The auxiliary context does not reach it.

  /// For memory at `address` on the GPU with that identity, which the primary context of `device` reaches. It is slow.
  static Reachability of(Device& device, const CUuuid& gpu, CUdeviceptr address);
};

class Import : Immovable {
 public:
  enum class State : std::uint8_t { mapping, whole, failed };

  Import(Device& device, const IpcMessage& first);
  ~Import();

  /// Maps the next piece, on the mapping thread.
  void add(const IpcMessage& piece, const Fd& descriptor) noexcept;
  // Acquire: publishes what the functions below give.
  [[nodiscard]] State state() const noexcept { return state_.load(std::memory_order_acquire); }

  [[nodiscard]] const Error& failure() const noexcept { return failure_; }
  [[nodiscard]] std::byte* data() const noexcept;
  [[nodiscard]] std::uint64_t size() const noexcept;
  [[nodiscard]] const Reachability& reachability() const noexcept { return reachability_; }
  /// How many physical allocations it has.
  [[nodiscard]] std::size_t pieces() const noexcept { return pieces_; }

  /// For the worker, after it has started a copy: the mapping lasts until that has ended.
  void keep_until(Ticket ticket);
  /// `token` is dropped when the mapping has gone.
  void keep_until_unmapped(std::shared_ptr<void> token) noexcept;

  const std::uint64_t allocation;
  const Sharing sharing;
  std::atomic<bool> is_freed{false};  ///< By its owner. The mapping still holds, but nobody sees what is written there.

 private:
  struct Held;
  void map(const IpcMessage& piece, const Fd& descriptor);
  void open_virtual(const IpcMessage& piece, void* descriptor);
  void open_file(const Fd& descriptor);

  Device& device_;
  std::shared_ptr<Held> held_;
  std::atomic<State> state_{State::mapping};
  Error failure_;
  Reachability reachability_;
  std::size_t pieces_ = 0;
};

}  // namespace weft::detail::cuda
