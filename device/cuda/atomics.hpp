// The host's end of one GPU's inbox of atomics, which weft/device/inbox.hpp describes. Any thread may call.
#pragma once

#include "device/cuda/device.hpp"

namespace weft::detail::cuda {

class Atomics : Immovable {
 public:
  static Atomics& get(std::uint8_t ordinal) { return for_device<Atomics>(ordinal); }
  explicit Atomics(std::uint8_t ordinal);

  [[nodiscard]] const device::detail::Inbox& inbox() const noexcept { return inbox_; }
  /// Throws if the inbox is full, or the GPU has failed.
  Ticket post(const device::detail::InboxEntry& entry);
  /// If the GPU has failed, writes off all that any worker has posted, for good.
  void check_health();
  /// For a ticket that is done: why it was written off, if it was.
  [[nodiscard]] Error failure_of(Ticket ticket);

 private:
  struct Words {
    alignas(cache_line) std::uint64_t posted;
    alignas(cache_line) std::uint64_t started;
  };

  void write_off(const Error& cause);

  Device& device_;
  KernelMemory entries_;
  KernelMemory words_;

  std::mutex mutex_;
  Stream stream_;  // Its count is what has been posted.
  device::detail::Inbox inbox_;
  std::uint64_t launches_ = 0;
  Error failure_;
  std::uint64_t applied_before_failure_ = 0;
};

}  // namespace weft::detail::cuda
