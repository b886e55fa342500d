// The public API on each provider, between real processes: what moves, and what a stopped or killed peer leaves.
#include "fabric/support.hpp"

#include <csignal>
#include <filesystem>

namespace weft::test {
namespace {

TEST(FabricChoice, AMachineWithoutACardLoadsNoLibfabric) {
  if (with_fabric || std::filesystem::exists("/sys/bus/pci/drivers/efa") || std::filesystem::exists("/sys/class/cxi"))
    GTEST_SKIP() << "this run has a provider";
  const std::vector<TransportInfo> rows = Context{}.transports();
  EXPECT_FALSE(std::ranges::find(rows, "fabric", &TransportInfo::name)->usable);
  EXPECT_EQ(libfabric_symbol("fi_getinfo"), nullptr);
}

TEST(FabricChoice, AProviderThatIsNamedAndMissingIsAnError) {
  if (!with_fabric) GTEST_SKIP() << why_no_provider;
  EXPECT_TRUE(fails(attempt([] { const Context context{{{"fabric_provider", "unheard_of"}}}; }), Errc::invalid_setting,
                    "no provider \"unheard_of\""));
}

class FabricProcesses : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!with_fabric) GTEST_SKIP() << why_no_provider;
    host.emplace(Settings{{"transports", "fabric"}, {"packing", "never"}});
  }

  void TearDown() override { control_double("simulated_libfabric_hold", 0); }

  /// Starts a child that offers a region with pattern 1, and otherwise only runs.
  RemoteRegion meet_owner() {
    child.emplace([](const Channel& parent) {
      Visitor visitor{parent};
      const Region memory = visitor.filled(Memory::heap, long_size, 1);
      tell_key(parent, visitor, memory.key());
      parent.await_finish();
    });
    host->admit(*child);
    RemoteRegion remote = hear_key(*child, *host);
    must(host->peer.read(host->memory(Memory::heap, long_size), remote));
    return remote;
  }

  std::optional<Host> host;
  std::optional<Child> child;
};

TEST_F(FabricProcesses, MessagesListsNotesAndReadsCrossIt) {
  child.emplace([](const Channel& parent) {
    Visitor visitor{parent};
    const RemoteRegion target = hear_key(parent, visitor);
    Sends sends;
    for (const std::size_t size : {small_size, 8 * KiB, 100 * KiB, large_size})
      sends.add(visitor.peer, Tag{1}, size, size);
    const Region source = visitor.filled(Memory::heap, long_size, 1);
    std::vector<Element> list;
    for (std::size_t end = long_size; end != 0; end -= 16 * KiB)
      list.emplace_back(source.slice(end - 16 * KiB, 16 * KiB), target.slice(end - 16 * KiB, 16 * KiB));
    must(visitor.peer.put(list, Signal::note(7)));
    Bytes bare(long_size);
    must(visitor.peer.read(bare, target));
    EXPECT_TRUE(holds(bare, 1));
    EXPECT_TRUE(sends.finish());
    EXPECT_EQ(used(visitor.peer.metrics(), "put", "fabric").bytes, long_size);
    EXPECT_EQ(visitor.peer.metrics().fallbacks, 0U) << visitor.peer.explain();
    parent.await_finish();
  });
  host->admit(*child);
  const Region pages = host->memory(Memory::heap, long_size);
  tell_key(*child, *host, pages.key());
  must(host->worker.next_note());
  EXPECT_TRUE(holds(pages.bytes(), 1));
  for (const std::size_t size : {small_size, 8 * KiB, 100 * KiB, large_size})
    EXPECT_TRUE(receives(host->worker, Tag{1}, size, size));
  child->finish();
}

TEST_F(FabricProcesses, NothingLandsOnceARevokeHasCompleted) {
  child.emplace([](const Channel& parent) {
    Visitor visitor{parent};
    const Region source = visitor.filled(Memory::heap, long_size, 1);
    while (const std::optional<std::string> key = parent.next_command()) {
      const RemoteRegion target = visitor.context.import_key(*key);
      const auto put = [&] { return visitor.peer.put(source, target, {}, Completion::visible_at_target); };
      must(put());
      Future<void> last = put();
      parent.tell("writing");
      const auto deadline = std::chrono::steady_clock::now() + patience;
      Result<void> outcome;
      // With two under way, the key is never idle.
      while (outcome && std::chrono::steady_clock::now() < deadline) outcome = wait(std::exchange(last, put()));
      EXPECT_TRUE(fails(outcome, Errc::revoked));
      EXPECT_TRUE(fails(last, Errc::revoked));
      parent.tell("refused");
    }
  });
  host->admit(*child);
  const Region pages = host->memory(Memory::heap, long_size);
  for (int request = 0; request < 5; ++request) {
    Grant grant = pages.grant();
    tell_key(*child, *host, grant.key());
    child->await("writing");
    must(grant.revoke());
    clear(pages.bytes());
    child->await("refused");
    ASSERT_TRUE(untouched(pages.bytes())) << "request " << request;
  }
  child->finish();
}

