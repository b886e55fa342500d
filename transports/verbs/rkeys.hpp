// How a Weft key becomes a card's address and rkey. The key's owner publishes them when the peer asks, or unasked ahead
// of a frame that names the key. Each side caches one reply for each slot of the other's key table, which bounds its
// memory.
#pragma once

#include <unordered_map>

#include "transports/verbs/connection_manager.hpp"
#include "transports/verbs/memory.hpp"

namespace weft::detail::verbs {

template <class Value>
using BySlot = std::unordered_map<std::uint32_t, Value, std::hash<std::uint32_t>, std::equal_to<>,
                                  PoolAllocator<std::pair<const std::uint32_t, Value>>>;

/// What this side knows of the peer's keys.
class RkeyCache : Immovable {
 public:
  explicit RkeyCache(ControlChannel& control) noexcept : control_(control) {}

  /// Null if the peer has to be asked.
  [[nodiscard]] const RemoteMemory* find(const Handle& handle) const noexcept {
    const auto found = entries_.find(handle.slot);
    const bool is_good = found != entries_.end() && found->second.reply->handle == handle && !found->second.is_invalid;
    return is_good ? found->second.reply.get() : nullptr;
  }
  void request(const Handle& handle);
  /// Caches a reply, and returns it. Null if it is malformed.
  Ref<const RemoteMemory> on_reply(Bytes body);
  /// Forgets an rkey that the peer's card has refused. The next reply will most likely say that the key was withdrawn.
  void invalidate(const RemoteMemory& memory);

 private:
  struct Entry {
    Ref<const RemoteMemory> reply;
    bool is_invalid = false;
    unsigned refusals = 0;
  };

  ControlChannel& control_;
  BySlot<Entry> entries_;
  PoolVector<Handle> requested_;
  std::uint64_t replies_received_ = 0;
  std::size_t ranges_cached_ = 0;
};

/// Tells the peer of this side's keys.
class RkeyPublisher : Immovable {
 public:
  RkeyPublisher(const Environment& environment, ControlChannel& control, const ConnectionManager& manager,
                RdmaMetrics& metrics) noexcept
      : environment_(environment), control_(control), manager_(manager), metrics_(metrics) {}

  /// Queues the reply for `handle`, which leaves with whatever is sent next.
  void publish(const Handle& handle);
  /// The peer has received `count` replies. False if that is more than were sent.
  bool on_acknowledged(std::uint64_t count);
  /// Whether the peer has stopped acknowledging replies, so that replaced exports pile up.
  [[nodiscard]] bool is_ignored() const noexcept { return replaced_.size() > 4 * std::size_t{PublicTable::capacity}; }
  /// Makes what the peer wrote through `handle` visible to kernels.
  Error flush_gpu(const Handle& handle);

 private:
  using Exports = PoolVector<Ref<KeyExport>>;
  void describe(const KeyTable::Pin& pin, RkeyReply& head, Exports& exports, Error& failure);

  const Environment& environment_;
  ControlChannel& control_;
  const ConnectionManager& manager_;
  RdmaMetrics& metrics_;
  std::uint64_t replies_sent_ = 0;
  PoolVector<RkeyRange> ranges_;
  BySlot<Exports> remembered_;
  /// An export that stays in the peer's cache until the peer has received `until` replies.
  struct Replaced {
    std::uint64_t until;
    Ref<KeyExport> exported;
  };
  PoolVector<Replaced> replaced_;
};

}  // namespace weft::detail::verbs
