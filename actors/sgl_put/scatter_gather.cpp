// One put or read: moving -> waiting for earlier data -> signalling -> done. A failure skips to the end, where the
// future completes as soon as the buffers are free, and the operation stays until nothing of it is in flight.
#include "actors/sgl_put/scatter_gather.hpp"

#include <variant>

#include "actors/peer/tallied_operation.hpp"
#include "actors/transfer/segment_list.hpp"
#include "actors/transfer/signaller.hpp"
#include "engine/copy.hpp"

namespace weft::detail {
namespace {

const char* verb_for(Direction direction) { return direction == Direction::write ? "put to" : "read from"; }

constexpr OperationKind moving_kind(Direction direction) noexcept {
  return direction == Direction::write ? OperationKind::put : OperationKind::read;
}

/// The part that a future refers to. It is small, because it may pass between two cores.
class ScatterGather final : public TalliedOperation<void> {
 public:
  /// `so_far` is the stopwatch and the size of one whose data has moved inside its call.
  template <class... SoFar>
  ScatterGather(const Move& move, SegmentList list, SoFar... so_far);
  /// For a small slice of host memory without a signal, which may well need no course.
  ScatterGather(Peer& peer, Direction direction, const LocalBytes& local, const RemoteState& remote,
                std::uint64_t offset)
      : TalliedOperation(peer, verb_for(direction), moving_kind(direction)),
        direction_(direction),
        is_grant_(remote.is_grant),
        remote_(remote.location),
        key_(remote.handle),
        offset_(offset) {
    size_ = local.size;
    if (direction == Direction::write && local.size <= sizeof(Carried)) {
      copy_payload(local_.emplace<Carried>().data(), local.data, local.size);
    } else {
      local_.emplace<InPlace>(InPlace{local.data, Ref{local.region}});
    }
  }

 private:
  class Course;
  /// A copy spares the worker a look at the source, and at its region's count.
  using Carried = std::array<std::byte, 16>;
  struct InPlace {
    std::byte* data;
    Ref<RegionState> region;
  };

  void start() override;
  void stop(Errc reason) override;
  bool try_copy_now();
  void make_course();
  Segment segment() noexcept {
    const InPlace* in_place = std::get_if<InPlace>(&local_);
    return {in_place != nullptr ? in_place->data : std::get_if<Carried>(&local_)->data(), offset_, size_};
  }

  Direction direction_ = Direction::write;
  bool is_grant_ = false;
  Location remote_;
  std::unique_ptr<Course> course_;
  Handle key_;
  std::uint64_t offset_ = 0;
  std::variant<std::monostate, Carried, InPlace> local_;
};
static_assert(sizeof(ScatterGather) <= 3 * cache_line);

class ScatterGather::Course final : public Pooled, Ledger::Entry, Transfer::Owner {
 public:
  Course(ScatterGather& operation, const Move& move, SegmentList list)
      : operation_(operation),
        peer_(move.peer),
        list_(std::move(list)),
        signaller_(move.peer, move.signal, move.completion == Completion::visible_at_target,
                   Callback::to<&Course::advance>(this)) {}

  void start() {
    std::uint64_t bytes = 0;
    for (const SegmentList::Group& group : list_.groups()) bytes += group.bytes;
    operation_.begin_tally(bytes);
    if (!(list_.is_posted() && peer_.takes_kernel_posts()) && operation_.is_turned_away()) return;
    operation_.add_ref();
    peer_.ledger.add(*this, true);
    peer_.tallies.list_segments += list_.segment_count();
    const auto groups = list_.groups();
    const bool is_one_segment = list_.segment_count() == 1 && !groups[0].local.is_gpu();
    if (is_one_segment && peer_.try_copy_now(list_.direction(), groups[0].key, list_.plan(groups[0]).segments[0])) {
      operation_.row_ = &peer_.tallies.usual(operation_.kind());
      operation_.row_->bytes += bytes;
      return advance();
    }

    transfers_ = PoolVector<Transfer>(groups.size());
    unsettled_ = groups.size();
    const Protocol protocol = list_.direction() == Direction::write ? Protocol::put : Protocol::read;
    if (groups.size() > 1) peer_.cork(true);
    for (std::size_t index = 0; index < groups.size(); ++index) {
      if (is_dealt_to_cores(groups[index])) list_.bring_neighbours_together(groups[index]);
      Transfer::Plan plan = list_.plan(groups[index]);
      plan.kind = operation_.kind();
      transfers_[index].start(peer_, *this, plan, protocol);
    }
    if (groups.size() > 1) peer_.cork(false);
    // Frames keep their order, so a counter can follow a packed put without waiting for the answer.
    const std::uint64_t after_put = groups.size() == 1 ? transfers_[0].id_if_all_sent() : 0;
    if (after_put != 0 && signaller_.is_counter() && may_signal()) signaller_.raise(after_put);
    advance();
  }

