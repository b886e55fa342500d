// Tells the peer the rkeys behind this side's keys.
#pragma once

#include "transports/verbs/connection_manager.hpp"
#include "transports/verbs/sites.hpp"

namespace weft::detail::verbs {

class RkeyPublisher : Immovable {
 public:
  RkeyPublisher(const Environment& environment, ControlChannel& control, const ConnectionManager& manager,
                RdmaMetrics& metrics) noexcept
      : environment_(environment), control_(control), manager_(manager), metrics_(metrics) {}

  /// Queues the reply for `handle`, which leaves with whatever is sent next. If the memory has yet to be registered,
  /// the reply follows when it is.
  void publish(const Handle& handle) {
    RkeyReply head{.handle = handle};
    Error failure;
    ranges_.clear();
    {
      const KeyTable::Pin pin{environment_.domain.keys, handle, Access::none, KeyTable::Reach::gpu_too};
      head.refusal = pin && pin->gpu != nullptr && !Gpus::get()->is_intact(*pin->gpu) ? Refusal::freed : pin.refusal();
      if (head.refusal == Refusal::none && !describe(pin, head, failure)) return postpone(handle);
    }
    ++replies_sent_;
    head.ranges = static_cast<std::uint32_t>(ranges_.size());
    const Bytes ranges = std::as_bytes(std::span{ranges_});
    const Bytes reason = std::as_bytes(std::span{std::string_view{failure.message()}.substr(0, longest_reason)});
    std::byte* at = control_.append(RkeyReply::type, sizeof head + ranges.size() + reason.size());
    put_bytes(put_bytes(put_bytes(at, bytes_of(head)), ranges), reason);
  }

  void on(const RailUsed& record) { rails_used_.add(record.site, record.rail); }

  /// The peer has received `count` replies. False if that is more than were sent.
  bool on_acknowledged(std::uint64_t count) {
    if (count > replies_sent_) return false;
    replaced_.erase(replaced_.begin(),
                    std::ranges::find_if(replaced_, [&](const Replaced& each) { return each.until > count; }));
    return true;
  }

