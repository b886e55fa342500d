// Hands each frame to its protocol.
#include "actors/worker/peer.hpp"

#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

/// Copies the head out, and calls `handle` with it and, if it takes them, the bytes that follow.
template <class Frame, class Handler>
[[gnu::always_inline]] inline ProtocolViolation parse(Bytes bytes, Handler handle) {
  Frame frame;
  if (!take_shared(bytes, frame)) return "sent a frame that is cut short";
  if constexpr (requires { frame.refusal; }) {
    if (frame.refusal > Refusal::failed) return "sent an unknown kind of refusal";
  }
  if constexpr (std::is_invocable_v<Handler, const Frame&, Bytes>) {
    return handle(frame, bytes);
  } else if constexpr (std::is_void_v<std::invoke_result_t<Handler, const Frame&>>) {
    handle(frame);
    return nullptr;
  } else {
    return handle(frame);
  }
}

}  // namespace

[[gnu::noinline]] ProtocolViolation Peer::dispatch(Bytes bytes) {
  FrameKind kind{};
  if (Bytes head = bytes; !take_shared(head, kind)) return "sent an empty frame";
  const auto to_inbox = [&](const auto& frame, Bytes rest) { return inbox_.on(frame, rest); };
  const auto to_send_queue = [&](const auto& frame) { return send_queue_.on(frame); };
  switch (kind) {
    case FrameKind::eager: {
      EagerMessage message;
      const ProtocolViolation violation = parse_eager(bytes, message);
      return violation != nullptr ? violation : inbox_.on(message);
    }
    case FrameKind::ready_to_send:
      return parse<ReadyToSend>(bytes, to_inbox);
    case FrameKind::note:
      return parse<NotePart>(bytes, to_inbox);
    case FrameKind::sent:
      return parse<Sent>(bytes, [&](const Sent& frame) { inbox_.on(frame); });
    case FrameKind::withdraw:
      return parse<Withdraw>(bytes, [&](const Withdraw& frame) { inbox_.on(frame); });
    case FrameKind::clear_to_send:
      return parse<ClearToSend>(bytes, to_send_queue);
    case FrameKind::receipt:
      return parse<Receipt>(bytes, to_send_queue);
    case FrameKind::credit:
      return parse<Credit>(bytes, to_send_queue);
    case FrameKind::packed_put:
    case FrameKind::packed_read:
      return parse<Packed>(bytes, [&](const Packed& frame, Bytes rest) { return memory_server_.on(frame, rest); });
    case FrameKind::packed_data:
      return parse<PackedData>(bytes,
                               [&](const PackedData& frame, Bytes rest) { return router_.packer().on(frame, rest); });
    case FrameKind::atomic:
      return parse<Atomic>(bytes, [&](const Atomic& frame) { return memory_server_.on(frame); });
    case FrameKind::staged:
      return parse<Staged>(bytes, [&](const Staged& frame, Bytes rest) { return gpu_server_.on(frame, rest); });
    case FrameKind::delegated:
      return parse<Delegated>(bytes, [&](const Delegated& frame, Bytes rest) { return gpu_server_.on(frame, rest); });
    case FrameKind::flush:
      return parse<Flush>(bytes, [&](const Flush& frame) { outbox().send(Answer{.id = frame.id}); });
    case FrameKind::answer:
      return parse<Answer>(bytes, [&](const Answer& frame) {
        if (PendingRequest* request = requests().find(frame.id)) request->on_answer(frame);
      });
    case FrameKind::close:
      lifecycle().on(Close{});
      return nullptr;
    default:
      return "sent an unknown kind of frame";
  }
}

[[gnu::flatten]] bool Peer::LaneBinding::on_frame(Bytes frame) {
  Inbox& inbox = peer_.inbox_;
  if (EagerMessage message; is_eager(frame) && parse_eager(frame, message) == nullptr && inbox.try_deliver(message))
      [[likely]] {
    // Once the posted receives are used up, the next ones are cheaper if they take their frames from the lane.
    return message.space != Space::tag || inbox.dispatcher().tags().has_receives();
  }
  if (const ProtocolViolation violation = peer_.dispatch(frame)) [[unlikely]]
    peer_.lifecycle().on_lost(error_for(violation));
  return true;
}

}  // namespace weft::detail
