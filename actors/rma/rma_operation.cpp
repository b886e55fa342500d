// The states of a put or a read: fenced -> moving -> awaiting_turn -> signalling -> done. A failure goes from any of
// them through releasing to draining: the future completes as soon as the buffers are free, and the operation stays
// until nothing of it is in flight. A put's signal may go early, while it is moving. If the put is stopped then, its
// outcome is what the peer says of that signal.
#include "actors/rma/rma_operation.hpp"

#include "actors/rma/signaller.hpp"
#include "engine/support/assert.hpp"

namespace weft::detail {
namespace {
/// How long a stopped put waits to hear of a signal that it cannot take back.
constexpr std::chrono::milliseconds note_timeout{50};
constexpr const char* signal_doubt =
    "The outcome is unknown: its signal had been sent, and may follow all of its data.";
}  // namespace

class RmaOperation::ListTransfer final : public Pooled,
                                         InflightOps::Entry,
                                         FailedPutFence::Entry,
                                         EarlierFailureCheck::BareNote,
                                         Transfer::Owner {
 public:
  ListTransfer(RmaOperation& operation, const RmaRequest& request, SegmentList list)
      : operation_(operation),
        peer_(request.peer),
        rma_(request.rma),
        list_(std::move(list)),
        priority_(request.priority),
        is_bare_note_(Internals::is_note(request.signal) && !request.stands_alone && operation.size_ == 0 &&
                      list_.groups().empty() && !list_.is_of_pages()),
        errors_seen_(is_bare_note_ ? ErrorInternals::count_seen() : 0),
        signaller_(request.rma, request.signal, request.completion == Completion::visible_at_target,
                   Callback::to<&ListTransfer::on_signaller>(this)) {}

  void start() {
    const std::uint64_t bytes = list_.bytes();
    operation_.begin_metering(bytes);
    // What kernels had posted before a close still goes out while the connection drains.
    const bool is_draining_post = list_.is_posted() && peer_.state() == Lifecycle::State::draining;
    if (!is_draining_post && operation_.fail_if_closed()) return;
    operation_.add_ref();
    rma_.inflight().add(*this, true);
    number_ = rma_.failure_check().next_number();
    state_ = State::fenced;
    if (is_bare_note_ && !rma_.failure_check().admit(*this, number_, errors_seen_)) return;
    // Any later signal tells the peer that a failed put's blocks are free, even that of a read.
    if (!rma_.fence().is_open() && (list_.direction() == Direction::write || signaller_.is_unraised()))
      return rma_.fence().wait(*this);
    move_data();
  }

  [[nodiscard]] bool has_started() const noexcept { return state_ != State::created; }

  void stop(Errc reason) {
    if (has_failed()) return;
    if (signaller_.is_early()) {
      is_undecided_ = true;
      peer_.loop().set(note_timer_, note_timeout);
      return abort(stopped(reason, "The destination may be part written."));
    }
    if (!signaller_.is_note() || !signaller_.is_under_way())
      return interrupt(stopped(reason, "The destination may be part written."));
    if (signaller_.must_arrive()) return peer_.loop().set(note_timer_, note_timeout);
    signaller_.stop();  // The data has landed and the note is in the lane, which is all that success means.
    advance();
  }

 private:
  enum class State : std::uint8_t {
    created,
    fenced,         ///< It waits until no failed put can still land.
    moving,         ///< Transfers move the list, or one batch of its pages.
    awaiting_turn,  ///< Its data has moved. A counter or a bare note waits until all earlier data has too.
    signalling,
    releasing,  ///< It has failed with `cause_`, but a lane may still touch the buffers.
    draining,   ///< Its future has failed, but chunks or its signal are still out.
  };

  [[nodiscard]] bool has_failed() const noexcept { return state_ >= State::releasing; }
  void fail(Error cause) noexcept {
    WEFT_ASSERT(!has_failed());
    state_ = State::releasing;
    cause_ = std::move(cause);
  }

  /// Moves the list's present groups: all of it, or one batch of its pages.
  void move_data() {
    WEFT_ASSERT(state_ == State::fenced || state_ == State::moving);
    state_ = State::moving;
    if (list_.is_planned() && !rma_.router().choose(plan_for(list_.groups()[0])).route.takes_pages) list_.next_batch();
    peer_.metrics().list_segments += list_.segment_count();
    const auto groups = list_.groups();
    if (operation_.wants_range())
      operation_.start_range(groups.empty() ? "" : rma_.router().choose(plan_for(groups[0])).route.name);
    const bool is_one_segment = list_.segment_count() == 1 && !groups[0].local.is_gpu() && !list_.has_more();
    if (is_one_segment && rma_.may_be_mapped(groups[0].remote) &&
        rma_.try_copy(list_.direction(), groups[0].key, list_.plan(groups[0]).segments[0])) {
      operation_.row_ = &peer_.metrics().immediate_row(operation_.kind());
      operation_.row_->bytes += groups[0].bytes;
      state_ = State::awaiting_turn;
      return advance();
    }

    transfers_ = PoolVector<Transfer>(groups.size());
    unsettled_ = groups.size();
    if (groups.empty()) state_ = State::awaiting_turn;
    const Protocol protocol = list_.direction() == Direction::write ? Protocol::put : Protocol::read;
    tally_ = suits_early_signal() ? rma_.next_tally() : 0;
    unposted_ = groups.size() + 1;
    if (groups.size() > 1) rma_.router().cork(true);
    for (std::size_t index = 0; index < groups.size(); ++index) {
      if (is_shared_by_cores(groups[index])) list_.bring_neighbours_together(groups[index]);
      transfers_[index].start(rma_.router(), *this, plan_for(groups[index]), protocol);
      if (tally_ != 0 && transfers_[index].left_to_stripe() && (!counts_chunks() || transfers_[index].first_chunks()))
        chunk_bytes_ += groups[index].bytes;
    }
    if (groups.size() > 1) rma_.router().cork(false);
    if (chunk_bytes_ != 0 && !has_tallies()) chunk_bytes_ = tally_ = 0;
    // Frames keep their order, so a counter can follow a packed put without waiting for the answer.
    const std::uint64_t after_put = groups.size() == 1 && !list_.has_more() ? transfers_[0].id_if_all_sent() : 0;
    if (after_put != 0 && signaller_.is_counter() && may_signal()) signaller_.raise(after_put);
    on_all_posted();
    advance();
  }

  [[nodiscard]] bool suits_early_signal() const noexcept {
    const auto is_on_hosts = [](const SegmentList::Group& group) {
      return !group.local.is_gpu() && !group.remote.is_gpu();
    };
    // Shared memory has no tallies, but a note can follow its frames. Only one that is to be confirmed does: a trip is
    // short there, and any other put can then be stopped with a sure outcome.
    const bool may_follow_frames = peer_.has_shared_frames && signaller_.is_note() && signaller_.must_arrive();
    return signaller_.is_unraised() && (has_tallies() || may_follow_frames) && list_.direction() == Direction::write &&
           !list_.groups().empty() && !list_.has_more() &&
           (counts_chunks() || std::ranges::all_of(list_.groups(), is_on_hosts));
  }
  [[nodiscard]] bool has_tallies() const noexcept { return peer_.outbox().capabilities().has_tallies; }
  [[nodiscard]] bool counts_chunks() const noexcept { return peer_.outbox().capabilities().counts_chunks; }
  [[nodiscard]] bool is_all_first_chunks() const noexcept {
    return std::ranges::all_of(transfers_, [](const Transfer& each) { return each.first_chunks().value_or(0) != 0; });
  }
  void on_all_posted() override {
    --unposted_;
    try_signal_early();
  }
  void try_signal_early() {
    if (tally_ == 0 || unposted_ != 0 || state_ != State::moving || !signaller_.is_unraised() || !may_signal()) return;
    unposted_ = SIZE_MAX;  // A signal that is declined does not go early again.
    if (!counts_chunks()) return signaller_.try_raise_early(tally_, chunk_bytes_, false);
    std::uint64_t chunks = 0;
    for (const Transfer& transfer : transfers_) {
      const std::optional<std::uint64_t> its_chunks = transfer.first_chunks();
      if (!its_chunks) return;
      chunks += *its_chunks;
    }
    signaller_.try_raise_early(tally_, chunks, is_all_first_chunks());
  }
  /// Once the peer has raised the signal, its program may be using the bytes. So no lane gets any of them a second time
  /// while that is in doubt. The end of the tally makes the peer answer.
  Transfer::Repeat ask_to_repeat() override {
    unposted_ = SIZE_MAX;
    if (signaller_.was_raised_early()) return Transfer::Repeat::needless;
    if (!signaller_.is_early()) return Transfer::Repeat::allowed;
    if (!std::exchange(is_recalling_, true)) peer_.outbox().send(TallyEnd{.tally = tally_});
    return Transfer::Repeat::undecided;
  }
  void on_signaller() {
    if (!std::exchange(is_recalling_, false) || state_ != State::moving) return advance();
    const Ref<RmaOperation> alive{&operation_};
    for (std::size_t index = 0; index < transfers_.size() && state_ == State::moving; ++index)
      transfers_[index].resume();
  }
  /// Call it once every transfer has settled.
  void end_tally(bool has_landed) {
    if (std::exchange(chunk_bytes_, 0) == 0) return;
    const TallyEnd end{.has_landed = static_cast<std::uint8_t>(has_landed && counts_chunks()), .tally = tally_};
    // A card needs nothing of the peer's worker, so neither should the put's future.
    if (end.has_landed == 0 || !is_all_first_chunks() || !signaller_.try_leave_with(end)) peer_.outbox().send(end);
  }

  /// Aborts for a cause, such as a cancel, in spite of which a signal that has been sent may take effect.
  void interrupt(const Error& cause) { abort(signaller_.is_under_way() ? in_doubt(cause, signal_doubt) : cause); }

  void abort(const Error& cause) {
    if (!has_failed()) {
      lacks_data_ = state_ <= State::moving && operation_.size_ != 0;
      fail(operation_.error(cause));
      operation_.mark_if_foreseen(cause_);
      if (!is_undecided_) decide();
      stop_everything();
    } else if (peer_.has_ended()) {
      stop_everything();
    }
    advance();
  }

  /// Settles the outcome of an operation that has been aborted. One whose signal the peer has raised has succeeded.
  /// A `doubt` replaces the cause.
  void decide(const Error& doubt = {}) {
    is_undecided_ = false;
    note_timer_.cancel();
    // A program that has cancelled the put knows of that, whatever its future goes on to say.
    const Error failure = doubt && code_of(cause_) != Errc::cancelled ? doubt : cause_;
    if (doubt) cause_ = doubt;
    if (signaller_.was_raised_early()) {
      const Error refusal = signaller_.failure();
      cause_ = refusal ? operation_.error(refusal) : Error{};
    } else if (lacks_data_ && !peer_.has_ended()) {
      rma_.failure_check().on_failure(number_, failure);
    }
    stop_moving();
  }

  void stop_everything() {
    for (Transfer& transfer : transfers_) transfer.abort();
    signaller_.stop();
    if (!is_undecided_) stop_moving();
    rma_.fence().remove(*this);
    const bool may_land = !signaller_.is_done() || !std::ranges::all_of(transfers_, &Transfer::is_settled);
    if (may_land && list_.direction() == Direction::write && !peer_.has_ended()) rma_.block_puts(*this);
  }

  void stop_moving() noexcept {
    rma_.inflight().stop_moving(*this);
    BareNote::unlink();
  }

  [[nodiscard]] bool is_shared_by_cores(const SegmentList::Group& group) const noexcept {
    if (group.count == 1 || group.shared == nullptr || outgrows_cache(operation_.size_)) return false;
    return rma_.router().choose(plan_for(group)).route.is_striped && peer_.outbox().capabilities().has_caching_paths;
  }
  [[nodiscard]] Transfer::Plan plan_for(const SegmentList::Group& group) const noexcept {
    Transfer::Plan plan = list_.plan(group);
    plan.kind = operation_.kind();
    plan.priority = priority_;
    plan.tally = tally_;
    plan.operation_bytes = operation_.size_;
    return plan;
  }

  void on_transfer(Transfer& transfer) override {
    if (transfer.outcome() == Transfer::Outcome::refused) {
      const auto index = static_cast<std::size_t>(std::distance(transfers_.data(), &transfer));
      return abort(why_refused(transfer.refusal(), list_.groups()[index].is_grant));
    }
    if (transfer.outcome() == Transfer::Outcome::failed) return abort(transfer.failure());
    if (has_failed()) return advance();
    WEFT_ASSERT(state_ == State::moving);
    if (--unsettled_ != 0) return;
    if (transfer.outcome() == Transfer::Outcome::declined || list_.has_more()) {
      list_.set_hurried(peer_.loop().is_hurried());
      list_.next_batch();
      return move_data();
    }
    state_ = State::awaiting_turn;
    end_tally(true);
    advance();
  }

  void on_end(const Error& cause) override {
    if (is_undecided_) decide(operation_.error(in_doubt(cause, signal_doubt)));
    interrupt(cause);
  }
  void on_fence_passed() override { move_data(); }
  void on_note_unconfirmed() {
    const Error doubt = operation_.or_out_of_memory([&] {
      return make_error(Errc::outcome_unknown, "stopped, and the outcome is unknown: ",
                        is_undecided_ ? "the note was sent, and may follow all of the data"
                                      : "all the data has landed and the note was sent",
                        ", but the peer has not confirmed the note.");
    });
    if (is_undecided_) decide(signaller_.is_note() ? operation_.error(doubt) : in_doubt(cause_, signal_doubt));
    abort(doubt);
  }
  void on_earlier_failure(const Error& failure) override {
    fail(operation_.error_quoting(code_of(failure),
                                  "the note was not sent, because an earlier transfer failed: ", failure));
    stop_everything();
    advance();
  }
  void on_first_to_signal() override {
    try_signal_early();
    if (state_ == State::awaiting_turn) advance();
  }

  /// What a kernel has posted keeps its own order, and must not wait for a copy that the kernel keeps off the GPU.
  [[nodiscard]] bool may_signal() const noexcept {
    return list_.is_posted() || (signaller_.is_note() && !is_bare_note_) || rma_.inflight().may_signal(*this);
  }

  void advance() {
    if (state_ == State::awaiting_turn && !signaller_.is_early() && (!signaller_.is_unraised() || may_signal())) {
      if (std::exchange(has_overtaken_cancel_, false) && !rma_.fence().is_open()) {
        state_ = State::fenced;
        return rma_.fence().wait(*this);
      }
      if (signaller_.is_unraised()) signaller_.raise();
      state_ = State::signalling;
      stop_moving();
    }
    if (state_ == State::signalling) {
      if (const Error refusal = signaller_.failure()) fail(operation_.error(refusal));
    }
    if (!transfers_.empty()) operation_.row_ = &transfers_[0].metrics_row();
    if (has_failed()) return wind_down();
    if (state_ != State::signalling || !signaller_.is_done()) return;
    list_.release_regions();
    if (operation_.row_ == nullptr) operation_.row_ = &peer_.metrics().of(operation_.kind());  // It had no bytes.
    operation_.finish_timed();
    leave();
  }

  void wind_down() {
    while (settled_ < transfers_.size() && transfers_[settled_].is_settled()) ++settled_;
    if (settled_ == transfers_.size()) end_tally(false);
    if (is_undecided_ && signaller_.is_early()) return;
    if (is_undecided_) decide();
    if (state_ == State::releasing) {
      while (released_ < transfers_.size() && !transfers_[released_].holds_buffer()) ++released_;
      if (released_ < transfers_.size()) return;
      list_.release_regions();
      state_ = State::draining;
      cause_ ? rma_.inflight().fail(*this, operation_, cause_) : operation_.finish_timed();
    }
    if (signaller_.is_done() && settled_ == transfers_.size()) leave();
  }

  void leave() {
    note_timer_.cancel();
    rma_.fence().remove(*this);
    rma_.inflight().remove(*this);
    operation_.release();
  }

  RmaOperation& operation_;
  PeerServices& peer_;
  RmaInitiator& rma_;
  State state_ = State::created;
  SegmentList list_;
  Priority priority_;
  bool is_bare_note_;
  std::uint64_t errors_seen_;  // How many errors the program had seen when it issued the bare note.
  std::uint64_t number_ = 0;   // From the `EarlierFailureCheck`.
  PoolVector<Transfer> transfers_;
  std::size_t unsettled_ = 0;
  // After a failure: how many transfers, counting from the first, have let go of the buffers, and have settled.
  std::size_t released_ = 0;
  std::size_t settled_ = 0;
  Error cause_;  // What the future fails with.
  bool lacks_data_ = false;
  bool is_undecided_ = false;  // It was stopped, and waits for the answer to its early signal.
  // For an early signal.
  std::uint32_t tally_ = 0;
  bool is_recalling_ = false;  // Transfers wait for its answer.
  std::uint64_t chunk_bytes_ = 0;
  std::size_t unposted_ = 0;  // Transfers with bytes that are not yet in the lane, and one more while they start.
  Signaller signaller_;
  Timer note_timer_{Callback::to<&ListTransfer::on_note_unconfirmed>(this)};
};

RmaOperation::RmaOperation(const RmaRequest& request, SegmentList list, Clock::time_point called_at)
    : PeerOperation(request.peer, rma_kind(request.direction)),
      rma_(request.rma),
      transfer_(new ListTransfer{*this, request, std::move(list)}) {
  start_clock(called_at);
}

RmaOperation::RmaOperation(const RmaRequest& request, Stopwatch watch, std::uint64_t size)
    : PeerOperation(request.peer, rma_kind(request.direction), watch, size),
      rma_(request.rma),
      transfer_(new ListTransfer{*this, request, SegmentList{request.direction, peer_.domain, peer_.context}}) {
  start_clock(Clock::now());
}

void RmaOperation::DeleteTransfer::operator()(ListTransfer* transfer) const noexcept { delete transfer; }

void RmaOperation::start() {
  ListTransfer* transfer = transfer_.get();
  if (transfer == nullptr) or_fail_for_memory([&] { transfer = try_now() ? nullptr : make_transfer(); });
  if (transfer != nullptr) transfer->start();
}

[[gnu::flatten]] bool RmaOperation::try_now() {
  peer_.loop().note_urgent();
  Stopwatch watch;
  if (!rma_.try_now(executor_, direction(), key_, segment(), watch)) return false;
  peer_.metrics().immediate_row(kind()).succeed_in_call(watch, size_);
  local_ = std::monostate{};
  finish();
  return true;
}

[[gnu::noinline]] RmaOperation::ListTransfer* RmaOperation::make_transfer() {
  start_clock(Clock::now());
  InPlace* in_place = std::get_if<InPlace>(&local_);
  const Ref<RegionState> region = in_place != nullptr ? std::move(in_place->region) : Ref<RegionState>{};
  SegmentList list{direction(), peer_.domain, peer_.context};
  list.assign_checked(segment(), region.get(), key_, remote_, is_grant_);
  transfer_.reset(new ListTransfer{*this, RmaRequest{peer_, rma_, direction(), Signal{}}, std::move(list)});
  return transfer_.get();
}

void RmaOperation::stop(Errc reason) { transfer_->stop(reason); }

void RmaOperation::finish_with(Error cause) noexcept {
  if (!is_rejected() && !(transfer_ && transfer_->has_started())) {
    mark_if_foreseen(cause);
    rma_.failure_check().on_unstarted(cause);
  }
  PeerOperation::finish_with(std::move(cause));
}

}  // namespace weft::detail
