// Takes each chunk to its path: a line, once the peer has told of its key, or a tcp socket while no rail is up.
#pragma once

#include "transports/verbs/rkeys.hpp"

namespace weft::detail::verbs {

class ChunkDispatcher : Immovable {
 public:
  ChunkDispatcher(EventLoop& loop, Lane& tcp, RkeyCache& rkeys, const ConnectionManager& manager,
                  LaneSink*& sink) noexcept
      : loop_(loop), tcp_(tcp), rkeys_(rkeys), manager_(manager), sink_(sink) {}

  /// Brings `paths` up to date. Those of tcp are up only if it `stands_in`.
  void describe(std::vector<Path>& paths, bool tcp_stands_in);

  // As in `Lane`.
  void post(Chunk& chunk);
  void cork(bool is_corked) noexcept { is_corked_ = is_corked; }
  bool abandon(Chunk& chunk);
  /// Drops the chunks that are on no path yet.
  void close();

  void on_reply(const RemoteMemory& target);
  /// Gives a chunk that tcp has finished with its own path number back.
  void reclaim(Chunk& chunk) const noexcept { chunk.path = tcp_paths_[chunk.path]; }
  [[nodiscard]] bool is_idle() const noexcept { return returning_.empty(); }

 private:
  enum ChunkState : std::uint8_t { waiting, on_qp, on_tcp, returning };
  /// A rail and a line's index on it, or a path of tcp.
  struct Place {
    std::optional<std::size_t> rail;
    std::size_t index;
    friend bool operator==(const Place&, const Place&) = default;
  };
  struct Returning {
    Chunk* chunk;
    ChunkStatus status;
  };

  Path& path_at(const Place& place, std::vector<Path>& paths);
  void start(Chunk& chunk, const RemoteMemory* target);
  void complete_later(Chunk& chunk, ChunkStatus status);
  void return_chunks();

  EventLoop& loop_;
  Lane& tcp_;
  RkeyCache& rkeys_;
  const ConnectionManager& manager_;
  LaneSink*& sink_;
  std::vector<Place> places_;
  std::vector<std::uint32_t> tcp_paths_;
  List<Chunk> waiting_;
  PoolVector<Returning> returning_;
  bool is_corked_ = false;
  Deferred return_{Callback::to<&ChunkDispatcher::return_chunks>(this)};
};

}  // namespace weft::detail::verbs
