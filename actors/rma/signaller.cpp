// A counter signal is an atomic add. A note goes through the send queue, because it counts against the credits.
#include "actors/rma/signaller.hpp"

#include "actors/transfer/arguments.hpp"
#include "engine/support/assert.hpp"

namespace weft {

Signal Signal::add(RemoteSlice counter, std::uint64_t amount) {
  Signal signal;
  signal.kind_ = Kind::add;
  signal.counter_ = std::move(counter);
  signal.number_ = amount;
  return signal;
}

Signal Signal::note(std::uint64_t id) { return note(ConstBuffer{&id, sizeof id}); }

Signal Signal::note(ConstBuffer bytes) {
  Signal signal;
  signal.kind_ = Kind::note;
  detail::LocalBytes local;
  // A bad note fails the operation that carries it, like any other bad argument.
  signal.number_ = detail::resolve(bytes, false, local) && detail::is_on_host(local) ? local.size : UINT64_MAX;
  if (signal.number_ <= max_note_size) signal.note_ = detail::NoteBytes{local.bytes()};
  return signal;
}

namespace detail {

Error check_signal(const Signal& signal, const ContextId& peer) {
  if (!Internals::is_set(signal)) return {};
  if (!Internals::is_note(signal)) {
    if (resolve_word(Internals::counter(signal), peer, Access::write) != nullptr) return {};
    return about(why_no_word(Internals::counter(signal), peer, Access::write), "the signal's counter");
  }
  const std::uint64_t size = Internals::number(signal);
  if (size == UINT64_MAX)
    return make_error(Errc::invalid_argument,
                      "the signal's note is a null pointer, a slice out of range, or not in host memory.");
  if (size <= Signal::max_note_size) return {};
  return make_error(Errc::limit_exceeded, "the signal's note has ", size, " bytes, and the limit is ",
                    Signal::max_note_size, ".");
}

Atomic Signaller::addition(std::uint64_t after_put) const noexcept {
  return {.is_signal = 1,
          .key = counter()->handle,
          .offset = Internals::counter(signal_).offset(),
          .operand = Internals::number(signal_),
          .expected = after_put};
}

std::size_t Signaller::early_size() const noexcept {
  return is_counter() ? sizeof(Atomic) : Internals::note(signal_).bytes().size();
}

void Signaller::try_raise_early(std::uint32_t tally, std::uint64_t chunk_bytes, bool is_all_chunks) {
  WEFT_ASSERT(state_ == State::unraised);
  Outbox& outbox = rma_.peer().outbox();
  const std::size_t size = early_size();
  if (sizeof(EarlySignal) + size > outbox.capabilities().max_frame ||
      rma_.early_charges() + early_charge(size) > max_early_charge ||
      (is_note() && !rma_.send_queue().try_spend_on_early_note(size)))
    return;
  const Block frame{sizeof(EarlySignal) + size};
  id_ = rma_.peer().requests().add(*this);
  state_ = State::early;
  rma_.early_charges() += early_charge(size);
  const EarlySignal head{.is_counter = static_cast<std::uint8_t>(is_counter()),
                         .is_all_chunks = static_cast<std::uint8_t>(is_all_chunks),
                         .tally = tally,
                         .id = id_,
                         .chunk_bytes = chunk_bytes,
                         .refusals = rma_.router().packer().refusals()};
  const Atomic add = is_counter() ? addition(0) : Atomic{};
  put_bytes(put_bytes(frame.data(), bytes_of(head)), is_counter() ? bytes_of(add) : Internals::note(signal_).bytes());
  outbox.send_bytes(frame.bytes(), Urgency::may_wait);
}

bool Signaller::try_leave_with(const TallyEnd& end) {
  Outbox& outbox = rma_.peer().outbox();
  std::byte* room = is_early() && is_note() && !must_arrive_ ? outbox.reserve(sizeof end) : nullptr;
  if (room == nullptr) return false;
  put_bytes(room, bytes_of(end));
  const std::uint64_t mark = outbox.commit(Urgency::may_wait);
  end_early(mark != 0 ? State::departing : State::done);
  rma_.send_queue().count_early_note();
  if (mark != 0) rma_.send_queue().await_departure(*this, mark);
  return true;
}

void Signaller::end_early(State next) noexcept {
  rma_.peer().requests().remove(std::exchange(id_, 0));
  rma_.early_charges() -= early_charge(early_size());
  state_ = next;
}

void Signaller::raise(std::uint64_t after_put) {
  WEFT_ASSERT(state_ == State::unraised);
  if (!is_counter()) {
    state_ = State::raising;
    rma_.send_queue().enqueue_note(*this);
    if (state_ == State::raising) state_ = State::queued;
    return;
  }
  const Atomic add = addition(after_put);
  if (std::uint64_t before = 0; after_put == 0 && rma_.try_apply(add.key, add.offset, add.request(), before)) {
    state_ = State::done;
    return;
  }
  state_ = State::sent;
  rma_.send_atomic(*this, id_, add, Urgency::now);
}

bool Signaller::try_send() {
  WEFT_ASSERT(state_ == State::raising || state_ == State::queued);
  std::optional<std::uint64_t> mark;
  if (!rma_.send_queue().try_send_note(Internals::note(signal_).bytes(), mark)) return false;
  unlink();
  if (!mark || must_arrive_) {
    state_ = State::sent;
    id_ = rma_.peer().requests().add(*this);
    rma_.peer().outbox().send(Flush{.id = id_});
  } else if (*mark != 0) {
    state_ = State::departing;
    rma_.send_queue().await_departure(*this, *mark);
  } else if (std::exchange(state_, State::done) == State::queued) {
    on_done_();
  }
  return true;
}

void Signaller::on_departed() {
  WEFT_ASSERT(state_ == State::departing);
  state_ = State::done;
  on_done_();
}

void Signaller::on_answer(const Answer& answer) {
  if (is_early()) {
    was_raised_early_ = answer.value != EarlySignal::declined;
    end_early(was_raised_early_ || is_stopped_ ? State::done : State::unraised);
    if (!was_raised_early_ && is_note()) rma_.send_queue().refund_early_note(early_size());
  } else {
    forget_request();
  }
  refusal_ = answer.refusal;
  on_done_();
}

void Signaller::forget_request() noexcept {
  WEFT_ASSERT(state_ == State::sent);
  if (id_ != 0) is_counter() ? rma_.forget_atomic(id_) : rma_.peer().requests().remove(id_);
  state_ = State::done;
}

void Signaller::stop() {
  is_stopped_ = true;
  if (is_early() && rma_.peer().has_ended()) end_early(State::done);
  if (is_early()) return;
  if (state_ == State::queued || state_ == State::departing) rma_.send_queue().remove(*this);
  if (state_ != State::sent) state_ = State::done;
  if (state_ == State::sent && (is_note() || rma_.peer().has_ended())) forget_request();
}

Error Signaller::failure() const {
  if (refusal_ == Refusal::none) return {};
  return about(why_refused(refusal_, is_counter() && counter()->is_grant),
               "the data has moved, but the signal failed:");
}

}  // namespace detail
}  // namespace weft
