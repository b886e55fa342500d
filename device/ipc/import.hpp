// One of a peer's allocations, mapped for one of this process's GPUs.
#pragma once

#include "device/cuda/device.hpp"
#include "device/ipc/letter.hpp"

namespace weft::detail::cuda {

/// Whether atomics of `device` reach the memory of the GPU with that identity.
bool has_atomics_to(const Device& device, const CUuuid& gpu);
inline bool is_same(const CUuuid& left, const CUuuid& right) noexcept {
  return std::ranges::equal(left.bytes, right.bytes);
}

class Import : Immovable {
 public:
  Import(Device& device, const Letter& first);
  /// Leaves the closing to the janitor.
  ~Import();

  /// Maps the next piece. Throws.
  void add(const Letter& piece, const Fd& descriptor);
  [[nodiscard]] bool is_whole() const noexcept { return held_.mapped == held_.size && held_.size != 0; }
  [[nodiscard]] std::byte* data() const noexcept { return pointer_to(held_.address); }
  [[nodiscard]] std::uint64_t size() const noexcept { return held_.size; }

  const bool is_on_same_gpu;
  const bool takes_atomics;
  bool is_freed = false;  ///< By its owner. The mapping still holds, but nobody sees what is written there.

 private:
  struct Held {
    CUcontext context;
    Sharing sharing;
    std::uint64_t size;
    std::uint64_t mapped = 0;
    CUdeviceptr address = 0;
    CUmemoryPool pool = nullptr;

    void release() const noexcept;
  };
  void open_pool(const Letter& piece, void* descriptor);
  void open_virtual(const Letter& piece, void* descriptor);
  [[nodiscard]] CUmemAccessDesc access() const noexcept;

  Device& device_;
  Held held_;
};

}  // namespace weft::detail::cuda
