// Selection by cost: a pure function from what the lanes say of themselves to the protocol for each size.
#pragma once

#include <memory>

#include "actors/selection/route_trials.hpp"
#include "engine/settings/config.hpp"

namespace weft::detail {

/// One way to move a transfer's bytes: a lane's route, or packed into frames.
struct RouteChoice {
  Route route;
  std::size_t lane = 0;
  bool is_packed = false;

  bool operator==(const RouteChoice&) const = default;
};

/// One way to carry out a rendezvous, with its cost from the match on.
struct ProtocolChoice {
  Protocol protocol;
  std::string route;
  Cost cost;

  bool operator==(const ProtocolChoice&) const = default;
};

struct SizeRange {
  std::uint64_t from;  ///< It lasts until the next range begins.
  std::size_t line;
};

/// From `from` bytes upwards, for transfers of one segment. Among equals the earlier line wins.
std::vector<SizeRange> lowest_lines(std::span<const Cost> lines, std::uint64_t from = 0);

class RouteSelector {
 public:
  /// What a transfer may choose from: all that `WEFT_PACKING` allows, only routes of lanes, or only frames.
  enum class Limit : std::uint8_t { as_set, to_routes, to_frames };

  RouteSelector() = default;
  /// Frames travel on the first lane.
  RouteSelector(std::span<const Capabilities* const> lanes, const Config& config);

  /// The cheapest way for a transfer. Frames stand in where there is no route, or for GPU memory, staging.
  [[nodiscard]] const RouteChoice& choose(Direction direction, MemoryKind local, MemoryKind remote, std::uint64_t bytes,
                                          std::size_t segments, Limit limit = Limit::as_set) const noexcept;
  /// The routes that go ahead of `choose`'s, in order, if their lane says that they suit the transfer.
  [[nodiscard]] std::span<const RouteChoice> conditional_choices(Direction direction, MemoryKind local,
                                                                 MemoryKind remote,
                                                                 Limit limit = Limit::as_set) const noexcept {
    if (limit == Limit::to_frames || packing_ == PackingChoice::always) return {};
    return tables_->conditional_choices[index(direction)][index(local)][index(remote)];
  }
  /// The protocol by which a receiver gets a payload. `is_unregistered` says that its buffer lies in no region.
  [[nodiscard]] Protocol choose_rendezvous(MemoryKind source, MemoryKind destination, std::uint64_t bytes,
                                           bool can_fetch, bool is_unregistered = false) const noexcept;

  /// Messages smaller than this go eagerly.
  [[nodiscard]] std::uint64_t eager_below(MemoryKind source) const noexcept { return eager_below_[index(source)]; }
  /// Messages smaller than this go eagerly from any kind of host memory.
  [[nodiscard]] std::uint64_t always_eager_below() const noexcept { return always_eager_below_; }
  /// Whether a sender should open its buffer for the receiver to read.
  [[nodiscard]] bool offers_window(std::uint64_t bytes, MemoryKind source, bool is_unregistered) const noexcept {
    if (forced_ != RendezvousChoice::automatic) return forced_ == RendezvousChoice::read;
    return source == MemoryKind::cuda || (bytes >= always_eager_below_ && !is_better_copied(bytes, is_unregistered));
  }

  /// The table, for `explain()`, and what has been measured since.
  [[nodiscard]] std::string describe(bool with_gpus = false) const;
  [[nodiscard]] std::string describe(std::span<const RouteTrials::Verdict> verdicts, bool is_link_long) const;

 private:
  template <class T>
  using ByKinds = std::array<std::array<T, memory_kinds>, memory_kinds>;
  struct Tables {
    /// The first of each is the last resort, which always works: frames, or staging for GPU memory.
    std::array<ByKinds<std::vector<RouteChoice>>, 2> choices;
    std::array<ByKinds<std::vector<RouteChoice>>, 2> conditional_choices;
    ByKinds<std::vector<ProtocolChoice>> rendezvous;

    bool operator==(const Tables&) const = default;
  };
  /// They take 8 KiB, and most endpoints of a process have the same. This gives equal ones that are in use already.
  static std::shared_ptr<const Tables> share(std::shared_ptr<const Tables> made);

  static std::size_t index(MemoryKind kind) noexcept { return static_cast<std::size_t>(kind) % memory_kinds; }
  static std::size_t index(Direction direction) noexcept { return static_cast<std::size_t>(direction); }

  [[nodiscard]] bool is_better_copied(std::uint64_t bytes, bool is_unregistered) const noexcept {
    return is_unregistered && bytes < least_bare_window_ && forced_ == RendezvousChoice::automatic;
  }

  [[nodiscard]] std::span<const RouteChoice> choices(Direction direction, MemoryKind local, MemoryKind remote,
                                                     Limit limit) const noexcept;
  static void add_choices(Tables& tables, std::span<const Capabilities* const> lanes, Direction direction,
                          MemoryKind local, MemoryKind remote);
  void add_rendezvous(Tables& tables, const Capabilities& messages, MemoryKind source, MemoryKind destination) const;
  [[nodiscard]] std::uint64_t break_even(MemoryKind source) const;

  std::uint64_t always_eager_below_ = 0;
  std::uint64_t least_bare_window_ = 0;
  std::array<std::uint64_t, memory_kinds> eager_below_{};
  RendezvousChoice forced_ = RendezvousChoice::automatic;
  PackingChoice packing_ = PackingChoice::automatic;
  std::shared_ptr<const Tables> tables_;

  ProtocolChoice eager_{};
  double announcement_ns_ = 0;
  std::string threshold_reason_;
};

}  // namespace weft::detail
