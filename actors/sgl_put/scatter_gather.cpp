// One put or read: moving -> waiting for earlier data -> signalling -> done. A failure skips to the end, where the
// future completes as soon as the buffers are free, and the operation stays until nothing of it is in flight.
#include "actors/sgl_put/scatter_gather.hpp"

#include "actors/peer/tallied_operation.hpp"
#include "actors/transfer/segment_list.hpp"
#include "actors/transfer/signaller.hpp"

namespace weft::detail {
namespace {

const char* verb_for(Direction direction) { return direction == Direction::write ? "put to" : "read from"; }

constexpr OperationKind moving_kind(Direction direction) noexcept {
  return direction == Direction::write ? OperationKind::put : OperationKind::read;
}

class ScatterGather final : public TalliedOperation<void>, Ledger::Entry, Transfer::Owner {
 public:
  /// `so_far` is the stopwatch and the size of one whose data has moved inside its call.
  template <class... SoFar>
  ScatterGather(const Move& move, SegmentList list, SoFar... so_far)
      : TalliedOperation(move.peer, verb_for(move.direction), moving_kind(move.direction), so_far...),
        list_(std::move(list)),
        signaller_(move.peer, move.signal, move.completion == Completion::visible_at_target,
                   Callback::to<&ScatterGather::advance>(this)) {}

 private:
  void start() override {
    std::uint64_t bytes = 0;
    for (const SegmentList::Group& group : list_.groups()) bytes += group.bytes;
    begin_tally(bytes);
    if (!(list_.is_posted() && peer_.takes_kernel_posts()) && is_turned_away()) return;
    add_ref();
    peer_.ledger.add(*this, true);
    peer_.tallies.list_segments += list_.segment_count();
    const auto groups = list_.groups();
    const bool is_one_segment = list_.segment_count() == 1 && !groups[0].local.is_gpu();
    if (is_one_segment && peer_.try_copy_now(list_.direction(), groups[0].key, list_.plan(groups[0]).segments[0])) {
      row_ = &peer_.tallies.usual(kind());
      row_->bytes += bytes;
      return advance();
    }

    transfers_ = PoolVector<Transfer>(groups.size());
    unsettled_ = groups.size();
    const Protocol protocol = list_.direction() == Direction::write ? Protocol::put : Protocol::read;
    if (groups.size() > 1) peer_.cork(true);
    for (std::size_t index = 0; index < groups.size(); ++index) {
      Transfer::Plan plan = list_.plan(groups[index]);
      plan.kind = kind();
      transfers_[index].start(peer_, *this, plan, protocol);
    }
    if (groups.size() > 1) peer_.cork(false);
    // Frames keep their order, so a counter can follow a packed put without waiting for the answer.
    const std::uint64_t after_put = groups.size() == 1 ? transfers_[0].id_if_all_sent() : 0;
    if (after_put != 0 && signaller_.is_counter() && may_signal()) signaller_.raise(after_put);
    advance();
  }

  void on_transfer(Transfer& transfer) override {
    if (transfer.outcome() == Transfer::Outcome::refused) {
      const auto index = static_cast<std::size_t>(std::distance(transfers_.data(), &transfer));
      return abort(why_refused(transfer.refusal(), list_.groups()[index].is_grant));
    }
    if (transfer.outcome() == Transfer::Outcome::failed) return abort(transfer.failure());
    --unsettled_;
    advance();
  }

  void stop(Errc reason) override { abort(stopped(reason, "The destination may be part written.")); }
  void on_end(const Error& cause) override { abort(cause); }
  void on_first_to_signal() override {
    if (unsettled_ == 0) advance();
  }

  /// A channel keeps its own order, and must not wait for a copy that its kernel may be keeping off the GPU.
  [[nodiscard]] bool may_signal() const noexcept { return list_.is_posted() || peer_.ledger.may_signal(*this); }

  void abort(const Error& cause) {
    if (!cause_ || peer_.has_ended()) {
      if (!cause_) cause_ = cause;
      for (Transfer& transfer : transfers_) transfer.abort();
      signaller_.stop();
      peer_.ledger.stop_moving(*this);
    }
    advance();
  }

  void advance() {
    if (!cause_ && unsettled_ == 0 && signaller_.is_unraised() && may_signal()) signaller_.raise();
    if (!cause_ && unsettled_ == 0 && !signaller_.is_unraised()) {
      peer_.ledger.stop_moving(*this);
      cause_ = signaller_.failure();
    }
    if (!transfers_.empty()) row_ = &transfers_[0].tally();
    if (cause_) return wind_down();
    if (unsettled_ != 0 || !signaller_.is_done()) return;
    list_.release_regions();
    if (row_ == nullptr) row_ = &peer_.tallies.of(kind());  // It had no bytes.
    finish_tallied();
    leave();
  }

