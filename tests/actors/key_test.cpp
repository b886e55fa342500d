// Keys: how they travel, what they allow, and how long they hold.
#include "support/traffic.hpp"

namespace weft::test {
namespace {

class Keys : public Pair {
 protected:
  /// Bytes put through `remote` show in `region`, and can be read back.
  void expect_access(const Endpoint& peer, const RemoteRegion& remote, const Region& region) {
    const Bytes source = pattern(region.size(), ++seed_);
    Bytes copy(region.size());
    ASSERT_TRUE(succeeds(peer.put(source, remote, {}, Completion::visible_at_target)));
    EXPECT_TRUE(holds(region.bytes(), seed_));
    ASSERT_TRUE(succeeds(peer.read(copy, remote)));
    EXPECT_TRUE(holds(copy, seed_));
  }

  void expect_refusal(const RemoteRegion& remote, Errc code) {
    Bytes bytes = pattern(remote.size(), 0);
    EXPECT_TRUE(fails(a->peer.put(bytes, remote), code));
    EXPECT_TRUE(fails(a->peer.read(bytes, remote), code));
    EXPECT_TRUE(fails(a->peer.fetch_add(remote.slice(0, 8), 1), code));
  }

 private:
  std::uint64_t seed_ = 0;
};

TEST_P(Keys, TravelInAMessageOrAsText) {
  for (const Memory kind : all_memory) {
    const Region region = b->memory(kind, small_size);
    const Key key = region.key();
    auto send = b->peer.send(Tag{1}, key);
    Bytes received(Key::max_size);
    received.resize(must(a->worker.receive(Tag{1}, received)).size);
    must(send);
    expect_access(a->peer, a->context.import_key(received), region);
    expect_access(a->peer, a->context.import_key(key.text()), region);
  }
}

TEST_P(Keys, CanBeImportedBeforeConnecting) {
  for (const Memory kind : all_memory) {
    const Region region = b->memory(kind, small_size);
    Side late{on_lane(), mode()};
    const RemoteRegion remote = late.import(region);
    EXPECT_EQ(remote.size(), small_size);
    late.peer = must(late.worker.connect(listener.address()));
    expect_access(late.peer, remote, region);
  }
}

TEST_P(Keys, SurviveAReconnection) {
  for (const Memory kind : all_memory) {
    const Region region = b->memory(kind, large_size);
    const RemoteRegion remote = a->import(region);
    expect_access(a->peer, remote, region);
    must(a->peer.close());
    a->peer = must(a->worker.connect(listener.address()));
    b->peer = must(listener.accept());
    expect_access(a->peer, remote, region);
  }
}

TEST_P(Keys, AreServedByEveryWorkerOfTheirContext) {
  const Worker second{b->context, mode()};
  const Listener second_listener = second.listen();
  const Endpoint to_second = must(a->worker.connect(second_listener.address()));
  for (const Memory kind : all_memory) {
    const Region region = b->memory(kind, small_size);
    const RemoteRegion remote = a->import(region);
    expect_access(a->peer, remote, region);
    expect_access(to_second, remote, region);
  }
}

TEST_P(Keys, AreRefusedAfterTheirContextRestarts) {
  for (const Memory kind : all_memory) {
    connect({});
    const RemoteRegion before = a->import(b->memory(kind, small_size));

    // The new life has the same address, and makes the same region in the same order.
    const std::string address = listener.address();
    listener = {};
    b = std::make_unique<Side>(on_lane(), mode());
    listener = b->worker.listen(address);
    const Region region = b->memory(kind, small_size);
    a->peer = must(a->worker.connect(address));
    b->peer = must(listener.accept());

    expect_refusal(before, Errc::wrong_peer);
    EXPECT_TRUE(untouched(region.bytes()));
  }
}

TEST_P(Keys, AreRefusedByAnotherPeer) {
  const Region own = a->memory(Memory::allocated, small_size);
  expect_refusal(a->import(own), Errc::wrong_peer);
  EXPECT_TRUE(untouched(own.bytes()));
}

TEST_P(Keys, AreRefusedAfterTheirRegionIsReleased) {
  for (const Memory kind : all_memory) {
    for (const std::size_t size : small_and_large) {
      Region region = b->memory(kind, size);
      const RemoteRegion used_before = a->import(region);
      expect_access(a->peer, used_before, region);
      region.release();
      expect_refusal(used_before, Errc::stale_key);

      const RemoteRegion never_used = a->import(b->memory(kind, size));
      expect_refusal(never_used, Errc::stale_key);
    }
  }
  EXPECT_TRUE(delivers(a->peer, b->worker));
}

TEST_P(Keys, AreNotRevivedByRegisteringTheSameMemoryAgain) {
  Bytes memory(small_size);
  const RemoteRegion old = a->import(b->context.register_memory(memory));
  const Region again = b->context.register_memory(memory);
  expect_refusal(old, Errc::stale_key);
  EXPECT_TRUE(untouched(memory));
  expect_access(a->peer, a->import(again), again);
}

TEST_P(Keys, CarryTheirRights) {
  const auto allowed_if = [](bool allowed, auto future) {
    return allowed ? succeeds(future) : fails(future, Errc::access_denied);
  };
  for (const Memory kind : all_memory) {
    for (const Access access : {Access::none, Access::read, Access::write, Access::read_write}) {
      const bool readable = access == Access::read || access == Access::read_write;
      const bool writable = access == Access::write || access == Access::read_write;
      const Region region = b->filled(kind, small_size, 1, access);
      const RemoteRegion remote = a->import(region);
      EXPECT_EQ(remote.access(), access);

      Bytes copy(small_size);
      EXPECT_TRUE(allowed_if(readable, a->peer.read(copy, remote)));
      EXPECT_TRUE(readable ? holds(copy, 1) : untouched(copy));
      const Bytes source = pattern(small_size, 2);
      EXPECT_TRUE(allowed_if(writable, a->peer.put(source, remote, {}, Completion::visible_at_target)));
      EXPECT_TRUE(holds(region.bytes(), writable ? 2 : 1));
      EXPECT_TRUE(allowed_if(readable && writable, a->peer.fetch_add(remote.slice(0, 8), 1)));
    }
  }
}

TEST_P(Keys, OfReadOnlyMemoryLetNobodyWriteIt) {
  const Bytes constant = pattern(small_size, 1);
  const Region read_only = b->context.register_read_only(constant);
  Bytes copy(small_size);
  must(a->peer.read(copy, a->import(read_only)));
  EXPECT_TRUE(holds(copy, 1));

  const Region other = a->filled(Memory::heap, small_size, 2);
  EXPECT_TRUE(fails(a->peer.put(other, a->import(read_only)), Errc::access_denied));
  EXPECT_TRUE(fails(b->peer.read(read_only, b->import(other)), Errc::access_denied));
  EXPECT_TRUE(fails(b->worker.receive(Tag{1}, read_only), Errc::access_denied));
  EXPECT_TRUE(holds(constant, 1));
}

WEFT_ON_EVERY_LINK(Keys);

TEST(ImportingAKey, FindsAnyFlippedBitAndAnyWrongLength) {
  const Context context;
  const Region region = context.allocate(small_size);
  const Key key = region.key();
  const auto refused = [&](ConstBuffer bytes) {
    return fails(attempt([&] { return context.import_key(bytes); }), Errc::invalid_key);
  };
  Bytes bytes{key.begin(), key.end()};
  for (std::size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
    const std::byte flip = std::byte{1} << (bit % 8);
    bytes[bit / 8] ^= flip;
    EXPECT_TRUE(refused(bytes)) << "bit " << bit;
    bytes[bit / 8] ^= flip;
  }
  for (std::size_t size = 0; size < bytes.size(); ++size) EXPECT_TRUE(refused({bytes.data(), size})) << size;
  EXPECT_EQ(context.import_key(bytes).size(), small_size);

  bytes.push_back(std::byte{1});
  EXPECT_TRUE(refused(bytes));
  EXPECT_TRUE(refused(key.text().substr(1)));
  EXPECT_TRUE(refused(std::string(key.text().size(), 'z')));
}

}  // namespace
}  // namespace weft::test
