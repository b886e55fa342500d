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
bool takes_windows(const RegionState& region, const Card& card) {
  return card.windows() != nullptr && region.is_writable() && region.gpu() == nullptr;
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

KeyExport& KeyExport::of(const KeyTable::Pin& pin, const Place& place, RdmaMetrics& metrics) {
  if (MemoryAttachment* known = pin.attachments().find(&place.card)) return static_cast<KeyExport&>(*known);
  // Two workers may both get here. Each then has an export, and both end with the key.
  auto* made = new KeyExport{place.card};
  made->add_ref();
  made->failure_ = attempt([&] { made->open(*pin, place, metrics); }).failure();
  if (made->failure_) {
    made->close();
    made->ranges_.clear();
  }
  pin.attachments().add(*made);
  return *made;
}

void KeyExport::open(const Exposure& memory, const Place& place, RdmaMetrics& metrics) {
  Card& card = place.card;
  check_parts(card, memory.size);
  const unsigned rights = remote_rights(memory.access, place.has_atomics && memory.gpu == nullptr);
  if (memory.region != nullptr && takes_windows(*memory.region, card)) {
    region_ = Ref<RegisteredRegion>{&RegisteredRegion::of(*memory.region, card, metrics)};
    if (region_->failure()) region_->failure().raise();
  }
  for (std::uint64_t at = 0, size = 0; at < memory.size; at += size) {
    std::byte* data = memory.data + at;
    if (region_) {
      size = std::min(memory.size - at, WindowPool::max_window);
      const Registration& whole = region_->find(data, size);
      if (auto window = card.windows()->open(place.path, {whole.region.get(), whole.address_of(data), size, rights})) {
        ranges_.push_back({at + size, whole.address_of(memory.data), window->rkey});
        windows_.push_back({std::move(window), whole.region.get()});
        // Count this bind and also the one that will undo it, which may run on a thread without metrics.
        for (std::uint64_t* count : {&metrics.work_requests, &metrics.doorbells, &metrics.completions}) *count += 2;
        continue;
      }
    }
    size = std::min(memory.size - at, card.limits().max_mr_size);
    const unsigned local = allows(memory.access, Access::write) ? IBV_ACCESS_LOCAL_WRITE : 0;
    const Registration& own =
        registrations_.emplace_back(card.register_memory(data, size, relaxed_ordering | local | rights, memory.gpu));
    ranges_.push_back({at + size, own.address_of(memory.data), own.region->rkey});
    ++metrics.registrations;
  }
}

void KeyExport::close() noexcept {
  registrations_.clear();
  if (!region_) return;
  for (Window& each : windows_) card_->windows()->close(each.window, each.region);
  region_ = {};
}

void KeyExport::end() noexcept {
  if (card_->is_inherited()) return;
  close();
  release();
}

KeyExport::~KeyExport() {
  for (Window& each : windows_) {
    if (each.window) card_->windows()->recycle(std::move(each.window));
  }
}

}  // namespace weft::detail::verbs
