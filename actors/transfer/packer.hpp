// Moves transfers inside frames: elements are packed, sent, and unpacked by the other side's worker.
// It is the cheapest way for tiny elements, the two-copy ring of shm, and what always works.
#pragma once

#include "actors/transfer/transfer.hpp"
#include "actors/wire/outbox.hpp"

namespace weft::detail {

class Packer final : public Outbox::Source, Immovable {
 public:
  Packer(Peer& peer, std::size_t frame_size) noexcept : peer_(peer), room_(frame_size - sizeof(Packed)) {}

  void add(Transfer& transfer);
  /// Sends no more of it, and lands no more.
  void stop(Transfer& transfer);
  void on(Transfer& transfer, const Answer& answer);
  ProtocolViolation on(const PackedData& frame, Bytes data);

 private:
  bool pump() override;
  /// Each returns the bytes that it has set going, or 0 if it has to wait.
  std::uint64_t send_put(Transfer& transfer);
  std::uint64_t send_read(Transfer& transfer);
  [[nodiscard]] SegmentRange next_range(SegmentCursor& cursor) const noexcept;
  void forget(Transfer& transfer) noexcept;

  Peer& peer_;
  std::uint64_t room_;
  List<Transfer> puts_;
  List<Transfer> reads_;
  IdTable<Transfer> reading_;
  unsigned reads_unanswered_ = 0;
};

}  // namespace weft::detail
