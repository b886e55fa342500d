// A key that travels outside Weft belongs to one life of the process that made it.
#include "processes/party.hpp"

namespace weft::test {
namespace {

/// Does the same on every start, so that only its life tells its keys apart.
const auto key_owner = [](const Channel& parent) {
  Host host{hear_settings(parent)};
  const Region memory = host.filled(hear_choice<Memory>(parent), large_size, 1);
  tell_key(parent, host, memory.key());
  parent.tell(host.listener.address());
  parent.await_finish();
  catch_up(host.worker);
  EXPECT_TRUE(holds(memory.bytes(), 1));
};

class PassedKey : public Processes {
 protected:
  /// Imports the owner's key, and only then connects.
  RemoteRegion meet(const Child& child, Memory kind) {
    tell_settings(child, on_lane());
    tell_choice(child, kind);
    RemoteRegion key = hear_key(child, side);
    address = child.hear();
    side.peer = must(side.worker.connect(address));
    return key;
  }

  ::testing::AssertionResult opens(const RemoteRegion& key) {
    const Region local = side.memory(Memory::heap, key.size());
    if (auto read = succeeds(side.peer.read(local, key)); !read) return read;
    return holds(local.bytes(), 1);
  }

  Side side{on_lane(), Mode::threaded};
  std::string address;
};

TEST_P(PassedKey, IsImportedBeforeConnectingAndSurvivesAReconnection) {
  for (const Memory kind : all_memory) {
    SCOPED_TRACE(kind);
    const Child child{key_owner};
    const RemoteRegion key = meet(child, kind);
    EXPECT_TRUE(opens(key));
    must(side.peer.close());
    side.peer = must(side.worker.connect(address));
    EXPECT_TRUE(opens(key));
  }
}

TEST_P(PassedKey, IsRefusedAfterARestart) {
  for (const Memory kind : all_memory) {
    SCOPED_TRACE(kind);
    Child first{key_owner};
    const RemoteRegion old_key = meet(first, kind);
    EXPECT_TRUE(opens(old_key));
    first.kill();

    const Child second{key_owner};
    const RemoteRegion new_key = meet(second, kind);
    const Region local = side.memory(Memory::heap, large_size);
    EXPECT_TRUE(fails(side.peer.read(local, old_key), Errc::wrong_peer));
    EXPECT_TRUE(untouched(local.bytes()));
    EXPECT_TRUE(fails(side.peer.put(local, old_key), Errc::wrong_peer));
    EXPECT_TRUE(fails(side.peer.fetch_add(old_key.slice(0, 8), 1), Errc::wrong_peer));
    EXPECT_TRUE(opens(new_key));
  }
}

WEFT_ON_EVERY_LANE(PassedKey);

}  // namespace
}  // namespace weft::test
