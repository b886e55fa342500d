// What devices hold on a region or a key, such as an RDMA card's registration. It ends when the region or the key does,
// so nothing has to be cached by address.
#pragma once

#include <weft/detail/pooled.hpp>

#include <atomic>

namespace weft::detail {

class MemoryAttachment {
 public:
  /// The last call: its device must be done with the memory on return. Any thread may make it.
  virtual void end() noexcept = 0;

 protected:
  explicit MemoryAttachment(const void* device) noexcept : device_(device) {}
  ~MemoryAttachment() = default;

 private:
  friend class Attachments;
  const void* device_;
  MemoryAttachment* next_ = nullptr;
};

/// Zeroed bytes are an empty one. Any thread may find and add, but none while `end` runs.
class Attachments {
 public:
  [[nodiscard]] MemoryAttachment* find(const void* device) const noexcept {
    // Acquire: pairs with `add`.
    MemoryAttachment* each = first_.load(std::memory_order_acquire);
    while (each != nullptr && each->device_ != device) each = each->next_;
    return each;
  }
  void add(MemoryAttachment& attachment) noexcept {
    attachment.next_ = first_.load();
    while (!first_.compare_exchange_weak(attachment.next_, &attachment)) {
    }
  }
  void end() noexcept {
    // Relaxed: whatever keeps the others out has ordered this after them.
    if (first_.load(std::memory_order_relaxed) == nullptr) return;
    for (MemoryAttachment* each = first_.exchange(nullptr); each != nullptr;) std::exchange(each, each->next_)->end();
  }

 private:
  std::atomic<MemoryAttachment*> first_{nullptr};
};

}  // namespace weft::detail
