// The device actor: a worker's child that drains the queues that kernels post to, and tells kernels of lost peers.
// It makes no CUDA call, because any of them may wait for the very kernel that it serves.
#pragma once

#include <map>

#include "actors/worker/peer.hpp"
#include "actors/worker/worker_core.hpp"
#include "device/actor/channel_set.hpp"
#include "engine/runtime/timed_poller.hpp"

namespace weft::detail::cuda {

/// Device counters as their worker knows them.
struct CountersState : Immovable {
  /// An endpoint that moves them. It is watched, and not kept open.
  struct Source final : CloseWaiter {
    explicit Source(Peer& watched) : peer(&watched) {}
    void on_gone(const Error& /*cause*/) override {
      look();
      peer = nullptr;
    }
    void look() {
      if (peer != nullptr && peer->has_ended()) status = status_for(peer->why_not_open());
    }

    Peer* peer;
    device::Status status = device::Status::ok;
  };

  UnmapPause pause;
  std::optional<KernelMemory> on_gpu;
  std::optional<KernelMemory> peer_status;
  std::deque<Source> sources;
};

class DeviceActor final : public WorkerCore::KernelQueues, TimedPoller {
 public:
  /// Waits until what has been posted so far is done.
  class Barrier : public Link<Barrier> {
   public:
    /// `cause` is the list's first failure, if it has had one.
    virtual void on_passed(const Error& cause) = 0;

   protected:
    ~Barrier() = default;

   private:
    friend DeviceActor;
    ListState* list_ = nullptr;
    ChannelSet::Positions positions_;
  };

  /// Makes it if there is none. Not while the worker is stopping.
  static DeviceActor& of(WorkerCore& worker);

  /// Makes them if there are none, and then sets `are_new`. Throws.
  std::shared_ptr<ChannelSet> channels_on(Device& device, bool& are_new);
  /// Gives it its id.
  void add(const std::shared_ptr<ListState>& list);
  /// It goes once what was posted through it has.
  void drop(ListState& list);
  void await(Barrier& barrier, ListState& list);

  void add(std::shared_ptr<CountersState> counters);
  void drop(CountersState& counters);

 private:
  explicit DeviceActor(WorkerCore& worker) : TimedPoller(worker.loop()), worker_(worker) {}
  ~DeviceActor() = default;

  void track_posts(Peer& peer) override;
  void close_broken_channels();
  bool poll() override;
  bool settle();
  void remove(ListState& list, const Error& cause);
  void look_at_peers();
  void look_at(ListState& list) const;
  void keep_looking();
  void close(ChannelSet& channels, const Error& cause);
  void on_worker_stop() override;

  WorkerCore& worker_;
  std::map<std::uint8_t, std::shared_ptr<ChannelSet>> channels_;
  ListTable lists_;
  std::vector<ListState*> queued_;                                           // Those that kernels may post through.
  std::vector<std::pair<ListState*, ChannelSet::Positions>> dropped_lists_;  // Each with the end of its posts.
  std::vector<std::shared_ptr<CountersState>> counters_;
  List<Barrier> barriers_;
  std::uint32_t last_id_ = 0;
  Timer look_{Callback::to<&DeviceActor::look_at_peers>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail::cuda
