// Moves transfers inside frames: elements are packed, sent, and unpacked by the other side's worker.
// That is the cheapest way for tiny elements, and the fallback that always works for host memory.
#pragma once

#include "actors/transfer/transfer.hpp"

namespace weft::detail {

class Packer final : public Outbox::Source, Immovable {
 public:
  explicit Packer(PeerServices& peer) noexcept
      : Source(peer.outbox()), peer_(peer), room_(peer.outbox().capabilities().packed_frame - sizeof(Packed)) {}

  void add(Transfer& transfer);
  /// Sends no more frames of the transfer, and writes no more answers into its buffer.
  void stop(Transfer& transfer);
  void on(Transfer& transfer, const Answer& answer);
  ProtocolViolation on(const PackedData& frame, Bytes data);

 private:
  bool pump() override;
  /// Returns how many bytes of the transfer the frame covers, or 0 if it has to wait.
  std::uint64_t send_frame(Transfer& transfer, bool is_put);
  [[nodiscard]] SegmentRange next_range(SegmentCursor& cursor) const noexcept;
  void forget(Transfer& transfer) noexcept;

  PeerServices& peer_;
  std::uint64_t room_;
  List<Transfer> puts_;
  List<Transfer> reads_;
  IdTable<Transfer> reading_;
  unsigned reads_unanswered_ = 0;
};

}  // namespace weft::detail
