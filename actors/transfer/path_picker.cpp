// Estimating each path's rate from its completions, and picking the path that would finish a chunk first.
#include "actors/transfer/path_picker.hpp"

#include <limits>

#include "engine/support/system.hpp"

namespace weft::detail {
namespace {

/// A path is given about this much time's worth of work, or more if its round trip is long.
constexpr double horizon_ns = 25e6;
constexpr double decay = 0.85;
/// A path that looks slow is measured afresh after resting for this many of its smallest chunks' time. So one bad
/// sample does not retire it, and trying it again costs a few percent at worst.
constexpr double rest_in_chunks = 64;

using Nanoseconds = std::chrono::duration<double, std::nano>;

double rate_of(const PathPicker::Load& load) { return load.recent_ns > 0 ? load.recent_bytes / load.recent_ns : 0; }

}  // namespace

std::uint64_t PathPicker::long_window(std::size_t path, const Demand& demand) const noexcept {
  const std::uint64_t volume = loads_[path].volume.bytes();
  return std::min(volume + (demand.is_hurried ? volume / 2 : volume), lane_.long_path_window);
}

bool PathPicker::has_room(std::size_t path, const Demand& demand) const noexcept {
  const Load& load = loads_[path];
  if (load.chunks < lane_.long_path_depth && load.bytes < long_window(path, demand)) return true;
  return load.chunks < lane_.path_depth && load.bytes < window(path, demand);
}

std::uint64_t PathPicker::window(std::size_t path, const Demand& demand) const noexcept {
  const Load& load = loads_[path];
  const double worth =
      rate_of(load) * (demand.is_hurried ? 1.5 * load.quickest_ns : std::max(horizon_ns, 4 * load.quickest_ns));
  const std::uint64_t least = demand.is_hurried ? lane_.hurried_chunk : lane_.paths[path].min_chunk;
  const auto most = static_cast<double>(lane_.path_window);
  return std::max({static_cast<std::uint64_t>(std::min(worth, most)), 2 * least, long_window(path, demand)});
}

std::uint64_t PathPicker::chunk_size(std::size_t path, const Demand& demand, unsigned paths) const noexcept {
  if (demand.is_hurried) return std::min(lane_.hurried_chunk, demand.left);
  const std::uint64_t least = std::min(lane_.paths[path].min_chunk, lane_.max_chunk);
  if (demand.left <= least) return demand.left;
  const std::uint64_t share =
      demand.is_striped ? demand.total / paths + (demand.total % paths != 0 ? 1 : 0) : demand.total;
  const std::uint64_t size = std::clamp(std::min(share, window(path, demand) / 2), least, lane_.max_chunk);
  if (demand.left >= size + least) return size;
  // What would be left over is below the minimum, so it goes along, or is made up to the minimum.
  return demand.left <= lane_.max_chunk ? demand.left : demand.left - least;
}

std::optional<PathPicker::Pick> PathPicker::pick_round_robin(const Demand& demand) const noexcept {
  const std::uint64_t paths = loads_.size();
  const std::uint64_t room = round_up(demand.total, paths * lane_.max_chunk);
  const std::uint64_t chunks = room / lane_.max_chunk;
  const std::uint64_t even_size = demand.total / chunks;
  const std::uint64_t above_least = even_size - std::min(even_size, lane_.paths[0].min_chunk);
  const std::uint64_t whole = std::min(demand.total + std::min(demand.head_start, above_least), room);
  const std::uint64_t done = whole - demand.left;
  const std::uint64_t index = ((done + 1) * chunks - 1) / whole;
  const auto path = static_cast<std::uint32_t>(index % paths);
  if (loads_[path].chunks >= lane_.path_depth || loads_[path].bytes >= lane_.path_window) return std::nullopt;
  return Pick{path, (index + 1) * whole / chunks - done};
}

std::optional<PathPicker::Pick> PathPicker::pick(const Demand& demand) {
  if (demand.is_round_robin) return pick_round_robin(demand);
  const auto is_allowed = [&](const Path& path) {
    return path.is_up && (demand.rails & rail_bit(path.rail_index)) != 0;
  };
  const auto is_wanted = [&](const Path& path) {
    return is_allowed(path) && path.rank >= demand.first_rank && path.rank < demand.end_rank;
  };
  const bool takes_any = std::ranges::none_of(lane_.paths, is_wanted);
  const auto is_usable = [&](std::size_t path) {
    return takes_any ? is_allowed(lane_.paths[path]) : is_wanted(lane_.paths[path]);
  };

  unsigned paths = 0;
  std::uint32_t last = 0;
  for (std::uint32_t path = 0; path < loads_.size(); ++path) {
    if (!is_usable(path)) continue;
    ++paths;
    last = path;
  }
  if (paths == 1) {
    if (!has_room(last, demand)) return std::nullopt;
    return Pick{last, chunk_size(last, demand, paths)};
  }

  double best_rate = 0;
  for (std::size_t path = 0; path < loads_.size(); ++path) {
    if (is_usable(path)) best_rate = std::max(best_rate, rate_of(loads_[path]));
  }
  if (best_rate == 0) best_rate = 1;

  constexpr double never = std::numeric_limits<double>::infinity();
  std::optional<Pick> choice;
  double choice_ns = never;
  double soonest_ns = never;
  auto all_bytes = static_cast<double>(demand.backlog);
  double all_rate = 0;
  for (std::uint32_t path = 0; path < loads_.size(); ++path) {
    if (!is_usable(path)) continue;
    Load& load = loads_[path];
    const double rested_bytes = Nanoseconds{latest_ - load.last_done}.count() * rate_of(load);
    if (load.chunks == 0 && rate_of(load) < best_rate / 2 &&
        rested_bytes > rest_in_chunks * static_cast<double>(lane_.paths[path].min_chunk)) {
      load.forget_rate();
    }
    const double rate = rate_of(load) > 0 ? rate_of(load) : best_rate;
    const std::uint64_t size = chunk_size(path, demand, paths);
    const double done_ns = static_cast<double>(load.bytes + size) / rate;
    all_bytes += static_cast<double>(load.bytes);
    all_rate += rate;
    soonest_ns = std::min(soonest_ns, done_ns);
    if (!has_room(path, demand) || done_ns >= choice_ns) continue;
    choice = {path, size};
    choice_ns = done_ns;
  }
  // This core never idles for the peer's, however much faster that has been, since the peer may not be running.
  if (choice && lane_.has_caching_paths && choice->path == 0 && loads_[0].chunks == 0) return choice;
  if (!choice || choice_ns > std::max(soonest_ns, all_bytes / all_rate)) return std::nullopt;
  return choice;
}

void PathPicker::on_start(std::uint32_t path, std::uint64_t bytes) noexcept {
  loads_[path].bytes += bytes;
  ++loads_[path].chunks;
}

void PathPicker::on_end(std::uint32_t path, std::optional<std::uint32_t> finisher, std::uint64_t bytes,
                        TimePoint started, TimePoint now) noexcept {
  Load& load = loads_[path];
  load.bytes -= bytes;
  --load.chunks;
  latest_ = now;
  if (!finisher) return;
  loads_[*finisher].total_bytes += bytes;
  ++loads_[*finisher].total_chunks;
  // A chunk that turns out to have landed before its path died has waited for the time-out, which would make the path
  // look slow long after its return.
  if (*finisher != path || !lane_.paths[path].is_up) return;

  const double busy_ns = Nanoseconds{now - std::max(started, std::exchange(load.last_done, now))}.count();
  const double whole_ns = Nanoseconds{now - started}.count();
  load.recent_bytes = load.recent_bytes * decay + static_cast<double>(bytes);
  load.recent_ns = load.recent_ns * decay + std::max(busy_ns, 1.0);
  load.quickest_ns = load.quickest_ns > 0 ? std::min(load.quickest_ns, whole_ns) : whole_ns;
  if (const auto trip_ns = static_cast<std::uint64_t>(load.quickest_ns); trip_ns >= long_round_trip_ns) {
    load.volume.count(bytes, static_cast<std::uint64_t>(now.time_since_epoch() / std::chrono::nanoseconds{1}), trip_ns);
  } else {
    load.volume = {};
  }
}

void PathPicker::on_change() {
  loads_.resize(lane_.paths.size());
  for (std::size_t path = 0; path < loads_.size(); ++path) {
    if (!lane_.paths[path].is_up) loads_[path].forget_rate();
  }
}

}  // namespace weft::detail
