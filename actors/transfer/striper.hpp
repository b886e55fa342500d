// The multi-path actor of one lane: it cuts transfers into chunks, spreads them over the paths, and posts again those
// whose path has died. Reads stripe widest, but puts and rendezvous go through it too.
#pragma once

#include "actors/transfer/path_picker.hpp"
#include "actors/transfer/transfer.hpp"

namespace weft::detail {

class Striper : Immovable {
 public:
  explicit Striper(BulkLane& lane) : lane_(lane), picker_(lane.capabilities()) {}

  void add(Transfer& transfer);
  /// Starts no more of it, and abandons what is in flight.
  void stop(Transfer& transfer);
  void on(Chunk& chunk, ChunkStatus status);
  static void on_released(Chunk& chunk);
  void on_change();
  /// Posts nothing from now on.
  void close() noexcept { is_closed_ = true; }

  [[nodiscard]] const PathPicker& picker() const noexcept { return picker_; }

 private:
  [[nodiscard]] bool suits_dealing(const Transfer& transfer) const noexcept;
  void pump();
  [[nodiscard]] std::uint64_t least_chunk(const Transfer& transfer) const noexcept;
  bool post_next(Transfer& transfer);
  void post(StripedChunk& piece, std::uint32_t path);
  void dequeue(Transfer& transfer) noexcept;
  [[nodiscard]] PathPicker::Demand demand_of(const Transfer& transfer) const noexcept;

  BulkLane& lane_;
  PathPicker picker_;
  List<Transfer> queue_;
  List<Chunk> to_repost_;
  /// Chunks that may stay for as long as the peer likes. A deal would wait behind them, where weighing goes round.
  unsigned others_on_later_paths_ = 0;
  std::uint64_t backlog_ = 0;
  bool is_closed_ = false;
};

}  // namespace weft::detail
