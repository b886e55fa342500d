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
    Error failure;
    ranges_.clear();
    ++replies_sent_;
    {
      const KeyTable::Pin pin{environment_.domain.keys, handle, Access::none, KeyTable::Reach::gpu_too};
      head.refusal = pin && pin->gpu != nullptr && !Gpus::get()->is_intact(*pin->gpu) ? Refusal::freed : pin.refusal();
      if (head.refusal == Refusal::none) describe(pin, head, failure);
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

  /// Whether the peer has stopped acknowledging replies, so that replaced windows pile up.
  [[nodiscard]] bool is_ignored() const noexcept { return replaced_.size() > 65'536; }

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
  using Windows = PoolVector<std::unique_ptr<Window>>;

  void describe(const KeyTable::Pin& pin, RkeyReply& head, Error& failure) {
    Published& known = published_[head.handle.slot];
    if (std::exchange(known.handle, head.handle) != head.handle && !known.windows.empty())
      replaced_.push_back({replies_sent_, std::exchange(known.windows, {})});
    head.size = pin->size;
    head.access = pin->access;
    head.is_gpu = static_cast<std::uint8_t>(pin->gpu != nullptr);
    head.needs_gpu_flush =
        static_cast<std::uint8_t>(pin->gpu != nullptr && Gpus::get()->needs_rdma_flush(pin->gpu->device));
    const std::span<const ConnectionManager::Rail> rails = manager_.rails();
    for (std::size_t index = 0; index < rails.size(); ++index) {
      const ConnectionManager::Rail& rail = rails[index];
      // The peer asks again for a rail that comes later, but not for the one that applies atomics.
      if (!rail.has_qps() && !(rail.was_up() && environment_.config.has_card_atomics)) continue;
      const bool has_atomics = environment_.config.has_card_atomics && pin->gpu == nullptr &&
                               resources_of(environment_).cards->may_apply_atomics(*rail.card);
      Result<std::span<const RkeyRange>> shared = std::span<const RkeyRange>{};
      if (pin->mask != nullptr) {
        shared = Error{Errc::access_denied, "a card cannot keep a peer to the scattered pages of a grant"};
      } else {
        if (has_atomics && head.atomic_rail == RkeyReply::no_rail) head.atomic_rail = static_cast<std::uint8_t>(index);
        KeyExport& exported = KeyExport::of(pin, *rail.card, has_atomics, metrics_);
        if (list_windows(exported, rail, index, known.windows)) continue;
        shared = exported.registered(metrics_);
      }
      head.rails |= 1U << index;
      if (shared && ranges_.size() + shared->size() > most_ranges)
        shared = Error{Errc::limit_exceeded, "the region has too many parts to describe on this many rails"};
      if (!shared) {
        failure = shared.failure();
        continue;
      }
      for (const RkeyRange& range : *shared) ranges_.emplace_back(range).qp.rail = static_cast<std::uint16_t>(index);
    }
  }

  /// Opens the memory to each path of a rail that does not have it yet, and lists them all. False if windows will not
  /// do.
  bool list_windows(KeyExport& exported, const ConnectionManager::Rail& rail, std::size_t index, Windows& windows) {
    const std::size_t before = ranges_.size(), count = exported.window_count();
    // Each later rail keeps room for a registration.
    if (count == 0 || before + count * (rail.slots.size() - 1) > most_ranges - PortOffer::max_ports) return false;
    std::erase_if(windows, [&](const std::unique_ptr<Window>& window) {
      const QpId& qp = window->range.qp;
      return qp.rail == index && qp.epoch != rail.slots[qp.index].epoch;
    });
    for (const ConnectionManager::Slot& slot : rail.slots) {
      Gate* gate = slot.qp ? slot.qp->gate() : nullptr;
      if (gate == nullptr) continue;
      const auto is_its = [&](const std::unique_ptr<Window>& window) { return window->range.qp == slot.qp->id(); };
      if (std::ranges::none_of(windows, is_its)) {
        const Gate::Outcome outcome = exported.open_windows(*gate, slot.qp->id(), windows);
        if (outcome == Gate::Outcome::failed) slot.qp->fail({"the card could not bind a memory window on it", false});
        if (outcome == Gate::Outcome::refused) {
          ranges_.resize(before);
          return false;
        }
        // Count each bind and also its undoing, which may run on a thread without metrics.
        for (std::uint64_t* total : {&metrics_.work_requests, &metrics_.doorbells, &metrics_.completions})
          *total += 2 * count;
      }
      for (const std::unique_ptr<Window>& window : windows) {
        if (is_its(window)) ranges_.push_back(window->range);
      }
    }
    return true;
  }

  const Environment& environment_;
  ControlChannel& control_;
  const ConnectionManager& manager_;
  RdmaMetrics& metrics_;
  std::uint64_t replies_sent_ = 0;
  PoolVector<RkeyRange> ranges_;
  /// The last key of a slot that the peer was told of.
  struct Published {
    Handle handle;
    Windows windows;
  };
  BySlot<Published> published_;
  /// Windows whose rkeys stay in the peer's cache until it has received `until` replies.
  struct Replaced {
    std::uint64_t until;
    Windows windows;
  };
  PoolVector<Replaced> replaced_;
};

}  // namespace weft::detail::verbs
