// A peer's metrics, as the worker keeps them.
#pragma once

#include <weft/metrics.hpp>

#include <list>

#include "actors/peer/frames.hpp"

namespace weft::detail {

struct Tally {
  std::uint64_t operations = 0;
  std::uint64_t bytes = 0;

  void count(std::uint64_t size) noexcept {
    ++operations;
    bytes += size;
  }
};

void add_rdma(RdmaMetrics& sum, const RdmaMetrics& more) noexcept;

class Tallies {
 public:
  /// The reference stays good, so that a fast path can keep it.
  Tally& of(Protocol protocol, std::string_view route);
  /// Adds everything but paths.
  void add_to(Metrics& metrics) const;

  Tally received;
  Tally unexpected;
  std::uint64_t list_segments = 0;
  std::uint64_t errors = 0;
  std::uint64_t fallbacks = 0;
  std::uint64_t paths_lost = 0;
  RdmaMetrics rdma;  ///< Of lanes that are gone.

 private:
  struct Entry {
    Protocol protocol;
    std::string route;
    Tally tally;
  };
  std::list<Entry> entries_;
};

}  // namespace weft::detail
