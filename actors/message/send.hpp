// Sending a tagged or an active message. Any thread may call.
#pragma once

#include "actors/message/send_queue.hpp"
#include "actors/transfer/arguments.hpp"

namespace weft::detail {

/// Tries the immediate path under a `FastEntry`. False has changed nothing, and a function below sends or names the
/// fault.
[[gnu::always_inline]] inline bool dash_send(PeerServices& peer, SendQueue& queue, Space space, std::uint64_t tag,
                                             const ConstBuffer& header, const ConstBuffer& payload) {
  if (header.size() > FrameChannel::max_short_bytes || payload.size() > FrameChannel::max_short_bytes) return false;
  const Executor::FastEntry fast_entry{peer.executor};
  LocalBytes head;
  LocalBytes body;
  Stopwatch watch;
  std::uint64_t mark = 0;
  return fast_entry && resolve(header, false, head) && is_on_host(head) && resolve(payload, false, body) &&
         is_on_host(body) && queue.try_now(fast_entry, space, tag, head.bytes(), body.bytes(), watch, mark);
}

/// A synchronous send completes only once a receive has matched the message.
Future<void> send_tagged(PeerServices& peer, SendQueue& queue, std::uint64_t tag, const ConstBuffer& payload,
                         Priority priority = Priority::by_size, bool is_synchronous = false);
Future<void> send_active(PeerServices& peer, SendQueue& queue, std::uint16_t id, const ConstBuffer& header,
                         const ConstBuffer& payload, Priority priority = Priority::by_size);

}  // namespace weft::detail
