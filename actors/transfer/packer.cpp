// Packing puts, and asking for and unpacking reads.
#include "actors/transfer/packer.hpp"

#include "actors/transfer/transfer_router.hpp"
#include "engine/support/copy.hpp"

namespace weft::detail {
namespace {
constexpr std::uint64_t bytes_per_pump = 256 * kib;
constexpr std::uint64_t packed_per_turn = mib;
constexpr std::uint64_t hurried_frame = 32 * kib;
/// Two pages, with their extents.
constexpr std::uint64_t least_overlapping_frame = 2 * (4 * kib + sizeof(PackedExtent));
/// Unanswered reads that keep a short link busy.
constexpr unsigned usual_questions = 64;
/// The window grows while a trip takes no more than this beyond one and a half times the quickest.
constexpr std::uint64_t tolerated_delay_ns = 10'000;
}  // namespace

void Packer::add(Transfer& transfer) {
  const bool is_put = transfer.plan_.direction == Direction::write;
  TransferQueue& queue = is_put ? puts_ : reads_;
  const bool is_first = queue.empty();
  transfer.id_ = is_put ? peer_.requests().add(transfer) : reading_.add(transfer);
  bytes_under_way_ += transfer.plan_.bytes;
  queue.push(transfer);
  if ((is_first || transfer.is_urgent()) && pump()) peer_.outbox().pump_soon();
}

bool Packer::pump() {
  bool has_more = false;
  for (TransferQueue* queue : {&reads_, &puts_}) {
    std::uint64_t total = 0;
    for (List<Transfer>* transfers : queue->classes()) {
      while (!transfers->empty() && total < bytes_per_pump) {
        Transfer& transfer = transfers->front();
        const std::uint64_t bytes = send_frame(transfer, queue == &puts_);
        if (bytes == 0) break;
        queue->on_started(transfer, bytes);
        total += bytes + kib;
        transfer.turn_bytes_ += bytes;
        if (transfer.cursor_.left() != 0 && transfer.turn_bytes_ < packed_per_turn) continue;
        transfer.turn_bytes_ = 0;
        transfers->pop_front();
        if (transfer.cursor_.left() != 0) transfers->push_back(transfer);
      }
    }
    has_more |= total >= bytes_per_pump && !queue->empty();
  }
  return has_more;
}

/// Through shared memory the peer can unpack one frame while the next is packed. Transfers that are under way together
/// overlap anyway, but a lone one has to be cut up for it.
std::uint64_t Packer::frame_room(const Transfer& transfer) const noexcept {
  if (!peer_.has_shared_frames || bytes_under_way_ != transfer.plan_.bytes) return room_;
  return std::min(room_, std::max(least_overlapping_frame, transfer.plan_.bytes / 8));
}

std::uint64_t Packer::send_frame(Transfer& transfer, bool is_put) {
  const bool is_small = transfer.is_urgent() && transfer.plan_.bytes <= small_operation;
  const bool is_paced = !is_small && router_.striper(0).is_hurried();
  if ((is_paced || !is_put) && !may_ask(is_paced)) {
    has_held_back_ = true;
    return 0;
  }
  SegmentCursor after = transfer.cursor_;
  const SegmentRange range =
      after.take(std::min(frame_room(transfer), is_paced ? hurried_frame : room_), room_, sizeof(PackedExtent));
  const std::uint64_t carried = is_put ? range.bytes : 0;
  std::byte* at = peer_.outbox().reserve(sizeof(Packed) + range.count * sizeof(PackedExtent) + carried);
  if (at == nullptr) return 0;
  transfer.cursor_ = after;
  Packed head{.kind = is_put ? FrameKind::packed_put : FrameKind::packed_read,
              .is_last = static_cast<std::uint8_t>((is_put || !transfer.is_urgent()) && after.left() == 0),
              .is_streaming = static_cast<std::uint8_t>(transfer.is_streaming_),
              .is_bulk = static_cast<std::uint8_t>(!transfer.is_urgent()),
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
    at = put_bytes(at, bytes_of(head));
    range.for_each([&](const Segment& segment) { at = put_extent(at, segment); });
  }
  peer_.outbox().commit(Urgency::may_wait);
  if (is_put && is_paced) {
    peer_.outbox().send(Packed{.kind = FrameKind::packed_read, .is_last = head.is_last, .is_bulk = 1},
                        Urgency::may_wait);
  }
  if (!is_put || is_paced) on_asked(range.bytes, is_put ? 0 : range.count, is_paced);
  if (!transfer.is_urgent()) peer_.loop().note_bulk(after.left() != 0);
  transfer.on_posted();
  return range.bytes;
}

bool Packer::may_ask(bool is_paced) const noexcept {
  if ((is_paced && paced_ >= window_) || charge_ + read_charge(room_) > max_read_charge) return false;
  if (questions_.size() < usual_questions) return true;
  return peer_.outbox().capabilities().round_trip_ns != 0 && (is_paced || asked_bytes_ < 2 * answered_.bytes());
}

void Packer::on_asked(std::uint64_t bytes, std::size_t extents, bool is_paced) {
  const std::uint32_t now = is_paced ? static_cast<std::uint32_t>(rough_time_ns()) | 1U : 0;
  const std::uint64_t charge = read_charge(extents * sizeof(PackedExtent));
  questions_.push_back({static_cast<std::uint32_t>(bytes), static_cast<std::uint32_t>(charge), now});
  asked_bytes_ += bytes;
  charge_ += charge;
  if (is_paced) ++paced_;
}

std::uint32_t Packer::on_answered() {
  const Question question = questions_.front();
  questions_.pop_front();
  asked_bytes_ -= question.bytes;
  charge_ -= question.charge;
  const std::uint64_t round_trip_ns = peer_.outbox().capabilities().round_trip_ns;
  if (round_trip_ns != 0) answered_.count(question.bytes, rough_time_ns(), round_trip_ns);
  if (question.paced_at_ns != 0) {
    --paced_;
    const std::uint32_t trip_ns = static_cast<std::uint32_t>(rough_time_ns()) - question.paced_at_ns;
    quickest_trip_ns_ = std::min(quickest_trip_ns_, trip_ns);
    const bool is_queueing = trip_ns > std::uint64_t{quickest_trip_ns_} * 3 / 2 + tolerated_delay_ns;
    const auto most = std::max<std::uint64_t>(usual_questions / 2, 2 * answered_.bytes() / hurried_frame);
    window_ = std::clamp(is_queueing ? window_ - 1 : window_ + 1, 2U, static_cast<unsigned>(most));
  }
  if (std::exchange(has_held_back_, false) || question.paced_at_ns != 0) peer_.outbox().pump_soon();
  return question.bytes;
}

void Packer::forget(Transfer& transfer) noexcept {
  transfer.unlink();
  const std::uint64_t id = std::exchange(transfer.id_, 0);
  if (id == 0) return;
  bytes_under_way_ -= transfer.plan_.bytes;
  if (transfer.plan_.direction == Direction::write) peer_.requests().remove(id);
  if (transfer.plan_.direction == Direction::read) reading_.remove(id);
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
  if (answer.refusal != Refusal::none) ++refusals_;
  const bool has_failed = answer.refusal != Refusal::none && !transfer.has_failed();
  if (has_failed) transfer.fail(Transfer::Outcome::refused, answer.refusal);
  if (answer.is_final != 0 && !transfer.is_linked()) forget(transfer);
  transfer.review(has_failed);
}

ProtocolViolation Packer::on(const PackedData& frame, Bytes data) {
  constexpr ProtocolViolation unasked = "answered a read that was not asked for";
  if (questions_.empty()) return unasked;
  const std::uint32_t asked_bytes = on_answered();
  Transfer* transfer = reading_.find(frame.id);
  if (transfer == nullptr) return nullptr;
  if (transfer->reads_unanswered_-- == 0) return unasked;
  if (frame.refusal != Refusal::none) {
    transfer->fail(Transfer::Outcome::refused, frame.refusal);
  } else {
    const SegmentRange range = transfer->answer_cursor_.take(asked_bytes, SIZE_MAX);
    if (range.bytes != data.size()) return "answered a read with the wrong number of bytes";
    const Bytes first{range.first->local + range.skip, std::min(range.first->size - range.skip, range.bytes)};
    landing_.land(first, range.bytes, [&](bool is_cold) {
      const std::byte* from = data.data();
      const CopyStyle style{.is_streaming = transfer->is_streaming_ || is_cold,
                            .claims_source = peer_.has_shared_frames && frame.is_uncached == 0};
      ListCopier copier{style, style.is_streaming, ListCopier::Cold::destination};
      range.for_each([&](const Segment& segment) {
        copier.copy(segment.local, from, segment.size);
        from += segment.size;
      });
      copier.finish();
      if (style.is_streaming) finish_streaming();
    });
    transfer->has_moved_bytes_ = true;
    if (transfer->answer_cursor_.left() == 0) forget(*transfer);
  }
  transfer->review(false);
  return nullptr;
}

}  // namespace weft::detail
