// Regions, local and remote, and their slices.
#include <unistd.h>

#include "engine/gpu/own_ranges.hpp"
#include "engine/memory/region_state.hpp"
#include "engine/support/text.hpp"

namespace weft {
namespace detail {
namespace {

Handle checked(const Handle& handle) {
  if (!handle) keys_used_up().raise();
  return handle;
}

template <class PublicHandle>
PublicHandle handle_for(Counted* state) {
  PublicHandle handle;
  Internals::state(handle) = Ref<Counted>{state};
  return handle;
}

}  // namespace

Region Domain::allocate(std::size_t size, Access access) {
  auto* state = new RegionState{shared_from_this(), size, access};
  auto region = handle_for<Region>(state);
  const std::scoped_lock lock{mutex_};
  allocated_.emplace(state->data(), state);
  return region;
}

Region Domain::register_memory(std::span<std::byte> memory, Access access, bool is_writable, Location location,
                               const GpuAllocation& gpu) {
  auto* state = new RegionState{shared_from_this(), memory, access, is_writable, location, gpu};
  auto region = handle_for<Region>(state);
  if (state->gpu() != nullptr) Gpus::get()->on_registered(gpu);
  state->handle_ = state->expose(0, memory.size(), access, false);
  if (location.is_gpu()) {
    const std::scoped_lock lock{mutex_};
    largest_on_gpu_ = std::max(largest_on_gpu_, {memory.size(), location.device});
  }
  return region;
}

std::optional<std::uint8_t> Domain::main_gpu() {
  const std::scoped_lock lock{mutex_};
  return largest_on_gpu_.first != 0 ? std::optional{largest_on_gpu_.second} : std::nullopt;
}

Ref<RegionState> Domain::wrap(std::span<std::byte> memory, const GpuAllocation& gpu) {
  return Ref<RegionState>{
      new RegionState{shared_from_this(), memory, Access::none, true, {MemoryKind::cuda, gpu.device}, gpu}};
}

Ref<RegionState> Domain::find_allocated(const std::byte* data, std::size_t size) {
  const std::scoped_lock lock{mutex_};
  const auto after = allocated_.upper_bound(data);
  if (after == allocated_.begin()) return {};
  RegionState* region = std::prev(after)->second;
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(region->data());
  return fits(offset, size, region->size()) ? Ref<RegionState>{region} : Ref<RegionState>{};
}

RegionState::RegionState(std::shared_ptr<Domain> domain, std::size_t size, Access access)
    : location_{MemoryKind::shared},
      access_(access),
      domain_(std::move(domain)),
      file_(make_memory_file("weft-region", size)),
      mapping_(Mapping::of_file(file_.get(), Mapping::Rights::read_write)),
      process_(::getpid()) {
  reserve_pages(file_.get(), mapping_);
  memory_ = {mapping_.data(), size};
  file_entry_ = checked(domain_->keys.expose({}));
  try {
    handle_ = expose(0, size, access, false);
  } catch (...) {
    domain_->keys.withdraw(file_entry_);
    throw;
  }
  OwnRanges::add(data(), size);
}

RegionState::RegionState(std::shared_ptr<Domain> domain, std::span<std::byte> memory, Access access, bool is_writable,
                         Location location, const GpuAllocation& gpu)
    : memory_(memory),
      location_(location),
      access_(access),
      is_writable_(is_writable),
      domain_(std::move(domain)),
      gpu_(gpu) {}

RegionState::~RegionState() {
  attachments_.end();
  if (file_) OwnRanges::remove(data());
  // A forked child shares the pages with its parent, who still needs them.
  if (!file_ || process_ != ::getpid()) return;
  domain_->keys.withdraw(file_entry_);
  // Peers may keep their mappings for a while. A late write of theirs lands in a fresh page that nobody reads.
  discard_pages(file_.get(), mapping_.size());
}

Handle RegionState::expose(std::size_t offset, std::size_t size, Access access, bool is_guarded,
                           const ByteRanges* mask) const {
  return checked(
      domain_->keys.expose({data() + offset, size, access, is_guarded, file_ ? this : nullptr, gpu(), this, mask}));
}

Key RegionState::key_for(const Handle& handle, std::size_t offset, std::size_t size, Access access,
                         bool is_grant) const {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(data()) + offset;
  const auto misalignment = static_cast<std::uint8_t>(address % 8);
  return encode_key({domain_->id, handle, size, access, location_, is_grant, misalignment, address});
}

void RegionState::add(GrantState& grant) {
  const std::scoped_lock lock{domain_->mutex_};
  grants_.push_back(grant);
}

void RegionState::remove(GrantState& grant) noexcept {
  const std::scoped_lock lock{domain_->mutex_};
  grant.unlink();
  if (!is_reached_by_own_gpu()) return;
  dropped_in_use_.push_back(grant.handle);
  std::erase_if(dropped_in_use_, [&](const Handle& handle) { return domain_->keys.is_quiet(handle); });
}

void RegionState::close() noexcept {
  std::unique_lock lock{domain_->mutex_};
  is_released_ = true;
  if (file_) domain_->allocated_.erase(data());
  domain_->keys.withdraw(handle_);
  for (const GrantState& grant : grants_) domain_->keys.withdraw(grant.handle);
  if (!is_reached_by_own_gpu()) {
    lock.unlock();
    if (file_ && Gpus::get() != nullptr) await_quiet({handle_});  // A peer's GPU may be copying through it.
    return;
  }
  std::vector<Handle> handles = std::exchange(dropped_in_use_, {});
  handles.push_back(handle_);
  for (const GrantState& grant : grants_) handles.push_back(grant.handle);
  lock.unlock();
  await_quiet(handles);
  if (gpu() != nullptr) Gpus::get()->on_released(gpu_);
}

/// A copy that a GPU has begun cannot be stopped, and the caller is about to reuse the memory.
void RegionState::await_quiet(const std::vector<Handle>& handles) const noexcept {
  const Clock::time_point limit = time_after(longest_gpu_copy);
  for (const Handle& handle : handles) {
    while (!domain_->keys.is_quiet(handle) && Clock::now() < limit) std::this_thread::yield();
  }
}

RemoteRegion import_key(Bytes key) {
  const KeyFields fields = decode_key(key);
  return handle_for<RemoteRegion>(new RemoteState{fields});
}

}  // namespace detail

using detail::RegionState;
using detail::RemoteState;

std::span<std::byte> Slice::bytes() const {
  const RegionState* region = RegionState::of(detail_region());
  const std::size_t region_size = region != nullptr ? region->size() : 0;
  if (!detail::fits(offset(), size(), region_size)) {
    detail::make_error(Errc::out_of_bounds, "the slice asks for ", size(), " bytes at offset ", offset(), " of a ",
                       region_size, "-byte region")
        .raise();
  }
  return region != nullptr ? std::span{region->data() + offset(), size()} : std::span<std::byte>{};
}

Region& Region::operator=(Region&& other) noexcept {
  if (this == &other) return *this;
  release();
  state_ = std::move(other.state_);
  return *this;
}

void Region::release() noexcept {
  if (state_) RegionState::of(state_.get())->close();
  state_ = {};
}

std::byte* Region::data() const noexcept { return state_ ? RegionState::of(state_.get())->data() : nullptr; }
std::size_t Region::size() const noexcept { return state_ ? RegionState::of(state_.get())->size() : 0; }

Key Region::key() const& {
  if (!state_) detail::make_error(Errc::invalid_argument, "key: the region is empty or was released").raise();
  return RegionState::of(state_.get())->key();
}

std::size_t RemoteRegion::size() const noexcept { return state_ ? RemoteState::of(state_.get())->size : 0; }
std::uint64_t RemoteRegion::address() const noexcept { return state_ ? RemoteState::of(state_.get())->address : 0; }
Access RemoteRegion::access() const noexcept { return state_ ? RemoteState::of(state_.get())->access : Access::none; }

}  // namespace weft
