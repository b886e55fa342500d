// Packing puts, and asking for and unpacking reads.
#include "actors/transfer/packer.hpp"

#include "engine/support/copy.hpp"

namespace weft::detail {
namespace {
constexpr std::uint64_t bytes_per_pump = 256 * kib;
constexpr std::uint64_t packed_per_turn = mib;
}  // namespace

void Packer::add(Transfer& transfer) {
  const bool is_put = transfer.plan_.direction == Direction::write;
  List<Transfer>& queue = is_put ? puts_ : reads_;
  const bool is_first = queue.empty();
  transfer.id_ = is_put ? peer_.requests().add(transfer) : reading_.add(transfer);
  queue.push_back(transfer);
  if (is_first && pump()) peer_.outbox().pump_soon();
}

bool Packer::pump() {
  bool has_more = false;
  for (List<Transfer>* queue : {&reads_, &puts_}) {
    for (std::uint64_t total = 0; !queue->empty();) {
      if (total >= bytes_per_pump) {
        has_more = true;
        break;
      }
      Transfer& transfer = queue->front();
      const std::uint64_t bytes = send_frame(transfer, queue == &puts_);
      if (bytes == 0) break;
      total += bytes + kib;
      transfer.turn_bytes_ += bytes;
      if (transfer.cursor_.left() != 0 && transfer.turn_bytes_ < packed_per_turn) continue;
      transfer.turn_bytes_ = 0;
      queue->pop_front();
      if (transfer.cursor_.left() != 0) queue->push_back(transfer);
    }
  }
  return has_more;
}

SegmentRange Packer::next_range(SegmentCursor& cursor) const noexcept {
  return cursor.take(room_, room_, sizeof(PackedExtent));
}

std::uint64_t Packer::send_frame(Transfer& transfer, bool is_put) {
  if (!is_put && reads_unanswered_ == max_packed_reads) return 0;
  SegmentCursor after = transfer.cursor_;
  const SegmentRange range = next_range(after);
  const std::uint64_t carried = is_put ? range.bytes : 0;
  std::byte* at = peer_.outbox().reserve(sizeof(Packed) + range.count * sizeof(PackedExtent) + carried);
  if (at == nullptr) return 0;
  transfer.cursor_ = after;
  Packed head{.kind = is_put ? FrameKind::packed_put : FrameKind::packed_read,
              .is_last = static_cast<std::uint8_t>(is_put && after.left() == 0),
              .is_streaming = static_cast<std::uint8_t>(transfer.is_streaming_),
              .id = transfer.id_,
              .key = transfer.plan_.key};
  if (is_put) {
    transfer.has_moved_bytes_ = true;
    peer_.outbox().write_packed(range.bytes, range.count, [&](CopyStyle style) {
      head.is_uncached = static_cast<std::uint8_t>(style.is_streaming);
      at = put_bytes(at, bytes_of(head));
      ListCopier copier{style, transfer.is_streaming_, ListCopier::Cold::source};
      range.for_each([&](const Segment& segment) {
        at = put_extent(at, segment);
        copier.copy(at, segment.local, segment.size);
        at += segment.size;
      });
      copier.finish();
    });
  } else {
    ++transfer.reads_unanswered_;
    ++reads_unanswered_;
    at = put_bytes(at, bytes_of(head));
    range.for_each([&](const Segment& segment) { at = put_extent(at, segment); });
  }
  peer_.outbox().commit(Urgency::may_wait);
  return range.bytes;
}

void Packer::forget(Transfer& transfer) noexcept {
  transfer.unlink();
  const std::uint64_t id = std::exchange(transfer.id_, 0);
  if (id != 0 && transfer.plan_.direction == Direction::write) peer_.requests().remove(id);
  if (id != 0 && transfer.plan_.direction == Direction::read) reading_.remove(id);
}

void Packer::stop(Transfer& transfer) {
  // The answers to a read can simply be dropped. A put's frames still land, and a flush has to wait for that.
  if (transfer.plan_.direction == Direction::read || peer_.has_ended()) return forget(transfer);
  if (!transfer.is_linked()) return;
  // No frame of this put has left. Waiting for an answer would pile puts up behind a peer that is stopped.
  if (transfer.cursor_.left() == transfer.plan_.bytes) return forget(transfer);
  transfer.unlink();
  peer_.outbox().send(
      Packed{.kind = FrameKind::packed_put, .is_last = 1, .id = transfer.id_, .key = transfer.plan_.key});
}

void Packer::on(Transfer& transfer, const Answer& answer) {
  const bool has_failed = answer.refusal != Refusal::none && !transfer.has_failed();
  if (has_failed) transfer.fail(Transfer::Outcome::refused, answer.refusal);
  if (answer.is_final != 0 && !transfer.is_linked()) forget(transfer);
  transfer.review(has_failed);
}

ProtocolViolation Packer::on(const PackedData& frame, Bytes data) {
  constexpr ProtocolViolation unasked = "answered a read that was not asked for";
  if (reads_unanswered_ == 0) return unasked;
  if (reads_unanswered_-- == max_packed_reads) peer_.outbox().pump_soon();
  Transfer* transfer = reading_.find(frame.id);
  if (transfer == nullptr) return nullptr;
  if (transfer->reads_unanswered_-- == 0) return unasked;
  if (frame.refusal != Refusal::none) {
    transfer->fail(Transfer::Outcome::refused, frame.refusal);
  } else {
    // Answers come in order, so cutting the list the same way again gives this answer's place.
    const SegmentRange range = next_range(transfer->answer_cursor_);
    if (range.bytes != data.size()) return "answered a read with the wrong number of bytes";
    const std::byte* from = data.data();
    const CopyStyle style{.is_streaming = transfer->is_streaming_,
                          .claims_source = peer_.has_shared_frames && frame.is_uncached == 0};
    ListCopier copier{style, style.is_streaming, ListCopier::Cold::destination};
    range.for_each([&](const Segment& segment) {
      copier.copy(segment.local, from, segment.size);
      from += segment.size;
    });
    copier.finish();
    if (transfer->is_streaming_) finish_streaming();
    transfer->has_moved_bytes_ = true;
    if (transfer->answer_cursor_.left() == 0) forget(*transfer);
  }
  transfer->review(false);
  return nullptr;
}

}  // namespace weft::detail
