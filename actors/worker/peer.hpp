// One connection, as its worker sees it. It owns the lanes and the protocols, and passes each event of a lane to the
// protocol that it concerns. It is deleted when it is gone and no handle or unreceived message refers to it.
#pragma once

#include "actors/message/one_way_run.hpp"
#include "actors/rma/early_signals.hpp"
#include "actors/rma/rma_initiator.hpp"
#include "transports/connect/connection.hpp"

namespace weft::detail {

class WorkerCore;

struct Unaccepted;

class Peer final : public PeerServices, public Link<Peer>, public Link<Unaccepted>, Lifecycle::Owner {
 public:
  Peer(WorkerCore& worker, Connection connection, std::uint64_t endpoint_id);

  /// Null for an empty endpoint.
  static Peer* of(const Endpoint& endpoint) noexcept { return static_cast<Peer*>(Internals::peer(endpoint).get()); }

  // Any thread may call these.
  [[nodiscard]] WorkerCore& worker() const noexcept { return worker_; }
  [[nodiscard]] const std::string& worker_name() const noexcept { return worker_name_; }  ///< The peer's.
  /// Why there is no cuda_ipc lane, or empty.
  [[nodiscard]] const std::string& no_gpu_lane() const noexcept { return no_gpu_lane_; }

  // `Endpoint` and the device layer start their operations on these.
  using PeerServices::lifecycle;
  [[nodiscard]] SendQueue& send_queue() noexcept { return send_queue_; }
  [[nodiscard]] Inbox& inbox() noexcept { return inbox_; }
  [[nodiscard]] RmaInitiator& rma() noexcept { return rma_; }

  /// A connection that the peer dialled stays open without handles, since the peer may depend on it.
  void keep_open() noexcept { is_kept_open_ = true; }
  void stop_keeping_open();

  /// Null if there is none, or the connection is gone.
  [[nodiscard]] GpuLane* gpu_lane() const noexcept { return gpu_lane_; }
  [[nodiscard]] const EarlySignals& early_signals() const noexcept { return early_signals_; }
  [[nodiscard]] std::string explain() const;
  /// Adds the metrics that outlast the connection: all but its name and its paths.
  void add_totals_to(Metrics& total) const;
  void add_rails_to(Metrics& total) const;
  [[nodiscard]] Metrics snapshot() const;

 private:
  /// One lane with its striper, and the sink that the lane reports to.
  class LaneBinding final : public LaneSink {
   public:
    LaneBinding(Peer& peer, std::unique_ptr<Lane> bound)
        : lane(std::move(bound)), striper(peer.router_.add_lane(*lane)), peer_(peer) {}

    std::unique_ptr<Lane> lane;
    Striper& striper;
    bool is_closed = false;

   private:
    bool on_frame(Bytes frame) override;
    void on_room() override { peer_.outbox().pump_soon(); }
    void on_sent(std::uint64_t mark) override { peer_.send_queue_.on_sent(mark); }
    void on_chunk(Chunk& chunk, ChunkStatus status) override { striper.on(chunk, status); }
    void on_released(Chunk& chunk) override { Striper::on_released(chunk); }
    void on_landed(std::uint32_t tally, std::uint64_t bytes) override;
    void on_change() override;
    void on_path_lost(const std::string& reason) override;
    void on_fallback(const std::string& reason) override { peer_.router_.note_fallback(reason); }
    void on_lost(const Error& cause) override { peer_.lifecycle().on_lost(cause); }
    void on_closed() override;

    Peer& peer_;
  };

  [[nodiscard]] GpuQueue& gpu() const noexcept override;
  [[nodiscard]] const CompletionBoard& gpu_board() const noexcept override;
  void track_kernel_posts() override;
  void on_first_handle() noexcept override;
  void on_last_handle() noexcept override;
  void on_handles_dropped();

  void on_local_close() override { inbox_.refuse_announcements(); }
  void on_draining() override { track_kernel_posts(); }
  [[nodiscard]] bool is_drained() const override { return rma_.inflight().empty() && send_queue_.is_idle(); }
  void on_ended(const Error& cause) override;
  bool try_release_lanes() override;
  void on_gone(const Error& peer_down) override;
  void delete_if_unused() override;
  void on_small_message_amid_bulk(bool is_incoming) noexcept override;

  /// Handles any frame that `Inbox::try_deliver` has not.
  ProtocolViolation dispatch(Bytes frame);
  void add_paths_to(Metrics& total) const;

  WorkerCore& worker_;
  const std::string worker_name_;
  const std::string no_gpu_lane_;
  const std::string security_;
  const bool may_use_gpus_;
  GpuLane* gpu_lane_;

  TransferRouter router_{*this};
  SendQueue send_queue_;
  Inbox inbox_;
  RmaInitiator rma_;
  GpuServer gpu_server_{router_, gpu_lane_};
  MemoryServer memory_server_{*this, gpu_server_};
  EarlySignals early_signals_{*this, inbox_, memory_server_};
  OneWayRun incoming_;
  OneWayRun outgoing_;

  std::vector<std::unique_ptr<LaneBinding>> lanes_;  // The first carries the frames.
  std::vector<PathMetrics> last_paths_;              // Of the lanes that have been released.
  std::uint64_t left_unreceived_ = 0;                // Its part of `ConnectionCounts::left_unreceived`.
  bool is_kept_open_ = false;
  unsigned handle_spans_ = 0;  // Times that the count of handles has risen from zero, less the falls heard of here.
};

}  // namespace weft::detail
