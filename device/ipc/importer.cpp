// Looking a key up in the peer's table, and asking for what is not mapped yet.
#include "device/ipc/importer.hpp"

#include "device/cuda/pointers.hpp"
#include "engine/text.hpp"

namespace weft::detail::cuda {
namespace {

/// What keeps a mapping from working may pass: a lack of descriptors, or an old mapping that could not be closed.
constexpr std::chrono::seconds retry_after{1};

struct View {
  Refusal refusal = Refusal::gone;
  Sharing sharing = Sharing::other;
  std::uint8_t device = 0;
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  std::uint64_t offset = 0;
  std::uint64_t allocation = 0;
  std::uint64_t first_buffer = 0;
};

View look_up(const PublicTable& keys, const Handle& key, Access access) noexcept {
  if (!keys.is_live(key.id())) return {};
  // Acquire: a field from the slot's next life makes the second check fail.
  constexpr auto acquire = std::memory_order_acquire;
  const PublicTable::Entry& entry = keys.entries[key.slot];
  View view{.refusal = allows(entry.access.load(acquire), access) ? Refusal::none : Refusal::denied,
            .sharing = entry.gpu_sharing.load(acquire),
            .device = entry.gpu_device.load(acquire),
            .address = entry.address.load(acquire),
            .size = entry.size.load(acquire),
            .offset = entry.file_offset.load(acquire),
            .allocation = entry.gpu_allocation.load(acquire),
            .first_buffer = entry.gpu_first_buffer.load(acquire)};
  if (view.allocation == 0) view.refusal = Refusal::denied;
  return keys.is_live(key.id()) ? view : View{};
}

Reach refused(Refusal refusal) { return {.refusal = refusal}; }

const char* why_private(Sharing sharing) noexcept {
  if (sharing == Sharing::private_virtual_memory)
    return "it is virtual memory that was not created with CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR";
  if (sharing == Sharing::private_pool)
    return "its stream-ordered pool was not created with a POSIX descriptor handle type, as the default pool is not";
  return "CUDA does not share that kind of memory";
}

void enable_peer_access(const Device& device, const Device& owner, Sharing sharing) {
  if (sharing != Sharing::ipc) Error{Errc::gpu_failure, "it is pool or virtual memory of another GPU"}.raise();
  const InContext in{device.context()};
  const CUresult result = driver().cuCtxEnablePeerAccess(owner.context(), 0);
  if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) check(result, "reach one GPU from the other");
}

}  // namespace

Reach reach_in_process(const PublicTable& keys, const Handle& key, Access access, std::uint8_t device) {
  const View view = look_up(keys, key, access);
  if (view.refusal != Refusal::none) return refused(view.refusal);
  const GpuAllocation start{.base = pointer_to(view.address - view.offset),
                            .size = 1,
                            .first_buffer = view.first_buffer,
                            .last_buffer = view.first_buffer};
  if (!is_intact(start)) return refused(Refusal::freed);
  if (view.allocation != view.first_buffer && view.size != 0) {  // It is a range of several physical allocations.
    const std::uint64_t checked = view.size <= most_walked ? view.size : 1;
    if (!identify(pointer_to(view.address + view.size - checked), checked)) return refused(Refusal::freed);
  }
  Reach reach{.state = Reach::State::mapped, .data = pointer_to(view.address), .size = view.size, .in_process = start};
  if (view.device == device) return reach;
  const Result<void> enabled = attempt([&] {
    enable_peer_access(Device::get(device), Device::get(view.device), view.sharing);
    reach.takes_atomics = has_atomics_to(Device::get(device), Device::get(view.device).uuid());
  });
  reach.is_on_same_gpu = false;
  return enabled ? reach : unmappable(enabled.message());
}

Reach Importer::reach(const Handle& key, Access access, std::uint8_t device) {
  const View view = look_up(keys_, key, access);
  if (view.refusal != Refusal::none) return refused(view.refusal);
  if (view.sharing > Sharing::pool) return unmappable(why_private(view.sharing));

  auto [place, must_ask] = known_.try_emplace({view.allocation, device});
  Known& known = place->second;
  if (known.refusal != Refusal::none && known.refused_key == key) return refused(known.refusal);
  if (!known.failure.empty() && Clock::now() < known.retry_at) return unmappable(known.failure);
  if (must_ask || known.refusal != Refusal::none || !known.failure.empty()) {
    known = {};
    send_({.kind = Letter::Kind::request, .device = device, .allocation = view.allocation, .key = key});
  }
  if (!known.import || !known.import->is_whole()) return {.state = Reach::State::asked_for};
  if (!fits(view.offset, view.size, known.import->size())) return refused(Refusal::out_of_bounds);
  return {.state = Reach::State::mapped,
          .data = known.import->data() + view.offset,
          .size = view.size,
          .is_on_same_gpu = known.import->is_on_same_gpu,
          .takes_atomics = known.import->takes_atomics,
          .import = known.import};
}

void Importer::on(const Letter& letter, const Fd& descriptor) {
  if (letter.kind == Letter::Kind::forget) {
    const auto end = known_.upper_bound({letter.allocation, UINT8_MAX});
    for (auto at = known_.lower_bound({letter.allocation, 0}); at != end; at = known_.erase(at)) {
      if (at->second.import) at->second.import->is_freed = true;
    }
    return;
  }
  const auto place = known_.find({letter.allocation, letter.device});
  if (place == known_.end()) return;
  Known& known = place->second;
  if (!known.failure.empty() || (known.import && known.import->is_whole())) return;
  if (letter.kind == Letter::Kind::refusal) {
    // A key that has died is seen to be dead from here too, so only the other refusals need to be remembered.
    if (!keys_.is_live(letter.key.id())) return static_cast<void>(known_.erase(place));
    known.refused_key = letter.key;
    known.refusal = letter.refusal == Refusal::freed ? Refusal::freed : Refusal::gone;
    return;
  }
  // What is left of an answer that was given up.
  if (letter.kind == Letter::Kind::piece && !known.import && letter.piece_offset != 0) return;
  known.failure = attempt([&] {
                    if (letter.kind != Letter::Kind::piece)
                      failure_of(static_cast<CUresult>(letter.result % 1000), "have the peer export it").raise();
                    if (!known.import) known.import = std::make_shared<Import>(Device::get(letter.device), letter);
                    known.import->add(letter, descriptor);
                  }).message();
  if (known.failure.empty()) return;
  known.import = nullptr;
  known.retry_at = time_after(retry_after);
}

}  // namespace weft::detail::cuda
