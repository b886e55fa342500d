// Asking for keys, and telling of them.
#include "transports/verbs/directory.hpp"

#include "engine/support/text.hpp"

namespace weft::detail::verbs {
namespace {
constexpr std::uint64_t tells_per_receipt = 16;
constexpr std::size_t longest_reason = 400;
constexpr std::size_t most_doors = (max_record - sizeof(Tell) - longest_reason) / sizeof(Door);
/// A full key table on eight rails.
constexpr std::size_t most_doors_known = 8 * std::size_t{PublicTable::capacity};
}  // namespace

void Directory::ask(const Handle& handle) {
  if (std::ranges::find(asked_, handle) != asked_.end()) return;
  asked_.push_back(handle);
  sender_.say(RecordType::ask, bytes_of(handle));
}

Ref<const Descriptor> Directory::hear(Bytes body) {
  Tell head;
  if (!take_front(body, head) || head.doors > body.size() / sizeof(Door) || head.refusal > Refusal::failed) return {};
  // A refusal repeats the handle that was asked about, whatever that was.
  if (head.refusal == Refusal::none && (head.handle.slot >= PublicTable::capacity || head.access > Access::read_write ||
                                        doors_known_ + head.doors > most_doors_known))
    return {};
  auto* told = new Descriptor{head};
  Ref<const Descriptor> keeper{told};
  told->ways_in.resize(head.doors);
  for (Door& door : told->ways_in) static_cast<void>(take_front(body, door));
  if (!body.empty()) told->no_door = {Errc::unreachable, reason_in(body)};

  std::erase(asked_, head.handle);
  if (++heard_ % tells_per_receipt == 0) put_bytes(sender_.append(RecordType::heard, sizeof heard_), bytes_of(heard_));
  if (head.refusal != Refusal::none) return keeper;
  Known& known = known_[head.handle.slot];
  const unsigned doubts = known.told && known.told->handle == head.handle ? known.doubts : 0;
  if (known.told) doors_known_ -= known.told->doors;
  doors_known_ += head.doors;
  known = {keeper, false, doubts};
  if (doubts >= 2) {
    told->ways_in.clear();
    told->no_door = {Errc::unreachable, "the card keeps refusing a key that is good"};
  }
  return keeper;
}

void Directory::doubt(const Descriptor& descriptor) {
  const auto found = known_.find(descriptor.handle.slot);
  if (found == known_.end() || found->second.told.get() != &descriptor) return;
  if (!std::exchange(found->second.is_doubted, true)) ++found->second.doubts;
}

void Teller::tell(const Handle& handle) {
  Tell head{.handle = handle};
  Openings openings;
  Error failure;
  doors_.clear();
  {
    const KeyTable::Pin pin{environment_.domain.keys, handle, Access::none, KeyTable::Reach::gpu_too};
    head.refusal = pin && pin->gpu != nullptr && !Gpus::get()->is_intact(*pin->gpu) ? Refusal::freed : pin.refusal();
    if (head.refusal == Refusal::none) describe(pin, head, openings, failure);
  }
  ++told_;
  if (head.refusal == Refusal::none) {
    remembered_[handle.slot].swap(openings);
    for (Ref<Opening>& old : openings) replaced_.push_back({told_, std::move(old)});
  }
  head.doors = static_cast<std::uint32_t>(doors_.size());
  const Bytes doors = std::as_bytes(std::span{doors_});
  const Bytes reason = std::as_bytes(std::span{std::string_view{failure.message()}.substr(0, longest_reason)});
  std::byte* at = sender_.append(Tell::type, sizeof head + doors.size() + reason.size());
  put_bytes(put_bytes(put_bytes(at, bytes_of(head)), doors), reason);
}

void Teller::describe(const KeyTable::Pin& pin, Tell& head, Openings& openings, Error& failure) {
  head.size = pin->size;
  head.access = pin->access;
  head.is_gpu = static_cast<std::uint8_t>(pin->gpu != nullptr);
  head.needs_gpu_flush =
      static_cast<std::uint8_t>(pin->gpu != nullptr && Gpus::get()->needs_rdma_flush(pin->gpu->device));
  const std::span<const Switchboard::Rail> rails = board_.rails();
  for (std::uint32_t index = 0; index < rails.size(); ++index) {
    const Switchboard::Rail& rail = rails[index];
    // The peer asks again for a rail that comes later, but not for the one that applies atomics.
    if (!rail.has_lines() && !(rail.was_up && environment_.config.has_card_atomics)) continue;
    head.rails |= 1U << index;
    if (pin->mask != nullptr) {
      failure = {Errc::access_denied, "a card cannot keep a peer to the scattered pages of a grant"};
      continue;
    }
    const bool has_atomics = environment_.config.has_card_atomics && pin->gpu == nullptr &&
                             environment_.rdma->cards->may_apply_atomics(*rail.card);
    Opening& opening = Opening::of(pin, {*rail.card, rail.course, has_atomics}, metrics_);
    if (opening.failure()) {
      failure = opening.failure();
    } else if (doors_.size() + opening.doors().size() > most_doors) {
      failure = {Errc::limit_exceeded, "the region has too many parts to describe on this many rails"};
    } else {
      for (const Door& door : opening.doors()) doors_.push_back({door.end, door.base, door.key, index});
      openings.emplace_back(&opening);
      if (has_atomics && head.atomic_rail == Tell::no_rail) head.atomic_rail = static_cast<std::uint8_t>(index);
    }
  }
}

bool Teller::on_heard(std::uint64_t count) {
  if (count > told_) return false;
  replaced_.erase(replaced_.begin(),
                  std::ranges::find_if(replaced_, [&](const Replaced& each) { return each.until > count; }));
  return true;
}

Error Teller::flush_gpu(const Handle& handle) {
  std::optional<std::uint8_t> device;
  if (const KeyTable::Pin pin{environment_.domain.keys, handle, Access::write, KeyTable::Reach::gpu_too};
      pin && pin->gpu != nullptr) {
    device = pin->gpu->device;
  }
  return device ? Gpus::get()->flush_rdma_writes(*device) : Error{};
}

}  // namespace weft::detail::verbs
