// The device actor's turn, and the lives of its lists and counters.
#include "device/actor/device_actor.hpp"

#include "actors/transfer/arguments.hpp"
#include "device/ipc/ipc_lane.hpp"
#include "engine/observe/log.hpp"

namespace weft::detail::cuda {
namespace {

using device::Status;
using device::detail::PeerStatus;

constexpr std::chrono::milliseconds look_every{5};

Error broken_queue() {
  return {Errc::timed_out,
          "a kernel gave up on a full queue after twice WEFT_CHANNEL_TIMEOUT, because the worker was not running. Make "
          "the list again."};
}

/// A peer that has closed the connection has had all that was sent before.
Error first_failure(const ListState& list) {
  for (const PostBatcher& batcher : list.batchers) {
    if (batcher.loss()) return batcher.loss();
    // What a kernel wrote itself is not acknowledged, so it is in doubt.
    if (batcher.refusal() && code_of(batcher.refusal()) != Errc::closed && !batcher.mapped_keys.empty())
      return batcher.refusal();
  }
  return {};
}

/// Stands in a peer's operations in flight for what is still in the queues. It deletes itself.
class QueuedPostsEntry final : public DeviceActor::Barrier, InflightOps::Entry, public Pooled {
 public:
  explicit QueuedPostsEntry(Peer& peer) noexcept : inflight_(peer.rma().inflight()) { inflight_.add(*this, false); }

 private:
  void on_passed(const Error& /*cause*/) override {
    inflight_.remove(*this);
    delete this;
  }
  void on_end(const Error& cause) override { on_passed(cause); }

  InflightOps& inflight_;
};

/// One that is lost ends every wait. One that has closed ends none while another could still move the counter.
void look_at_sources(CountersState& counters) {
  bool have_all_ended = !counters.sources.empty();
  std::uint64_t& peer_status = counters.peer_status->at<PeerStatus>()->refusal;
  for (CountersState::Source& source : counters.sources) {
    source.look();
    if (source.status != Status::ok && source.status != Status::closed) announce(peer_status, source.status);
    have_all_ended &= source.status != Status::ok;
  }
  if (have_all_ended) announce(peer_status, Status::closed);
}

void end_waits(CountersState& counters) {
  announce(counters.peer_status->at<PeerStatus>()->refusal, Status::closed);
  counters.sources.clear();
}

}  // namespace

DeviceActor& DeviceActor::of(WorkerCore& worker) {
  if (worker.device_actor == nullptr) {
    worker.device_actor = new DeviceActor{worker};
    worker.stop_listeners.push_back(*worker.device_actor);
  }
  return static_cast<DeviceActor&>(*worker.device_actor);
}

std::shared_ptr<ChannelSet> DeviceActor::channels_on(Device& device, bool& are_new) {
  close_broken_channels();
  are_new = !channels_.contains(device.ordinal());
  if (are_new) channels_.emplace(device.ordinal(), std::make_shared<ChannelSet>(device, worker_.config));
  return channels_.at(device.ordinal());
}

void DeviceActor::add(const std::shared_ptr<ListState>& list) {
  do {
    list->id = ++last_id_;
  } while (!lists_.emplace(list->id, list).second);
  if (list->channels->is_closed()) {  // They broke while it was being made.
    for (PostBatcher& batcher : list->batchers) batcher.abandon(broken_queue());
  } else if (list->has_queued) {
    queued_.push_back(list.get());
    keep_polling();
  }
  keep_looking();
}

void DeviceActor::drop(ListState& list) {
  if (!list.has_queued || list.channels->is_closed()) {
    return remove(list, {Errc::closed, "the device list was dropped"});
  }
  dropped_lists_.emplace_back(&list, list.channels->positions());
  keep_polling();
}

void DeviceActor::remove(ListState& list, const Error& cause) {
  for (PostBatcher& batcher : list.batchers) batcher.abandon(cause);
  list.channels->report();  // So that no channel refers to the batchers.
  std::erase(queued_, &list);
  lists_.erase(std::uint32_t{list.id});
}

void DeviceActor::await(Barrier& barrier, ListState& list) {
  look_at(list);
  if (!list.has_queued || list.channels->is_closed()) return barrier.on_passed(first_failure(list));
  barrier.list_ = &list;
  barrier.positions_ = list.channels->positions();
  barriers_.push_back(barrier);
  keep_polling();
}

void DeviceActor::track_posts(Peer& peer) {
  // A barrier covers all the lists on its channels.
  for (const auto& [ordinal, channels] : channels_) {
    const auto list = std::ranges::find_if(queued_, [&, set = channels.get()](const ListState* candidate) {
      return candidate->channels.get() == set &&
             std::ranges::find(candidate->batchers, &peer, &PostBatcher::peer) != candidate->batchers.end();
    });
    if (list != queued_.end()) await(*new QueuedPostsEntry{peer}, **list);
  }
}

void DeviceActor::add(std::shared_ptr<CountersState> counters) {
  look_at_sources(*counters);
  counters_.push_back(std::move(counters));
  keep_looking();
}

void DeviceActor::drop(CountersState& counters) {
  end_waits(counters);
  std::erase_if(counters_, [&](const auto& known) { return known.get() == &counters; });
}

bool DeviceActor::poll() {
  bool has_worked = false;
  for (const auto& [ordinal, channels] : channels_) has_worked |= channels->drain(lists_);
  Clock::time_point now;
  for (ListState* list : queued_) {
    for (PostBatcher& batcher : list->batchers) {
      if (batcher.is_idle()) continue;
      if (now == Clock::time_point{}) now = Clock::now();
      has_worked |= batcher.advance(now, worker_.config.channel_timeout);
    }
  }
  if (has_worked) {
    for (const auto& [ordinal, channels] : channels_) channels->report();
    keep_polling();
  }
  if (!barriers_.empty() || !dropped_lists_.empty()) has_worked |= settle();
  if (queued_.empty()) stop_polling();
  return has_worked;
}

bool DeviceActor::settle() {
  bool has_worked = false;
  for (auto at = barriers_.begin(); at != barriers_.end();) {
    Barrier& barrier = *at++;
    const ChannelSet& channels = *barrier.list_->channels;
    // Another list's peer may hold the channel up. So may this list's, after it has been given up.
    if (!channels.is_closed() && !channels.is_done(barrier.positions_)) continue;
    barrier.unlink();
    barrier.on_passed(first_failure(*barrier.list_));
    has_worked = true;
  }
  std::erase_if(dropped_lists_, [&](const auto& leaving) {
    ListState& list = *leaving.first;
    const bool is_over =
        list.channels->is_done(leaving.second) && std::ranges::all_of(list.batchers, &PostBatcher::is_idle);
    const bool is_awaited =
        std::ranges::any_of(barriers_, [&](const Barrier& barrier) { return barrier.list_ == &list; });
    if ((!is_over && !list.channels->is_closed()) || is_awaited) return false;
    if (const Error failure = first_failure(list))
      log(worker_.config, LogLevel::info, "a device list was dropped after a failure: ", failure.message());
    remove(list, {Errc::closed, "the device list was dropped"});
    return true;
  });
  return has_worked;
}

void DeviceActor::keep_looking() {
  if (!look_.is_set() && (!lists_.empty() || !counters_.empty())) loop().set(look_, look_every);
}

void DeviceActor::look_at(ListState& list) const {
  for (PostBatcher& batcher : list.batchers) {
    if (batcher.refusal()) continue;
    Peer* peer = batcher.peer();
    if (peer != nullptr && peer->has_ended()) {
      const Error cause = peer->why_not_open();
      batcher.refuse(make_error(code_of(cause), "put to ", peer->name, ": ", cause.message()));
      continue;
    }
    for (const auto& [key, mapping] : batcher.mapped_keys) {
      const bool is_live = peer == nullptr ? worker_.domain.keys.public_table().is_live(key.id())
                                           : static_cast<IpcLane*>(peer->gpu_lane())->is_live(key);
      if (!is_live) batcher.refuse(why_refused(Refusal::gone, false));
      if (mapping && mapping->is_freed) batcher.refuse(why_refused(Refusal::freed, false));
    }
  }
}

void DeviceActor::look_at_peers() {
  for (const auto& [id, list] : lists_) look_at(*list);
  for (const auto& counters : counters_) look_at_sources(*counters);
  close_broken_channels();
  keep_looking();
}

void DeviceActor::close_broken_channels() {
  std::erase_if(channels_, [&](const auto& entry) {
    if (!entry.second->is_broken()) return false;
    close(*entry.second, broken_queue());
    return true;
  });
}

void DeviceActor::close(ChannelSet& channels, const Error& cause) {
  const bool is_done = channels.is_done(channels.positions());
  for (const auto& [id, list] : lists_) {
    if (list->channels.get() != &channels) continue;
    for (PostBatcher& batcher : list->batchers) {
      if (!is_done && list->has_queued) batcher.lose(cause);
      batcher.abandon(cause);
    }
    std::erase(queued_, list.get());
  }
  channels.close();
  settle();
}

void DeviceActor::on_worker_stop() {
  for (const auto& [ordinal, channels] : channels_) close(*channels, WorkerCore::destroyed());
  while (!lists_.empty()) remove(*lists_.begin()->second, WorkerCore::destroyed());
  for (const auto& counters : counters_) end_waits(*counters);
  worker_.device_actor = nullptr;
  delete this;
}

}  // namespace weft::detail::cuda
