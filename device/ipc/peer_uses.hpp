// What the peer's GPU is doing with this context's memory, for whoever withdraws a key.
#pragma once

#include "device/cuda/device.hpp"
#include "device/ipc/monitor_page.hpp"
#include "engine/memory/race_hints.hpp"

namespace weft::detail::cuda {

class PeerUses final : public DirectPeer {
 public:
  explicit PeerUses(std::shared_ptr<local::PeerLink> link) : link_(std::move(link)) {
    if (!link_->is_this_process()) return;
    board_ = shared_board().board;
    vetoes_ = shared_board().vetoes;
  }

  /// Whether the peer has sent all that it sends before it asks for a mapping.
  [[nodiscard]] bool can_follow_copies() const noexcept {
    return board_ != nullptr && (vetoes_ != nullptr || !link_->is_trusted_by_peer());
  }
  /// True until its board says otherwise.
  [[nodiscard]] bool has_kernels() const noexcept {
    const CompletionBoard* board = board_;
    return board == nullptr || board->has_kernels != 0;
  }
  void set_board(const Fd& file) { adopt(file, Mapping::Rights::read, board_mapping_, board_); }
  void set_vetoes(const Fd& file) { adopt(file, Mapping::Rights::read_write, vetoes_mapping_, vetoes_); }

  [[nodiscard]] bool is_using(std::uint64_t entry) const noexcept override {
    const CompletionBoard* board = board_;
    const UseTable& table = SharedEnd::theirs(*link_).uses;
    const bool is_used = board != nullptr && table.is_using(entry, *board, vetoes_);
    hint_acquire(&table);
    return is_used && !link_->has_ended();
  }

 private:
  template <class T>
  static void adopt(const Fd& file, Mapping::Rights rights, Mapping& kept, std::atomic<T*>& mapped) {
    if (mapped != nullptr || !file) return;
    Result<Mapping> mapping = attempt([&] { return Mapping::of_file(file.get(), rights, sizeof(T)); });
    if (!mapping || mapping->size() < sizeof(T)) return;
    kept = std::move(*mapping);
    mapped = reinterpret_cast<T*>(kept.data());
  }

  std::shared_ptr<local::PeerLink> link_;
  Mapping board_mapping_;
  Mapping vetoes_mapping_;
  std::atomic<const CompletionBoard*> board_{nullptr};
  std::atomic<Vetoes*> vetoes_{nullptr};
};

}  // namespace weft::detail::cuda
