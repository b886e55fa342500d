// Decides which path takes the next chunk, and how large that chunk is. It reads no clock and touches no lane.
//
// Paths take chunks as they finish earlier ones, and each is weighed by its own completions: a link's nominal speed
// says nothing of a rate limit or a busy neighbour. Near the end of the work, a slow path is passed over if the
// others would be done before it.
#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <vector>

#include "actors/wire/round_trip_volume.hpp"
#include "transports/api/capabilities.hpp"

namespace weft::detail {

class PathPicker {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;

  struct Demand {
    std::uint64_t total;    ///< Bytes in the whole transfer.
    std::uint64_t left;     ///< Of those, not yet started.
    std::uint64_t backlog;  ///< Not yet started, over all transfers.
    unsigned first_rank;
    unsigned end_rank;
    bool is_striped;
    bool is_round_robin = false;   ///< Equal chunks go to the paths in turn, whatever their speed.
    std::uint64_t head_start = 0;  ///< In round robin, the first path counts as having had so many bytes already.
    bool is_hurried = false;       ///< Chunks are small, and a path gets only what keeps it busy.
    RailSet rails = all_rails;
  };
  struct Pick {
    std::uint32_t path;
    std::uint64_t bytes;
  };
  struct Load {
    std::uint64_t bytes = 0;  ///< In flight.
    unsigned chunks = 0;
    std::uint64_t total_bytes = 0;
    std::uint64_t total_chunks = 0;

    // These sums decay, so that their ratio is the recent rate even when completions come in bursts.
    double recent_bytes = 0;
    double recent_ns = 0;
    double quickest_ns = 0;
    TimePoint last_done;
    RoundTripVolume volume;  ///< Only on a long path.

    void forget_rate() noexcept { recent_bytes = recent_ns = quickest_ns = 0; }
  };

  explicit PathPicker(const Capabilities& lane) : lane_(lane), loads_(lane.paths.size()) {}

  /// Nothing if the work should wait for a completion, or for a path to come up.
  std::optional<Pick> pick(const Demand& demand);
  void on_start(std::uint32_t path, std::uint64_t bytes) noexcept;
  /// `finisher` is the path that did the work, or nothing if the chunk failed.
  void on_end(std::uint32_t path, std::optional<std::uint32_t> finisher, std::uint64_t bytes, TimePoint started,
              TimePoint now) noexcept;
  /// Call it after the lane's paths have changed.
  void on_change();

  [[nodiscard]] bool is_idle() const noexcept {
    return std::ranges::all_of(loads_, [](const Load& load) { return load.chunks == 0; });
  }
  [[nodiscard]] std::uint64_t bytes_in_flight() const noexcept {
    std::uint64_t bytes = 0;
    for (const Load& each : loads_) bytes += each.bytes;
    return bytes;
  }
  [[nodiscard]] const Load& load(std::size_t path) const noexcept { return loads_[path]; }

 private:
  [[nodiscard]] std::optional<Pick> pick_round_robin(const Demand& demand) const noexcept;
  [[nodiscard]] std::uint64_t long_window(std::size_t path, const Demand& demand) const noexcept;
  [[nodiscard]] bool has_room(std::size_t path, const Demand& demand) const noexcept;
  [[nodiscard]] std::uint64_t window(std::size_t path, const Demand& demand) const noexcept;
  [[nodiscard]] std::uint64_t chunk_size(std::size_t path, const Demand& demand, unsigned paths) const noexcept;

  const Capabilities& lane_;
  std::vector<Load> loads_;
  TimePoint latest_;
};

}  // namespace weft::detail
