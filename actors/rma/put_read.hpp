// The scatter-gather actor: a put or a read of one slice, a list of elements, or pages, with its signal.
#pragma once

#include <weft/endpoint.hpp>

#include "transports/api/capabilities.hpp"

namespace weft::detail {

struct RmaRequest {
  Peer& peer;
  Direction direction;
  const Signal& signal;
  Completion completion = Completion::source_reusable;
  /// For `Endpoint::notify`: although it has no bytes, its note follows no other transfer.
  bool stands_alone = false;
};

Future<void> put_slice(Peer& peer, const ConstBuffer& local, const RemoteSlice& remote, const Signal& signal,
                       Completion completion);
Future<void> read_slice(Peer& peer, const ConstBuffer& local, const RemoteSlice& remote, const Signal& signal);
Future<void> start_rma(const RmaRequest& move, std::span<const Element> elements);
Future<void> start_rma(const RmaRequest& move, const Pages& local, const RemotePages& remote);
Future<void> start_rma(const RmaRequest& move, std::span<const PagePair> pairs);

class SegmentList;
/// For a list and a signal that have been checked.
Future<void> start_rma(const RmaRequest& move, SegmentList list);

}  // namespace weft::detail
