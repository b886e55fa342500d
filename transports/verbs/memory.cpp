// Registering regions, and exporting keys to peers.
#include "transports/verbs/memory.hpp"

#include "engine/support/text.hpp"

namespace weft::detail::verbs {
namespace {

/// This many rkey ranges, on each of two rails, fit one control message.
constexpr std::uint64_t most_parts = 256;

void check_parts(const Card& card, std::uint64_t size) {
  if (size / most_parts < card.limits().max_mr_size) return;
  make_error(Errc::limit_exceeded, ibv_get_device_name(card.context()->device), " registers at most ",
             size_text(card.limits().max_mr_size), " at once, so a region may have at most ", most_parts, " times that")
      .raise();
}

/// The kernel pins pages for writing where windows may be bound, and dma-buf takes none.
bool takes_windows(const RegionState& region, Card& card) {
  return card.windows().has_windows() && region.is_writable() && region.gpu() == nullptr;
}

unsigned remote_rights(Access access, bool has_atomics) {
  unsigned rights = allows(access, Access::read) ? IBV_ACCESS_REMOTE_READ : 0;
  if (allows(access, Access::write)) rights |= IBV_ACCESS_REMOTE_WRITE;
  if (access == Access::read_write && has_atomics) rights |= IBV_ACCESS_REMOTE_ATOMIC;
  return rights;
}

}  // namespace

RegisteredRegion::RegisteredRegion(const RegionState& region, Card& card, RdmaMetrics& metrics)
    : MemoryAttachment(&card),
      card_(card.shared_from_this()),
      data_(region.data()),
      part_size_(std::min<std::uint64_t>(card.limits().max_mr_size, region.size())) {
  const unsigned access = relaxed_ordering | (region.is_writable() ? IBV_ACCESS_LOCAL_WRITE : 0) |
                          (takes_windows(region, card) ? IBV_ACCESS_MW_BIND : 0);
  const Result<void> registered = attempt([&] {
    check_parts(card, region.size());
    for (std::uint64_t at = 0; at < region.size(); at += part_size_)
      parts_.push_back(
          card.register_memory(region.data() + at, std::min(part_size_, region.size() - at), access, region.gpu()));
  });
  failure_ = registered.failure();
  if (failure_) parts_.clear();
  metrics.registrations += parts_.size();
}

RegisteredRegion& RegisteredRegion::of(const RegionState& region, Card& card, RdmaMetrics& metrics) {
  Attachments& attachments = region.attachments();
  if (MemoryAttachment* known = attachments.find(&card)) return static_cast<RegisteredRegion&>(*known);
  const std::scoped_lock lock{card.registering};
  if (MemoryAttachment* known = attachments.find(&card)) return static_cast<RegisteredRegion&>(*known);
  auto* made = new RegisteredRegion{region, card, metrics};
  made->add_ref();
  attachments.add(*made);
  return *made;
}

KeyExport& KeyExport::of(const KeyTable::Pin& pin, Card& card, bool has_atomics, RdmaMetrics& metrics) {
  if (MemoryAttachment* known = pin.attachments().find(&card)) return static_cast<KeyExport&>(*known);
  // Two workers may both get here. Each then has an export, and both end with the key.
  auto* made = new KeyExport{*pin.operator->(), card, has_atomics, metrics};
  pin.attachments().add(*made);
  return *made;
}

KeyExport::KeyExport(const Exposure& memory, Card& card, bool has_atomics, RdmaMetrics& metrics)
    : MemoryAttachment(&card),
      memory_(memory),
      card_(card.shared_from_this()),
      rights_(remote_rights(memory.access, has_atomics)) {
  if (memory.region == nullptr || !takes_windows(*memory.region, card)) return;
  region_ = Ref<RegisteredRegion>{&RegisteredRegion::of(*memory.region, card, metrics)};
  failure_ = region_->failure();
  for (std::uint64_t at = 0, size = 0; at < memory.size && !failure_; at += size) {
    size = std::min(memory.size - at, WindowPool::max_window);
    const Registration& whole = region_->find(memory.data + at, size);
    parts_.push_back({whole.region.get(), whole.address_of(memory.data + at), size, rights_});
  }
}

Gate::Outcome KeyExport::open_windows(Gate& gate, const QpId& qp, PoolVector<std::unique_ptr<Window>>& windows) {
  const std::size_t before = windows.size();
  std::uint64_t at = 0;
  for (const ibv_mw_bind_info& part : parts_) {
    Window& window = *windows.emplace_back(std::make_unique<Window>(card_->windows()));
    window.range = {.end = at + part.length, .base = part.addr - at, .qp = qp};
    at += part.length;
    if (const Gate::Outcome outcome = gate.open(window, part, windows_); outcome != Gate::Outcome::done) {
      windows.resize(before);
      return outcome;
    }
  }
  return Gate::Outcome::done;
}

Result<std::span<const RkeyRange>> KeyExport::registered(RdmaMetrics& metrics) {
  std::call_once(registering_, [&] {
    if (!failure_) failure_ = attempt([&] { register_for_peers(metrics); }).failure();
    if (failure_) registrations_.clear();
  });
  if (failure_) return failure_;
  return std::span<const RkeyRange>{ranges_};
}

void KeyExport::register_for_peers(RdmaMetrics& metrics) {
  check_parts(*card_, memory_.size);
  const unsigned access =
      relaxed_ordering | rights_ | (allows(memory_.access, Access::write) ? IBV_ACCESS_LOCAL_WRITE : 0);
  for (std::uint64_t at = 0, size = 0; at < memory_.size; at += size) {
    size = std::min(memory_.size - at, card_->limits().max_mr_size);
    const Registration& own =
        registrations_.emplace_back(card_->register_memory(memory_.data + at, size, access, memory_.gpu));
    ranges_.push_back({.end = at + size, .base = own.address_of(memory_.data), .key = own.region->rkey, .qp = {}});
    ++metrics.registrations;
  }
}

}  // namespace weft::detail::verbs
