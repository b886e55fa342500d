// Moves transfers inside frames: elements are packed, sent, and unpacked by the other side's worker.
// That is the cheapest way for tiny elements, and the fallback that always works for host memory.
//
// Messages share the lane's one order with these frames. So while the loop is hurried, the frames of large transfers
// are small, and only as many are on their way as add no delay. An empty read follows each such put frame, to be
// answered when the peer has come that far.
#pragma once

#include <deque>

#include "actors/transfer/cold_run.hpp"
#include "actors/transfer/transfer_queue.hpp"

namespace weft::detail {

class Packer final : public Outbox::Source, Immovable {
 public:
  Packer(PeerServices& peer, const TransferRouter& router) noexcept
      : Source(peer.outbox()),
        peer_(peer),
        router_(router),
        room_(peer.outbox().capabilities().packed_frame - sizeof(Packed)) {}

  void add(Transfer& transfer);
  /// Sends no more frames of the transfer, and writes no more answers into its buffer.
  void stop(Transfer& transfer);
  void on(Transfer& transfer, const Answer& answer);
  ProtocolViolation on(const PackedData& frame, Bytes data);
  /// How many frames of puts the peer has said that it refused.
  [[nodiscard]] std::uint64_t refusals() const noexcept { return refusals_; }

  /// Of the transfers that have not ended.
  [[nodiscard]] std::uint64_t bytes_under_way() const noexcept { return bytes_under_way_; }

 private:
  /// A read frame that has not been answered. Answers come in order.
  struct Question {
    std::uint32_t bytes;
    std::uint32_t charge;
    std::uint32_t paced_at_ns;  ///< 0 unless it counts against the window.
  };

  bool pump() override;
  /// Returns how many bytes of the transfer the frame covers, or 0 if it has to wait.
  std::uint64_t send_frame(Transfer& transfer, bool is_put);
  [[nodiscard]] std::uint64_t frame_room(const Transfer& transfer) const noexcept;
  [[nodiscard]] bool may_ask(bool is_paced) const noexcept;
  void on_asked(std::uint64_t bytes, std::size_t extents, bool is_paced);
  /// Returns how many bytes were asked for.
  std::uint32_t on_answered();
  void forget(Transfer& transfer) noexcept;

  PeerServices& peer_;
  const TransferRouter& router_;
  std::uint64_t room_;
  TransferQueue puts_;
  TransferQueue reads_;
  IdTable<Transfer> reading_;
  std::deque<Question, PoolAllocator<Question>> questions_;
  std::uint64_t asked_bytes_ = 0;  // These two are sums over `questions_`.
  std::uint64_t charge_ = 0;
  RoundTripVolume answered_;
  bool has_held_back_ = false;  // A frame waits for an answer.
  std::uint64_t refusals_ = 0;
  ColdRun landing_;
  std::uint64_t bytes_under_way_ = 0;
  unsigned paced_ = 0;
  unsigned window_ = 2;
  std::uint32_t quickest_trip_ns_ = UINT32_MAX;
};

}  // namespace weft::detail
