// Learns from an endpoint's real transfers whether frames or the lane's own route moves them faster. No constant can
// say: it depends on the machine, on what is in flight, and on whether the memory is in a cache.
//
// Transfers are counted off in laps. Now and then a class that carries much of the traffic has a trial: some laps are
// timed as it goes now, and some with it going the other way. The clock runs only while a transfer is under way, and
// counts for all of them. So the figure is latency for transfers that go one at a time, and throughput for a stream.
#pragma once

#include <array>
#include <span>

#include "actors/wire/frames.hpp"
#include "engine/support/containers.hpp"
#include "engine/support/system.hpp"

namespace weft::detail {

/// Transfers that should all go the same way.
struct TransferClass {
  Protocol protocol{};
  MemoryKind local{}, remote{};
  std::uint8_t size_bits = 0;   ///< They have from `1 << size_bits` bytes up to twice that.
  std::uint8_t piece_bits = 0;  ///< The same for a list's mean segment, and otherwise 0.
  bool has_company = false;     ///< Transfers have lately overlapped.

  bool operator==(const TransferClass&) const = default;
};

class RouteTrials {
 public:
  /// Smaller transfers go by the constants, since keeping count would show in their speed.
  static constexpr std::uint64_t least_bytes = 2 * kib;

  /// A transfer keeps this from `begin` to `end`.
  struct Ticket {
    TransferClass of;
    bool is_open = false;
    bool is_packed = false;
  };
  struct Verdict {
    TransferClass of;
    bool is_packed = false;
    std::uint32_t laps_to_rest = 0;
    float lead = 1;  ///< The other way's time over this one's. Earlier trials count for half.
    float packed_gb_per_s = 0, routed_gb_per_s = 0;  ///< In the last trial.
  };

  explicit RouteTrials(std::uint64_t (*now_ns)() = rough_time_ns) noexcept : now_ns_(now_ns) {}

  /// `is_packed` is what the constants say. The ticket says which way to take.
  Ticket begin(Protocol protocol, MemoryKind local, MemoryKind remote, std::uint64_t bytes, std::size_t segments,
               bool is_packed) noexcept;
  void end(Ticket& ticket, std::uint64_t bytes, bool has_succeeded);
  /// Call it when the routes have changed.
  void forget_verdicts() noexcept { verdicts_.clear(); }

  [[nodiscard]] std::span<const Verdict> verdicts() const noexcept { return verdicts_; }

 private:
  enum class Stage : std::uint8_t { resting, own_way, other_way };
  static constexpr std::uint8_t lone_run_to_trust = 16;
  /// Between trials, and before the first, so that a short connection has none.
  static constexpr std::uint8_t least_rest = 24;

  [[nodiscard]] Verdict* find(const TransferClass& of) noexcept;
  void count_time() noexcept;
  void consider(const Ticket& ticket, std::uint64_t bytes) noexcept;
  void on_timed_lap(float cost);
  void conclude(float other_cost);

  std::uint64_t (*now_ns_)();
  PoolVector<Verdict> verdicts_;

  // Amounts are in work: a transfer's bytes, and some more for its fixed cost.
  std::uint64_t under_way_ = 0;
  std::uint64_t peak_ = 0;  // Of `under_way_`, in this lap.
  std::uint64_t lap_work_ = 0;
  std::int32_t lap_transfers_ = 0;
  std::uint8_t lone_run_ = lone_run_to_trust;
  Stage stage_ = Stage::resting;
  std::uint8_t laps_ = 0;  // In this stage.

  // Of the trial. A cost is a lap's time for each unit of work.
  Ticket tried_;
  float bytes_per_work_ = 0;
  float own_cost_ = 0;
  float lost_laps_ = 0;
  std::array<float, 8> costs_{};
  std::int64_t majority_ = 0;  // Not negative if the class has had a third of the work.
  std::uint64_t most_at_stake_ = 0;
  std::uint64_t lap_ns_ = 0, counted_until_ns_ = 0;
};

}  // namespace weft::detail
