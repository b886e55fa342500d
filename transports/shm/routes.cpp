// The costs were measured between two cores of an AMD EPYC (Zen 4) that share their last-level cache. For the peer's
// heap memory they hold only until an endpoint has timed its own transfers.
#include "transports/shm/shm_lane.hpp"

#include "transports/net/iovecs.hpp"
#include "transports/shm/copier.hpp"

namespace weft::detail::shm {
namespace {

constexpr double latency_ns = 100;
constexpr Cost ring_cost{20, 0.055, 6};
constexpr Cost mapped_cost{10, 0.035, 4};
constexpr Cost remote_copy_cost{3 * latency_ns, 0.035, 8};
constexpr std::uint64_t default_min_chunk = 128 * kib;

/// One core makes a pull, and two share the ring's copies. They overlap only once the ring has filled.
constexpr std::uint64_t most_pulled = 256 * kib;

/// The kernel pins each remote segment by itself. No single cost suits all processors: a lone pull beats the ring on
/// Ice Lake and Sapphire Rapids, and has a quarter of its speed within one die of an EPYC.
Cost pull_cost() noexcept {
#ifdef __x86_64__
  if (__builtin_cpu_is("intel") != 0) return {450, 0.65 * ring_cost.ns_per_byte, 350};
#endif
  return {700, 0.12, 350};
}

}  // namespace

Capabilities describe(const Config& config, PullRights pull, bool is_peer_trusted) {
  const std::uint64_t min_chunk = config.min_chunk.value_or(default_min_chunk);
  // To help, the peer needs this end's memory files. It runs on the same kernel, so it most likely can restart too.
  const bool has_help = config.paths.value_or(2) > 1 && is_peer_trusted && can_restart();
  Capabilities lane{.name = "shm",
                    .latency_ns = latency_ns,
                    .frame_route = "shm ring",
                    .immediate_route = "shm mapped",
                    .frame_cost = ring_cost,
                    .max_frame = max_frame,
                    .max_eager = 64 * kib,
                    .packed_frame = 64 * kib,
                    .has_shared_frames = true,
                    .is_peer_trusted = is_peer_trusted,
                    .has_direct_send = true,
                    .has_caching_paths = true,
                    .max_segments = max_iovecs,
                    .max_chunk = std::max<std::uint64_t>(640 * kib, 2 * min_chunk),
                    .path_depth = max_remote_copies / 2,
                    .path_window = std::max<std::uint64_t>(2 * mib, 4 * min_chunk),
                    .hurried_chunk = min_chunk / 2,
                    .paths = {{"this core", "memory", this_core, min_chunk, true},
                              {"peer core", "memory", peer_core, min_chunk, true}},
                    .routes = {},
                    .remarks = {}};
  if (!is_peer_trusted)
    lane.remarks.emplace_back(
        "the peer cannot open this process's /proc/PID/fd, so it maps only regions that are wholly open");
  const bool may_leave_pull = config.shm_copy == ShmCopyChoice::automatic && config.packing != PackingChoice::never &&
                              config.rendezvous_protocol == RendezvousChoice::automatic;
  if (may_leave_pull && pull.here && pull_cost().ns_per_byte < ring_cost.ns_per_byte)
    lane.remarks.emplace_back(
        "with more than 256 KiB under way, heap memory is pulled only if that was measured to be faster");
  constexpr KindSet shared{MemoryKind::shared};
  constexpr KindSet heap{MemoryKind::heap};
  for (const Direction direction : {Direction::write, Direction::read}) {
    lane.routes.push_back({"shm mapped", direction, by_mapping, host_memory, shared, mapped_cost});
    if (has_help) {
      const Cost both = mapped_cost.widened(mapped_cost.ns_per_byte / 2, 2 * min_chunk);
      lane.routes.push_back(
          {"shm mapped, 2 paths", direction, by_mapping, shared, shared, both, this_core, peer_core + 1, true});
    }
    if (has_help && config.shm_copy == ShmCopyChoice::automatic) {
      lane.routes.push_back(
          {"shm peer copies", direction, by_peer_mapping, shared, heap, remote_copy_cost, peer_core, peer_core + 1});
      lane.routes.back().has_trials = true;
    }
    const bool is_read = direction == Direction::read;
    if (is_read ? pull.here : pull.there && can_restart()) {
      const unsigned core = is_read ? this_core : peer_core;
      lane.routes.push_back({"shm pull", direction, by_pull, host_memory, heap,
                             pull_cost().plus(is_read ? 0 : 2 * latency_ns), core, core + 1, false,
                             config.shm_copy == ShmCopyChoice::pull});
      if (may_leave_pull) lane.routes.back().most_under_way = most_pulled;
      lane.routes.back().has_trials = may_leave_pull;
    }
  }
  return lane;
}

}  // namespace weft::detail::shm
