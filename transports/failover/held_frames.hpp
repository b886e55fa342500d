// Frames that have arrived and wait to be delivered, packed so that small ones take little room.
#pragma once

#include <vector>

#include "engine/support/containers.hpp"
#include "engine/support/system.hpp"

namespace weft::detail::failover {

class HeldFrames {
 public:
  [[nodiscard]] bool empty() const noexcept { return bytes() == 0; }
  [[nodiscard]] std::size_t bytes() const noexcept { return unread_.size() + newer_.size(); }

  void push(Bytes frame) {
    const std::size_t at = newer_.size();
    newer_.resize(at + sizeof(std::uint64_t) + round_up(frame.size(), 8));
    put_bytes(put_bytes(&newer_[at], bytes_of(std::uint64_t{frame.size()})), frame);
  }
  /// The oldest frame. It is valid until the next call of `pop` or `trim`.
  Bytes pop() noexcept {
    if (unread_.empty()) {
      older_.swap(newer_);
      newer_.clear();
      unread_ = older_;
    }
    std::uint64_t size = 0;
    static_cast<void>(take_front(unread_, size));
    return std::exchange(unread_, unread_.subspan(round_up(size, 8))).first(size);
  }
  /// Gives the memory back, unless a frame waits.
  void trim() noexcept {
    if (empty()) *this = {};
  }

 private:
  std::vector<std::byte> older_;
  Bytes unread_;  // The rest of `older_`.
  std::vector<std::byte> newer_;
};

}  // namespace weft::detail::failover
