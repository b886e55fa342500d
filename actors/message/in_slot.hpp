// The fastest way for a message: it fits one slot of a shared ring, and goes in or out inside the call, on the worker's
// own thread. Nothing here is virtual or can fail. At anything out of the ordinary it changes nothing and says no, and
// the general way then does the work or names the fault.
#pragma once

#include "actors/message/receive.hpp"
#include "actors/transfer/arguments.hpp"
#include "actors/worker/peer.hpp"
#include "actors/worker/worker_core.hpp"
#include "transports/shm/frame_pipe.hpp"

namespace weft::detail {

inline constexpr std::size_t room_in_slot = shm::Slot::inline_size - sizeof(Eager);
static_assert(room_in_slot <= largest_small_copy);

[[gnu::always_inline]] inline bool send_in_slot(Peer& peer, Space space, std::uint64_t tag, const ConstBuffer& header,
                                                const ConstBuffer& payload) noexcept {
  if (header.size() > room_in_slot || payload.size() > room_in_slot - header.size()) return false;
  const Executor::Dash dash{peer.executor};
  LocalBytes head;
  LocalBytes body;
  if (!dash || peer.frame_pipe == nullptr || !resolve(header, false, head) || !resolve(payload, false, body) ||
      !is_on_host(head) || !is_on_host(body)) [[unlikely]]
    return false;
  shm::FramePipe* pipe = peer.frame_pipe;
  if (body.size >= peer.selection.always_eager_below() || !peer.send_queue.is_clear_for(body.size)) [[unlikely]]
    return false;
  MetricsRow& row = peer.metrics.usual(sending_kind(space));
  const auto fill = [&](std::byte* at) {
    const Eager frame{.space = space, .header_size = static_cast<std::uint16_t>(head.size), .tag = tag};
    std::memcpy(at, &frame, sizeof frame);
    copy_small(at + sizeof frame, head.data, head.size);
    copy_small(at + sizeof frame + head.size, body.data, body.size);
  };
  if (row.is_due() || !pipe->send_slot(sizeof(Eager) + head.size + body.size, fill)) [[unlikely]]
    return false;
  peer.send_queue.spend(body.size);
  row.count(body.size);
  pipe->wake_reader();
  return true;
}

/// Only on the worker. Gives the sender, and the message's tag and size.
[[gnu::always_inline]] inline Peer* receive_from_slot(WorkerCore& worker, const TagFilter& selector,
                                                      const MutableBuffer& buffer, Tag& tag,
                                                      std::size_t& size) noexcept {
  Peer* peer = selector.source != nullptr ? selector.source : worker.last_sender;
  if (!worker.tags.is_vacant() || peer == nullptr || &peer->worker != &worker || peer->frame_pipe == nullptr)
    return nullptr;
  const auto take = [&](Bytes bytes) {
    Eager frame;
    LocalBytes room;
    if (!take_shared(bytes, frame) || !frame.is_plain_tagged() || !selector.fits(frame.tag) ||
        !resolve(buffer, true, room) || !is_on_host(room) || bytes.size() > room.size ||
        peer->inbox.owes_credit_after(bytes.size()) || !worker.may_take_directly(0)) [[unlikely]]
      return false;
    MetricsRow& row = peer->metrics.usual(OperationKind::receive);
    if (row.is_due()) [[unlikely]]
      return false;
    row.count(bytes.size());
    worker.tags.count_match();
    peer->inbox.count_owed(bytes.size());
    copy_small(room.data, bytes.data(), bytes.size());
    tag = Tag{frame.tag};
    size = bytes.size();
    return true;
  };
  return peer->frame_pipe->take_from_slot(take) ? peer : nullptr;
}

/// `receive`, with a try at the slot first.
[[gnu::always_inline]] inline Future<Message> receive_soonest(WorkerCore& worker, const Tag& tag,
                                                              const std::uint64_t& mask, const Endpoint& source,
                                                              const MutableBuffer& buffer) {
  if (const Executor::Dash dash{*worker.executor}; dash) [[likely]] {
    Tag found;
    std::size_t size = 0;
    const TagFilter selector{tag.value, mask, Peer::of(source)};
    if (Peer* sender = receive_from_slot(worker, selector, buffer, found, size)) [[likely]]
      return Future<Message>{std::in_place, {sender->handle_from_stock(), found, size}};
  }
  return receive(worker, tag, mask, source, buffer);
}

}  // namespace weft::detail
