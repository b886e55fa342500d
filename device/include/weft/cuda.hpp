// The host's side of GPU work: ordering with streams, and the handles that kernels use with <weft/device.hpp>.
// Sends, receives, puts and reads need none of this: they take GPU pointers as they take any other.
#pragma once

#include <weft/device/handles.hpp>
#include <weft/weft.hpp>

#include <chrono>
#include <memory>
#include <span>
#include <string>

struct CUstream_st;  // NOLINT(readability-identifier-naming): what `cudaStream_t` and `CUstream` point to.

namespace weft {
namespace detail {
class ListCore;
class CountersCore;
}  // namespace detail

/// Completes when the work that is in `stream` now has finished. No thread waits meanwhile, so
/// `after(worker, stream).then([=] { return peer.put(...); })` orders an operation after a kernel.
/// A default stream is that of `gpu`, or with -1, of the calling thread's current GPU.
/// A stream that is being captured is refused. No capture, in any thread, is harmed.
Future<void> after(const Worker& worker, CUstream_st* stream, int gpu = -1);

/// Whether `after` would have nothing to wait for, which is far quicker to ask. Throws what that would fail with.
[[nodiscard]] bool is_idle(CUstream_st* stream, int gpu = -1);

/// While one lives, Weft does all its work on GPUs with kernels in a CUDA context of its own. That work then takes
/// turns with the program's kernels, but gets past streams that wait for it, and past CUDA calls that are blocked
/// behind those. A `StreamHold` has one. Make one yourself for other such waits, as with `cuStreamWaitValue32` in a
/// graph.
///
/// The first one for a GPU takes 0.2 s and 260 MiB. Meanwhile the process unmaps no peer's GPU memory. It is a handle.
class OwnContext {
 public:
  /// With -1, for the calling thread's current GPU. Throws `weft::Exception`.
  explicit OwnContext(int gpu);

 private:
  struct Core;
  std::shared_ptr<Core> core_;
};

/// Holds up the work that is given to a stream from now on, until its last copy is destroyed, on any thread, or until
/// `limit` has passed or the process exits. Neither a thread nor an SM waits meanwhile. `hold_up` ties one to a future.
class StreamHold {
 public:
  static constexpr std::chrono::seconds default_limit{30};
  /// How long `hold_up` gives an operation to stop, before the stream goes on regardless.
  static constexpr std::chrono::seconds grace{2};

  /// `gpu` is as for `after`. A stream that is being captured is refused, and no capture is harmed. Throws.
  explicit StreamHold(CUstream_st* stream, std::chrono::duration<double> limit = default_limit, int gpu = -1);

  /// From now on it lasts until it is destroyed. Gives `Errc::timed_out` if the stream has gone on already.
  [[nodiscard]] Error end_limit();

 private:
  struct Core;
  std::shared_ptr<Core> core_;
};

namespace detail {
template <class T>
Future<T> holding(Future<T> future, StreamHold given) {
  StreamHold hold = std::move(given);  // A parameter would outlive the completion.
  if (StateBase* state = future.detail_state()) state->read_by_proxy();
  Result<T> result = co_await Awaiter<T, false>{std::move(future), true};
  if (const Error lapse = hold.end_limit(); lapse && result) lapse.raise();
  co_return std::move(result).value();
}
}  // namespace detail

/// Has the work that is given to `stream` from now on wait until `future` has completed, and returns at once. That work
/// may then overwrite a put's source, or use the bytes of a read, a receive, or a peer's put whose signal was awaited.
///
/// Completion: the stream goes on after a failure too, so take the future's outcome before you trust what it computed.
///             The operation is stopped after `limit`, as by `Future::timeout`. If it cannot stop, the stream goes on
///             `StreamHold::grace` later, and the future fails in any case. An inline worker still has to be driven.
/// Errors:     it throws what `StreamHold` does, and leaves the future as it was.
template <class T>
void hold_up(CUstream_st* stream, Future<T>& future, std::chrono::duration<double> limit = StreamHold::default_limit,
             int gpu = -1) {
  if (!future.valid()) detail::empty_future_error().raise();
  StreamHold hold{stream, limit.count() > 0 ? limit + StreamHold::grace : limit, gpu};
  future = detail::holding(std::move(future.timeout(limit)), std::move(hold));
}

/// The GPU that holds this address, or -1 for host memory, pinned and managed memory included.
[[nodiscard]] int gpu_of(const void* address);

/// Elements that kernels can put through. A handle: copies share one list, and any thread may call.
///
/// Lifetime: keep it, its local memory, and remote memory that is in this process, until the kernels and graphs that
///           use it have finished. It keeps its endpoints open. What was posted through it still goes out after it is
///           dropped, unless the worker is destroyed first.
class DeviceList {
 public:
  DeviceList() = default;

  /// The same for the list's whole life, so a CUDA graph may hold it. But once memory of this process that kernels
  /// would touch has been freed, it is an empty one, on which every call gives `Status::invalid_argument`.
  [[nodiscard]] device::List handle() const noexcept;
  /// The GPU whose kernels may use it, or -1 for an empty handle.
  [[nodiscard]] int gpu() const noexcept;
  /// For each peer, which elements kernels write themselves, which go through the queues, and why.
  [[nodiscard]] std::string explain() const;
  /// Completes when all that finished kernels have posted is at its target. Fails if any of it has failed.
  Future<void> flush() const;

 private:
  friend detail::Internals;
  std::shared_ptr<detail::ListCore> core_;
};

/// Builds a list. An element needs only its remote slice, whose key says which of the worker's endpoints it belongs to;
/// a key of the worker's own context for GPU memory needs none. The two sides of an element may differ in length.
/// The list is for the GPU that holds the local memory, or with none, for the calling thread's current GPU.
///
/// Ownership: `elements` may be freed on return.
/// Errors:    an empty list, an element without a key or the right to write, a key that no open endpoint reaches, and
///            local memory that is host memory, has been freed, or lies on two GPUs.
Future<DeviceList> make_device_list(const Worker& worker, std::span<const Element> elements);

/// Aligned 8-byte counters in GPU memory, for kernels and streams to wait on. A handle, with a list's lifetime.
class DeviceCounters {
 public:
  DeviceCounters() = default;

  /// An empty one once the counters' memory has been freed.
  [[nodiscard]] device::Counters handle() const noexcept;
  /// Holds `stream` up until the counter is `target` or more, or until `device::wait` would give up. It can be captured
  /// in a graph. `status`, in GPU or pinned memory, is told which. Throws `weft::Exception`.
  void wait_on(CUstream_st* stream, std::size_t index, std::uint64_t target, device::Status* status = nullptr,
               std::chrono::nanoseconds limit = std::chrono::nanoseconds{device::default_limit_ns}) const;

 private:
  friend detail::Internals;
  std::shared_ptr<detail::CountersCore> core_;
};

/// `words` are the counters, back to back, with whatever values they hold. Peers reach them through their region's key.
/// `sources` are the endpoints whose loss ends a wait; by default, all that the worker has open now.
Future<DeviceCounters> make_device_counters(const Worker& worker, const Slice& words,
                                            std::span<const Endpoint> sources = {});

}  // namespace weft
