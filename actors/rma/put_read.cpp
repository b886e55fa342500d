// The calls that put and read: each checks its arguments, and copies at once or launches an operation.
#include "actors/rma/put_read.hpp"

#include "actors/rma/rma_operation.hpp"
#include "actors/rma/signaller.hpp"

namespace weft::detail {
namespace {

/// A copy between GPUs takes a millisecond for each GiB, and waking the thread that waits for it adds up to 100 us.
/// So that thread spins, as it would in CUDA's own synchronisation, for twice as long as the copy should take.
void expect_gpu_copy(const SegmentList& list, Clock::time_point called_at) noexcept {
  using std::chrono::microseconds;
  if (list.groups().empty() || !list.groups()[0].local.is_gpu() || !list.groups()[0].remote.is_gpu()) return;
  ThisThread::spins_until() =
      called_at + microseconds{300} + microseconds{std::min(list.bytes(), 4096 * mib) / (mib / 2)};
}

template <class... Sides>
[[gnu::noinline]] Future<void> check_and_launch(const RmaRequest& move, const Sides&... sides) {
  const Clock::time_point called_at = Clock::now();
  Peer& peer = move.peer;
  SegmentList list{move.direction, peer.domain, peer.context};
  Error error = list.assign(sides...);
  if (!error) error = check_signal(move.signal, peer.context);
  if (!error) {
    expect_gpu_copy(list, called_at);
    return launch<RmaOperation>(peer.executor, move, std::move(list), called_at);
  }
  error = make_error(code_of(error), verb_for(move.direction), " ", peer.name, ": ", error.message(), " Nothing was ",
                     move.direction == Direction::write ? "written." : "read.");
  peer.note_guard.on_bad_call(peer.executor, error);
  return Future<void>{peer.metrics.refuse(peer.executor, moving_kind(move.direction), error)};
}

/// Lanes copy only small buffers inside a call.
Future<void> moved_in_call(std::size_t size) noexcept {
  return Future<void>{MovedInCall{static_cast<std::uint32_t>(size)}};
}

/// The data has moved inside the call, so only the signal is left.
[[gnu::noinline]] Future<void> raise_signal(const RmaRequest& move, Stopwatch watch, std::uint64_t size) {
  Peer& peer = move.peer;
  MetricsRow& row = peer.metrics.usual(moving_kind(move.direction));
  const RemoteState* counter = RemoteState::of(Internals::counter(move.signal).detail_region());
  const AtomicRequest add{AtomicKind::add, Internals::number(move.signal), 0};
  std::uint64_t before = 0;
  if (counter != nullptr && !peer.inflight.is_any_moving() &&
      peer.try_atomic_now(counter->handle, Internals::counter(move.signal).offset(), add, before)) {
    row.succeed_in_call(watch, size);
    return moved_in_call(size);
  }
  row.bytes += size;
  return launch<RmaOperation>(peer.executor, move, watch, size);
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

/// All that `move_in_call` leaves: a call from another thread, one with a signal, one that is timed, and one
/// that the lane has no shortcut for.
[[gnu::noinline, gnu::flatten]] Future<void> move_with_care(Peer& peer, Direction direction, const ConstBuffer& local,
                                                            const RemoteSlice& remote, const Signal& signal,
                                                            Completion completion) {
  const RmaRequest move{peer, direction, signal, completion};
  const bool has_signal = Internals::is_set(signal);
  LocalBytes bytes;
  const RemoteState* region = resolve_plain(peer, direction, local, remote, bytes);
  if (region == nullptr || (has_signal && check_signal(signal, peer.context)))
    return check_and_launch(move, local, remote);
  const Executor::Entry entry{peer.executor};
  if (!entry && !has_signal && bytes.size < SegmentList::worth_finding_region)
    return launch<RmaOperation>(entry, peer, direction, bytes, *region, remote.offset());
  if (!entry || !peer.is_open()) return check_and_launch(move, local, remote);
  MetricsRow& row = peer.metrics.usual(moving_kind(direction));
  const Stopwatch watch = row.is_due() ? row.begin_in_call() : Stopwatch{};
  if (!peer.try_copy_now(direction, region->handle, {bytes.data, remote.offset(), bytes.size}))
    return check_and_launch(move, local, remote);
  ++peer.metrics.list_segments;
  if (has_signal) return raise_signal(move, watch, bytes.size);
  row.succeed_in_call(watch, bytes.size);
  return moved_in_call(bytes.size);
}

/// The fast path: on the worker's own thread, a small copy to or from mapped memory happens inside the call.
[[gnu::always_inline]] inline bool move_in_call(Peer& peer, Direction direction, const ConstBuffer& local,
                                                const RemoteSlice& remote) {
  const Executor::Dash dash{peer.executor};
  if (!dash || !peer.is_open()) [[unlikely]]
    return false;
  LocalBytes bytes;
  const RemoteState* region = resolve_plain(peer, direction, local, remote, bytes);
  MetricsRow& row = peer.metrics.usual(moving_kind(direction));
  if (region == nullptr || row.is_due() ||
      !peer.try_shortcut(direction, region->handle, {bytes.data, remote.offset(), bytes.size})) [[unlikely]]
    return false;
  ++peer.metrics.list_segments;
  row.count(bytes.size);
  return true;
}

}  // namespace

[[gnu::flatten]] Future<void> put_slice(Peer& peer, const ConstBuffer& local, const RemoteSlice& remote,
                                        const Signal& signal, Completion completion) {
  if (!Internals::is_set(signal) && move_in_call(peer, Direction::write, local, remote)) [[likely]]
    return moved_in_call(local.size());
  return move_with_care(peer, Direction::write, local, remote, signal, completion);
}

[[gnu::flatten]] Future<void> read_slice(Peer& peer, const ConstBuffer& local, const RemoteSlice& remote,
                                         const Signal& signal) {
  if (!Internals::is_set(signal) && move_in_call(peer, Direction::read, local, remote)) [[likely]]
    return moved_in_call(local.size());
  return move_with_care(peer, Direction::read, local, remote, signal, Completion::source_reusable);
}

Future<void> start_rma(const RmaRequest& move, SegmentList list) {
  return launch<RmaOperation>(move.peer.executor, move, std::move(list));
}

Future<void> start_rma(const RmaRequest& move, std::span<const Element> elements) {
  return check_and_launch(move, elements);
}

Future<void> start_rma(const RmaRequest& move, const Pages& local, const RemotePages& remote) {
  move.peer.executor.wake_early();
  return check_and_launch(move, local, remote);
}

Future<void> start_rma(const RmaRequest& move, std::span<const PagePair> pairs) {
  move.peer.executor.wake_early();
  return check_and_launch(move, pairs);
}

}  // namespace weft::detail