  void abort(const Error& cause) {
    if (!cause_ || peer_.has_ended()) {
      if (!cause_) cause_ = cause;
      for (Transfer& transfer : transfers_) transfer.abort();
      signaller_.stop();
      peer_.ledger.stop_moving(*this);
    }
    advance();
  }

 private:
  [[nodiscard]] bool is_dealt_to_cores(const SegmentList::Group& group) const noexcept {
    if (group.count == 1 || group.shared == nullptr || outgrows_cache(group.bytes)) return false;
    const Way& way =
        peer_.selection.choose(list_.direction(), group.local.kind, group.remote.kind, group.bytes, group.count);
    return way.route.is_striped && peer_.message_lane().capabilities().has_caching_paths;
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

  void on_end(const Error& cause) override { abort(cause); }
  void on_first_to_signal() override {
    if (unsettled_ == 0) advance();
  }

  /// A channel keeps its own order, and must not wait for a copy that its kernel may be keeping off the GPU.
  [[nodiscard]] bool may_signal() const noexcept { return list_.is_posted() || peer_.ledger.may_signal(*this); }

  void advance() {
    if (!cause_ && unsettled_ == 0 && signaller_.is_unraised() && may_signal()) signaller_.raise();
    if (!cause_ && unsettled_ == 0 && !signaller_.is_unraised()) {
      peer_.ledger.stop_moving(*this);
      cause_ = signaller_.failure();
    }
    if (!transfers_.empty()) operation_.row_ = &transfers_[0].tally();
    if (cause_) return wind_down();
    if (unsettled_ != 0 || !signaller_.is_done()) return;
    list_.release_regions();
    if (operation_.row_ == nullptr) operation_.row_ = &peer_.tallies.of(operation_.kind());  // It had no bytes.
    operation_.finish_tallied();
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
    peer_.ledger.remove(*this);
    operation_.release();
  }

  ScatterGather& operation_;
  Peer& peer_;
  SegmentList list_;
  PoolVector<Transfer> transfers_;
  std::size_t unsettled_ = 0;
  // After a failure: how many transfers, counting from the first, have let go of the buffers, and have settled.
  std::size_t released_ = 0;
  std::size_t settled_ = 0;
  Error cause_;
  Signaller signaller_;
};

template <class... SoFar>
ScatterGather::ScatterGather(const Move& move, SegmentList list, SoFar... so_far)
    : TalliedOperation(move.peer, verb_for(move.direction), moving_kind(move.direction), so_far...),
      course_(std::make_unique<Course>(*this, move, std::move(list))) {}

void ScatterGather::start() {
  if (!course_ && try_copy_now()) return;
  if (course_ || try_allocating([&] { make_course(); })) course_->start();
}

[[gnu::flatten]] bool ScatterGather::try_copy_now() {
  if (!peer_.is_open()) return false;
  TallyRow& row = peer_.tallies.usual(kind());
  const Stopwatch watch = row.is_due() ? row.begin_in_call() : Stopwatch{};
  if (!peer_.try_copy_now(direction_, key_, segment())) return false;
  ++peer_.tallies.list_segments;
  row.succeed_in_call(watch, size_);
  local_ = std::monostate{};
  finish();
  return true;
}

[[gnu::noinline]] void ScatterGather::make_course() {
  InPlace* in_place = std::get_if<InPlace>(&local_);
  const Ref<RegionState> region = in_place != nullptr ? std::move(in_place->region) : Ref<RegionState>{};
  SegmentList list{direction_, peer_.domain, peer_.context};
  list.assign_checked(segment(), region.get(), {key_, remote_, is_grant_});
  course_ = std::make_unique<Course>(*this, Move{peer_, direction_, Signal{}}, std::move(list));
}

void ScatterGather::stop(Errc reason) { course_->abort(stopped(reason, "The destination may be part written.")); }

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
[[gnu::noinline]] Future<void> raise_signal(const Move& move, Stopwatch watch, std::uint64_t size) {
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

/// The remote side, if both are good for a plain copy of host memory.
[[gnu::always_inline]] inline const RemoteState* resolve_plain(const Peer& peer, Direction direction,
                                                               const ConstBuffer& local, const RemoteSlice& remote,
                                                               LocalBytes& bytes) {
  const RemoteState* region = resolve(remote, peer.context, access_for(direction));
  const bool is_good = region != nullptr && resolve(local, direction == Direction::read, bytes) &&
                       bytes.size == remote.size() && bytes.size != 0 && is_on_host(bytes);
  return is_good ? region : nullptr;
}

/// All that `move_slice` leaves: a call from another thread, one with a signal, one that is timed, and one
/// that the lane has no shortcut for.
[[gnu::noinline, gnu::flatten]] Future<void> move_with_care(Peer& peer, Direction direction, const ConstBuffer& local,
                                                            const RemoteSlice& remote, const Signal& signal,
                                                            Completion completion) {
  const Move move{peer, direction, signal, completion};
  const bool has_signal = Internals::is_set(signal);
  LocalBytes bytes;
  const RemoteState* region = resolve_plain(peer, direction, local, remote, bytes);
  if (region == nullptr || (has_signal && check_signal(signal, peer.context)))
    return check_and_launch(move, local, remote);
  const Executor::Entry entry{peer.executor};
  if (!entry && !has_signal && bytes.size < SegmentList::worth_finding_region)
    return launch<ScatterGather>(entry, peer, direction, bytes, *region, remote.offset());
  if (!entry || !peer.is_open()) return check_and_launch(move, local, remote);
  TallyRow& row = peer.tallies.usual(moving_kind(direction));
  const Stopwatch watch = row.is_due() ? row.begin_in_call() : Stopwatch{};
  if (!peer.try_copy_now(direction, region->handle, {bytes.data, remote.offset(), bytes.size}))
    return check_and_launch(move, local, remote);
  ++peer.tallies.list_segments;
  if (has_signal) return raise_signal(move, watch, bytes.size);
  row.succeed_in_call(watch, bytes.size);
  return Future<void>{std::in_place};
}

/// The fast path: on the worker's own thread, a small copy to or from mapped memory happens inside the call.
[[gnu::always_inline]] inline bool move_in_call(Peer& peer, Direction direction, const ConstBuffer& local,
                                                const RemoteSlice& remote) {
  const Executor::Entry entry{peer.executor};
  if (!entry || !peer.is_open()) [[unlikely]]
    return false;
  LocalBytes bytes;
  const RemoteState* region = resolve_plain(peer, direction, local, remote, bytes);
  TallyRow& row = peer.tallies.usual(moving_kind(direction));
  if (region == nullptr || row.is_due() ||
      !peer.try_shortcut(direction, region->handle, {bytes.data, remote.offset(), bytes.size})) [[unlikely]]
    return false;
  ++peer.tallies.list_segments;
  row.count(bytes.size);
  return true;
}

}  // namespace

[[gnu::flatten]] Future<void> put_slice(Peer& peer, const ConstBuffer& local, const RemoteSlice& remote,
                                        const Signal& signal, Completion completion) {
  if (!Internals::is_set(signal) && move_in_call(peer, Direction::write, local, remote)) [[likely]]
    return Future<void>{std::in_place};
  return move_with_care(peer, Direction::write, local, remote, signal, completion);
}

[[gnu::flatten]] Future<void> read_slice(Peer& peer, const ConstBuffer& local, const RemoteSlice& remote,
                                         const Signal& signal) {
  if (!Internals::is_set(signal) && move_in_call(peer, Direction::read, local, remote)) [[likely]]
    return Future<void>{std::in_place};
  return move_with_care(peer, Direction::read, local, remote, signal, Completion::source_reusable);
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