TEST_F(FabricProcesses, AStoppedPeerKeepsNoBufferPastADeadlineAndIsUsableAfterwards) {
  const RemoteRegion remote = meet_owner();
  const Region source = host->filled(Memory::heap, long_size, 1);
  const Region room = host->memory(Memory::heap, long_size);
  child->stop();
  Future<void> read = host->peer.read(room, remote).timeout(50ms);
  EXPECT_TRUE(fails(host->peer.put(source, remote).timeout(50ms), {Errc::timed_out, Errc::outcome_unknown}));
  EXPECT_TRUE(fails(read, Errc::timed_out));

  fill(source.bytes(), 2);
  clear(room.bytes());
  child->resume();
  const Region fresh = host->memory(Memory::heap, long_size);
  must(host->peer.flush());
  must(host->peer.read(fresh, remote));
  EXPECT_TRUE(holds(fresh.bytes(), 1)) << "the put read its source late";
  EXPECT_TRUE(untouched(room.bytes())) << "the read landed late";
  child->finish();
}

TEST_F(FabricProcesses, AnEndpointThatDoesNotCloseKeepsItsBuffersAndHoldsUpNothingElse) {
  if (libfabric_symbol("simulated_libfabric_hold") == nullptr) GTEST_SKIP() << "this needs the double";
  const RemoteRegion whole = meet_owner();
  const RemoteSlice remote = whole.slice(0, 64 * KiB);
  const Endpoint stopped = host->peer;
  Child other{[](const Channel& parent) {
    Visitor visitor{parent};
    const Region source = visitor.filled(Memory::heap, 64 * KiB, 2);
    while (const std::optional<std::string> key = parent.next_command())
      must(visitor.peer.put(source, visitor.context.import_key(*key), Signal::note(1)));
  }};
  host->admit(other);
  const auto serve_other = [&] {
    Region pages = host->memory(Memory::heap, 64 * KiB);
    tell_key(other, *host, pages.key());
    must(host->worker.next_note());
    EXPECT_TRUE(holds(pages.bytes(), 2));
    return pages;
  };
  Region lent = serve_other();
  const Region room = host->memory(Memory::heap, 64 * KiB);
  child->stop();
  control_double("simulated_libfabric_hold", 1);
  Future<void> read = stopped.read(room, remote);
  catch_up(host->worker);
  read.cancel();
  ASSERT_TRUE(comes_true([] { return count_of_double("simulated_libfabric_held_calls") == 1; }));

  lent.release();
  serve_other();
  EXPECT_TRUE(fails(host->worker.receive(Tag{1}).timeout(1ms), Errc::timed_out));
  EXPECT_FALSE(read.wait_for(0s)) << "the provider still has its buffer";
  control_double("simulated_libfabric_hold", 0);
  EXPECT_TRUE(fails(read, Errc::cancelled));
  child->resume();
  must(stopped.read(room, remote));
  EXPECT_TRUE(holds(room.bytes(), 1));
  EXPECT_EQ(host->peer.metrics().fallbacks, 0U) << host->peer.explain();
}

TEST_F(FabricProcesses, AStoppedPeerIsWaitedForAndItsSilenceIsNoFailureOfTheRail) {
  host.emplace(Settings{{"transports", "fabric"}, {"packing", "never"}, {"path_timeout", "400ms"}});
  const RemoteRegion remote = meet_owner();
  const Region room = host->memory(Memory::heap, long_size);
  child->stop();
  Future<void> read = host->peer.read(room, remote);
  EXPECT_FALSE(read.wait_for(1s));
  child->resume();
  ASSERT_TRUE(succeeds(read));
  EXPECT_TRUE(holds(room.bytes(), 1));
  child->finish();
}

TEST_F(FabricProcesses, AKilledPeerFailsWhatWaitsForIt) {
  const RemoteRegion remote = meet_owner();
  const Region memory = host->memory(Memory::heap, long_size);
  child->stop();
  std::array futures{host->peer.read(memory, remote), host->peer.put(memory, remote), host->peer.send(Tag{1}, memory)};
  catch_up(host->worker);
  child->kill();
  for (Future<void>& future : futures) EXPECT_TRUE(fails(future, Errc::peer_lost));
}

TEST_F(FabricProcesses, NoSignalHandlerOrSettingOfLibfabricsIsLeft) {
  const auto is_set = [] { return std::getenv("FI_MR_CACHE_MONITOR") != nullptr; };  // NOLINT(concurrency-mt-unsafe)
  const bool was_set = is_set();
  meet_owner();
  for (const int number : {SIGINT, SIGTERM}) {
    struct sigaction action{};
    ::sigaction(number, nullptr, &action);
    EXPECT_THAT(action.sa_handler, ::testing::AnyOf(SIG_DFL, SIG_IGN)) << number;
  }
  EXPECT_EQ(is_set(), was_set);
  child->finish();
}

}  // namespace
}  // namespace weft::test
