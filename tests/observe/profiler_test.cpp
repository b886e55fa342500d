// Under a profiler, each operation is an NVTX range.
#include <gmock/gmock.h>

#include <cstdlib>
#include <fstream>
#include <map>

#include "support/scratch_folder.hpp"
#include "support/traffic.hpp"

namespace weft::test {
namespace {

using ::testing::IsEmpty;
using ::testing::UnorderedElementsAre;

// NOLINTBEGIN(concurrency-mt-unsafe): no worker runs while the environment changes.
class Profiled : public Pair {
 protected:
  void SetUp() override {
#ifdef WEFT_NVTX_RECORDER
    ::setenv("NVTX_INJECTION64_PATH", WEFT_NVTX_RECORDER, 1);
    ::setenv("TEST_NVTX_LOG", log_.c_str(), 1);
    connect({{"rendezvous_threshold", "64k"}});
    with_b = a->peer.name() + " over " + lane();
    with_a = b->peer.name() + " over " + lane();
#else
    GTEST_SKIP() << "Weft was built without the CUDA Toolkit, which has NVTX";
#endif
  }
  void TearDown() override {
    listener = {};
    a.reset();
    b.reset();
    ::unsetenv("NVTX_INJECTION64_PATH");
    ::unsetenv("TEST_NVTX_LOG");
  }

  struct Ranges {
    std::vector<std::string> open;
    std::vector<std::string> ended;
  };
  /// Their names. It also checks that each is in Weft's domain, and that none ends twice.
  [[nodiscard]] Ranges ranges() const {
    std::map<std::uint64_t, std::string> open;
    Ranges all;
    std::ifstream log{log_};
    std::string event;
    std::string name;
    for (std::uint64_t id = 0; log >> event >> id && std::getline(log, name);) {
      if (event == "start") {
        EXPECT_THAT(name, ::testing::StartsWith(" weft: "));
        open[id] = name.substr(7);
      } else {
        all.ended.push_back(open[id]);
        open.erase(id);
        EXPECT_NE(all.ended.back(), "") << "range " << id << " was not open";
      }
    }
    for (const auto& range : open) all.open.push_back(range.second);
    return all;
  }

  std::string with_a;
  std::string with_b;

 private:
  ScratchFolder folder_;
  std::string log_ = folder_.path() + "/ranges";
};
// NOLINTEND(concurrency-mt-unsafe)

TEST_P(Profiled, EachOperationIsOneRangeWithItsSizePeerAndLane) {
  const Region local = a->memory(Memory::allocated, MiB);
  const Region target = b->memory(Memory::allocated, MiB);
  const RemoteRegion remote = a->import(target);
  must(a->peer.put(local, remote, Signal::note(1)));
  must(b->worker.next_note());
  must(a->peer.put(local.slice(0, 8), remote.slice(0, 8)));
  must(a->peer.read(local.slice(0, 32), remote.slice(0, 32)));
  must(a->peer.swap(remote.slice(0, 8), 1));
  must(a->peer.flush());
  must(when_all(a->peer.send(Tag{1}, local.slice(0, 5)), b->worker.receive(Tag{1}, target)));
  must(when_all(a->peer.send(Tag{1}, local), b->worker.receive(Tag{1}, target)));

  const Ranges all = ranges();
  EXPECT_THAT(all.open, IsEmpty());
  EXPECT_THAT(all.ended,
              UnorderedElementsAre("put 1 MiB to " + with_b, ::testing::MatchesRegex("note .* B from " + with_a),
                                   "put 8 B to " + with_b, "read 32 B from " + with_b, "atomic 8 B to " + with_b,
                                   "flush to " + with_b, "send 5 B to " + with_b, "receive 5 B from " + with_a,
                                   "send 1 MiB to " + with_b, "receive 1 MiB from " + with_a));
}

TEST_P(Profiled, ARangeLastsUntilItsOperationEndsInAnyWay) {
  const Region local = a->memory(Memory::allocated, MiB);
  const Region target = b->memory(Memory::allocated, 64);
  const auto send = [&](std::size_t size) { return a->peer.send(Tag{1}, local.slice(0, size * KiB)); };
  const auto named = [&](int size) { return "send " + std::to_string(size) + " KiB to " + with_b; };
  Future<void> cancelled = send(100);
  Future<void> lost = send(200);
  ASSERT_TRUE(eventually([&] { return ranges().open.size() == 2; }));
  EXPECT_THAT(ranges().open, UnorderedElementsAre(named(100), named(200)));

  cancelled.cancel();
  EXPECT_FALSE(wait(cancelled));
  EXPECT_FALSE(wait(send(300).timeout(1ms)));
  EXPECT_TRUE(fails(a->peer.put(local.slice(0, 1), a->import(target)), Errc::length_mismatch));
  EXPECT_TRUE(fails(a->worker.receive(Tag{2}, local).timeout(1ms), Errc::timed_out));
  catch_up(a->worker);
  EXPECT_THAT(ranges().open, UnorderedElementsAre(named(200)));

  std::ignore = wait(b->peer.close());
  EXPECT_FALSE(wait(lost));
  const Ranges all = ranges();
  EXPECT_THAT(all.open, IsEmpty());
  EXPECT_THAT(all.ended,
              UnorderedElementsAre(named(100), named(200), named(300), "put 0 B to " + with_b, "receive 0 B"));
}

WEFT_ON_EVERY_LINK(Profiled);

}  // namespace
}  // namespace weft::test
