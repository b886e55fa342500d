// The cuda_ipc lane: this process's GPU copies straight to and from the peer's GPU memory, on one host.
// All the chunks that are waiting start as one kernel. The lane carries no frames, and leaves it to the lane that does
// to report the peer's loss.
#pragma once

#include "device/ipc/exporter.hpp"
#include "device/ipc/importer.hpp"
#include "transports/gpu.hpp"
#include "transports/shm/link.hpp"

namespace weft::detail::cuda {

class IpcLane final : public Lane {
 public:
  static constexpr std::string_view name = "cuda_ipc";

  IpcLane(const Environment& environment, std::shared_ptr<shm::PeerLink> link);
  ~IpcLane() override;

  Reach reach(const Handle& key, Access access, std::uint8_t device);
  [[nodiscard]] bool is_live(const Handle& key) const noexcept { return link_->their_keys().is_live(key.id()); }

  void start(LaneSink& sink) override;
  void post(Chunk& chunk) override;
  void cork(bool is_corked) override;
  bool abandon(Chunk& chunk) override;
  void close() override;

 private:
  class PeerUses;
  class Launch;
  struct Ended {
    Chunk* chunk;
    ChunkStatus status;
  };

  void launch_soon();
  void launch_all();
  /// The chunk's remote memory, or null if it has ended or has to wait.
  std::byte* admit(Chunk& chunk, Launch& launch);
  /// Starts a page plan, unless one of its keys makes it end or wait.
  void launch_pages(Chunk& chunk, Launch& launch);
  /// If not, the chunk waits for a launch to end.
  bool has_room_for(Chunk& chunk, std::size_t keys);
  /// Finds the memory behind a key. If that is mapped, and `fits_in(its size)`, the launch holds it from then on.
  template <class FitsIn>
  Reach begin_use(const Chunk& chunk, const Handle& key, Launch& launch, FitsIn fits_in);
  /// For a chunk whose memory is not mapped: ends it, or makes it wait.
  void turn_away(Chunk& chunk, const Reach& found);
  void end(Chunk& chunk, ChunkStatus status, Refusal refusal = Refusal::none);
  void review();
  void on_socket();

  EventLoop& loop_;
  KeyTable& keys_;
  GpuQueue& queue_;
  std::shared_ptr<shm::PeerLink> link_;
  std::shared_ptr<PeerUses> their_uses_;
  Uses uses_;
  Watch watch_;
  Exporter exporter_;
  Importer importer_;
  LaneSink* sink_ = nullptr;

  List<Chunk> ready_;
  List<Chunk> unmapped_;     // Waiting for a letter.
  List<Chunk> crowded_out_;  // Waiting for room in the table of uses.
  PoolVector<Ended> ended_;
  std::vector<std::string> fallbacks_;
  unsigned launches_ = 0;
  bool is_corked_ = false;
  bool is_closing_ = false;
  Deferred review_{Callback::to<&IpcLane::review>(this)};
};

}  // namespace weft::detail::cuda
