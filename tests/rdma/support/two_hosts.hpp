// The fixture for two machines: an inline worker here, and the far end on the host that --peer names.
#pragma once

#include "rdma/support/far_end.hpp"
#include "rdma/support/rig.hpp"
#include "rdma/support/verbs_pair.hpp"

namespace weft::test {

enum class End : std::uint8_t { near, far };
inline End sender_of(Verb verb) { return verb == Verb::put ? End::near : End::far; }

class TwoHosts : public ::testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  /// Starts both ends afresh, and connects. Only verbs is allowed, unless the settings say otherwise.
  Result<void> try_connect(const Settings& here, const Settings& there);
  /// The same, and it must succeed. In the rig it also waits for both rails.
  void connect(const Settings& both = {});
  [[nodiscard]] const Endpoint& peer() const { return near->peer; }
  [[nodiscard]] bool eventually(const std::function<bool()>& condition) const;
  /// Both paths of each of the rig's rails come up.
  [[nodiscard]] ::testing::AssertionResult all_rails_come_up() const;

  /// Gives the far end one of the orders in far_end.hpp, over a link that is not in trouble.
  std::string order(const std::string& text) const;  // NOLINT(modernize-use-nodiscard)
  void begin(Fault fault, End end, int rail) { change(fault, end, rail, true); }
  void mend(Fault fault, End end, int rail) { change(fault, end, rail, false); }

  /// Gives the source a new pattern.
  void prepare(Verb verb);
  /// Moves all of the far end's memory. A put carries a signal.
  [[nodiscard]] Future<void> start(Verb verb) const;
  /// On a new connection, starts a transfer whose share on `rail` sticks part of the way, however fast the hosts are.
  void start_and_choke(Verb verb, int rail, Future<void>& transfer);
  /// The destination holds the whole pattern now.
  [[nodiscard]] bool is_complete(Verb verb) const;
  /// The transfer succeeds with every byte in place. A put's signal comes once, and not before its data.
  ::testing::AssertionResult finishes(Verb verb, Future<void>& transfer);
  /// All of that, for a put and for a read.
  ::testing::AssertionResult puts_and_reads();
  /// A small and a large message come back whole.
  ::testing::AssertionResult echoes();
  /// Kills the far end amid reads, a put and a receive.
  void expect_kill_to_fail_everything();

  std::optional<Side> near;
  Region local;
  RemoteRegion far_memory;
  RemoteRegion far_word;

 private:
  void change(Fault fault, End end, int rail, bool is_on);

  std::uint64_t seed_ = 0;
  std::uint64_t signals_ = 0;
  std::optional<int> troubled_rail_;
};

/// For the tests that break links.
class TwoHostsInRig : public TwoHosts {
 protected:
  void SetUp() override;
};

}  // namespace weft::test
