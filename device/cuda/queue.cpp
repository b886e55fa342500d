// The completion-queue poller for GPU work. It reads the board, so polling makes no CUDA call.
#include "device/cuda/queue.hpp"

#include <list>

#include "device/cuda/atomics.hpp"
#include "device/cuda/copies.hpp"
#include "device/cuda/janitor.hpp"
#include "device/cuda/page_copy.hpp"
#include "engine/gpu/vigil.hpp"

namespace weft::detail::cuda {
namespace {

/// A GPU that has failed marks nothing, so the driver is asked about a stream that has not moved for this long.
constexpr std::chrono::milliseconds suspect_after{20};

class Queue final : public GpuQueue, Vigil {
 public:
  Queue(EventLoop& loop, const Config& config, Callback on_idle) noexcept
      : Vigil(loop), config_(config), on_idle_(on_idle) {}

  ~Queue() override {
    for (const Track& track : tracks_) {
      if (track.role != Role::atomics) track.device.give(track.stream);
    }
  }

  void copy(GpuJob& job, std::uint8_t device, GpuMove move, std::span<const GpuCopy> copies, CopyWay way) override {
    // Without a handle for kernels in this process, none of them can be waiting.
    if (way == CopyWay::sparing_kernels && !Janitor::is_banned() && !are_regular(copies)) way = CopyWay::cheapest;
    if (way == CopyWay::by_kernel || (way == CopyWay::cheapest && !suits_driver(move, copies, config_))) {
      return start(job, device, Role::kernels, [&](Track& track) {
        return copy_by_kernel(track.device, track.stream, copies, config_, job.scratch);
      });
    }
    const Role role = move == GpuMove::to_host ? Role::to_host : move == GpuMove::to_gpu ? Role::to_gpu : Role::kernels;
    start(job, device, role, [&](Track& track) {
      copy_by_driver(track.stream.handle, move, copies);
      return track.device.mark(track.stream);
    });
  }

  void copy(GpuJob& job, std::uint8_t device, Direction direction, const PagePlan& plan,
            std::span<std::byte* const> mapped) override {
    start(job, device, Role::kernels, [&](Track& track) {
      return copy_pages(track.device, track.stream, direction, plan, mapped, config_, job.scratch);
    });
  }

  void apply(GpuJob& job, std::uint8_t device, std::byte* word, const AtomicRequest& request) override {
    enlist(job, device, Role::atomics, [&](Track& /*track*/) { Atomics::get(device).post(job, word, request); });
  }

  [[nodiscard]] bool is_idle() const noexcept override { return running_ == 0; }

 private:
  /// Each has a stream of its own: the two ways over the bus overlap, and a copy engine never waits behind a kernel.
  enum class Role : std::uint8_t { kernels, to_host, to_gpu, atomics };
  struct Track {
    Device& device;
    Role role;
    Stream stream;
    List<GpuJob> jobs;
    Ticket suspected = Board::done;
  };

  Track& track_for(std::uint8_t ordinal, Role role) {
    for (Track& track : tracks_) {
      if (track.device.ordinal() == ordinal && track.role == role) return track;
    }
    Device& device = Device::get(ordinal);
    tracks_.push_back({device, role, role == Role::atomics ? Stream{} : device.take_stream(), {}});
    return tracks_.back();
  }

  template <class Issue>
  void enlist(GpuJob& job, std::uint8_t device, Role role, Issue issue) {
    job.ticket = Board::done;
    job.failure = attempt([&] {
                    Track& track = track_for(device, role);
                    issue(track);
                    track.jobs.push_back(job);
                  }).failure();
    if (job.failure) failed_.push_back(job);
    ++running_;
    if (!health_.is_set()) loop().set(health_, suspect_after);
    keep_vigil();
  }

  template <class Issue>
  void start(GpuJob& job, std::uint8_t device, Role role, Issue issue) {
    enlist(job, device, role, [&](Track& track) {
      const InContext in{track.device.context()};
      try {
        job.ticket = issue(track);
      } catch (...) {
        driver().cuStreamSynchronize(track.stream.handle);  // Part of it may have started.
        throw;
      }
    });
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
      end_vigil();
      on_idle_();
    } else if (completed_ != before) {
      keep_vigil();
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
    const InContext in{track.device.context()};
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
  Timer health_{Callback::to<&Queue::check_health>(this), Timer::Kind::quiet};
};

}  // namespace

std::unique_ptr<GpuQueue> open_queue(EventLoop& loop, const Config& config, Callback on_idle) {
  return std::make_unique<Queue>(loop, config, on_idle);
}

}  // namespace weft::detail::cuda
