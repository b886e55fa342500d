// Tells the peer the rkeys behind this side's keys.
#pragma once

#include "transports/verbs/connection_manager.hpp"
#include "transports/verbs/memory.hpp"

namespace weft::detail::verbs {

class RkeyPublisher : Immovable {
 public:
  RkeyPublisher(const Environment& environment, ControlChannel& control, const ConnectionManager& manager,
                RdmaMetrics& metrics) noexcept
      : environment_(environment), control_(control), manager_(manager), metrics_(metrics) {}

  /// Queues the reply for `handle`, which leaves with whatever is sent next.
  void publish(const Handle& handle) {
    RkeyReply head{.handle = handle};
    Exports exports;
    Error failure;
    ranges_.clear();
    {
      const KeyTable::Pin pin{environment_.domain.keys, handle, Access::none, KeyTable::Reach::gpu_too};
      head.refusal = pin && pin->gpu != nullptr && !Gpus::get()->is_intact(*pin->gpu) ? Refusal::freed : pin.refusal();
      if (head.refusal == Refusal::none) describe(pin, head, exports, failure);
    }
    ++replies_sent_;
    if (head.refusal == Refusal::none) {
      remembered_[handle.slot].swap(exports);
      for (Ref<KeyExport>& old : exports) replaced_.push_back({replies_sent_, std::move(old)});
    }
    head.ranges = static_cast<std::uint32_t>(ranges_.size());
    const Bytes ranges = std::as_bytes(std::span{ranges_});
    const Bytes reason = std::as_bytes(std::span{std::string_view{failure.message()}.substr(0, longest_reason)});
    std::byte* at = control_.append(RkeyReply::type, sizeof head + ranges.size() + reason.size());
    put_bytes(put_bytes(put_bytes(at, bytes_of(head)), ranges), reason);
  }

  /// The peer has received `count` replies. False if that is more than were sent.
  bool on_acknowledged(std::uint64_t count) {
    if (count > replies_sent_) return false;
    replaced_.erase(replaced_.begin(),
                    std::ranges::find_if(replaced_, [&](const Replaced& each) { return each.until > count; }));
    return true;
  }

  /// Whether the peer has stopped acknowledging replies, so that replaced exports pile up.
  [[nodiscard]] bool is_ignored() const noexcept { return replaced_.size() > 4 * std::size_t{PublicTable::capacity}; }

  /// Makes what the peer wrote through `handle` visible to kernels.
  Error flush_gpu(const Handle& handle) {
    std::optional<std::uint8_t> device;
    if (const KeyTable::Pin pin{environment_.domain.keys, handle, Access::write, KeyTable::Reach::gpu_too};
        pin && pin->gpu != nullptr) {
      device = pin->gpu->device;
    }
    return device ? Gpus::get()->flush_rdma_writes(*device) : Error{};
  }

 private:
  static constexpr std::size_t longest_reason = 400;
  static constexpr std::size_t most_ranges = (max_record - sizeof(RkeyReply) - longest_reason) / sizeof(RkeyRange);
  using Exports = PoolVector<Ref<KeyExport>>;

  void describe(const KeyTable::Pin& pin, RkeyReply& head, Exports& exports, Error& failure) {
    head.size = pin->size;
    head.access = pin->access;
    head.is_gpu = static_cast<std::uint8_t>(pin->gpu != nullptr);
    head.needs_gpu_flush =
        static_cast<std::uint8_t>(pin->gpu != nullptr && Gpus::get()->needs_rdma_flush(pin->gpu->device));
    const std::span<const ConnectionManager::Rail> rails = manager_.rails();
    for (std::uint32_t index = 0; index < rails.size(); ++index) {
      const ConnectionManager::Rail& rail = rails[index];
      // The peer asks again for a rail that comes later, but not for the one that applies atomics.
      if (!rail.has_qps() && !(rail.was_up() && environment_.config.has_card_atomics)) continue;
      head.rails |= 1U << index;
      if (pin->mask != nullptr) {
        failure = {Errc::access_denied, "a card cannot keep a peer to the scattered pages of a grant"};
        continue;
      }
      const bool has_atomics = environment_.config.has_card_atomics && pin->gpu == nullptr &&
                               resources_of(environment_).cards->may_apply_atomics(*rail.card);
      KeyExport& exported = KeyExport::of(pin, {*rail.card, rail.path, has_atomics}, metrics_);
      if (exported.failure()) {
        failure = exported.failure();
      } else if (ranges_.size() + exported.ranges().size() > most_ranges) {
        failure = {Errc::limit_exceeded, "the region has too many parts to describe on this many rails"};
      } else {
        for (const RkeyRange& range : exported.ranges()) ranges_.push_back({range.end, range.base, range.key, index});
        exports.emplace_back(&exported);
        if (has_atomics && head.atomic_rail == RkeyReply::no_rail) head.atomic_rail = static_cast<std::uint8_t>(index);
      }
    }
  }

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
