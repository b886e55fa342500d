// Takes each chunk to its path: a line, once the peer has told of its key, or a tcp socket while no rail is up.
#pragma once

#include "transports/verbs/directory.hpp"

namespace weft::detail::verbs {

class Dispatcher : Immovable {
 public:
  Dispatcher(EventLoop& loop, Lane& tcp, Directory& directory, const Switchboard& board, LaneSink*& sink) noexcept
      : loop_(loop), tcp_(tcp), directory_(directory), board_(board), sink_(sink) {}

  /// Brings `paths` up to date. Those of tcp are up only if it `stands_in`.
  void describe(std::vector<Path>& paths, bool tcp_stands_in);

  // As in `Lane`.
  void post(Chunk& chunk);
  void cork(bool is_corked) noexcept { is_corked_ = is_corked; }
  bool abandon(Chunk& chunk);
  /// Drops the chunks that are on no path yet.
  void close();

  void on_told(const Descriptor& target);
  /// Gives a chunk that tcp has finished with its own path number back.
  void reclaim(Chunk& chunk) const noexcept { chunk.path = tcp_paths_[chunk.path]; }
  [[nodiscard]] bool is_idle() const noexcept { return returning_.empty(); }

 private:
  enum Whereabouts : std::uint8_t { waiting, on_line, on_tcp, returning };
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
  void start(Chunk& chunk, const Descriptor* target);
  void hand_back(Chunk& chunk, ChunkStatus status);
  void return_chunks();

  EventLoop& loop_;
  Lane& tcp_;
  Directory& directory_;
  const Switchboard& board_;
  LaneSink*& sink_;
  std::vector<Place> places_;
  std::vector<std::uint32_t> tcp_paths_;
  List<Chunk> waiting_;
  PoolVector<Returning> returning_;
  bool is_corked_ = false;
  Deferred return_{Callback::to<&Dispatcher::return_chunks>(this)};
};

}  // namespace weft::detail::verbs
