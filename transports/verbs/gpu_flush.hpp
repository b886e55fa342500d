// Makes what one card has written to one GPU visible there.
//
// A completion goes to host memory, and so says nothing of writes that take another way over PCIe. So the card gets a
// word of that GPU's memory, which belongs to no key and is strictly ordered. A write to it cannot pass the relaxed
// writes before it, and a read of it cannot pass that write. A peer ends each chain of writes with those two. This side
// posts them on a queue pair that is connected to itself. The ports of a card share its way over PCIe, so any port that
// works flushes for all.
#pragma once

#include <bitset>

#include "transports/api/slow_task.hpp"
#include "transports/verbs/card.hpp"

namespace weft::detail::verbs {

/// Its task sets it up. All else is for one worker, once that has succeeded.
class GpuFlush final : public SlowTask {
 public:
  /// `path` is any that begins at the card.
  GpuFlush(Card& card, const PathRecord& path, std::uint8_t device)
      : card_(card.shared_from_this()), path_(path), device_(device) {}

  [[nodiscard]] const Card& card() const noexcept { return *card_; }
  [[nodiscard]] std::uint8_t device() const noexcept { return device_; }
  [[nodiscard]] RemoteAddress word() const noexcept { return {word_.address_of(memory_->base), word_.region->rkey}; }
  /// A dma-buf cannot be registered for windows, but some cards bind them all the same.
  [[nodiscard]] bool binds_windows() const noexcept { return binds_windows_; }

  /// Why no flush can work while the port stays as it is, or nothing.
  Error obstacle(const PathRecord& path);
  /// On return, running kernels see every write for which this side has had a completion. It takes a few microseconds.
  Error flush(const PathRecord& path);

 private:
  void run() override;
  void start_over(const PathRecord& path);
  void connect();
  void try_window();
  void write_and_read(RemoteAddress place);
  void perform(ibv_send_wr request);

  std::shared_ptr<Card> card_;
  PathRecord path_;  // With the port's own partition key, not that of a rail.
  std::uint64_t port_events_ = 0;
  std::bitset<UINT8_MAX + 1> ports_tried_;  // Since the last event.
  std::uint8_t device_;
  std::shared_ptr<const GpuAllocation> memory_;
  Registration word_;
  Owned<ibv_cq> completions_;
  QpAsyncState async_state_;
  Owned<ibv_qp> loopback_;  // Null after a failure.
  Error obstacle_;
  Error last_failure_;
  Clock::time_point pauses_until_;
  bool binds_windows_ = false;
};

}  // namespace weft::detail::verbs
