// Starting a put or a read of one slice, a list of elements, or pages, with its signal. Any thread may call.
#pragma once

#include <weft/endpoint.hpp>

#include "actors/rma/rma_initiator.hpp"
#include "actors/transfer/arguments.hpp"

namespace weft::detail {

class SegmentList;

/// All that describes a put or a read but its memory.
struct RmaRequest {
  PeerServices& peer;
  RmaInitiator& rma;
  Direction direction;
  const Signal& signal;
  Completion completion = Completion::source_reusable;
  Priority priority = Priority::by_size;
  /// Set by `Endpoint::notify`, whose note has no bytes to move and yet waits for no other transfer.
  bool stands_alone = false;
};

/// The ready future of an immediate copy. Lanes make only small ones, so the size fits.
inline Future<void> moved_in_call(std::size_t size) noexcept {
  return Future<void>{MovedInCall{static_cast<std::uint32_t>(size)}};
}

/// The remote side, if both sides are good for a plain copy of host memory.
[[gnu::always_inline]] inline const RemoteState* resolve_plain(const PeerServices& peer, Direction direction,
                                                               const ConstBuffer& local, const RemoteSlice& remote,
                                                               LocalBytes& bytes) {
  const RemoteState* region = resolve(remote, peer.context, access_for(direction));
  const bool is_good = region != nullptr && resolve(local, direction == Direction::read, bytes) &&
                       bytes.size == remote.size() && bytes.size != 0 && is_on_host(bytes);
  return is_good ? region : nullptr;
}

/// Tries the immediate path under a `FastEntry`. After false, `start_rma` moves the bytes or names the fault.
[[gnu::always_inline]] inline bool dash_copy(PeerServices& peer, RmaInitiator& rma, Direction direction,
                                             const ConstBuffer& local, const RemoteSlice& remote) {
  const Executor::FastEntry fast_entry{peer.executor};
  LocalBytes bytes;
  const RemoteState* region = fast_entry ? resolve_plain(peer, direction, local, remote, bytes) : nullptr;
  Stopwatch watch;
  if (region == nullptr || !rma.try_now(fast_entry, direction, region->handle,
                                        {bytes.data, remote.offset(), bytes.size}, watch)) [[unlikely]]
    return false;
  peer.metrics().immediate_row(rma_kind(direction)).succeed_in_call(watch, bytes.size);
  return true;
}

/// The immediate path of `Endpoint::notify`. False has sent nothing.
bool try_notify_now(PeerServices& peer, RmaInitiator& rma, const ConstBuffer& note);

Future<void> start_rma(const RmaRequest& request, const ConstBuffer& local, const RemoteSlice& remote);
Future<void> start_rma(const RmaRequest& request, std::span<const Element> elements);
Future<void> start_rma(const RmaRequest& request, const Pages& local, const RemotePages& remote);
Future<void> start_rma(const RmaRequest& request, std::span<const PagePair> pairs);
/// Takes a list and a signal that have been checked.
Future<void> start_rma(const RmaRequest& request, SegmentList list);

}  // namespace weft::detail
