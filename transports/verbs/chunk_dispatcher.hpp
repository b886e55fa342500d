// Checks each chunk against what the peer has said of its key, and hands it to the queue pair of its path.
#pragma once

#include "transports/verbs/rkeys.hpp"

namespace weft::detail::verbs {

class ChunkDispatcher : Immovable {
 public:
  ChunkDispatcher(EventLoop& loop, RkeyCache& rkeys, const ConnectionManager& manager, LaneSink*& sink) noexcept
      : loop_(loop), rkeys_(rkeys), manager_(manager), sink_(sink) {}

  /// Brings `paths` up to date: one for each bulk queue pair of each rail that has been up.
  void describe(std::vector<Path>& paths);

  // These do what the lane's functions of the same names promise.
  void post(Chunk& chunk);
  void cork(bool is_corked) noexcept { is_corked_ = is_corked; }
  bool abandon(Chunk& chunk);
  /// Drops the chunks that are on no path yet.
  void close();

  void on_reply(const RemoteMemory& target);

 private:
  /// A chunk's `lane_state`: it waits for its rkey, is on a queue pair, or is about to complete without one.
  enum ChunkState : std::uint8_t { waiting, on_qp, returning };
  /// A rail, and a queue pair's index on it.
  struct PathSlot {
    unsigned rail;
    unsigned index;
    friend bool operator==(const PathSlot&, const PathSlot&) = default;
  };
  struct Returning {
    Chunk* chunk;
    ChunkStatus status;
  };

  Path& path_at(const PathSlot& slot, std::vector<Path>& paths);
  void start(Chunk& chunk, const RemoteMemory* target);
  void complete_later(Chunk& chunk, ChunkStatus status);
  void return_chunks();

  EventLoop& loop_;
  RkeyCache& rkeys_;
  const ConnectionManager& manager_;
  LaneSink*& sink_;
  std::vector<PathSlot> slots_;
  List<Chunk> waiting_;
  PoolVector<Returning> returning_;
  bool is_corked_ = false;
  Deferred return_{Callback::to<&ChunkDispatcher::return_chunks>(this)};
};

}  // namespace weft::detail::verbs
