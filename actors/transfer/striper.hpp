// Moves transfers over one lane: it cuts them into chunks, spreads those over the lane's paths, and posts a chunk
// again if its path dies.
#pragma once

#include "actors/transfer/transfer_queue.hpp"

namespace weft::detail {

class Striper : Immovable {
 public:
  Striper(EventLoop& loop, BulkLane& lane) : loop_(loop), lane_(lane), picker_(lane.capabilities()) {}

  void add(Transfer& transfer);
  /// Starts no more chunks of the transfer, and abandons those in flight.
  void stop(Transfer& transfer);
  /// Asks again about the lost chunks that the transfer's owner has held back.
  void resume(Transfer& transfer);
  void on(Chunk& lent, ChunkStatus status);
  static void on_released(Chunk& lent);
  void on_change();
  /// Posts no more chunks.
  void close() noexcept { is_closed_ = true; }

  /// Whether urgent work is about, at either end, so that bulk data moves in small steps.
  [[nodiscard]] bool is_hurried() const noexcept { return loop_.is_hurried() || lane_.is_peer_hurried(); }
  [[nodiscard]] std::uint64_t bytes_under_way() const noexcept { return backlog_ + picker_.bytes_in_flight(); }
  [[nodiscard]] BulkLane& lane() const noexcept { return lane_; }
  [[nodiscard]] const PathPicker& picker() const noexcept { return picker_; }

 private:
  [[nodiscard]] bool suits_round_robin(const Transfer& transfer) const noexcept;
  void choose_rails(Transfer& transfer);
  void pump();
  void pump(List<Transfer>& transfers);
  [[nodiscard]] std::uint64_t least_chunk(const Transfer& transfer) const noexcept;
  bool post_next(Transfer& transfer);
  void post(StripedChunk& chunk, std::uint32_t path);
  void repeat(StripedChunk& chunk);
  void dequeue(Transfer& transfer) noexcept;
  std::optional<PathPicker::Pick> pick_path(Transfer& transfer, std::uint64_t left);

  EventLoop& loop_;
  BulkLane& lane_;
  PathPicker picker_;
  TransferQueue queue_;
  List<Chunk> to_repost_;
  /// Chunks of other transfers that are on paths beyond the first. They may wait there for the peer's worker, and
  /// round robin would queue behind them, so it is used only while there are none.
  unsigned others_on_later_paths_ = 0;
  std::uint64_t backlog_ = 0;
  RailSet rails_wanted_ = all_rails;  // By any transfer since the queue was last empty.
  bool is_closed_ = false;
};

}  // namespace weft::detail