  /// Whether the peer has stopped acknowledging replies, so that replaced windows pile up.
  [[nodiscard]] bool is_ignored() const noexcept { return replaced_.size() > 65'536; }

  /// Makes what the peer wrote to that GPU visible to kernels. Its key may have ended since.
  [[nodiscard]] Error flush_gpu(std::uint8_t device) const {
    return registrar_.find_gpu_flush(nullptr, device) != nullptr ? Gpus::get()->flush_rdma_writes(device) : Error{};
  }

 private:
  static constexpr std::size_t longest_reason = 400;
  static constexpr std::size_t most_ranges = (max_record - sizeof(RkeyReply) - longest_reason) / sizeof(RkeyRange);
  using Windows = PoolVector<std::unique_ptr<Window>>;
  enum class Listed : std::uint8_t { not_yet, for_each_path, for_all_paths };

  void postpone(const Handle& handle) {
    if (std::ranges::find(postponed_, handle) == postponed_.end()) postponed_.push_back(handle);
    registrations_.await();
  }

  void publish_postponed() {
    for (const Handle& handle : std::exchange(postponed_, {})) publish(handle);
    control_.flush_soon();
  }

  /// False if a registration is not done. It starts those of all rails.
  bool describe(const KeyTable::Pin& pin, RkeyReply& head, Error& failure) {
    Published& known = published_[head.handle.slot];
    if (std::exchange(known.handle, head.handle) != head.handle)
      std::ranges::move(std::exchange(known.windows, {}), std::back_inserter(known.older_windows));
    head.size = pin->size;
    head.access = pin->access;
    head.gpu = static_cast<std::uint8_t>(pin->gpu != nullptr ? pin->gpu->device + 1 : 0);
    head.needs_gpu_flush =
        static_cast<std::uint8_t>(pin->gpu != nullptr && Gpus::get()->needs_rdma_flush(pin->gpu->device));
    head.site = pin->gpu != nullptr ? resources_of(environment_).site_of_gpu(pin->gpu->device)
                                    : site_of_bytes(pin->region, pin->data, pin->size, manager_.home());
    const bool may_take_atomics = environment_.config.has_card_atomics && pin->gpu == nullptr;
    const RailSet used = may_take_atomics || !manager_.has_choice() ? all_rails : rails_used_.at(head.site);
    const std::span<const ConnectionManager::Rail> rails = manager_.rails();
    bool is_whole = true;
    for (std::size_t index = 0; index < rails.size(); ++index) {
      const ConnectionManager::Rail& rail = rails[index];
      if ((used & rail_bit(index)) == 0) continue;
      // The peer asks again for a rail that comes later, but not for the one that applies atomics.
      if (!rail.has_qps() && !(rail.was_up() && environment_.config.has_card_atomics)) continue;
      const bool has_atomics = may_take_atomics && resources_of(environment_).cards->may_apply_atomics(*rail.card);
      if (has_atomics && pin->mask == nullptr && head.atomic_rail == RkeyReply::no_rail)
        head.atomic_rail = static_cast<std::uint8_t>(index);
      const Result<Listed> listed = list_rail(pin, index, has_atomics, known.windows);
      if (!listed) failure = listed.failure();
      if (!listed || *listed == Listed::for_all_paths) head.rails |= rail_bit(index);
      is_whole &= !listed || *listed != Listed::not_yet;
    }
    if (is_whole && !known.older_windows.empty())
      replaced_.push_back({replies_sent_ + 1, std::exchange(known.older_windows, {})});
    return is_whole;
  }

  /// Lists the ranges of one rail, or none of them.
  Result<Listed> list_rail(const KeyTable::Pin& pin, std::size_t index, bool has_atomics, Windows& windows) {
    if (pin->mask != nullptr)
      return Error{Errc::access_denied, "a card cannot keep a peer to the scattered pages of a grant"};
    const ConnectionManager::Rail& rail = manager_.rails()[index];
    Card& card = *rail.card;
    GpuFlush* gpu = pin->gpu != nullptr ? &registrar_.gpu_flush(card, rail.path, pin->gpu->device) : nullptr;
    if (gpu != nullptr && !registrar_.is_done(*gpu)) return Listed::not_yet;
    if (gpu != nullptr && gpu->failure()) return gpu->failure();

    KeyExport& exported = KeyExport::of(pin, card, has_atomics);
    const auto number = static_cast<std::uint16_t>(index);
    Listed listed = Listed::for_all_paths;
    // Memory that takes too many windows is not pinned a second time for nothing.
    if (pin->region != nullptr && registrar_.takes_windows(*pin->region, card) &&
        has_room(rail, pin->size / WindowPool::max_window + 1) && pin->size != 0) {
      const Ref<RegisteredRange> whole = registrar_.of(*pin->region, card, metrics_);
      if (!registrar_.is_done(*whole)) return Listed::not_yet;
      const std::uint64_t count = pin->size / WindowPool::max_window + whole->part_count();
      if (!whole->failure() && whole->takes_windows() && has_room(rail, count) &&
          list_windows(exported, *whole, rail, index, windows))
        listed = Listed::for_each_path;
    }
    if (listed == Listed::for_all_paths) {
      RegisteredRange& own = exported.registered(
          [&](unsigned access) { return registrar_.start(card, {pin->data, pin->size}, access, pin->gpu, metrics_); });
      if (!registrar_.is_done(own)) return Listed::not_yet;
      if (own.failure()) return own.failure();
      if (ranges_.size() + own.part_count() >= most_ranges)
        return Error{Errc::limit_exceeded, "the region has too many parts to describe on this many rails"};
      for (std::uint64_t at = 0, size = 0; at < pin->size; at += size) {
        size = pin->size - at;
        const Registration& part = own.find(pin->data + at, size);
        ranges_.push_back(
            {.end = at + size, .base = part.address_of(pin->data), .key = part.region->rkey, .qp = {number}});
      }
    }
    if (gpu != nullptr)
      ranges_.push_back({.base = gpu->word().address, .key = gpu->word().key, .qp = {number, RkeyRange::gpu_word}});
    return listed;
  }

  /// Whether each of the rail's paths can have that many windows. Each later rail keeps room for a registration and a
  /// GPU's word.
  [[nodiscard]] bool has_room(const ConnectionManager::Rail& rail, std::uint64_t windows) const noexcept {
    return ranges_.size() + windows * (rail.slots.size() - 1) + 2 * manager_.rails().size() <= most_ranges;
  }

  /// Opens the memory to each path of a rail that does not have it yet, and lists them all. False if windows will not
  /// do.
  bool list_windows(KeyExport& exported, RegisteredRange& whole, const ConnectionManager::Rail& rail, std::size_t index,
                    Windows& windows) {
    const std::size_t before = ranges_.size();
    std::erase_if(windows, [&](const std::unique_ptr<Window>& window) {
      const QpId& qp = window->range.qp;
      return qp.rail == index && qp.epoch != rail.slots[qp.index].epoch;
    });
    for (const ConnectionManager::Slot& slot : rail.slots) {
      Gate* gate = slot.qp ? slot.qp->gate() : nullptr;
      if (gate == nullptr) continue;
      const auto is_its = [&](const std::unique_ptr<Window>& window) { return window->range.qp == slot.qp->id(); };
      if (std::ranges::none_of(windows, is_its)) {
        const std::size_t known = windows.size();
        const Gate::Outcome outcome = exported.open_windows(whole, *gate, slot.qp->id(), windows);
        if (outcome == Gate::Outcome::failed) slot.qp->fail({"the card could not bind a memory window on it", false});
        if (outcome == Gate::Outcome::refused) {
          ranges_.resize(before);
          return false;
        }
        // Count each bind and also its undoing, which may run on a thread without metrics.
        for (std::uint64_t* total : {&metrics_.work_requests, &metrics_.doorbells, &metrics_.completions})
          *total += 2 * (windows.size() - known);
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
  Registrar& registrar_ = resources_of(environment_).registrar;
  PoolVector<Handle> postponed_;
  WorkerResources::TaskWait registrations_{resources_of(environment_),
                                           Callback::to<&RkeyPublisher::publish_postponed>(this)};
  std::uint64_t replies_sent_ = 0;
  PoolVector<RkeyRange> ranges_;
  RailsBySite rails_used_;
  /// The last key of a slot that the peer was told of.
  struct Published {
    Handle handle;
    Windows windows;
    Windows older_windows;  ///< Of earlier keys, until a reply has replaced those.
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
