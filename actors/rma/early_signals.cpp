// Holding, raising and declining early signals.
#include "actors/rma/early_signals.hpp"

namespace weft::detail {
namespace {
/// Counts may run far ahead of the frames, and must leave room for every signal that an honest peer can have waiting.
constexpr std::size_t most_counted_puts = 16'384, most_signalled_puts = 2 * most_counted_puts;
}  // namespace

EarlySignals::Put* EarlySignals::find_or_add(std::uint32_t tally, std::size_t most_puts) {
  if (peer_.has_ended() || (puts_.size() >= most_puts && !puts_.contains(tally))) return nullptr;
  return &puts_[tally];
}

ProtocolViolation EarlySignals::on(const EarlySignal& frame, Bytes signal) {
  static_assert(Signal::max_note_size == 64 * kib);
  if (signal.size() > Signal::max_note_size) return "sent a note above the limit of 64 KiB";
  if (frame.is_counter != 0 && signal.size() != sizeof(Atomic)) return "sent a counter signal of the wrong size";
  if (charge_ + early_charge(signal.size()) > max_early_charge) return "has more signals waiting than the limit";
  const bool are_frames_whole = frame.is_all_chunks != 0 || frame.refusals == server_.refused_frames();
  if (are_frames_whole && frame.chunk_bytes == 0) return raise(frame, signal);
  Put* put = are_frames_whole ? find_or_add(frame.tally, most_signalled_puts) : nullptr;
  if (put == nullptr || put->state != State::awaited) {
    decline(frame);
    return nullptr;
  }
  *put = {State::held, put->landed, frame, Block{signal}};
  charge_ += early_charge(signal.size());
  return raise_if_whole(*put);
}

ProtocolViolation EarlySignals::on_landed(std::uint32_t tally, std::uint64_t bytes) {
  Put* put = find_or_add(tally, most_counted_puts);
  if (put == nullptr) return nullptr;
  put->landed += bytes;
  return raise_if_whole(*put);
}

ProtocolViolation EarlySignals::on(const TallyEnd& frame) {
  auto node = puts_.extract(frame.tally);
  if (!node) return nullptr;
  Put& put = node.mapped();
  if (frame.has_landed == 0 && put.state == State::held) {
    let_go(put);
    decline(put.frame);
  }
  put.landed = put.frame.chunk_bytes;
  return raise_if_whole(put);
}

Block EarlySignals::let_go(Put& put) noexcept {
  put.state = State::answered;
  charge_ -= early_charge(put.signal.size());
  return std::move(put.signal);
}

ProtocolViolation EarlySignals::raise_if_whole(Put& put) {
  if (put.state != State::held || put.landed != put.frame.chunk_bytes) return nullptr;
  const EarlySignal frame = put.frame;
  const Block signal = let_go(put);
  return raise(frame, signal.bytes());
}

ProtocolViolation EarlySignals::raise(const EarlySignal& frame, Bytes signal) {
  ++raised_;
  if (Atomic add; frame.is_counter != 0 && take_shared(signal, add)) {
    add.id = frame.id;
    return server_.on(add);
  }
  // The answer goes first, since the program may close the connection as soon as it has the note.
  peer_.outbox().send(Answer{.id = frame.id});
  return inbox_.on_whole_note(signal);
}

}  // namespace weft::detail
