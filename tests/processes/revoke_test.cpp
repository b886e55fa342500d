// Taking memory back from another process that is using it.
#include "processes/party.hpp"
#include "processes/tripwire.hpp"

namespace weft::test {
namespace {

using RevokeUnderLoad = Processes;

TEST_P(RevokeUnderLoad, NothingLandsOnceItHasCompleted) {
  Host host{on_lane()};
  const Child child{[](const Channel& parent) {
    Visitor visitor{parent};
    const Region source = visitor.filled(Memory::allocated, large_size, 1);
    while (const std::optional<std::string> key = parent.next_command()) {
      const RemoteRegion target = visitor.context.import_key(*key);
      const auto put = [&] { return wait(visitor.peer.put(source, target, {}, Completion::visible_at_target)); };
      ASSERT_TRUE(succeeds(put()));
      parent.tell("writing");
      const auto deadline = std::chrono::steady_clock::now() + patience;
      Result<void> outcome;
      while (outcome && std::chrono::steady_clock::now() < deadline) outcome = put();
      EXPECT_TRUE(fails(outcome, Errc::revoked));
      parent.tell("refused");
    }
  }};
  host.admit(child);

  for (const Memory kind : all_memory) {
    // The same pages go to one request after another.
    const Region pages = host.memory(kind, large_size);
    for (int request = 0; request < 10; ++request) {
      Grant grant = pages.grant();
      tell_key(child, host, grant.key());
      child.await("writing");
      must(grant.revoke());
      clear(pages.bytes());
      child.await("refused");
      ASSERT_TRUE(untouched(pages.bytes())) << kind << ", request " << request;
    }
  }
}

WEFT_ON_EVERY_LANE(RevokeUnderLoad);

/// A peer that has the granted memory mapped has stopped in the middle of a put, and the grant is being revoked.
class RevokeWithAStoppedWriter : public ::testing::Test {
 protected:
  void SetUp() override {
    host.admit(child);
    tell_key(child, host, grant.key());
    child.await_stop();
    ASSERT_FALSE(untouched(pages.bytes()));
    ASSERT_FALSE(holds(pages.bytes(), 1));
    revoked = grant.revoke();
    EXPECT_FALSE(revoked.wait_for(a_while)) << "it completed while a copy could still land";
  }

  // With one path the writer's own core does all the copying.
  Host host{{{"transports", "shm"}, {"paths", "1"}}};
  Region pages = host.memory(Memory::allocated, long_size);
  Grant grant = pages.grant();
  Child child{[](const Channel& parent) {
    const Visitor visitor{parent, Mode::inline_progress};
    const RemoteRegion target = hear_key(parent, visitor);
    const std::span<std::byte> source = lay_tripwire(long_size, 1);
    const Result<void> interrupted = wait(visitor.peer.put(source, target));
    EXPECT_TRUE(interrupted || fails(interrupted, Errc::revoked)) << interrupted.message();
    EXPECT_TRUE(fails(visitor.peer.put(source, target), Errc::revoked));
  }};
  Future<void> revoked;
};

TEST_F(RevokeWithAStoppedWriter, CompletesWhenTheWriterGoesOnAndNoByteChangesAfterwards) {
  child.resume();
  ASSERT_TRUE(succeeds(revoked));
  clear(pages.bytes());
  child.finish();
  EXPECT_TRUE(untouched(pages.bytes()));
}

TEST_F(RevokeWithAStoppedWriter, CompletesWhenTheWriterDies) {
  child.kill();
  EXPECT_TRUE(succeeds(revoked));
}

TEST_F(RevokeWithAStoppedWriter, KeepsWaitingAfterTheConnectionIsCut) {
  Future<void> closing = host.peer.close();
  closing.cancel();
  EXPECT_FALSE(revoked.wait_for(a_while)) << "a peer's mapping outlives its connection";
  child.kill();
  EXPECT_TRUE(succeeds(revoked));
}

TEST_F(RevokeWithAStoppedWriter, ADeadlineEndsTheWaitButNotTheRevocation) {
  EXPECT_TRUE(fails(revoked.timeout(1ms), Errc::timed_out));
  child.finish();
}

TEST_F(RevokeWithAStoppedWriter, DoesNotHoldUpAnotherGrant) {
  EXPECT_TRUE(succeeds(pages.grant().revoke()));
  child.kill();
}

}  // namespace
}  // namespace weft::test