  void wind_down() {
    if (!ready()) {
      while (released_ < transfers_.size() && !transfers_[released_].holds_buffer()) ++released_;
      if (released_ < transfers_.size()) return;
      list_.release_regions();
      fail_for_flush(*this, cause_);
    }
    while (settled_ < transfers_.size() && transfers_[settled_].is_settled()) ++settled_;
    if (signaller_.is_done() && settled_ == transfers_.size()) leave();
  }

  void leave() {
    peer_.ledger.remove(*this);
    release();
  }

  SegmentList list_;
  PoolVector<Transfer> transfers_;
  std::size_t unsettled_ = 0;
  // After a failure: how many transfers, counting from the first, have let go of the buffers, and have settled.
  std::size_t released_ = 0;
  std::size_t settled_ = 0;
  Error cause_;
  Signaller signaller_;
};

template <class... Sides>
[[gnu::noinline]] Future<void> check_and_launch(const Move& move, const Sides&... sides) {
  Peer& peer = move.peer;
  SegmentList list{move.direction, peer.domain, peer.context};
  Error error = list.assign(sides...);
  if (!error) error = check_signal(move.signal, peer.context);
  if (!error) return launch<ScatterGather>(peer.executor, move, std::move(list));
  return Future<void>{
      peer.tallies.refuse(peer.executor, moving_kind(move.direction),
                          make_error(code_of(error), verb_for(move.direction), " ", peer.name, ": ", error.message(),
                                     " Nothing was ", move.direction == Direction::write ? "written." : "read."))};
}

/// The data has moved inside the call, so only the signal is left.
Future<void> raise_signal(const Move& move, Stopwatch watch, std::uint64_t size) {
  Peer& peer = move.peer;
  TallyRow& row = peer.tallies.usual(moving_kind(move.direction));
  const RemoteState* counter = RemoteState::of(Internals::counter(move.signal).detail_region());
  const AtomicRequest add{AtomicKind::add, Internals::number(move.signal), 0};
  std::uint64_t before = 0;
  if (counter != nullptr && !peer.ledger.is_any_moving() &&
      peer.try_atomic_now(counter->handle, Internals::counter(move.signal).offset(), add, before)) {
    row.succeed_in_call(watch, size);
    return Future<void>{std::in_place};
  }
  row.bytes += size;
  return launch<ScatterGather>(peer.executor, move, SegmentList{move.direction, peer.domain, peer.context}, watch,
                               size);
}

}  // namespace

Future<void> scatter_gather(const Move& move, const ConstBuffer& local, const RemoteSlice& remote) {
  Peer& peer = move.peer;
  // The fast path: on the worker's own thread, a small copy to or from mapped memory happens inside the call.
  if (const Executor::Entry entry{peer.executor}; entry && peer.is_open()) {
    LocalBytes bytes;
    const RemoteState* region = resolve(remote, peer.context, access_for(move.direction));
    const bool has_signal = Internals::is_set(move.signal);
    if (region != nullptr && resolve(local, move.direction == Direction::read, bytes) && bytes.size == remote.size() &&
        bytes.size != 0 && is_on_host(bytes) && !(has_signal && check_signal(move.signal, peer.context))) [[likely]] {
      const Segment segment{bytes.data, remote.offset(), bytes.size};
      TallyRow& row = peer.tallies.usual(moving_kind(move.direction));
      const auto copy_in_call = [&](Stopwatch watch) __attribute__((always_inline)) {
        if (!peer.try_copy_now(move.direction, region->handle, segment)) return check_and_launch(move, local, remote);
        ++peer.tallies.list_segments;
        if (has_signal) return raise_signal(move, watch, segment.size);
        row.succeed_in_call(watch, segment.size);
        return Future<void>{std::in_place};
      };
      if (row.is_due()) [[unlikely]]
        return copy_in_call(row.begin_in_call());
      return copy_in_call({});
    }
  }
  return check_and_launch(move, local, remote);
}

Future<void> scatter_gather(const Move& move, SegmentList list) {
  return launch<ScatterGather>(move.peer.executor, move, std::move(list));
}

Future<void> scatter_gather(const Move& move, std::span<const Element> elements) {
  return check_and_launch(move, elements);
}

Future<void> scatter_gather(const Move& move, const Pages& local, const RemotePages& remote) {
  return check_and_launch(move, local, remote);
}

}  // namespace weft::detail
