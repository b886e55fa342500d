// Having a stream wait for the host. It waits for a word in pinned memory, which takes no SM, and a plain store lets it
// go: no CUDA call is needed for that, since the driver may be blocked behind that very stream.
#include <weft/cuda.hpp>
#include <weft/detail/steady_condition.hpp>

#include <map>

#include "device/actor/user_stream.hpp"
#include "device/cuda/detour.hpp"

namespace weft {
namespace detail::cuda {
namespace {

/// A word only counts up, so it can serve the next wait before the stream has seen it.
struct Latch {
  void open() const noexcept {
    // Release: publishes what the host has written to the stream's later work.
    std::atomic_ref{*word}.store(opens_at, std::memory_order_release);
  }

  std::uint32_t* word;
  std::uint32_t opens_at;
};

/// The process's closed latches, and the thread that opens those which are overdue. That thread depends on no worker.
class Latches : Immovable {
 public:
  /// When it is due, and a number that tells it from others.
  using Name = std::pair<Clock::time_point, std::uint64_t>;

  Latches() {
    // CUDA has been started by now, so this runs before its own handlers, which may wait for the streams.
    [[maybe_unused]] static const int registered = std::atexit([] { process_wide<Latches>().open_all(); });
  }

  /// With a context current.
  std::pair<Name, Latch> close(Clock::time_point deadline) {
    std::unique_lock lock{mutex_};
    if (spare_.empty()) grow(lock);
    if (!has_watch_) start_thread("weft-holds", [this] { watch(); }).detach();
    has_watch_ = true;
    const auto closed =
        *closed_.emplace(Name{deadline, ++serial_}, Latch{spare_.back().word, spare_.back().opens_at + 1}).first;
    spare_.pop_back();
    if (deadline < next_look_) earlier_deadline_.notify_all();
    return closed;
  }

  /// Takes its deadline away. False if that had come.
  bool keep_closed(Name& name) noexcept {
    const std::scoped_lock lock{mutex_};
    auto entry = closed_.extract(name);
    if (!entry) return false;
    entry.key().first = name.first = Clock::time_point::max();
    closed_.insert(std::move(entry));
    return true;
  }

  void open(const Name& name) noexcept {
    const std::scoped_lock lock{mutex_};
    if (const auto place = closed_.find(name); place != closed_.end()) open(place);
  }

 private:
  using Closed = std::map<Name, Latch>;
  static constexpr std::size_t words_at_once = 1024;
  static constexpr std::chrono::seconds longest_sleep{1};

  void grow(std::unique_lock<std::mutex>& lock) {
    lock.unlock();  // The call may wait for a stream that is held.
    void* memory = nullptr;
    check(driver().cuMemHostAlloc(&memory, words_at_once * sizeof(std::uint32_t),
                                  CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
          "allocate pinned memory");
    lock.lock();
    spare_.reserve(spare_.size() + closed_.size() + words_at_once);  // So opening one cannot fail.
    for (std::uint32_t& word : std::span{static_cast<std::uint32_t*>(memory), words_at_once}) {
      word = 0;
      spare_.push_back({&word, 0});
    }
  }

  void open(Closed::iterator place) noexcept {
    place->second.open();
    spare_.push_back(place->second);
    closed_.erase(place);
  }

  void open_all() {
    if (process_ != ::getpid()) return;
    const std::scoped_lock lock{mutex_};
    while (!closed_.empty()) open(closed_.begin());
  }

  /// It outlasts the latest hold for a while, since the next one usually comes soon.
  void watch() {
    std::unique_lock lock{mutex_};
    for (std::uint64_t seen = 0; std::exchange(seen, serial_) != serial_ || !closed_.empty();) {
      next_look_ = time_after(longest_sleep);
      if (!closed_.empty()) next_look_ = std::min(next_look_, closed_.begin()->first.first);
      earlier_deadline_.wait_for(lock, next_look_ - Clock::now());
      while (!closed_.empty() && closed_.begin()->first.first <= Clock::now()) open(closed_.begin());
    }
    has_watch_ = false;
  }

  const pid_t process_ = ::getpid();
  std::mutex mutex_;
  SteadyCondition earlier_deadline_;
  Closed closed_;
  std::vector<Latch> spare_;
  std::uint64_t serial_ = 0;
  Clock::time_point next_look_;
  bool has_watch_ = false;
};

Device& device_of(CUcontext context) {
  const InContext in{context};
  CUdevice device = 0;
  check(driver().cuCtxGetDevice(&device), "find the stream's GPU");
  return Device::get(static_cast<std::uint8_t>(device));
}

}  // namespace
}  // namespace detail::cuda

struct OwnContext::Core : detail::cuda::Detour {
  using Detour::Detour;
};

OwnContext::OwnContext(int gpu) {
  using namespace detail::cuda;
  core_ = std::make_shared<Core>(device_of(context_of(nullptr, gpu)));
}

struct StreamHold::Core : detail::Immovable {
  using Latches = detail::cuda::Latches;

  explicit Core(detail::cuda::Device& device) : detour(device) {}
  ~Core() { detail::cuda::process_wide<Latches>().open(name); }

  detail::cuda::Detour detour;
  Latches::Name name;
};

StreamHold::StreamHold(CUstream_st* stream, std::chrono::duration<double> limit, int gpu) {
  using namespace detail;
  using namespace detail::cuda;
  if (!(limit.count() > 0)) Error{Errc::invalid_argument, "the limit for holding a stream up must be above 0"}.raise();
  CUcontext context = context_of(stream, gpu);
  const InContext in{context};
  refuse_if_captured(stream, "Hold up the stream that launches the graph, before the launch.");
  auto core = std::make_shared<Core>(device_of(context));
  const auto [name, latch] = process_wide<Latches>().close(time_after(limit));
  core->name = name;
  check(driver().cuStreamWaitValue32(stream, address_of(latch.word), latch.opens_at, CU_STREAM_WAIT_VALUE_GEQ),
        "have the stream wait");
  core_ = std::move(core);
}

Error StreamHold::end_limit() {
  using namespace detail::cuda;
  if (!core_ || process_wide<Latches>().keep_closed(core_->name)) return {};
  return {Errc::timed_out, "the stream that was held up reached its limit, and went on before the operation had ended"};
}

}  // namespace weft
