// Hands each frame to its protocol actor.
#include "actors/worker/lane_binding.hpp"
#include "actors/worker/worker_core.hpp"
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
  const auto to_inbox = [&](const auto& frame, Bytes rest) { return inbox.on(frame, rest); };
  const auto to_send_queue = [&](const auto& frame) { return send_queue.on(frame); };
  switch (kind) {
    case FrameKind::eager:
      return parse<Eager>(bytes, to_inbox);
    case FrameKind::ready_to_send:
      return parse<ReadyToSend>(bytes, to_inbox);
    case FrameKind::note:
      return parse<NotePart>(bytes, to_inbox);
    case FrameKind::sent:
      return parse<Sent>(bytes, [&](const Sent& frame) { inbox.on(frame); });
    case FrameKind::withdraw:
      return parse<Withdraw>(bytes, [&](const Withdraw& frame) { inbox.on(frame); });
    case FrameKind::clear_to_send:
      return parse<ClearToSend>(bytes, to_send_queue);
    case FrameKind::receipt:
      return parse<Receipt>(bytes, to_send_queue);
    case FrameKind::credit:
      return parse<Credit>(bytes, to_send_queue);
    case FrameKind::packed_put:
    case FrameKind::packed_read:
      return parse<Packed>(bytes, [&](const Packed& frame, Bytes rest) { return server.on(frame, rest); });
    case FrameKind::packed_data:
      return parse<PackedData>(bytes, [&](const PackedData& frame, Bytes rest) { return packer.on(frame, rest); });
    case FrameKind::atomic:
      return parse<Atomic>(bytes, [&](const Atomic& frame) { return server.on(frame, gpu_server); });
    case FrameKind::staged:
      return parse<Staged>(bytes, [&](const Staged& frame, Bytes rest) { return gpu_server.on(frame, rest); });
    case FrameKind::delegated:
      return parse<Delegated>(bytes, [&](const Delegated& frame, Bytes rest) { return gpu_server.on(frame, rest); });
    case FrameKind::flush:
      return parse<Flush>(bytes, [&](const Flush& frame) { outbox.send(Answer{.id = frame.id}); });
    case FrameKind::answer:
      return parse<Answer>(bytes, [&](const Answer& frame) {
        if (PendingRequest* request = requests.find(frame.id)) request->on_answer(frame);
      });
    case FrameKind::close:
      has_heard_close_ = true;
      begin_closing();
      return nullptr;
    default:
      return "sent an unknown kind of frame";
  }
}

void Peer::on_replies_unread() {
  if (!has_ended()) lanes_.front()->end_for("goes on asking, and has left more replies unread than the limit");
}

[[gnu::flatten]] bool Peer::LaneBinding::on_frame(Bytes bytes) {
  // The fast paths: a small message, for a receive that is waiting or for a handler.
  Bytes rest = bytes;
  if (Eager frame; take_shared(rest, frame) && frame.kind == FrameKind::eager) [[likely]] {
    WorkerCore& core = peer_.worker;
    if (frame.is_plain_tagged()) {
      core.last_sender = &peer_;
      core.allow_direct_takes();
      if (peer_.inbox.try_deliver(core.tags, frame.tag, rest)) [[likely]]
        return core.tags.has_receives();
    } else if (frame.space == Space::active && frame.header_size <= std::min(rest.size(), Endpoint::max_header_size) &&
               core.active_messages.try_deliver(peer_, frame.tag, rest.first(frame.header_size),
                                                rest.subspan(frame.header_size))) {
      if (rest.size() > cache_line && peer_.has_shared_frames) claim_lines(rest);
      peer_.inbox.count_delivered(rest.size() - frame.header_size);
      return true;
    }
  }
  if (const ProtocolViolation violation = peer_.dispatch(bytes)) [[unlikely]]
    end_for(violation);
  return true;
}

}  // namespace weft::detail
