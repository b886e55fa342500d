// The transfer of a put or read: waiting at the fence -> moving -> waiting for earlier data -> signalling -> done. Only
// a counter or a bare note waits for earlier data. A failure skips to the end, where the future completes as soon as
// the buffers are free, and the operation stays until nothing of it is in flight.
#include "actors/rma/rma_operation.hpp"

#include "actors/rma/signaller.hpp"

namespace weft::detail {
namespace {
/// How long a stopped put waits to hear that its note, which it cannot take back, has arrived.
constexpr std::chrono::milliseconds note_patience{50};
}  // namespace

class RmaOperation::ListTransfer final : public Pooled,
                                         InflightOps::Entry,
                                         PutFence::Entry,
                                         NoteGuard::BareNote,
                                         Transfer::Owner {
 public:
  ListTransfer(RmaOperation& operation, const RmaRequest& move, SegmentList list)
      : operation_(operation),
        peer_(move.peer),
        list_(std::move(list)),
        is_bare_note_(Internals::is_note(move.signal) && !move.stands_alone && operation.size_ == 0 &&
                      list_.groups().empty() && !list_.is_of_pages()),
        errors_seen_(is_bare_note_ ? ErrorInternals::count_seen() : 0),
        signaller_(move.peer, move.signal, move.completion == Completion::visible_at_target,
                   Callback::to<&ListTransfer::advance>(this)) {}

  void start() {
    const std::uint64_t bytes = list_.bytes();
    operation_.begin_metering(bytes);
    if (!(list_.is_posted() && peer_.takes_kernel_posts()) && operation_.is_turned_away()) return;
    operation_.add_ref();
    peer_.inflight.add(*this, true);
    number_ = peer_.note_guard.next_number();
    unsettled_ = 1;  // It stands for the transfers until they start.
    if (is_bare_note_ && !peer_.note_guard.admit(*this, number_, errors_seen_)) return;
    if (!peer_.fence.is_open() && (list_.direction() == Direction::write || is_bare_note_))
      return peer_.fence.wait(*this);
    move_data();
  }

  [[nodiscard]] bool has_started() const noexcept { return number_ != 0; }

  void stop(Errc reason) {
    if (cause_) return;
    if (!signaller_.is_note() || !signaller_.is_under_way())
      return interrupt(stopped(reason, "The destination may be part written."));
    if (signaller_.must_arrive()) return peer_.loop.set(note_timer_, note_patience);
    signaller_.stop();  // The data has landed and the note is in the lane, which is all that success means.
    advance();
  }

 private:
  /// Moves the list's present groups: all of it, or one batch of its pages.
  void move_data() {
    if (list_.is_planned() && !Transfer::way_for(peer_, plan_for(list_.groups()[0])).route.takes_pages)
      list_.next_batch();
    peer_.metrics.list_segments += list_.segment_count();
    const auto groups = list_.groups();
    const bool is_one_segment = list_.segment_count() == 1 && !groups[0].local.is_gpu() && !list_.has_more();
    if (is_one_segment && peer_.try_copy_now(list_.direction(), groups[0].key, list_.plan(groups[0]).segments[0])) {
      operation_.row_ = &peer_.metrics.usual(operation_.kind());
      operation_.row_->bytes += groups[0].bytes;
      unsettled_ = 0;
      return advance();
    }

    transfers_ = PoolVector<Transfer>(groups.size());
    unsettled_ = groups.size();
    const Protocol protocol = list_.direction() == Direction::write ? Protocol::put : Protocol::read;
    if (groups.size() > 1) peer_.cork(true);
    for (std::size_t index = 0; index < groups.size(); ++index) {
      if (is_dealt_to_cores(groups[index])) list_.bring_neighbours_together(groups[index]);
      transfers_[index].start(peer_, *this, plan_for(groups[index]), protocol);
    }
    if (groups.size() > 1) peer_.cork(false);
    // Frames keep their order, so a counter can follow a packed put without waiting for the answer.
    const std::uint64_t after_put = groups.size() == 1 && !list_.has_more() ? transfers_[0].id_if_all_sent() : 0;
    if (after_put != 0 && signaller_.is_counter() && may_signal()) signaller_.raise(after_put);
    advance();
  }

  /// For a cause that does not keep a signal which has been sent from taking effect.
  void interrupt(const Error& cause) {
    constexpr const char* doubt = "The outcome is unknown: its signal had been sent, and may follow all of its data.";
    abort(signaller_.is_under_way() ? in_doubt(cause, doubt) : cause);
  }

  void abort(const Error& cause) {
    if (!cause_) {
      cause_ = operation_.error(cause);
      const bool lacks_data = unsettled_ != 0 && operation_.size_ != 0;
      if (lacks_data && !peer_.has_ended()) peer_.note_guard.on_failure(number_, cause_);
      stop_everything();
    } else if (peer_.has_ended()) {
      stop_everything();
    }
    advance();
  }

  void stop_everything() {
    for (Transfer& transfer : transfers_) transfer.abort();
    signaller_.stop();
    stop_moving();
    peer_.fence.remove(*this);
    const bool may_land = !signaller_.is_done() || !std::ranges::all_of(transfers_, &Transfer::is_settled);
    if (may_land && list_.direction() == Direction::write && !peer_.has_ended()) peer_.block_puts(*this);
  }

  void stop_moving() noexcept {
    peer_.inflight.stop_moving(*this);
    BareNote::unlink();
  }

  [[nodiscard]] bool is_dealt_to_cores(const SegmentList::Group& group) const noexcept {
    if (group.count == 1 || group.shared == nullptr || outgrows_cache(operation_.size_)) return false;
    return Transfer::way_for(peer_, plan_for(group)).route.is_striped &&
           peer_.message_lane().capabilities().has_caching_paths;
  }
  [[nodiscard]] Transfer::Plan plan_for(const SegmentList::Group& group) const noexcept {
    Transfer::Plan plan = list_.plan(group);
    plan.kind = operation_.kind();
    plan.operation_bytes = operation_.size_;
    return plan;
  }

  void on_transfer(Transfer& transfer) override {
    if (transfer.outcome() == Transfer::Outcome::refused) {
      const auto index = static_cast<std::size_t>(std::distance(transfers_.data(), &transfer));
      return abort(why_refused(transfer.refusal(), list_.groups()[index].is_grant));
    }
    if (transfer.outcome() == Transfer::Outcome::failed) return abort(transfer.failure());
    if (--unsettled_ != 0 || cause_ || !(transfer.is_declined() || list_.has_more())) return advance();
    list_.next_batch();
    move_data();
  }

  void on_end(const Error& cause) override { interrupt(cause); }
  void on_fence_passed() override { move_data(); }
  void on_note_unconfirmed() {
    abort(operation_.or_out_of_memory([] {
      return make_error(Errc::outcome_unknown,
                        "stopped, and the outcome is unknown: all the data has landed and the note was sent, but the "
                        "peer has not confirmed the note.");
    }));
  }
  void on_earlier_failure(const Error& failure) override {
    cause_ = operation_.error_quoting(code_of(failure),
                                      "the note was not sent, because an earlier transfer failed: ", failure);
    stop_everything();
    advance();
  }
  void on_first_to_signal() override {
    if (unsettled_ == 0) advance();
  }

  /// A channel keeps its own order, and must not wait for a copy that its kernel may be keeping off the GPU.
  [[nodiscard]] bool may_signal() const noexcept {
    return list_.is_posted() || (signaller_.is_note() && !is_bare_note_) || peer_.inflight.may_signal(*this);
  }

  void advance() {
    if (!cause_ && unsettled_ == 0 && signaller_.is_unraised() && may_signal()) signaller_.raise();
    if (!cause_ && unsettled_ == 0 && !signaller_.is_unraised()) {
      stop_moving();
      if (const Error refusal = signaller_.failure()) cause_ = operation_.error(refusal);
    }
    if (!transfers_.empty()) operation_.row_ = &transfers_[0].metrics_row();
    if (cause_) return wind_down();
    if (unsettled_ != 0 || !signaller_.is_done()) return;
    list_.release_regions();
    if (operation_.row_ == nullptr) operation_.row_ = &peer_.metrics.of(operation_.kind());  // It had no bytes.
    operation_.finish_timed();
    leave();
  }

  void wind_down() {
    if (!operation_.ready()) {
      while (released_ < transfers_.size() && !transfers_[released_].holds_buffer()) ++released_;
      if (released_ < transfers_.size()) return;
      list_.release_regions();
      operation_.fail_for_flush(*this, cause_);
    }
    while (settled_ < transfers_.size() && transfers_[settled_].is_settled()) ++settled_;
    if (signaller_.is_done() && settled_ == transfers_.size()) leave();
  }

  void leave() {
    note_timer_.cancel();
    peer_.fence.remove(*this);
    peer_.inflight.remove(*this);
    operation_.release();
  }

  RmaOperation& operation_;
  Peer& peer_;
  SegmentList list_;
  bool is_bare_note_;
  std::uint64_t errors_seen_;  // When the program issued it.
  std::uint64_t number_ = 0;
  PoolVector<Transfer> transfers_;
  std::size_t unsettled_ = 0;
  // After a failure: how many transfers, counting from the first, have let go of the buffers, and have settled.
  std::size_t released_ = 0;
  std::size_t settled_ = 0;
  Error cause_;  // What the future fails with.
  Signaller signaller_;
  Timer note_timer_{Callback::to<&ListTransfer::on_note_unconfirmed>(this)};
};

RmaOperation::RmaOperation(const RmaRequest& move, SegmentList list, Clock::time_point called_at)
    : MeteredOperation(move.peer, verb_for(move.direction), moving_kind(move.direction)),
      transfer_(new ListTransfer{*this, move, std::move(list)}) {
  start_clock(called_at);
}

RmaOperation::RmaOperation(const RmaRequest& move, Stopwatch watch, std::uint64_t size)
    : MeteredOperation(move.peer, verb_for(move.direction), moving_kind(move.direction), watch, size),
      transfer_(new ListTransfer{*this, move, SegmentList{move.direction, peer_.domain, peer_.context}}) {
  start_clock(Clock::now());
}

void RmaOperation::DeleteTransfer::operator()(ListTransfer* transfer) const noexcept { delete transfer; }

void RmaOperation::start() {
  bool has_transfer = transfer_ != nullptr;
  if (!has_transfer) {
    or_fail_for_memory([&] {
      if (try_copy_now()) return;
      make_transfer();
      has_transfer = true;
    });
  }
  if (has_transfer) transfer_->start();
}

[[gnu::flatten]] bool RmaOperation::try_copy_now() {
  if (!peer_.is_open()) return false;
  MetricsRow& row = peer_.metrics.usual(kind());
  const Stopwatch watch = row.is_due() ? row.begin_in_call() : Stopwatch{};
  if (!peer_.try_copy_now(direction_, key_, segment())) return false;
  ++peer_.metrics.list_segments;
  row.succeed_in_call(watch, size_);
  local_ = std::monostate{};
  finish();
  return true;
}

[[gnu::noinline]] void RmaOperation::make_transfer() {
  start_clock(Clock::now());
  InPlace* in_place = std::get_if<InPlace>(&local_);
  const Ref<RegionState> region = in_place != nullptr ? std::move(in_place->region) : Ref<RegionState>{};
  SegmentList list{direction_, peer_.domain, peer_.context};
  list.assign_checked(segment(), region.get(), {key_, remote_, is_grant_});
  transfer_.reset(new ListTransfer{*this, RmaRequest{peer_, direction_, Signal{}}, std::move(list)});
}

void RmaOperation::stop(Errc reason) { transfer_->stop(reason); }

void RmaOperation::finish_with(Error cause) noexcept {
  if (!is_rejected() && !(transfer_ && transfer_->has_started())) peer_.note_guard.on_unstarted(cause);
  MeteredOperation::finish_with(std::move(cause));
}

}  // namespace weft::detail
