// Requesting rkeys, and publishing them.
#include "transports/verbs/rkeys.hpp"

#include "engine/support/text.hpp"

namespace weft::detail::verbs {
namespace {
constexpr std::uint64_t replies_per_ack = 16;
constexpr std::size_t longest_reason = 400;
constexpr std::size_t most_ranges = (max_record - sizeof(RkeyReply) - longest_reason) / sizeof(RkeyRange);
/// A full key table on eight rails.
constexpr std::size_t most_ranges_cached = 8 * std::size_t{PublicTable::capacity};
}  // namespace

void RkeyCache::request(const Handle& handle) {
  if (std::ranges::find(requested_, handle) != requested_.end()) return;
  requested_.push_back(handle);
  control_.send(ControlType::rkey_request, bytes_of(handle));
}

Ref<const RemoteMemory> RkeyCache::on_reply(Bytes body) {
  RkeyReply head;
  if (!take_front(body, head) || head.ranges > body.size() / sizeof(RkeyRange) || head.refusal > Refusal::failed)
    return {};
  // A refusal repeats the handle that was asked about, whatever that was.
  if (head.refusal == Refusal::none && (head.handle.slot >= PublicTable::capacity || head.access > Access::read_write ||
                                        ranges_cached_ + head.ranges > most_ranges_cached))
    return {};
  auto* reply = new RemoteMemory{head};
  Ref<const RemoteMemory> keeper{reply};
  reply->rkey_ranges.resize(head.ranges);
  for (RkeyRange& range : reply->rkey_ranges) static_cast<void>(take_front(body, range));
  if (!body.empty()) reply->why_unreachable = {Errc::unreachable, reason_in(body)};

  std::erase(requested_, head.handle);
  if (++replies_received_ % replies_per_ack == 0)
    put_bytes(control_.append(ControlType::rkey_ack, sizeof replies_received_), bytes_of(replies_received_));
  if (head.refusal != Refusal::none) return keeper;
  Entry& known = entries_[head.handle.slot];
  const unsigned refusals = known.reply && known.reply->handle == head.handle ? known.refusals : 0;
  if (known.reply) ranges_cached_ -= known.reply->ranges;
  ranges_cached_ += head.ranges;
  known = {keeper, false, refusals};
  if (refusals >= 2) {
    reply->rkey_ranges.clear();
    reply->why_unreachable = {Errc::unreachable, "the card keeps refusing a key that is good"};
  }
  return keeper;
}

void RkeyCache::invalidate(const RemoteMemory& memory) {
  const auto found = entries_.find(memory.handle.slot);
  if (found == entries_.end() || found->second.reply.get() != &memory) return;
  if (!std::exchange(found->second.is_invalid, true)) ++found->second.refusals;
}

void RkeyPublisher::publish(const Handle& handle) {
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

void RkeyPublisher::describe(const KeyTable::Pin& pin, RkeyReply& head, Exports& exports, Error& failure) {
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

bool RkeyPublisher::on_acknowledged(std::uint64_t count) {
  if (count > replies_sent_) return false;
  replaced_.erase(replaced_.begin(),
                  std::ranges::find_if(replaced_, [&](const Replaced& each) { return each.until > count; }));
  return true;
}

Error RkeyPublisher::flush_gpu(const Handle& handle) {
  std::optional<std::uint8_t> device;
  if (const KeyTable::Pin pin{environment_.domain.keys, handle, Access::write, KeyTable::Reach::gpu_too};
      pin && pin->gpu != nullptr) {
    device = pin->gpu->device;
  }
  return device ? Gpus::get()->flush_rdma_writes(*device) : Error{};
}

}  // namespace weft::detail::verbs
