// The words for bad arguments and refused keys.
#include "actors/transfer/arguments.hpp"

namespace weft::detail {

Error why_unusable(const ConstBuffer& buffer) {
  const RegionState* region = RegionState::of(Internals::region(buffer));
  if (region == nullptr && Internals::data(buffer) != nullptr) {
    return make_error(Errc::invalid_argument, "has ", buffer.size(), " bytes, which is more than memory holds.");
  }
  if (region == nullptr) {
    return make_error(Errc::invalid_argument, "has ", buffer.size(), " bytes, but a null pointer or an empty region.");
  }
  if (!fits(Internals::offset(buffer), buffer.size(), region->size())) {
    return make_error(Errc::out_of_bounds, "asks for ", buffer.size(), " bytes at offset ", Internals::offset(buffer),
                      " of a ", region->size(), "-byte local region. Shorten the slice.");
  }
  return read_only_memory();
}

Error read_only_memory() {
  return make_error(Errc::access_denied, "would write to local memory that was registered read-only.");
}

Error freed_gpu_memory() {
  return make_error(Errc::invalid_argument,
                    "lies in GPU memory that has been freed since it was registered. Register the new memory. "
                    "Inside a CUDA host function all GPU memory seems freed, as the driver answers nothing there.");
}

Error resolve_on_host(const ConstBuffer& buffer, LocalBytes& local) {
  if (!resolve(buffer, false, local)) return why_unusable(buffer);
  return is_on_host(local) ? Error{} : make_error(Errc::invalid_argument, "must be in host memory.");
}

Error locate_on_gpu(LocalBytes& local, Domain& domain, Ref<RegionState>& keeper) {
  if (local.region != nullptr) return local.region->is_freed() ? freed_gpu_memory() : Error{};
  const Result<GpuAllocation> allocation = Gpus::get()->identify(local.data, local.size);
  if (!allocation) return allocation.failure();
  keeper = domain.wrap({local.data, local.size}, *allocation);
  local.region = keeper.get();
  return {};
}

Error why_unusable(const RemoteSlice& slice, const ContextId& peer, Access wanted) {
  const RemoteState* remote = RemoteState::of(slice.detail_region());
  if (remote == nullptr) return make_error(Errc::invalid_argument, "has no remote region. Import a key first.");
  if (remote->context == peer && !fits(slice.offset(), slice.size(), remote->size)) {
    return make_error(Errc::out_of_bounds, "asks for ", slice.size(), " bytes at offset ", slice.offset(), " of a ",
                      remote->size, "-byte remote region. Shorten the slice, or import the key of a larger region.");
  }
  return why_unusable(*remote, peer, wanted);
}

Error why_unusable(const RemoteState& key, const ContextId& peer, Access wanted) {
  if (key.context != peer) {
    return make_error(Errc::wrong_peer,
                      "uses a key that is not this peer's: it comes from another context, or from "
                      "before the peer restarted. Ask the peer for a new key.");
  }
  return make_error(Errc::access_denied, "needs ", access_name(wanted), ", but its key gives ", access_name(key.access),
                    ".");
}

Error why_no_word(const RemoteSlice& slice, const ContextId& peer, Access wanted) {
  if (resolve(slice, peer, wanted) == nullptr) return why_unusable(slice, peer, wanted);
  if (slice.size() != 8)
    return make_error(Errc::invalid_argument, "is a slice of ", slice.size(), " bytes, but must have 8.");
  return make_error(Errc::misaligned, "at offset ", slice.offset(), " is not 8-byte aligned in the peer's memory.");
}

Error why_refused(Refusal refusal, bool is_grant) {
  switch (refusal) {
    case Refusal::denied:
      return make_error(Errc::access_denied, "the peer says that the key lacks the right");
    case Refusal::out_of_bounds:
      return make_error(Errc::out_of_bounds, "the peer says that the slice lies outside the key's memory");
    case Refusal::misaligned:
      return make_error(Errc::misaligned, "the peer says that the word is not 8-byte aligned");
    case Refusal::freed:
      return make_error(Errc::stale_key, "the GPU memory behind the key has been freed. Ask the peer for a new key.");
    case Refusal::failed:
      return make_error(Errc::gpu_failure, "the peer could not copy its GPU memory. Its log says why.");
    default:
      return make_error(is_grant ? Errc::revoked : Errc::stale_key,
                        is_grant ? "the peer has revoked or dropped the grant, or its region"
                                 : "the peer has released the key's region, or dropped its last handle",
                        ". A key keeps nothing alive: ask the peer for a new one.");
  }
}

}  // namespace weft::detail
