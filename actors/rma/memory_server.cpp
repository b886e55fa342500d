// Serving a peer's one-sided frames.
#include "actors/rma/memory_server.hpp"

#include "engine/support/copy.hpp"

namespace weft::detail {

ProtocolViolation MemoryServer::put(const Packed& frame, Bytes elements) {
  Refusal refusal = Refusal::none;
  if (!elements.empty()) {
    const KeyTable::Pin pin{peer_.domain.keys, frame.key, Access::write};
    refusal = pin.refusal();
    PackedExtent extent{};
    Bytes first = elements;
    const bool is_inside = pin && take_shared(first, extent) && pin->covers(extent.offset, extent.size);
    bool is_cut_short = false;
    puts_.land(is_inside ? Bytes{pin->data + extent.offset, extent.size} : Bytes{}, elements.size(), [&](bool is_cold) {
      const CopyStyle style{.is_streaming = frame.is_streaming != 0 || is_cold,
                            .claims_source = peer_.has_shared_frames && frame.is_uncached == 0};
      ListCopier copier{style, style.is_streaming, ListCopier::Cold::destination};
      while (!elements.empty() && refusal == Refusal::none) {
        is_cut_short = !take_shared(elements, extent) || extent.size > elements.size();
        if (is_cut_short) break;
        if (!pin->covers(extent.offset, extent.size)) refusal = Refusal::out_of_bounds;
        if (refusal == Refusal::none) copier.copy(pin->data + extent.offset, elements.data(), extent.size);
        elements = elements.subspan(extent.size);
      }
      copier.finish();
      if (style.is_streaming) finish_streaming();
    });
    if (is_cut_short) return "sent a list element that is longer than its frame";
  }
  if (refusal != Refusal::none) {
    refused_put_ = frame.id;
    ++refused_frames_;
  }
  if (frame.is_last != 0 || refusal != Refusal::none) {
    peer_.outbox().send(Answer{.refusal = refusal, .is_final = frame.is_last, .id = frame.id});
  }
  return nullptr;
}

ProtocolViolation MemoryServer::read(const Packed& frame, Bytes extents) {
  if (extents.size() % sizeof(PackedExtent) != 0) return "sent a list element that is cut short";
  if (waiting_charge_ + read_charge(extents.size()) > max_read_charge)
    return "has more reads unanswered than the limit";
  // The extents are copied first, so that the peer cannot change them between the check and the use.
  auto request = std::make_unique<WaitingRead>(WaitingRead{{}, {}, frame, 0, Block{extents}});
  if (peer_.has_shared_frames) claim_lines(extents);
  Bytes rest = request->extents.bytes();
  for (PackedExtent extent{}; take_front(rest, extent);) request->bytes += extent.size;
  if (request->bytes > peer_.outbox().capabilities().max_frame - sizeof(PackedData))
    return "asked to read more at once than a frame holds";
  if (waiting_.empty() && try_answer(*request)) return nullptr;
  waiting_.push_back(*request.release());
  waiting_charge_ += read_charge(extents.size());
  return nullptr;
}

bool MemoryServer::try_answer(const WaitingRead& request) {
  const KeyTable::Pin pin{peer_.domain.keys, request.frame.key, Access::read};
  Refusal refusal = pin.refusal();
  PackedExtent extent{};
  for (Bytes rest = request.extents.bytes(); refusal == Refusal::none && take_front(rest, extent);) {
    if (!pin->covers(extent.offset, extent.size)) refusal = Refusal::out_of_bounds;
  }
  const std::uint64_t bytes = refusal == Refusal::none ? request.bytes : 0;
  std::byte* at = peer_.outbox().reserve(sizeof(PackedData) + bytes);
  if (at == nullptr) return false;
  peer_.outbox().write_packed(bytes, request.extents.size() / sizeof extent, [&](CopyStyle style) {
    at = put_bytes(at, bytes_of(PackedData{.refusal = refusal,
                                           .is_uncached = static_cast<std::uint8_t>(style.is_streaming),
                                           .id = request.frame.id}));
    ListCopier copier{style, request.frame.is_streaming != 0, ListCopier::Cold::source};
    for (Bytes rest = request.extents.bytes(); refusal == Refusal::none && take_front(rest, extent); at += extent.size)
      copier.copy(at, pin->data + extent.offset, extent.size);
    copier.finish();
  });
  peer_.outbox().commit(Urgency::now);
  return true;
}

bool MemoryServer::pump() {
  for (unsigned budget = peer_.loop().is_hurried() ? 1 : 8; !waiting_.empty(); --budget) {
    if (budget == 0) return true;
    if (!try_answer(waiting_.front())) break;
    waiting_charge_ -= read_charge(waiting_.front().extents.size());
    waiting_.pop_front_and_dispose(std::default_delete<WaitingRead>{});
  }
  return false;
}

ProtocolViolation MemoryServer::on(const Atomic& frame) {
  const bool is_signal = frame.is_signal != 0;
  if (frame.operation > AtomicKind::compare_swap || (is_signal && frame.operation != AtomicKind::add))
    return "sent an unknown kind of atomic";
  if (!is_signal) peer_.loop().note_urgent();
  Answer answer{.id = frame.id};
  bool is_on_gpu = false;
  {
    const KeyTable::Pin pin{peer_.domain.keys, frame.key, frame.access(), KeyTable::Reach::gpu_too};
    if (!pin) {
      answer.refusal = pin.refusal();
    } else if (!pin->covers(frame.offset, sizeof answer.value)) {
      answer.refusal = Refusal::out_of_bounds;
    } else if (reinterpret_cast<std::uintptr_t>(pin->data + frame.offset) % sizeof answer.value != 0) {
      answer.refusal = Refusal::misaligned;
    } else if (!is_signal || frame.expected == 0 || frame.expected != refused_put_) {
      is_on_gpu = pin->gpu != nullptr;
      const std::uint64_t before = is_on_gpu ? 0 : frame.request().apply(pin->data + frame.offset);
      answer.value = is_signal ? 0 : before;
      peer_.domain.keys.counter_moved();
    }
  }
  if (is_on_gpu) return gpu_server_.on(frame);
  peer_.outbox().send(answer);
  return nullptr;
}

}  // namespace weft::detail
