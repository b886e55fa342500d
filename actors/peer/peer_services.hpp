// All that a protocol knows of its connection: who the peer is, whether it is still there, and how to send it frames.
//
// A protocol is given these services and the other protocols that it works with, and nothing else. `Peer` provides
// them inside a worker, and tests/protocols without one. What a small message needs is not virtual.
#pragma once

#include "actors/metrics/peer_metrics.hpp"
#include "actors/peer/lifecycle.hpp"
#include "engine/memory/region_state.hpp"
#include "engine/runtime/executor.hpp"
#include "transports/api/gpu.hpp"

namespace weft::detail {

class PeerServices : public HandleCount {
 public:
  /// Keeps a connection that has ended from being gone, for work that outlives the end, such as a copy on a GPU.
  class Hold : detail::Immovable {
   public:
    explicit Hold(PeerServices& peer) noexcept : lifecycle_(peer.lifecycle_) { lifecycle_.add_hold(); }
    ~Hold() { lifecycle_.remove_hold(); }

   private:
    Lifecycle& lifecycle_;
  };

  // These never change, so any thread may read them. They share no cache line with what the worker writes.
  alignas(cache_line) Executor& executor;
  Domain& domain;
  const Config& config;
  const ContextId context;  ///< The peer's.
  const std::string name;
  const bool has_shared_frames;             ///< As in `Capabilities`.
  const bool is_trusted;                    ///< `Capabilities::is_peer_trusted`.
  const std::uint64_t first_round_trip_ns;  ///< `Capabilities::round_trip_ns` when the connection was made.

  // The rest may be used only on the worker.
  [[nodiscard]] EventLoop& loop() const noexcept { return loop_; }
  [[nodiscard]] Outbox& outbox() noexcept { return outbox_; }
  [[nodiscard]] const Outbox& outbox() const noexcept { return outbox_; }
  /// The requests that wait for an `Answer`, by the id that their frame carries.
  [[nodiscard]] IdTable<PendingRequest>& requests() noexcept { return requests_; }
  [[nodiscard]] PeerMetrics& metrics() noexcept { return metrics_; }
  [[nodiscard]] const PeerMetrics& metrics() const noexcept { return metrics_; }

  [[nodiscard]] Lifecycle::State state() const noexcept { return lifecycle_.state(); }
  [[nodiscard]] bool is_open() const noexcept { return state() == Lifecycle::State::open; }
  [[nodiscard]] bool has_ended() const noexcept { return state() >= Lifecycle::State::ended; }
  [[nodiscard]] Error why_not_open() const { return lifecycle_.why_not_open(); }
  /// A protocol calls this when it has finished work that a close may be waiting for.
  void on_idle() noexcept { lifecycle_.review_soon(); }
  void on_handler_due(bool is_due) noexcept { lifecycle_.on_handler_due(is_due); }

  /// Hurries the loop if the message has met bulk data, and is not part of a stream.
  void note_small_message(bool is_incoming) noexcept {
    if (loop_.is_amid_bulk()) [[unlikely]]
      on_small_message_amid_bulk(is_incoming);
  }

  void on(const Flush& frame) { outbox_.send(Answer{.id = frame.id}); }
  void on(const Answer& frame) {
    if (PendingRequest* request = requests_.find(frame.id)) request->on_answer(frame);
  }

  /// A new handle for the application, such as a message's `source`.
  [[nodiscard]] Endpoint handle() noexcept {
    add_handles(1);
    return counted_handle();
  }
  /// The same for one of many between two turns. In a process with threads, counting each by itself takes two locked
  /// instructions, which costs a third of the message rate. So these are counted in a batch, and the worker's own
  /// thread drops handles back into the batch until the next turn.
  [[nodiscard]] Endpoint batched_handle() noexcept {
    if (spare_handles_ <= 1) [[unlikely]]
      add_spare_handles();
    --spare_handles_;
    return counted_handle();
  }

  /// The worker's queue of GPU work, and the board on which a GPU marks it as done. Only for GPU memory.
  [[nodiscard]] virtual GpuQueue& gpu() const noexcept = 0;
  [[nodiscard]] virtual const CompletionBoard& gpu_board() const noexcept = 0;
  /// Adds what kernels have posted so far to the operations in flight, so that a flush or a close waits for it.
  virtual void track_kernel_posts() = 0;

 protected:
  struct Setup {
    Executor& executor;
    Domain& domain;
    const Config& config;
    Tracer* tracer;
    std::uint64_t endpoint_id;
    std::string name;
    ContextId context;
    Lane& frame_lane;
  };

  PeerServices(Setup setup, Lifecycle::Owner& owner)
      : executor(setup.executor),
        domain(setup.domain),
        config(setup.config),
        context(setup.context),
        name(std::move(setup.name)),
        has_shared_frames(setup.frame_lane.capabilities().has_shared_frames),
        is_trusted(setup.frame_lane.capabilities().is_peer_trusted),
        first_round_trip_ns(setup.frame_lane.capabilities().round_trip_ns),
        loop_(executor.loop()),
        lifecycle_(owner, executor, outbox_, config, name),
        outbox_(loop_, setup.frame_lane, Callback::to<&PeerServices::on_idle>(this),
                Callback::to<&PeerServices::on_overrun>(this)),
        metrics_(setup.tracer, name, setup.endpoint_id) {}
  ~PeerServices() = default;

  [[nodiscard]] Lifecycle& lifecycle() noexcept { return lifecycle_; }
  /// The count of handles has risen from zero, or has fallen to it. The fall may happen on any thread.
  virtual void on_first_handle() noexcept = 0;
  virtual void on_last_handle() noexcept = 0;
  virtual void on_small_message_amid_bulk(bool /*is_incoming*/) noexcept { loop_.note_urgent(); }

 private:
  Endpoint counted_handle() noexcept {
    Endpoint endpoint;
    Internals::peer(endpoint) = Ref<HandleCount>::adopt(this);
    return endpoint;
  }
  void add_handles(std::int64_t count) noexcept {
    if (add(count) == 0) [[unlikely]]
      on_first_handle();
  }
  [[gnu::noinline]] void add_spare_handles() noexcept {
    constexpr std::int64_t batch = 1024;
    add_handles(batch);
    spare_handles_ += batch;
    loop_.defer(drop_spares_);  // The drop of the last handle would have no effect before that turn anyway.
  }
  void drop_spare_handles() noexcept {
    if (const std::int64_t spare = std::exchange(spare_handles_, 0); add(-spare) == spare) on_last_handle();
  }
  void drop() noexcept final {
    if (const Executor::FastEntry fast_entry{executor}; fast_entry && spare_handles_ != 0) {
      ++spare_handles_;
      return;
    }
    if (add(-1) == 1) on_last_handle();
  }
  void on_overrun() {
    lifecycle_.on_lost(error_for("goes on asking, and has left more replies unread than the limit"));
  }

  alignas(cache_line) EventLoop& loop_;
  std::int64_t spare_handles_ = 0;
  Lifecycle lifecycle_;
  Outbox outbox_;
  PeerMetrics metrics_;
  IdTable<PendingRequest> requests_;
  Deferred drop_spares_{Callback::to<&PeerServices::drop_spare_handles>(this)};
};

}  // namespace weft::detail
