// The channel queues: 8-byte puts from a kernel, through one device actor and shm, to the second process.
#include <weft/device/atomics.hpp>

#include "cases.hpp"
#include "session.hpp"

namespace weft::bench {
namespace {

using kernels::BareRing;
using kernels::ChannelMode;

struct Load {
  unsigned threads = 1024;
  Kind target = Kind::host;
  ChannelMode mode = ChannelMode::per_thread;
  std::int64_t channels = 16;

  bool has_gaps = false;

  /// Each put has an address of its own, so none can be dropped on the way. With gaps, none can be joined either.
  [[nodiscard]] Layout layout() const {
    return {.count = threads == 1 ? 16 * kib : 512 * kib, .size = 8, .stride = has_gaps ? 16U : 8U};
  }
};

/// False if a value is wrong, or does not come.
bool drain(BareRing& ring, std::uint64_t count) {
  namespace bare = device::detail;
  const std::uint64_t deadline_ns = bare::now_ns() + kernels::limit_ns;
  bool is_right = true;
  for (std::uint64_t position = 0; position < count; ++position) {
    const BareRing::Slot& slot = ring.slots[position % BareRing::size];
    // Acquire: sees the value that the kernel wrote before.
    for (unsigned spin = 1; bare::load_acquire(&slot.stamp) != position + 1; ++spin) {
      if (spin % 4096 == 0 && bare::now_ns() > deadline_ns) return false;
    }
    is_right &= slot.value == ~position;
    // Release: the kernel may write these slots again.
    if (position % 256 == 0) bare::store_release(&ring.consumed, position, bare::Scope::system);
  }
  return is_right;
}

double bare_ring(const Load& load) {
  const Gpu& gpu = Gpu::get();
  auto* claimed = reinterpret_cast<std::uint64_t*>(gpu.spare());
  std::memset(&gpu.ring(), 0, sizeof(BareRing));
  gpu.copy(claimed, &gpu.ring().consumed, sizeof *claimed);
  return seconds_of([&] {
    kernels::post_to_ring(gpu.launch(), &gpu.ring(), claimed, load.layout().count, load.threads);
    const bool is_right = drain(gpu.ring(), load.layout().count);
    gpu.finish();
    if (!is_right) throw std::runtime_error{"the bare ring lost a value"};
  });
}

Figures post(benchmark::State& state, const Load& load, const Timed& baseline) {
  const Gpu& gpu = Gpu::get();
  const Layout layout = load.layout();
  const Side side = open_session({.transports = "shm,tcp",
                                  .setting = "channels",
                                  .value = load.channels,
                                  .mode = Mode::threaded,
                                  .host_size = layout.extent()});
  const DeviceList list = side.device_list(load.target);
  const auto put_all = [&] {
    kernels::put_by_threads(gpu.launch(), list.handle(), layout, load.threads, load.mode);
    gpu.finish();
    await(list.flush());
  };
  return compare(
      state, {Work::Unit::operations, layout.count},
      [&] { return verified(here(side, Kind::gpu), there(load.target), layout, [&] { return seconds_of(put_all); }); },
      baseline);
}

}  // namespace

void add_queue_cases() {
  for (const Kind target : {Kind::host, Kind::gpu}) {
    for (const Load& load : {Load{1, target}, Load{1024, target}, Load{.target = target, .has_gaps = true}}) {
      const unsigned threads = load.threads;
      add({.name = (target == Kind::host ? "queue/host/" : "queue/gpu/") + std::to_string(threads) +
                   (load.has_gaps ? "/gaps" : ""),
           .title = "queued 8-byte puts from " + std::to_string(threads) + (threads == 1 ? " thread" : " threads") +
                    (target == Kind::host ? " to host memory" : " to GPU memory") +
                    (load.has_gaps ? ", with gaps" : ""),
           .baseline = "bare ring",
           .run = [=](benchmark::State& state) { return post(state, load, [&] { return bare_ring(load); }); }});
    }
  }

  const std::array<std::pair<std::string, ChannelMode>, 3> modes{
      {{"single", ChannelMode::single}, {"random", ChannelMode::random}, {"per-thread", ChannelMode::per_thread}}};
  for (std::int64_t channels = 1; channels <= 64; channels *= 2) {
    for (const auto& [name, mode] : modes) {
      const Load load{.mode = mode, .channels = channels};
      add({.name = "channels/" + name + '/' + std::to_string(channels),
           .title = std::to_string(channels),
           .baseline = name,
           .run = [=](benchmark::State& state) { return post(state, load, {}); },
           .is_cell = true,
           .repetitions = 3});
    }
  }
}

}  // namespace weft::bench
