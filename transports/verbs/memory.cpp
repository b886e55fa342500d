// Registering memory, and exporting keys to peers.
#include "transports/verbs/memory.hpp"

#include "engine/support/text.hpp"

namespace weft::detail::verbs {
namespace {

/// This many rkey ranges, on each of two rails, fit one control message.
constexpr std::uint64_t most_parts = 256;

unsigned remote_rights(Access access, bool has_atomics) {
  unsigned rights = allows(access, Access::read) ? IBV_ACCESS_REMOTE_READ : 0;
  if (allows(access, Access::write)) rights |= IBV_ACCESS_REMOTE_WRITE;
  if (access == Access::read_write && has_atomics) rights |= IBV_ACCESS_REMOTE_ATOMIC;
  return rights;
}

}  // namespace

RegisteredRange::RegisteredRange(Card& card, std::span<std::byte> memory, unsigned access, const GpuAllocation* gpu,
                                 MakeRoom make_room)
    : MemoryAttachment(&card),
      card_(card.shared_from_this()),
      memory_(memory),
      // Some hosts are much slower if the card keeps its writes in order. Only an atomic is sure to stay behind those
      // that it does not.
      access_(access | (card.has_atomics() || gpu != nullptr ? IBV_ACCESS_RELAXED_ORDERING : 0)),
      make_room_(std::move(make_room)),
      part_size_(std::clamp<std::uint64_t>(memory.size(), 1, card.limits().max_mr_size)) {
  if (gpu != nullptr) gpu_ = *gpu;
}

PoolVector<Registration> RegisteredRange::register_parts() const {
  PoolVector<Registration> parts;
  for (std::uint64_t at = 0; at < memory_.size(); at += part_size_)
    parts.push_back(
        card_->register_memory(memory_.data() + at, std::min(part_size_, memory_.size() - at), access_, gpu()));
  return parts;
}

void RegisteredRange::run() {
  if (part_count() > most_parts) {
    make_error(Errc::limit_exceeded, ibv_get_device_name(card_->context()->device), " registers at most ",
               size_text(part_size_), " at once, so a region may have at most ", most_parts, " times that")
        .raise();
  }
  if (gpu_) Gpus::get()->prepare_for_rdma(*gpu_);
  Result<PoolVector<Registration>> parts = attempt([&] { return register_parts(); });
  if (!parts && gpu_ && make_room_()) parts = attempt([&] { return register_parts(); });
  if (!parts && gpu_) explain_on_gpu(parts.failure()).raise();
  parts_ = std::move(parts).value();
}

/// Drivers report a full BAR1 as a bad address, a lack of memory or an I/O error, like much else.
Error RegisteredRange::explain_on_gpu(const Error& failure) const {
  constexpr std::string_view where = "`nvidia-smi -q -d MEMORY` shows its size and use";
  if (!attempt([&] { return card_->register_memory(memory_.data(), 1, access_, gpu()); }))
    return make_error(code_of(failure), failure.message(), ". The GPU's BAR1 may be full: ", where);
  return make_error(Errc::out_of_resources, "the BAR1 of GPU ", gpu_->device, " has no room for ",
                    size_text(memory_.size()), " more, and a card reaches only what is mapped there: ", where,
                    ". Register less GPU memory at once, or turn on Resizable BAR in the firmware");
}

KeyExport& KeyExport::of(const KeyTable::Pin& pin, Card& card, bool has_atomics) {
  if (MemoryAttachment* known = pin.attachments().find(&card)) return static_cast<KeyExport&>(*known);
  const std::scoped_lock lock{card.registering};
  if (MemoryAttachment* known = pin.attachments().find(&card)) return static_cast<KeyExport&>(*known);
  auto* made = new KeyExport{*pin, card, has_atomics};
  pin.attachments().add(*made);
  return *made;
}

KeyExport::KeyExport(const Exposure& memory, Card& card, bool has_atomics)
    : MemoryAttachment(&card),
      memory_(memory),
      card_(card.shared_from_this()),
      rights_(remote_rights(memory.access, has_atomics)) {}

KeyExport::~KeyExport() {
  card_->windows().close(windows_);
  if (own_) own_->close();
}

Gate::Outcome KeyExport::open_windows(RegisteredRange& whole, Gate& gate, const QpId& qp,
                                      PoolVector<std::unique_ptr<Window>>& windows) {
  if (const std::scoped_lock lock{mutex_}; under_windows_.empty() || under_windows_.back().get() != &whole)
    under_windows_.emplace_back(&whole);
  const std::size_t before = windows.size();
  for (std::uint64_t at = 0, size = 0; at < memory_.size; at += size) {
    size = std::min(memory_.size - at, WindowPool::max_window);
    const Registration& part = whole.find(memory_.data + at, size);
    Window& window = *windows.emplace_back(std::make_unique<Window>(card_->windows()));
    window.range = {.end = at + size, .base = part.address_of(memory_.data), .qp = qp};
    const ibv_mw_bind_info bytes{part.region.get(), part.address_of(memory_.data + at), size, rights_};
    if (const Gate::Outcome outcome = gate.open(window, bytes, windows_); outcome != Gate::Outcome::done) {
      windows.resize(before);
      return outcome;
    }
  }
  return Gate::Outcome::done;
}

}  // namespace weft::detail::verbs
