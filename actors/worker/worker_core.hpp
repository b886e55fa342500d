// The worker actor: it owns the executor, the peers, and the protocol state that all its peers share.
// Handles keep it alive after it has stopped, so that they can still be used, and fail cleanly.
#pragma once

#include <weft/worker.hpp>

#include <deque>
#include <mutex>
#include <thread>

#include "actors/message/message_dispatcher.hpp"
#include "actors/worker/context_core.hpp"
#include "actors/worker/counter_watch.hpp"
#include "actors/worker/loss_reporter.hpp"
#include "engine/runtime/foreign_loop.hpp"
#include "engine/runtime/operation.hpp"
#include "transports/api/environment.hpp"
#include "transports/connect/connection.hpp"

namespace weft::detail {

class WorkerCore : public std::enable_shared_from_this<WorkerCore>, Immovable {
 public:
  /// Is told when the worker stops, unless it has unlinked itself from `stop_listeners` before.
  class StopListener : public Link<StopListener> {
   public:
    virtual void on_worker_stop() = 0;

   protected:
    ~StopListener() = default;
  };

  /// The device layer's actor, which holds what kernels have posted.
  class KernelQueues : public StopListener {
   public:
    /// Keeps an entry in the peer's `InflightOps` until what has been posted so far is done.
    virtual void track_posts(Peer& peer) = 0;

   protected:
    ~KernelQueues() = default;
  };

  static std::shared_ptr<WorkerCore> start(std::shared_ptr<ContextCore> context, const WorkerOptions& options);
  /// Fails what is unfinished, ends the connections and the thread. Any thread may call, from a handler too.
  static void stop(std::shared_ptr<WorkerCore> core) noexcept;
  /// The error with which a stopping worker fails its operations.
  static Error destroyed();

  WorkerCore(std::shared_ptr<ContextCore> shared, const WorkerOptions& options);
  ~WorkerCore();

  /// Runs `function` on the worker and waits, passing on what it throws. Once the worker has stopped its state no
  /// longer changes, and `function` runs on this thread.
  void call(const std::function<void()>& function);
  /// The same for a function that changes nothing. A call would take an inline worker away from the thread that drives
  /// it, and run its handlers on a thread that only came to look.
  void inspect(const std::function<void()>& read);

  /// Is made at the first call, by any thread. Throws unless the worker is inline.
  ForeignLoop& foreign_loop();

  /// A peer that has handles keeps its worker alive: from `pin` until the pointer that `unpin` returns is dropped.
  /// Any thread may call.
  void pin() noexcept;
  [[nodiscard]] std::shared_ptr<WorkerCore> unpin() noexcept;

  // These never change, so any thread may read them.
  const std::shared_ptr<ContextCore> context;
  const Config& config;
  Domain& domain;
  const std::string name;
  const bool is_inline;
  const Executor::Lease executor;
  const std::unique_ptr<Tracer> tracer;  ///< Null without a trace or a profiler.

  // The rest may be used only on the worker.
  MessageDispatcher messages{*executor, domain, config, tracer.get()};
  LossReporter losses;
  List<StopListener> stop_listeners;
  /// Those that listen on without a handle, the oldest first.
  std::vector<std::shared_ptr<ListenerCore>> dropped_listeners;
  bool has_accepted = false;
  ConnectionCounts connection_counts;
  KernelQueues* device_actor = nullptr;  ///< Once there is one.
  std::uint64_t endpoints_lost = 0;
  std::shared_ptr<const std::function<void(const Endpoint&, const Error&)>> peer_down_handler;

  [[nodiscard]] bool is_stopping() const noexcept { return bool{messages.stop_cause()}; }
  [[nodiscard]] EventLoop& loop() const noexcept { return executor->loop(); }
  [[nodiscard]] Environment environment() const noexcept {
    return {loop(), domain, config, context->hints, context->gpu_support, gpu_.get(), transports_, name};
  }
  /// Only for GPU memory, which a process without a driver has none of.
  [[nodiscard]] GpuQueue& gpu() const noexcept { return *gpu_; }
  [[nodiscard]] List<Peer>& peers() noexcept { return peers_; }
  [[nodiscard]] CounterWatch& counters() const noexcept { return *counters_; }

  Endpoint add_peer(Connection connection);
  /// Runs the handler, unless `peer_down` is empty. Call it only where no protocol is half-way through a change.
  void on_peer_gone(Peer& peer, const Error& peer_down);
  void delete_peer(Peer& peer);
  [[nodiscard]] Metrics snapshot() const;

 private:
  void launch_thread(std::optional<int> cpu);
  void begin_stopping();
  /// Cuts all connections after an exception, since it is not known whose state that has left half changed.
  void cut_all_peers(const Error& cause);
  void close_if_stopped();

  std::uint64_t endpoints_opened_ = 0;
  std::unique_ptr<CounterWatch> counters_;
  std::unique_ptr<GpuQueue> gpu_;
  std::vector<WorkerTransport> transports_;
  List<Peer> peers_;
  std::size_t peers_not_gone_ = 0;
  std::deque<Endpoint> gone_unaccepted_;  // The latest, which an accept may yet ask for.
  Metrics of_deleted_peers_;
  Ref<State<void>> stopped_;  // Completes when the executor has closed.
  std::thread thread_;

  std::mutex foreign_loop_mutex_;
  std::optional<ForeignLoop> foreign_loop_;

  std::mutex pin_mutex_;
  std::size_t pins_ = 0;
  std::shared_ptr<WorkerCore> pinned_;
};

[[gnu::cold]] Error worker_moved_from();

inline WorkerCore& checked(const std::shared_ptr<WorkerCore>& core) {
  if (!core) worker_moved_from().raise();
  return *core;
}

}  // namespace weft::detail
