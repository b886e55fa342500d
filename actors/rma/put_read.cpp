// A put or a read checks its arguments, tries `RmaInitiator::try_now`, and otherwise becomes an `RmaOperation`.
#include "actors/rma/put_read.hpp"

#include "actors/rma/rma_operation.hpp"
#include "actors/rma/signaller.hpp"
#include "actors/wire/run_on_worker.hpp"
#include "engine/support/assert.hpp"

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
[[gnu::noinline]] Future<void> check_and_launch(const RmaRequest& request, const Sides&... sides) {
  const Clock::time_point called_at = Clock::now();
  PeerServices& peer = request.peer;
  SegmentList list{request.direction, peer.domain, peer.context};
  if (const Executor::Entry entry{peer.executor}; entry) list.set_hurried(peer.loop().is_hurried());
  list.set_round_trip(peer.first_round_trip_ns);
  Error error = list.assign(sides...);
  if (!error) error = check_signal(request.signal, peer.context);
  if (!error) {
    expect_gpu_copy(list, called_at);
    return launch<RmaOperation>(peer.executor, request, std::move(list), called_at);
  }
  error = make_error(code_of(error), describe_operation(rma_kind(request.direction), peer), ": ", error.message(),
                     " Nothing was ", request.direction == Direction::write ? "written." : "read.");
  run_on_worker(peer.executor, [&rma = request.rma, error] { rma.failure_check().on_unstarted(error); });
  return Future<void>{peer.metrics().refuse(peer.executor, rma_kind(request.direction), error)};
}

/// Raises the signal of an immediate copy: inside the call too if it is a mapped counter with no data ahead of it.
[[gnu::noinline]] Future<void> raise_signal(const RmaRequest& request, Stopwatch watch, std::uint64_t size) {
  MetricsRow& row = request.peer.metrics().immediate_row(rma_kind(request.direction));
  const RemoteSlice& word = Internals::counter(request.signal);
  const RemoteState* counter = RemoteState::of(word.detail_region());
  const AtomicRequest add{AtomicKind::add, Internals::number(request.signal), 0};
  if (std::uint64_t before = 0; counter != nullptr && !request.rma.inflight().is_any_moving() &&
                                request.rma.try_apply(counter->handle, word.offset(), add, before)) {
    row.succeed_in_call(watch, size);
    return moved_in_call(size);
  }
  row.bytes += size;
  return launch<RmaOperation>(request.peer.executor, request, watch, size);
}

}  // namespace

bool try_notify_now(PeerServices& peer, RmaInitiator& rma, const ConstBuffer& note) {
  // A note of one frame has left as soon as it is in shared memory. On other lanes an operation waits for that.
  LocalBytes bytes;
  if (!peer.has_shared_frames || !resolve(note, false, bytes) || bytes.size > small_operation || !is_on_host(bytes))
    return false;
  const Executor::Entry entry{peer.executor};
  if (!entry || !peer.is_open() || !rma.fence().is_open() || rma.send_queue().has_queued_notes()) return false;
  const Result<MetricsRow*> row = attempt([&] { return &peer.metrics().of(OperationKind::put); });
  if (!row) return false;
  const Stopwatch watch = (*row)->begin_in_call();
  std::optional<std::uint64_t> mark;
  if (!rma.send_queue().try_send_note(bytes.bytes(), mark)) return false;
  WEFT_ASSERT(mark == 0);
  (*row)->succeed_in_call(watch, 0);
  return true;
}

[[gnu::flatten]] Future<void> start_rma(const RmaRequest& request, const ConstBuffer& local,
                                        const RemoteSlice& remote) {
  PeerServices& peer = request.peer;
  const Direction direction = request.direction;
  const bool has_signal = Internals::is_set(request.signal);
  LocalBytes bytes;
  const RemoteState* region = resolve_plain(peer, direction, local, remote, bytes);
  if (region == nullptr || (has_signal && check_signal(request.signal, peer.context)))
    return check_and_launch(request, local, remote);
  const Executor::Entry entry{peer.executor};
  if (!entry && !has_signal && request.priority != Priority::background &&
      bytes.size < SegmentList::worth_finding_region)
    return launch<RmaOperation>(entry, peer, request.rma, direction, bytes, *region, remote.offset());
  Stopwatch watch;
  if (!entry || !request.rma.may_be_mapped(region->location) ||
      !request.rma.try_now(entry, direction, region->handle, {bytes.data, remote.offset(), bytes.size}, watch))
    return check_and_launch(request, local, remote);
  if (has_signal) return raise_signal(request, watch, bytes.size);
  peer.metrics().immediate_row(rma_kind(direction)).succeed_in_call(watch, bytes.size);
  return moved_in_call(bytes.size);
}

Future<void> start_rma(const RmaRequest& request, SegmentList list) {
  return launch<RmaOperation>(request.peer.executor, request, std::move(list));
}

Future<void> start_rma(const RmaRequest& request, std::span<const Element> elements) {
  return check_and_launch(request, elements);
}

Future<void> start_rma(const RmaRequest& request, const Pages& local, const RemotePages& remote) {
  request.peer.executor.wake_early();
  return check_and_launch(request, local, remote);
}

Future<void> start_rma(const RmaRequest& request, std::span<const PagePair> pairs) {
  request.peer.executor.wake_early();
  return check_and_launch(request, pairs);
}

}  // namespace weft::detail
