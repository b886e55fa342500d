// How a Weft key becomes a card's address and rkey. The key's owner publishes them when the peer asks, or unasked ahead
// of a frame that names the key. The peer caches one reply for each slot of the owner's key table.
#pragma once

#include <algorithm>
#include <tuple>
#include <unordered_map>

#include "engine/memory/key_view.hpp"
#include "transports/verbs/wire.hpp"

namespace weft::detail::verbs {

/// The order of a reply's ranges.
inline std::tuple<QpId, std::uint64_t> order_of(const RkeyRange& range) noexcept { return {range.qp, range.end}; }

/// The memory behind one of the peer's keys, as the peer has described it: its size, its rights and its rkeys.
class RemoteMemory final : public Counted, public RkeyReply {
 public:
  explicit RemoteMemory(const RkeyReply& head) noexcept : RkeyReply(head) {}

  /// Why the key does not give `wanted` access to these bytes, or `Refusal::none`.
  [[nodiscard]] Refusal check(Access wanted, std::uint64_t offset, std::uint64_t length) const noexcept {
    if (refusal != Refusal::none) return refusal;
    return KeyView{.id = handle.id(), .size = size, .access = access}.check(wanted, offset, length);
  }
  /// Whether the reply speaks for that queue pair. The peer has to be asked again about one that came up later.
  [[nodiscard]] bool covers(const QpId& qp) const noexcept { return is_alike_on(qp.rail) || range(qp, 0) != nullptr; }
  /// Null if that queue pair cannot reach that byte.
  [[nodiscard]] const RkeyRange* range(QpId qp, std::uint64_t offset) const noexcept {
    if (is_alike_on(qp.rail)) qp = {.rail = qp.rail};
    const auto found = std::ranges::upper_bound(rkey_ranges, std::tuple{qp, offset}, {}, order_of);
    return found != rkey_ranges.end() && found->qp == qp ? &*found : nullptr;
  }

  /// Null for host memory, and if that rail cannot reach the GPU.
  [[nodiscard]] const RkeyRange* gpu_word(std::uint16_t rail) const noexcept {
    const QpId qp{.rail = rail, .index = RkeyRange::gpu_word};
    const auto found = std::ranges::lower_bound(rkey_ranges, qp, {}, &RkeyRange::qp);
    return found != rkey_ranges.end() && found->qp == qp ? &*found : nullptr;
  }

  PoolVector<RkeyRange> rkey_ranges;  ///< By queue pair, and then by offset.
  Error why_unreachable;              ///< Why some rails have no range.

 private:
  [[nodiscard]] bool is_alike_on(unsigned rail) const noexcept { return (rails & rail_bit(rail)) != 0; }
};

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

  void request(const Handle& handle) {
    if (std::ranges::find(requested_, handle) != requested_.end()) return;
    requested_.push_back(handle);
    control_.send(ControlType::rkey_request, bytes_of(handle));
  }

  /// Caches a reply, and returns it. Null if it is malformed.
  Ref<const RemoteMemory> on_reply(Bytes body) {
    RkeyReply head;
    if (!take_front(body, head) || head.ranges > body.size() / sizeof(RkeyRange) || head.refusal > Refusal::failed)
      return {};
    // A refusal repeats the handle that was asked about, whatever that was.
    if (head.refusal == Refusal::none &&
        (head.handle.slot >= PublicTable::capacity || head.access > Access::read_write))
      return {};
    auto* reply = new RemoteMemory{head};
    Ref<const RemoteMemory> keeper{reply};
    reply->rkey_ranges.resize(head.ranges);
    for (RkeyRange& range : reply->rkey_ranges) static_cast<void>(take_front(body, range));
    if (!std::ranges::is_sorted(reply->rkey_ranges, {}, order_of)) return {};
    if (!body.empty()) reply->why_unreachable = {Errc::unreachable, reason_in(body)};

    std::erase(requested_, head.handle);
    if (++replies_received_ % replies_per_ack == 0)
      put_bytes(control_.append(ControlType::rkey_ack, sizeof replies_received_), bytes_of(replies_received_));
    if (head.refusal != Refusal::none) return keeper;
    if (entries_.size() >= most_keys || ranges_cached_ + head.ranges > most_ranges) {
      entries_.clear();
      ranges_cached_ = 0;
    }
    Entry& known = entries_[head.handle.slot];
    const unsigned refusals = known.reply && known.reply->handle == head.handle ? known.refusals : 0;
    if (known.reply) ranges_cached_ -= known.reply->ranges;
    ranges_cached_ += head.ranges;
    known = {keeper, false, refusals};
    if (refusals >= 2) {
      reply->rkey_ranges.clear();
      reply->rails = all_rails;
      reply->why_unreachable = {Errc::unreachable, "the card keeps refusing a key that is good"};
    }
    return keeper;
  }

  /// Forgets an rkey that the peer's card has refused. The next reply will most likely say that the key was withdrawn.
  void invalidate(const RemoteMemory& memory) {
    const auto found = entries_.find(memory.handle.slot);
    if (found == entries_.end() || found->second.reply.get() != &memory) return;
    if (!std::exchange(found->second.is_invalid, true)) ++found->second.refusals;
  }

 private:
  static constexpr std::uint64_t replies_per_ack = 16;
  /// Beyond these it starts afresh, and asks again for the keys in use.
  static constexpr std::size_t most_keys = 128 * 1024, most_ranges = 1024 * 1024;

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

}  // namespace weft::detail::verbs
