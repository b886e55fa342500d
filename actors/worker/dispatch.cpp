// Hands each frame to its protocol.
#include "actors/worker/peer.hpp"

namespace weft::detail {
namespace {

/// Copies the head out, and hands it to `protocol`, with the bytes that follow if it takes them.
template <class Frame, class Target>
[[gnu::always_inline]] inline ProtocolViolation hand_to(Target& protocol, Bytes bytes) {
  Frame frame;
  if (!take_shared(bytes, frame)) return "sent a frame that is cut short";
  if constexpr (requires { frame.refusal; }) {
    if (frame.refusal > Refusal::failed) return "sent an unknown kind of refusal";
  }
  if constexpr (requires { protocol.on(frame, bytes); }) {
    return protocol.on(frame, bytes);
  } else if constexpr (std::is_void_v<decltype(protocol.on(frame))>) {
    protocol.on(frame);
    return nullptr;
  } else {
    return protocol.on(frame);
  }
}

}  // namespace

[[gnu::noinline]] ProtocolViolation Peer::dispatch(Bytes bytes) {
  FrameKind kind{};
  if (Bytes head = bytes; !take_shared(head, kind)) return "sent an empty frame";
  switch (kind) {
    case FrameKind::eager: {
      EagerMessage message;
      const ProtocolViolation violation = parse_eager(bytes, message);
      return violation != nullptr ? violation : inbox_.on(message);
    }
    case FrameKind::ready_to_send:
      return hand_to<ReadyToSend>(inbox_, bytes);
    case FrameKind::note:
      return hand_to<NotePart>(inbox_, bytes);
    case FrameKind::sent:
      return hand_to<Sent>(inbox_, bytes);
    case FrameKind::withdraw:
      return hand_to<Withdraw>(inbox_, bytes);
    case FrameKind::clear_to_send:
      return hand_to<ClearToSend>(send_queue_, bytes);
    case FrameKind::reading:
      return hand_to<Reading>(send_queue_, bytes);
    case FrameKind::receipt:
      return hand_to<Receipt>(send_queue_, bytes);
    case FrameKind::credit:
      return hand_to<Credit>(send_queue_, bytes);
    case FrameKind::packed_put:
    case FrameKind::packed_read:
      return hand_to<Packed>(memory_server_, bytes);
    case FrameKind::packed_data:
      return hand_to<PackedData>(router_.packer(), bytes);
    case FrameKind::atomic:
      return hand_to<Atomic>(memory_server_, bytes);
    case FrameKind::early_signal:
      return hand_to<EarlySignal>(early_signals_, bytes);
    case FrameKind::tally_end:
      return hand_to<TallyEnd>(early_signals_, bytes);
    case FrameKind::staged:
      return hand_to<Staged>(gpu_server_, bytes);
    case FrameKind::delegated:
      return hand_to<Delegated>(gpu_server_, bytes);
    case FrameKind::flush:
      return hand_to<Flush>(*this, bytes);
    case FrameKind::answer:
      return hand_to<Answer>(*this, bytes);
    case FrameKind::close:
      return hand_to<Close>(lifecycle(), bytes);
    default:
      return "sent an unknown kind of frame";
  }
}

[[gnu::noinline]] void Peer::on_small_message_amid_bulk(bool is_incoming) noexcept {
  const bool is_urgent = is_incoming ? incoming_.is_urgent(send_queue_.messages_sent(), rough_time_ns())
                                     : outgoing_.is_urgent(inbox_.received().operations, rough_time_ns());
  if (is_urgent) loop().note_urgent();
}

[[gnu::flatten]] bool Peer::LaneBinding::on_frame(Bytes frame) {
  Inbox& inbox = peer_.inbox_;
  if (is_eager(frame) && frame.size() <= sizeof(Eager) + small_operation) peer_.note_small_message(true);
  if (EagerMessage message; is_eager(frame) && parse_eager(frame, message) == nullptr && inbox.try_deliver(message))
      [[likely]] {
    // Once the posted receives are used up, the next ones are cheaper if they take their frames from the lane.
    return message.space != Space::tag || inbox.is_awaited();
  }
  if (const ProtocolViolation violation = peer_.dispatch(frame)) [[unlikely]]
    peer_.lifecycle().on_lost(error_for(violation));
  // A borrower's call has interrupted its own receives, which would take the next frames more cheaply.
  return !peer_.executor.is_turning_in_call() || !inbox.has_delivered_stream();
}

}  // namespace weft::detail
