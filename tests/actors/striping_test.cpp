// How many paths a transfer takes: by its size, by the device's hints, and by the settings.
#include "support/forwarded.hpp"
#include "support/scratch_folder.hpp"
#include "support/setting_refusal.hpp"
#include "support/traffic.hpp"
#include "support/transfer.hpp"

#include <gmock/gmock.h>

#include <algorithm>

namespace weft::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

const std::size_t big = (emulated ? 4 : 16) * MiB;

class Striping : public Pair {
 protected:
  /// Moves one block on a new connection, and returns the initiator's metrics.
  Metrics measure(const Settings& settings, Verb verb, std::size_t size) {
    connect(settings);
    EXPECT_TRUE(Transfer(*a, *b, {verb, Memory::allocated, Memory::allocated}, one_block(size)).run());
    return a->peer.metrics();
  }
};

TEST_P(Striping, ASmallReadTakesOnePath) {
  const Metrics metrics = measure({{"packing", "never"}}, Verb::read, 16 * KiB);
  EXPECT_LE(paths_used(metrics), 1U) << describe(metrics);
  EXPECT_EQ(used(metrics, "read", lane() == "shm" ? "shm mapped" : lane() + " 1 path").bytes, 16 * KiB)
      << describe(metrics);
}

TEST_P(Striping, WithOnePathALargeReadStaysOnIt) {
  const Metrics metrics = measure({{"paths", "1"}, {"max_rails", "1"}}, Verb::read, big);
  EXPECT_LE(paths_used(metrics), 1U) << describe(metrics);
  EXPECT_EQ(used(metrics, "read").bytes, big);
  for (const char* route : {"tcp 2 paths", "verbs 2 paths", "shm mapped, 2 paths"})
    EXPECT_EQ(used(metrics, "read", route).bytes, 0U);
}

TEST_P(Striping, ReadsOfSizesAroundTheChunksArriveWhole) {
  constexpr std::size_t chunk = 4 * KiB;
  connect({{"min_chunk", std::to_string(chunk)}, {"packing", "never"}});
  for (const Memory kind : all_memory) {
    for (const std::size_t size : {chunk, 2 * chunk, 3 * chunk, 256 * KiB, 2 * MiB}) {
      for (const std::size_t near : {size - 1, size, size + 1}) {
        EXPECT_TRUE(Transfer(*a, *b, {Verb::read, kind, kind}, {{1, 2, near}}).run()) << near << " bytes of " << kind;
      }
    }
  }
}

TEST_P(Striping, NoChunkIsBelowTheMinimumSize) {
  constexpr std::size_t chunk = 256 * KiB;
  for (const std::size_t size : {chunk + 1, 2 * chunk - 1, 2 * chunk + 1, 5 * chunk + 7, 16 * chunk + 1}) {
    const Metrics metrics = measure({{"min_chunk", std::to_string(chunk)}, {"paths", "4"}}, Verb::read, size);
    EXPECT_EQ(used(metrics, "read").bytes, size);
    for (const PathMetrics& path : metrics.paths) EXPECT_GE(path.bytes, path.chunks * chunk) << describe(metrics);
  }
}

WEFT_ON_EVERY_LINK(Striping);

using TcpStriping = Striping;

TEST_P(TcpStriping, ALargeReadIsSharedBetweenTwoPaths) {
  const Metrics metrics = measure({}, Verb::read, big);
  EXPECT_EQ(used(metrics, "read", "tcp 2 paths").bytes, big) << describe(metrics);
  const std::vector<PathMetrics> paths = bulk_paths(metrics);
  ASSERT_EQ(paths.size(), 2U);
  EXPECT_EQ(paths_used(metrics), 2U);
  EXPECT_EQ(paths[0].bytes + paths[1].bytes, big) << describe(metrics);
}

TEST_P(TcpStriping, AListIsStripedByItsWholeSize) {
  EXPECT_TRUE(Transfer(*b, *a, {Verb::read}, scattered(256, {32 * KiB})).run());
  EXPECT_EQ(paths_used(b->peer.metrics()), 2U) << describe(b->peer.metrics());
}

