// Sizes, steps and checks that the suites on messages and transfers share.
#pragma once

#include "support/pair.hpp"

#include <array>
#include <vector>

namespace weft::test {

/// Eager on every lane.
inline constexpr std::size_t small_size = 100;
/// Too large for any lane's frame, and so always by rendezvous. Odd, so that the last chunk is a short one.
inline const std::size_t large_size = (emulated ? 256 * KiB : MiB) + 3;
inline const std::array small_and_large{small_size, large_size};
/// Long enough in flight for a test to interfere.
inline const std::size_t long_size = (emulated ? 1 : 4) * MiB;

/// Values for `Pair::advance` that interrupt a transfer before it starts, at several points on its way, and after.
inline constexpr std::array race_steps{0, 1, 2, 3, 5, 8, 16, 64};

/// Returns once the worker has started everything that this thread posted to it.
void catch_up(const Worker& worker);
/// A small and a large message from `sender` reach `receiver` whole.
::testing::AssertionResult delivers(const Endpoint& sender, const Worker& receiver);
/// A probe finds nothing.
::testing::AssertionResult nothing_waits(const Worker& worker, const Match& match = Match::any());
/// The next message that fits `match` has this size, and holds the pattern for `seed`.
::testing::AssertionResult receives(const Worker& worker, const Match& match, std::size_t size, std::uint64_t seed);
/// Waits for each future, and stops at the first that failed.
::testing::AssertionResult all_succeed(std::vector<Future<void>>& futures);

/// Sends patterns, and keeps each payload until its send has completed.
class Sends {
 public:
  Sends() = default;
  Sends(const Sends&) = delete;
  Sends& operator=(const Sends&) = delete;
  /// Gives up what a failed test left unfinished.
  ~Sends();

  Future<void>& add(const Endpoint& peer, Tag tag, std::size_t size, std::uint64_t seed);
  ::testing::AssertionResult finish();

 private:
  std::deque<Bytes> payloads_;
  std::deque<Future<void>> futures_;
};

/// `b` has two peers: `a` on the test's lane, and `other` on another.
class MixedLanes : public Pair {
 protected:
  void SetUp() override;
  Guest* other = nullptr;
};

}  // namespace weft::test
