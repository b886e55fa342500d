// The host's side of GPU work: ordering after a stream, and the handles that kernels use with <weft/device.hpp>.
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
