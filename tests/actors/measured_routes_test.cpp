// An endpoint times its own transfers in frames and on the lane's route. Which is faster is not the tests' business.
#include "support/traffic.hpp"
#include "support/transfer.hpp"

#include <gmock/gmock.h>

#include <cstring>

namespace weft::test {
namespace {

class MeasuredRoutes : public Pair {
 protected:
  static constexpr std::size_t in_flight = 32;
  /// A first trial has ended within some forty laps of 2 MiB, in which each transfer counts for 8 KiB more.
  static std::size_t bursts_for_a_trial(std::size_t size) { return 64 * (2 * MiB / (size + 8 * KiB) / in_flight + 1); }

  void SetUp() override {
    connect({{"packing", "never"}, {"shm_copy", "pull"}});
    EXPECT_TRUE(Transfer(*a, *b, {Verb::put}, one_block(64 * KiB)).run());
    if (used(a->peer.metrics(), "put", frames_route(lane())).bytes != 0) GTEST_SKIP() << "the owner does not pull here";
  }

  [[nodiscard]] bool says(const std::string& words) const { return a->peer.explain().find(words) != std::string::npos; }

  /// Calls `burst` until the endpoint has timed both ways, or for as long as that should take.
  bool is_measured(const std::string& protocol, std::size_t size, const std::function<void()>& burst) {
    const std::string line = "  " + protocol + " of " + std::to_string(size / KiB) + " KiB to ";
    for (std::size_t count = 0; count < bursts_for_a_trial(size) && !says(line); ++count) burst();
    return says(line);
  }
  bool is_measured(Verb verb, std::size_t size) {
    const Transfer all{*a, *b, {verb}, one_block(in_flight * size)};
    return is_measured(name_of(verb), size, [&] {
      std::vector<Future<>> futures;
      for (std::size_t at = 0; at < all.size(); at += size) {
        all.destination()[at + size - 1] = std::byte{0};
        const std::array element{Element{all.local.slice(at, size), all.key.slice(at, size)}};
        futures.push_back(post(a->peer, verb, element));
      }
      EXPECT_TRUE(all_succeed(futures));
      EXPECT_EQ(std::memcmp(all.destination().data(), all.source().data(), all.size()), 0);
    });
  }
  void expect_both_ways(const Metrics& metrics, const std::string& protocol) const {
    const std::uint64_t packed = used(metrics, protocol, frames_route(lane())).bytes;
    EXPECT_GT(packed, 0U) << describe(metrics);
    EXPECT_LT(packed, used(metrics, protocol).bytes) << describe(metrics);
  }
};

// The second size would have no trial if small transfers that go both ways hurried the worker.
TEST_P(MeasuredRoutes, PutsAndReadsArriveWholeThroughATrialAndItsVerdictIsTold) {
  for (const Verb verb : all_verbs) {
    connect({{"fallback", "error"}});
    settle();
    if (says("the link is long")) GTEST_SKIP() << "this machine is so busy that loopback passes for a long link";
    EXPECT_TRUE(says("measured on this endpoint: nothing yet"));
    for (const std::size_t size : {16 * KiB, 32 * KiB}) EXPECT_TRUE(is_measured(verb, size)) << a->peer.explain();
    expect_both_ways(a->peer.metrics(), name_of(verb));
    EXPECT_THAT(a->peer.explain(), ::testing::ContainsRegex("several at once: takes .* GB/s., not .* GB/s."));
  }
}

TEST_P(MeasuredRoutes, AWayThatIsForcedHasNoTrials) {
  connect({{"packing", "always"}});
  EXPECT_FALSE(is_measured(Verb::read, 32 * KiB));
  EXPECT_EQ(used(a->peer.metrics(), "read", frames_route(lane())).bytes, used(a->peer.metrics(), "read").bytes);
  connect({{"packing", "never"}});
  EXPECT_FALSE(is_measured(Verb::read, 32 * KiB));
  EXPECT_EQ(used(a->peer.metrics(), "read", frames_route(lane())).bytes, 0U);
}

WEFT_ON_LINKS(MeasuredRoutes, (std::vector<Link>{{"shm", Mode::inline_progress}, {"tcp", Mode::inline_progress}}));

using MeasuredRendezvous = MeasuredRoutes;

TEST_P(MeasuredRendezvous, TheReceiverTriesThePullAndTheRing) {
  constexpr std::size_t size = 64 * KiB;
  connect({{"rendezvous_threshold", std::to_string(size)}});
  const Region source = b->filled(Memory::heap, size, 1);
  const Region target = a->memory(Memory::heap, size);
  EXPECT_TRUE(is_measured("rendezvous read", size, [&] {
    for (std::size_t count = 0; count < in_flight; ++count) {
      target.bytes().back() = std::byte{0};
      Future<> send = b->peer.send(Tag{1}, source);
      must(a->worker.receive(Tag{1}, target));
      must(send);
      EXPECT_EQ(std::memcmp(target.bytes().data(), source.bytes().data(), size), 0);
    }
  })) << a->peer.explain();
  expect_both_ways(a->peer.metrics(), "rendezvous read");
}

WEFT_ON_LINKS(MeasuredRendezvous, (std::vector<Link>{{"shm", Mode::inline_progress}}));

}  // namespace
}  // namespace weft::test
