// One worker's work on GPUs, and its poller. It reads the board, so polling makes no CUDA call.
#pragma once

#include <list>

#include "device/cuda/atomics.hpp"
#include "device/cuda/copies.hpp"
#include "device/cuda/detour.hpp"
#include "engine/runtime/timed_poller.hpp"

namespace weft::detail::cuda {

class WorkQueue final : public GpuQueue, TimedPoller {
 public:
  WorkQueue(EventLoop& loop, const Config& config, Callback on_idle) noexcept
      : TimedPoller(loop), config_(config), on_idle_(on_idle) {}

  ~WorkQueue() override {
    for (const Track& track : tracks_) {
      if (track.role != Role::atomics) track.device.give(track.stream);
    }
  }

  void copy(GpuJob& job, std::uint8_t device, GpuMove move, std::span<const GpuCopy> copies, CopyWay way) override {
    // Without a handle for kernels in this process, none of them can be waiting.
    if (way == CopyWay::sparing_kernels && !DriverThread::unmapping().is_paused() && !are_regular(copies))
      way = CopyWay::cheapest;
    enlist(job, [&]() -> Track& {
      Device& gpu = Device::get(device);
      const PrimaryTurn turn;
      const std::optional<Stream::Kind> kind = gpu.kind_for_kernels(job.needs_primary_context, !turn);
      // The driver's copies wait for the queues of the context that owns the GPU buffers.
      const bool wants_kernel = way == CopyWay::by_kernel ||
                                (kind == Stream::Kind::auxiliary && (!turn || !is_over_pcie(move))) ||
                                (way == CopyWay::cheapest && !suits_driver(move, copies, config_));
      if (wants_kernel && kind) {
        Track& track = track_for_kernels(gpu, *kind, move);
        // In place of the driver's kernel, it gets as many blocks as that would.
        if (!is_over_pcie(move) && suits_driver(move, copies, config_)) track.stream.most_blocks = INT32_MAX;
        return start(job, track, [&](Stream& stream) { return copy_by_kernel(gpu, stream, copies, job); });
      }
      const Role role = move == GpuMove::to_host ? Role::to_host : Role::to_gpu;
      Track& track = is_over_pcie(move) ? track_for(gpu, role, Stream::Kind::primary)
                                        : track_for_kernels(gpu, kind.value_or(Stream::Kind::primary), move);
      return start(job, track, [&](Stream& stream) {
        if (job.permit != nullptr && !job.permit->allows(CompletionBoard::not_started)) return gpu.mark(stream);
        if (wants_kernel) copy_piecewise(stream.handle, copies);
        if (!wants_kernel) copy_by_driver(stream.handle, move, copies);
        return gpu.mark(stream);
      });
    });
  }

  void copy(GpuJob& job, std::uint8_t device, GpuMove move, Direction direction, const PagePlan& plan,
            std::span<std::byte* const> mapped) override {
    enlist(job, [&]() -> Track& {
      Device& gpu = Device::get(device);
      const PrimaryTurn turn;
      const Stream::Kind kind = gpu.kind_for_kernels(job.needs_primary_context, !turn).value_or(Stream::Kind::primary);
      return start(job, track_for_kernels(gpu, kind, move),
                   [&](Stream& stream) { return copy_pages(gpu, stream, direction, plan, mapped, job); });
    });
  }

  void apply(GpuJob& job, std::uint8_t device, std::byte* word, const AtomicRequest& request) override {
    enlist(job, [&]() -> Track& {
      Track& track = track_for(Device::get(device), Role::atomics, Stream::Kind::primary);
      Atomics::get(device).post(job, word, request);
      return track;
    });
  }

  [[nodiscard]] bool is_idle() const noexcept override { return running_ == 0; }

 private:
  /// A GPU that has failed marks nothing, so the driver is asked about a stream that has not moved for this long.
  static constexpr std::chrono::milliseconds suspect_after{20};

  /// Each has a stream of its own: the two ways over the bus overlap, and a copy engine never waits behind a kernel.
  enum class Role : std::uint8_t { kernels, pcie_kernels, to_host, to_gpu, atomics };
  struct Track {
    Device& device;
    Role role;
    Stream stream;
    List<GpuJob> jobs;
    Ticket suspected = CompletionBoard::done;
  };

  Track& track_for(Device& device, Role role, Stream::Kind kind) {
    for (Track& track : tracks_) {
      if (&track.device == &device && track.role == role && track.stream.kind == kind) return track;
    }
    tracks_.push_back({device, role, role == Role::atomics ? Stream{} : device.take_stream(kind), {}});
    return tracks_.back();
  }

  Track& track_for_kernels(Device& device, Stream::Kind kind, GpuMove move) {
    Track& track = track_for(device, is_over_pcie(move) ? Role::pcie_kernels : Role::kernels, kind);
    track.stream.most_blocks = device.most_blocks(move, config_);
    return track;
  }

  /// `issue` starts the job, and says on which track.
  template <class Issue>
  void enlist(GpuJob& job, Issue issue) {
    job.ticket = CompletionBoard::done;
    job.failure = attempt([&] { issue().jobs.push_back(job); }).failure();
    if (job.failure) failed_.push_back(job);
    ++running_;
    if (!health_.is_set()) loop().set(health_, suspect_after);
    keep_polling();
  }

  template <class Issue>
  static Track& start(GpuJob& job, Track& track, Issue issue) {
    const InContext in{track.stream.context};
    try {
      job.ticket = issue(track.stream);
    } catch (...) {
      driver().cuStreamSynchronize(track.stream.handle);  // Part of it may have started.
      throw;
    }
    return track;
  }

  bool poll() override {
    const std::uint64_t before = completed_;
    while (!failed_.empty()) complete(*pop_front(failed_));
    for (Track& track : tracks_) {
      while (!track.jobs.empty() && track.device.board().is_done(track.jobs.front().ticket)) {
        GpuJob& job = *pop_front(track.jobs);
        if (track.role == Role::atomics) Atomics::get(track.device.ordinal()).collect(job);
        complete(job);
      }
    }
    if (running_ == 0) {
      health_.cancel();
      stop_polling();
      on_idle_();
    } else if (completed_ != before) {
      keep_polling();
    }
    return completed_ != before;
  }

  void complete(GpuJob& job) {
    --running_;
    ++completed_;
    job.scratch = {};
    Callback{job.on_done}();
  }

  void check_health() {
    for (Track& track : tracks_) {
      if (track.jobs.empty() || std::exchange(track.suspected, track.jobs.front().ticket) != track.jobs.front().ticket)
        continue;
      if (track.role == Role::atomics) {
        Atomics::get(track.device.ordinal()).check_health();
      } else {
        check_stream(track);
      }
    }
    loop().set(health_, suspect_after);
  }

  static void check_stream(Track& track) {
    const PrimaryTurn turn;
    if (!turn && track.stream.kind == Stream::Kind::primary) return;
    const InContext in{track.stream.context};
    const CUresult result = driver().cuStreamQuery(track.stream.handle);
    if (result == CUDA_SUCCESS || result == CUDA_ERROR_NOT_READY) return;
    for (GpuJob& job : track.jobs) job.failure = failure_of(result, "finish a copy on the GPU");
    track.device.write_off(track.stream);
  }

  const Config& config_;
  Callback on_idle_;
  std::list<Track> tracks_;
  List<GpuJob> failed_;
  std::uint64_t running_ = 0;
  std::uint64_t completed_ = 0;
  Timer health_{Callback::to<&WorkQueue::check_health>(this), Timer::Kind::quiet};
};

}  // namespace weft::detail::cuda
