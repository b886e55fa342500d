// Making, checking and withdrawing the entries of a key table.
#include "engine/memory/key_table.hpp"

#include <sched.h>

#include <algorithm>

#include "engine/memory/region_state.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {

struct alignas(cache_line) KeyTable::Entry {
  std::atomic<std::uint32_t> generation;
  std::atomic<std::uint32_t> pins;
  std::uint64_t secret;
  Exposure exposure;
  std::uint32_t next_free;
  std::atomic<bool> was_pinned;  // Relaxed: `pins` and `generation` order its uses.
  Attachments attachments;
};

KeyTable::KeyTable()
    : public_file_(make_memory_file("weft-keys", sizeof(PublicTable))),
      public_(Mapping::of_file(public_file_.get(), Mapping::Rights::read_write)),
      private_(Mapping::anonymous(sizeof(Entry) * PublicTable::capacity)),
      counter_bell_(make_event_fd()) {
  forbid_new_writers(public_file_);
}

KeyTable::Entry& KeyTable::entry(std::uint32_t slot) const noexcept {
  return reinterpret_cast<Entry*>(private_.data())[slot];
}

KeyTable::Pin::Pin(KeyTable& table, const Handle& handle, Access wanted, Reach reach) noexcept {
  // Relaxed: only keeps a made-up slot from touching pages that were never used.
  if (handle.slot >= table.slots_used_.load(std::memory_order_relaxed) || handle.generation % 2 == 0) return;
  entry_ = &table.entry(handle.slot);
  // Sequentially consistent, like the pair in `withdraw`: either it sees this pin, or this sees the entry gone.
  entry_->pins.fetch_add(1);
  if (entry_->generation.load() != handle.generation || entry_->secret != handle.secret) return;
  entry_->was_pinned.store(true, std::memory_order_relaxed);
  exposure_ = &entry_->exposure;
  const bool is_in_reach = exposure_->gpu == nullptr || reach == Reach::gpu_too;
  refusal_ = is_in_reach && allows(exposure_->access, wanted) ? Refusal::none : Refusal::denied;
}

KeyTable::Pin::~Pin() {
  // Release: this thread's copy happens before `withdraw` returns.
  if (entry_ != nullptr) entry_->pins.fetch_sub(1, std::memory_order_release);
}

Attachments& KeyTable::Pin::attachments() const noexcept { return entry_->attachments; }

std::uint64_t KeyTable::next_secret() {
  if (secrets_left_ == 0) {
    fill_random(std::as_writable_bytes(std::span{secrets_}));
    secrets_left_ = secrets_.size();
  }
  return secrets_[--secrets_left_];
}

Handle KeyTable::expose(const Exposure& exposure) {
  const std::scoped_lock lock{mutex_};
  std::uint32_t slot = first_free_;
  if (slot != PublicTable::capacity) {
    first_free_ = entry(slot).next_free;
  } else if (slots_used_ != PublicTable::capacity) {
    slot = slots_used_++;
  } else {
    return {};
  }
  Entry& mine = entry(slot);
  const Handle handle{slot, mine.generation.load(std::memory_order_relaxed) + 1, next_secret()};
  mine.secret = handle.secret;
  mine.exposure = exposure;
  mine.generation.store(handle.generation, std::memory_order_release);  // Release: publishes the above to a `Pin`.
  const RegionState* shared = exposure.shared;
  const GpuAllocation gpu = exposure.gpu != nullptr ? *exposure.gpu : GpuAllocation{};
  const std::byte* base = shared != nullptr ? shared->data() : gpu.base;
  const Sharing sharing = exposure.region != nullptr ? exposure.region->sharing() : gpu.sharing;
  KeyView{.size = exposure.size,
          .access = exposure.access,
          .is_guarded = static_cast<std::uint8_t>(exposure.is_guarded),
          .sharing = shared != nullptr ? Sharing::memory_file : sharing,
          .device = gpu.device,
          .address = reinterpret_cast<std::uintptr_t>(exposure.data),
          .allocation = shared != nullptr ? shared->file_id() : gpu.id,
          .offset = base != nullptr ? static_cast<std::uint64_t>(exposure.data - base) : 0,
          .first_buffer = gpu.first_buffer}
      .publish(public_table(), handle);
  return handle;
}

bool KeyTable::withdraw(const Handle& handle) noexcept {
  if (!handle) return false;
  const std::scoped_lock lock{mutex_};
  Entry& mine = entry(handle.slot);
  if (mine.generation.load(std::memory_order_relaxed) != handle.generation) return false;
  // Sequentially consistent: each is one half of a handshake, with a direct peer and with a pin.
  public_table().entries[handle.slot].generation.store(handle.generation + 1);
  mine.generation.store(handle.generation + 1);
  while (mine.pins.load() != 0) ::sched_yield();
  mine.attachments.end();
  mine.next_free = std::exchange(first_free_, handle.slot);
  return mine.was_pinned.exchange(false, std::memory_order_relaxed);
}

bool KeyTable::is_quiet(const Handle& handle) {
  const std::scoped_lock lock{mutex_};
  forget_retired_peers();
  return !handle ||
         std::ranges::none_of(peers_, [&](const KnownPeer& known) { return known.peer->is_using(handle.id()); });
}

void KeyTable::add(std::shared_ptr<const DirectPeer> peer) {
  const std::scoped_lock lock{mutex_};
  peers_.push_back({std::move(peer), false});
}

void KeyTable::retire(const DirectPeer& peer) {
  const std::scoped_lock lock{mutex_};
  for (KnownPeer& known : peers_) known.is_retired |= known.peer.get() == &peer;
  forget_retired_peers();
}

void KeyTable::forget_retired_peers() {
  std::erase_if(peers_, [](const KnownPeer& known) { return known.is_retired && !known.peer->is_using(0); });
}

Error keys_used_up() {
  return make_error(Errc::limit_exceeded, "a context holds at most ", PublicTable::capacity,
                    " regions, grants and rendezvous at once. Release some first.");
}

}  // namespace weft::detail
