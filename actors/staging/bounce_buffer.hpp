// GPU memory that one peer may map, handed out in parts. It fills from the start, and starts over once all parts are
// back, so two processes on one GPU take turns for whole batches. It is given back to the driver when it has been idle.
#pragma once

#include "engine/gpu/gpus.hpp"
#include "engine/runtime/event_loop.hpp"

namespace weft::detail {

class BounceBuffer : Immovable {
 public:
  BounceBuffer(EventLoop& loop, std::uint64_t size) noexcept : loop_(loop), size_(size) {}

  /// Null if it has no room until parts come back. Throws if the GPU has none.
  std::byte* take(std::uint8_t device, std::uint64_t size) {
    if (parts_ == 0 && (!memory_ || memory_->device != device)) {
      memory_ = nullptr;
      memory_ = Gpus::get()->allocate_shareable(device, size_);
    }
    if (memory_->device != device || !fits(used_, size, size_)) return nullptr;
    idle_.cancel();
    ++parts_;
    return memory_->base + std::exchange(used_, round_up(used_ + size, alignment));
  }
  void give_back() {
    if (--parts_ != 0) return;
    used_ = 0;
    loop_.set(idle_, std::chrono::seconds{1});
  }
  /// While a part is out.
  [[nodiscard]] const GpuAllocation& allocation() const noexcept { return *memory_; }

 private:
  static constexpr std::uint64_t alignment = 256;

  void on_idle() { memory_ = nullptr; }

  EventLoop& loop_;
  const std::uint64_t size_;
  std::shared_ptr<const GpuAllocation> memory_;
  std::uint64_t used_ = 0;
  std::size_t parts_ = 0;
  Timer idle_{Callback::to<&BounceBuffer::on_idle>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail
