// Reading records. They come from the application's own kernels, but a stray write there must not become one here.
#include "device/actor/channel_set.hpp"

#include "device/cuda/atomics.hpp"

namespace weft::detail::cuda {
namespace {

using namespace device::detail;

/// Then the other channels get their turn, and the writers hear of the room.
constexpr std::uint64_t units_per_turn = 512;
/// The GPU's writes land in memory or the last-level cache, so each line is a long way off.
constexpr std::uint64_t units_ahead = 64;

std::uint32_t units_in(const Config& config) noexcept {
  return static_cast<std::uint32_t>(std::bit_ceil(config.channel_size) / unit_size);
}

/// The fast path: small writes mostly come in runs that differ only in their offsets and bytes. The first has been
/// looked up and let in. Returns the position after the run.
std::uint64_t take_more_like(const RecordHead first, std::uint32_t size, const ListState::Target target,
                             const Queue queue, std::uint64_t position, std::uint64_t end) {
  Batch::SmallWriter writer{target.batcher->filling(), target.key, size};
  // Acquire: pairs with the release in `Queue::post`.
  for (; position < end && load_acquire(queue.stamp(position)) == Stamp::make(position, size, 0);
       position += units_for(size)) {
    __builtin_prefetch(queue.record(position + units_ahead));
    __builtin_prefetch(queue.stamp(position + units_ahead));
    const std::byte* record = queue.record(position);
    RecordHead head{};
    std::memcpy(&head, record, sizeof head);
    if (head.list != first.list || head.element != first.element || head.offset > target.size - size ||
        !writer.try_write(target.offset + head.offset, record + sizeof head)) {
      break;
    }
  }
  return position;
}

}  // namespace

ChannelSet::ChannelSet(Device& device, const Config& config)
    : state_(device, KernelMemory::Place::gpu, config.channels * sizeof(ChannelState)),
      queues_(device, KernelMemory::Place::host, config.channels * Queue::size_for(units_in(config))),
      handle_{.states = state_.at<ChannelState>(),
              .inbox = Atomics::get(device.ordinal()).inbox(),
              .queues = queues_.at(),
              // The device actor gives up first, and so makes room.
              .room_timeout_ns = 2 * static_cast<std::uint64_t>(config.channel_timeout.count()),
              .count = config.channels,
              .units = units_in(config)} {
  channels_.reserve(handle_.count);
  for (std::uint32_t id = 0; id < handle_.count; ++id) channels_.push_back({Queue{handle_, id}});
}

bool ChannelSet::drain(const ListTable& lists) {
  bool has_records = false;
  for (Channel& channel : channels_) has_records |= drain(channel, lists);
  return has_records;
}

bool ChannelSet::drain(Channel& channel, const ListTable& lists) {
  const Queue& queue = channel.queue;
  const std::uint64_t start = channel.consumed;
  while (channel.consumed - start < units_per_turn) {
    // Acquire: pairs with the release in `Queue::post`.
    const std::uint64_t stamp = load_acquire(queue.stamp(channel.consumed));
    if (!Stamp::is_for(stamp, channel.consumed) || Stamp::size(stamp) > max_payload) break;
    RecordHead head{};
    std::memcpy(&head, queue.record(channel.consumed), sizeof head);
    const Bytes payload{queue.record(channel.consumed) + sizeof head, Stamp::size(stamp)};
    const auto list = lists.find(head.list);
    const ListState::Target* target = list != lists.end() && head.element < list->second->targets.size()
                                          ? &list->second->targets[head.element]
                                          : nullptr;
    if (target != nullptr && !take(channel, *target, head.offset, payload, stamp)) break;
    channel.consumed += units_for(Stamp::size(stamp));
    if (target != nullptr && !target->batcher->refusal() && (stamp & Stamp::is_add) == 0 && payload.size() - 1 < 64)
      channel.consumed =
          take_more_like(head, Stamp::size(stamp), *target, queue, channel.consumed, start + units_per_turn);
  }
  if (channel.consumed == start) return false;
  // Release: the records have been copied before a writer that sees this reuses their room.
  store_release(&queue.head().consumed, channel.consumed, Scope::system);
  return true;
}

bool ChannelSet::take(Channel& channel, const ListState::Target& target, std::uint64_t offset, Bytes payload,
                      std::uint64_t stamp) {
  PostBatcher& batcher = *target.batcher;
  if (batcher.refusal() || batcher.peer() == nullptr || !fits(offset, payload.size(), target.size)) [[unlikely]] {
    channel.has_new_loss = true;
    batcher.lose(batcher.refusal() ? batcher.refusal()
                                   : Error{Errc::invalid_argument, "a channel's queue has been overwritten"});
    return true;
  }
  BatchRef* batch_ref = batch_ref_in(channel, batcher);
  if (batch_ref == nullptr) return false;
  Batch::Addition addition{target.key, target.offset + offset, 0};
  const bool is_taken = (stamp & Stamp::is_add) != 0 && take_front(payload, addition.amount)
                            ? batcher.filling().try_add(addition, batch_ref->last_addition)
                            : batcher.filling().try_write(target.key, addition.offset, payload);
  if (!is_taken || (stamp & Stamp::is_urgent) != 0) batcher.hurry();
  return is_taken;
}

ChannelSet::BatchRef* ChannelSet::batch_ref_in(Channel& channel, PostBatcher& batcher) {
  const auto is_wanted = [&](const BatchRef& batch_ref) {
    return batch_ref.batcher == &batcher && batch_ref.batch == batcher.filling_number();
  };
  if (!channel.batches.empty() && is_wanted(channel.batches.back())) [[likely]]
    return &channel.batches.back();
  for (BatchRef& batch_ref : channel.batches) {
    if (is_wanted(batch_ref)) return &batch_ref;
    // Flows do not wait for each other, so the channel's order is kept here.
    if (batch_ref.batcher != &batcher && batch_ref.batcher->peer() == batcher.peer()) {
      batch_ref.batcher->hurry();
      return nullptr;
    }
  }
  return &channel.batches.emplace_back(BatchRef{&batcher, batcher.filling_number(), channel.consumed, 0});
}

void ChannelSet::report() {
  if (is_closed_) return;
  for (Channel& channel : channels_) {
    if (channel.done == channel.consumed && channel.batches.empty()) continue;
    std::erase_if(channel.batches, [&](const BatchRef& batch_ref) {
      const bool is_over = batch_ref.batcher->is_done(batch_ref.batch);
      if (is_over && batch_ref.batcher->loss()) channel.has_new_loss = true;
      return is_over;
    });
    const std::uint64_t done = channel.batches.empty() ? channel.consumed : channel.batches.front().first_position;
    if (std::exchange(channel.done, done) != done) tell(channel, 0);
  }
}

void ChannelSet::tell(Channel& channel, std::uint64_t flags) noexcept {
  // Many may have failed since the last word, and their number must not come round to look like none.
  if (std::exchange(channel.has_new_loss, false)) ++channel.losses;
  // Release: publishes the peer statuses, and what has landed, to the acquire in `Queue::ask_for_progress`.
  store_release(&channel.queue.head().progress, Progress::make(channel.done, channel.losses) | flags, Scope::system);
}

ChannelSet::Positions ChannelSet::positions() const {
  Positions ends;
  ends.reserve(channels_.size());
  for (const Channel& channel : channels_) {
    // A kernel that still runs may have claimed units before those of one that has finished.
    std::uint64_t end = channel.consumed;
    for (std::uint64_t at = end; at < channel.consumed + handle_.units; ++at) {
      if (Stamp::is_for(load_relaxed(channel.queue.stamp(at)), at)) end = at + 1;
    }
    ends.push_back(end);
  }
  return ends;
}

bool ChannelSet::is_done(const Positions& positions) const noexcept {
  for (std::size_t id = 0; id < positions.size(); ++id) {
    if (channels_[id].done < positions[id]) return false;
  }
  return true;
}

bool ChannelSet::is_broken() const noexcept {
  return std::ranges::any_of(channels_,
                             [](const Channel& channel) { return load_relaxed(&channel.queue.head().is_broken) != 0; });
}

void ChannelSet::close() noexcept {
  is_closed_ = true;
  for (Channel& channel : channels_) {
    channel.batches.clear();
    tell(channel, Progress::is_closed);
  }
}

}  // namespace weft::detail::cuda
