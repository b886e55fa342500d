// The first few regions that this process has allocated through Weft. A pointer into one is host memory, and finding
// that here takes a few nanoseconds, where asking the CUDA driver takes hundreds. Any thread may call.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "engine/support/system.hpp"

namespace weft::detail {

// Relaxed, throughout: each word is whole in itself, and is cleared before its memory is unmapped.
class OwnRanges {
 public:
  static void add(const void* data, std::size_t size) noexcept {
    if (page_of(data) >> (64 - count_bits) != 0) return;
    const std::uint64_t range =
        page_of(data) << count_bits | std::min<std::uint64_t>((size + page - 1) / page, count_mask);
    for (std::atomic<std::uint64_t>& slot : slots) {
      if (std::uint64_t empty = 0; slot.compare_exchange_strong(empty, range, std::memory_order_relaxed)) return;
    }
  }
  static void remove(const void* data) noexcept {
    for (std::atomic<std::uint64_t>& slot : slots) {
      if (slot.load(std::memory_order_relaxed) >> count_bits == page_of(data)) slot.store(0, std::memory_order_relaxed);
    }
  }
  static bool hold(const void* pointer) noexcept {
    const auto holds = [&](const std::atomic<std::uint64_t>& slot) {
      const std::uint64_t range = slot.load(std::memory_order_relaxed);
      return page_of(pointer) - (range >> count_bits) < (range & count_mask);
    };
    if (holds(slots[last_found])) return true;
    const auto* found = std::ranges::find_if(slots, holds);
    if (found == slots.end()) return false;
    last_found = static_cast<std::size_t>(found - slots.begin());
    return true;
  }

 private:
  static constexpr std::uint64_t page = 4096, count_bits = 28, count_mask = (1U << count_bits) - 1;
  static std::uint64_t page_of(const void* pointer) noexcept {
    return reinterpret_cast<std::uintptr_t>(pointer) / page;
  }

  alignas(cache_line) static inline constinit std::array<std::atomic<std::uint64_t>, 16> slots{};
  [[gnu::tls_model("initial-exec")]] static inline constinit thread_local std::size_t last_found = 0;
};

}  // namespace weft::detail
