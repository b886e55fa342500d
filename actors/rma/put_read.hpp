// Starting a put or a read of one slice, a list of elements, or pages, with its signal. Any thread may call.
#pragma once

#include <weft/endpoint.hpp>

#include "transports/api/capabilities.hpp"

namespace weft::detail {

class PeerServices;
class RmaInitiator;
class SegmentList;

/// All that describes a put or a read but its memory.
struct RmaRequest {
  PeerServices& peer;
  RmaInitiator& rma;
  Direction direction;
  const Signal& signal;
  Completion completion = Completion::source_reusable;
  /// Set by `Endpoint::notify`, whose note has no bytes to move and yet waits for no other transfer.
  bool stands_alone = false;
};

// The two for a single slice without a signal take no `RmaRequest`, since making one would slow the smallest copies.
Future<void> put_slice(PeerServices& peer, RmaInitiator& rma, const ConstBuffer& local, const RemoteSlice& remote);
Future<void> read_slice(PeerServices& peer, RmaInitiator& rma, const ConstBuffer& local, const RemoteSlice& remote);

Future<void> start_rma(const RmaRequest& request, const ConstBuffer& local, const RemoteSlice& remote);
Future<void> start_rma(const RmaRequest& request, std::span<const Element> elements);
Future<void> start_rma(const RmaRequest& request, const Pages& local, const RemotePages& remote);
Future<void> start_rma(const RmaRequest& request, std::span<const PagePair> pairs);
/// Takes a list and a signal that have been checked.
Future<void> start_rma(const RmaRequest& request, SegmentList list);

}  // namespace weft::detail
