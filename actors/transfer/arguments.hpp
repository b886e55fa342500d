// Checks of what a caller passes. A `resolve` function is the quick test, and a `why_` function says what it found
// wrong. Their messages go on from a subject that the caller adds: "... asks for 64 bytes at ...".
#pragma once

#include "engine/memory/region_state.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {

/// A caller's buffer that has passed its checks.
struct LocalBytes {
  std::byte* data = nullptr;
  std::size_t size = 0;
  RegionState* region = nullptr;  ///< If the caller named one.

  [[nodiscard]] Bytes bytes() const noexcept { return {data, size}; }
};

[[nodiscard]] inline bool resolve(const ConstBuffer& buffer, bool is_written, LocalBytes& local) noexcept {
  local.size = buffer.size();
  local.region = RegionState::of(Internals::region(buffer));
  if (local.region == nullptr) [[likely]] {
    local.data = static_cast<std::byte*>(const_cast<void*>(Internals::data(buffer)));
    return local.data != nullptr ? local.size <= PTRDIFF_MAX : local.size == 0;
  }
  if (!fits(Internals::offset(buffer), local.size, local.region->size())) return false;
  local.data = local.region->data() + Internals::offset(buffer);
  return !is_written || local.region->is_writable();
}
/// Whether resolved bytes are host memory. An address that may be GPU memory which was freed is not.
[[nodiscard]] inline bool is_on_host(const LocalBytes& local) noexcept {
  if (local.region != nullptr) return local.region->gpu() == nullptr || local.size == 0;
  return Gpus::get() == nullptr || local.size == 0 || is_host_pointer(local.data);
}

[[gnu::cold, gnu::noinline]] Error why_unusable(const ConstBuffer& buffer);

Error freed_gpu_memory();
Error read_only_memory();
/// Resolves a buffer that the processor has to read itself, and so refuses GPU memory.
[[gnu::noinline]] Error resolve_on_host(const ConstBuffer& buffer, LocalBytes& local);
/// Checks that GPU memory is still allocated. If the bytes lie in no region, it makes one, which `keeper` holds.
Error locate_on_gpu(LocalBytes& local, Domain& domain, Ref<RegionState>& keeper);

/// Null unless the slice lies inside a region of `peer`, and its key has the rights.
inline const RemoteState* resolve(const RemoteSlice& slice, const ContextId& peer, Access wanted) noexcept {
  const RemoteState* remote = RemoteState::of(slice.detail_region());
  const bool is_good = remote != nullptr && remote->context[0] == peer[0] && remote->context[1] == peer[1] &&
                       allows(remote->access, wanted) && fits(slice.offset(), slice.size(), remote->size);
  return is_good ? remote : nullptr;
}
Error why_unusable(const RemoteSlice& slice, const ContextId& peer, Access wanted);
/// For a key that is not this peer's, or lacks the rights.
Error why_unusable(const RemoteState& key, const ContextId& peer, Access wanted);

/// `resolve` for a counter or an atomic's word, which must also be 8 aligned bytes.
inline const RemoteState* resolve_word(const RemoteSlice& slice, const ContextId& peer, Access wanted) noexcept {
  const RemoteState* remote = resolve(slice, peer, wanted);
  return remote != nullptr && slice.size() == 8 && (remote->misalignment + slice.offset()) % 8 == 0 ? remote : nullptr;
}
Error why_no_word(const RemoteSlice& slice, const ContextId& peer, Access wanted);

/// Why the target refused a key that had passed the checks here.
Error why_refused(Refusal refusal, bool is_grant);

/// "`subject` `cause`".
template <class... Parts>
Error about(const Error& cause, const Parts&... subject) {
  return make_error(code_of(cause), subject..., " ", cause.message());
}
/// "`operation`: `subject` `cause`".
inline Error blame(std::string_view operation, std::string_view subject, const Error& cause) {
  return about(cause, operation, ": ", subject);
}

/// A buffer as an operation holds it: a region that the caller named stays alive.
class HeldBytes {
 public:
  HeldBytes() = default;
  explicit HeldBytes(const LocalBytes& local) noexcept : data(local.data), size(local.size), region_(local.region) {}

  /// Finds out whether the bytes lie in a region that the peers of `domain` can map, and if so keeps that alive too.
  const RegionState* find_shared(Domain& domain) {
    if (!region_ && size != 0) region_ = domain.find_allocated(data, size);
    return region_ && region_->is_shared_in(domain) ? region_.get() : nullptr;
  }
  /// Null if the bytes lie in no known region.
  [[nodiscard]] const RegionState* region() const noexcept { return region_.get(); }
  [[nodiscard]] std::span<const Ref<RegionState>> regions() const noexcept { return {&region_, region_ ? 1U : 0U}; }
  void release() noexcept { region_ = {}; }
  /// Null for host memory, and for no bytes at all.
  [[nodiscard]] const GpuAllocation* gpu() const noexcept { return region_ && size != 0 ? region_->gpu() : nullptr; }
  [[nodiscard]] bool is_freed() const noexcept { return gpu() != nullptr && region_->is_freed(); }
  /// Call `find_shared` first, or allocated memory passes for heap memory.
  [[nodiscard]] Location location(const Domain& domain) const noexcept {
    return region_ && size != 0 ? region_->location_in(domain) : Location{};
  }

  std::byte* data = nullptr;
  std::size_t size = 0;

 private:
  Ref<RegionState> region_;
};

}  // namespace weft::detail