TEST_P(TcpStriping, ThePathsOfADeviceDoNotCountAgainstTheRails) {
  for (const std::size_t paths : {3, 8}) {
    const Metrics metrics = measure({{"paths", std::to_string(paths)}, {"max_rails", "1"}}, Verb::read, big);
    EXPECT_EQ(paths_used(metrics), paths) << describe(metrics);
    for (const PathMetrics& path : metrics.paths) EXPECT_EQ(path.rail, "lo");
  }
}

TEST_P(TcpStriping, SixtyFourPathsWork) { EXPECT_EQ(paths_up(measure({{"paths", "64"}}, Verb::read, big)), 64U); }

WEFT_ON_LINKS(TcpStriping, links("tcp"));

/// Loopback is given the hints of a device that reads best over four paths.
class FourReadPaths : public Striping {
 protected:
  Settings hinted(const std::string& more_hints = {}) {
    return {{"hints_file", folder_.write("hints", "[wide]\nname = lo\npaths = 2\nread_paths = 4\n" + more_hints)}};
  }

  /// Sends one large message on a new connection.
  void send_by(const char* protocol) {
    connect(hinted().set("rendezvous_protocol", protocol));
    Sends sends;
    sends.add(a->peer, Tag{1}, big, 1);
    EXPECT_TRUE(receives(b->worker, Tag{1}, big, 1));
    EXPECT_TRUE(sends.finish());
  }

 private:
  ScratchFolder folder_;
};

TEST_P(FourReadPaths, SizePicksBetweenTheTwoPathAndTheFourPathRead) {
  std::vector<std::size_t> widths;
  for (std::size_t size = 128 * KiB; size <= big; size *= 2) {
    widths.push_back(paths_used(measure(hinted(), Verb::read, size)));
  }
  EXPECT_TRUE(std::ranges::is_sorted(widths)) << ::testing::PrintToString(widths);
  EXPECT_THAT(widths, ::testing::Contains(2U));
  EXPECT_EQ(widths.back(), 4U);
  EXPECT_THAT(a->peer.explain(), AllOf(HasSubstr("2 paths"), HasSubstr("4 paths")));
}

TEST_P(FourReadPaths, PutsStayOnTwoPaths) {
  const Metrics metrics = measure(hinted(), Verb::put, big);
  EXPECT_EQ(paths_up(metrics), 4U);
  EXPECT_EQ(paths_used(metrics), 2U) << describe(metrics);
}

TEST_P(FourReadPaths, ARendezvousThatReadsTakesFourPaths) {
  send_by("read");
  EXPECT_EQ(paths_used(b->peer.metrics()), 4U) << describe(b->peer.metrics());
}

TEST_P(FourReadPaths, ARendezvousThatSendsStaysOnTwoPaths) {
  send_by("direct");
  EXPECT_EQ(paths_used(a->peer.metrics()), 2U) << describe(a->peer.metrics());
}

TEST_P(FourReadPaths, TheHintedMinimumChunkLimitsThePaths) {
  const Metrics metrics = measure(hinted("min_chunk = 8388608\n"), Verb::read, big);
  EXPECT_LE(paths_used(metrics), 2U) << describe(metrics);
}

TEST_P(FourReadPaths, AnExplicitSettingWinsOverTheHints) {
  for (const std::size_t paths : {1, 3, 6}) {
    const Metrics metrics = measure(hinted().set("paths", std::to_string(paths)), Verb::read, big);
    EXPECT_EQ(paths_up(metrics), paths);
    EXPECT_EQ(paths_used(metrics), paths) << describe(metrics);
  }
}

WEFT_ON_LINKS(FourReadPaths, links("tcp"));

TEST(PathAndRailCounts, OutsideOneToSixtyFourAreRefusedWhenTheContextIsMade) {
  for (const char* name : {"WEFT_PATHS", "WEFT_MAX_RAILS"}) {
    for (const char* value : {"0", "65", "255", "256", "300", "inf"}) {
      const Settings settings{{name, value}};
      EXPECT_THAT(setting_refusal([&] { const Context context{settings}; }),
                  AllOf(HasSubstr(name), HasSubstr(value), HasSubstr("64")));
    }
    for (const char* value : {"1", "64", "auto"}) {
      EXPECT_TRUE(succeeds(attempt([&] { const Context context{Settings{{name, value}}}; })));
    }
  }
}

}  // namespace
}  // namespace weft::test
