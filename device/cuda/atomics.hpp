// The host's end of one GPU's inbox of atomics, which weft/device/inbox.hpp describes. Any thread may call.
#pragma once

#include "device/cuda/detour.hpp"
#include "device/cuda/device.hpp"
#include "transports/api/gpu.hpp"

namespace weft::detail::cuda {

class Atomics : Immovable {
 public:
  static Atomics& get(std::uint8_t ordinal) { return for_device<Atomics>(ordinal); }
  explicit Atomics(std::uint8_t ordinal);

  [[nodiscard]] const device::detail::Inbox& inbox() const noexcept { return inbox_; }
  /// Sets the job's ticket. Throws if the inbox is full, or the GPU has failed.
  void post(GpuJob& job, std::byte* word, const AtomicRequest& request);
  /// Once the ticket is done: sets the job's result, or its failure.
  void collect(GpuJob& job);
  /// If the GPU has failed, writes off all that any worker has posted, for good.
  void check_health();

 private:
  struct Words {
    alignas(cache_line) std::uint64_t posted;
    alignas(cache_line) std::uint64_t started;
  };

  /// For the kernel that applies them. The count is always that of `stream_`.
  const Stream& stream_in(const PrimaryTurn& turn);
  void write_off(const Error& cause);

  Device& device_;
  KernelMemory entries_;
  KernelMemory results_;
  KernelMemory words_;

  std::mutex mutex_;
  Stream stream_;  // Its count is what has been posted.
  std::optional<Stream> on_detour_;
  device::detail::Inbox inbox_;
  std::uint64_t launches_ = 0;
  std::vector<std::uint32_t> free_results_;  // A job holds its place there in `result` meanwhile.
  Error failure_;
  std::uint64_t applied_before_failure_ = 0;
};

}  // namespace weft::detail::cuda
