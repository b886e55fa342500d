// What the peer's GPU is doing with this context's memory, for whoever withdraws a key.
#pragma once

#include "device/cuda/device.hpp"
#include "device/ipc/monitor_page.hpp"
#include "engine/memory/race_hints.hpp"

namespace weft::detail::cuda {

class PeerUses final : public DirectPeer {
 public:
  explicit PeerUses(std::shared_ptr<local::PeerLink> link) : link_(std::move(link)) {
    if (link_->is_this_process()) board_ = shared_board().board;
  }

  /// Another process has sent its board before it asks for its first mapping. False if it has sent none.
  [[nodiscard]] bool has_board() const noexcept { return board_ != nullptr; }
  void set_board(const Fd& file) {
    if (has_board() || !file) return;
    Result<Mapping> mapping = attempt([&] { return Mapping::of_file(file.get(), Mapping::Rights::read); });
    if (!mapping || mapping->size() < sizeof(CompletionBoard)) return;
    mapping_ = std::move(*mapping);
    board_ = reinterpret_cast<const CompletionBoard*>(mapping_.data());
  }

  [[nodiscard]] bool is_using(std::uint64_t entry) const noexcept override {
    const CompletionBoard* board = board_;
    const UseTable& table = SharedEnd::theirs(*link_).uses;
    const bool is_used = board != nullptr && table.is_using(entry, *board);
    hint_acquire(&table);
    return is_used && !link_->has_ended();
  }

 private:
  std::shared_ptr<local::PeerLink> link_;
  Mapping mapping_;
  std::atomic<const CompletionBoard*> board_{nullptr};
};

}  // namespace weft::detail::cuda
