// The fixture for one machine: two inline workers in this process, joined by its RDMA ports.
#pragma once

#include "rdma/support/card.hpp"
#include "rdma/support/machine.hpp"
#include "simulated_verbs/control.hpp"
#include "support/traffic.hpp"
#include "support/transfer.hpp"

#include <gmock/gmock.h>

namespace weft::test {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

/// For each rail that has any, how many of its queue pairs are up, and how many bytes they were given.
std::map<std::string, std::size_t> queue_pairs_up(const Metrics& metrics);
std::map<std::string, std::uint64_t> bytes_by_rail(const Metrics& metrics);

/// Drives this one worker until `condition` holds. False at the deadline.
[[nodiscard]] bool drive_until(const Worker& worker, const std::function<bool()>& condition);

/// The endpoint has counted a fallback, and explains it with these words.
::testing::AssertionResult fell_back(const Endpoint& peer, std::string_view words);

/// Nothing is connected when a test starts, so that it can choose its card and its settings first.
class VerbsPair : public Pair {
 protected:
  void SetUp() override;

  /// Connects, and waits for that many rails: by default, as many as `auto` gives here. Begins a new card log.
  /// Returns the log of the set-up.
  CardLog connect_rails(const Settings& both = {}, std::size_t rails = 2) { return connect_rails(both, both, rails); }
  CardLog connect_rails(const Settings& for_a, const Settings& for_b, std::size_t rails);
  /// The outcome of connecting two new sides.
  Result<Endpoint> try_connect(const Settings& for_a, const Settings& for_b);

  /// One block, each way, from `a` and by the card.
  ::testing::AssertionResult puts_and_reads(std::size_t size = 300 * KiB);

  std::vector<RdmaPort> ports;
};

/// For the suites named Simulated*, which need the cards of tests/simulated_verbs.
class SimulatedPair : public VerbsPair {
 protected:
  void SetUp() override;
};

}  // namespace weft::test

#define WEFT_ON_VERBS(suite)                                                                               \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values(::weft::test::Link{"verbs", Mode::inline_progress}), \
                           ::weft::test::link_name)
