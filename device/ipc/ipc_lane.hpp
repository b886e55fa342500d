// The cuda_ipc lane: this process's GPU copies straight to and from the peer's GPU memory, or its allocated host
// memory, on one host. All the chunks that are waiting start as one kernel. The lane carries no frames, and leaves it
// to the lane that does to report the peer's loss.
#pragma once

#include "device/ipc/exporter.hpp"
#include "device/ipc/mapping_monitor.hpp"
#include "device/ipc/peer_uses.hpp"
#include "device/ipc/range_checker.hpp"
#include "engine/runtime/timed_poller.hpp"
#include "transports/api/environment.hpp"
#include "transports/api/gpu_lane.hpp"

namespace weft::detail::cuda {

class IpcLane final : public GpuLane, TimedPoller {
 public:
  IpcLane(const Environment& environment, std::shared_ptr<local::PeerLink> link);
  ~IpcLane() override;

  /// Refuses a key that does not give `access` to its first `extent` bytes.
  GpuAccess reach(const Handle& key, Access access, std::uint64_t extent, std::uint8_t device);
  [[nodiscard]] bool is_live(const Handle& key) const noexcept { return link_->their_keys().is_live(key.id()); }

  [[nodiscard]] Sharing sharing_of(const Handle& key) const noexcept override;
  [[nodiscard]] bool can_map(Sharing sharing) const noexcept override;
  void serve(DelegatedChunk& chunk) override;

  void start(LaneSink& sink) override;
  [[nodiscard]] bool suits(const Chunk& whole, std::uint64_t operation_bytes) const override;
  void post(Chunk& chunk) override;
  void cork(bool is_corked) override;
  bool abandon(Chunk& chunk) override;
  void close() override;

 private:
  enum class State : std::uint8_t { open, closing, closed };
  class Launch;
  struct Ended {
    Chunk* chunk;
    ChunkStatus status;
  };
  /// Which GPU copies a chunk, and which way. Chunks that agree on both can share a kernel.
  struct CopyKind {
    std::uint8_t device;
    GpuMove move;
    friend bool operator==(const CopyKind&, const CopyKind&) = default;
  };

  [[nodiscard]] std::optional<CopyKind> kind_of(const Chunk& chunk) const noexcept;
  void launch_soon();
  void launch_all();
  void launch_lists(const CopyKind& kind, Launch& launch);
  void launch_pages(const CopyKind& kind, Launch& launch);
  /// Adds a chunk and its keys to a launch. False if it has ended, or has to wait.
  bool admit(Chunk& chunk, std::uint8_t device, Launch& launch);
  /// Adds one of its keys if that is mapped, and holds at least `extent` bytes. Otherwise says what is in the way.
  std::optional<GpuAccess> begin_use(const Chunk& chunk, const Handle& key, std::uint64_t extent, std::uint8_t device,
                                     Launch& launch);
  /// Asks the owner whether the memory behind the launch's keys, from `first` on, is still allocated. True if the chunk
  /// has to wait for the answers before it is copied.
  bool ask_owner(Chunk& chunk, const Launch& launch, std::size_t first);
  /// For a chunk whose memory is not mapped: ends it, or makes it wait.
  void turn_away(Chunk& chunk, const GpuAccess& found);
  void on_copied(Chunk& chunk, const Error& failure);
  bool take_answers();
  void on_checked(Chunk& chunk);
  void end(Chunk& chunk, ChunkStatus status, Refusal refusal = Refusal::none);
  void review();
  bool poll() override;
  void on_socket();
  void on_message(IpcMessage message, Fd descriptor);
  /// Starts the monitor, unless it runs. Throws.
  const std::shared_ptr<ExportTable>& start_monitor();

  const Config& config_;
  KeyTable& keys_;
  GpuQueue& queue_;
  std::shared_ptr<local::PeerLink> link_;
  const bool is_in_process_;
  std::shared_ptr<PeerUses> their_uses_;
  Uses uses_;
  Watch watch_;
  Exporter exporter_;
  Importer importer_;
  RangeChecker checker_;
  std::shared_ptr<ExportTable> exports_;
  std::optional<MappingMonitor> monitor_;
  LaneSink* sink_ = nullptr;

  List<Chunk> ready_;
  List<Chunk> unmapped_;     // Waiting for a message, or for the mapping thread.
  List<Chunk> crowded_out_;  // Waiting for room in the table of uses.
  List<Chunk> checking_;     // Waiting for the owner's answers, before or after the copy.
  PoolVector<Ended> ended_;
  std::vector<std::string> fallbacks_;
  unsigned launches_ = 0;
  std::uint64_t driver_tasks_seen_ = 0;
  bool is_reading_paused_ = false;
  bool is_corked_ = false;
  State state_ = State::open;
  Deferred review_{Callback::to<&IpcLane::review>(this)};
};

}  // namespace weft::detail::cuda
