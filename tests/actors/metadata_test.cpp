// What peers know of each other: names, whether a connection lives, and the blob that leads from one to the other.
#include "engine/memory/key.hpp"
#include "support/freeze.hpp"
#include "support/traffic.hpp"

namespace weft::test {
namespace {

class PeerIdentity : public Pair {
 protected:
  [[nodiscard]] Worker named(const std::string& name) const {
    return Worker{b->context, {.mode = mode(), .name = name}};
  }
};

TEST_P(PeerIdentity, EachSideLearnsTheOthersName) {
  EXPECT_NE(a->worker.name(), b->worker.name());
  EXPECT_EQ(a->peer.peer_name(), b->worker.name());
  EXPECT_EQ(b->peer.peer_name(), a->worker.name());
  for (const std::string& name : {std::string{"pr\u00e9fill \"0\""}, std::string(255, 'n')}) {
    const Worker worker = named(name);
    const Listener door = worker.listen();
    EXPECT_EQ(must(a->worker.connect(door.address())).peer_name(), name);
  }
}

TEST_P(PeerIdentity, ANameThatIsTooLongOrIsNotTextIsRefused) {
  EXPECT_TRUE(fails(attempt([&] { return named(std::string(256, 'n')); }), Errc::invalid_argument, "256 bytes"));
  for (const char* name : {"two\nlines", "\xff"})
    EXPECT_TRUE(fails(attempt([&] { return named(name); }), Errc::invalid_argument, "control character"));
}

TEST_P(PeerIdentity, AnEndThatIsKnownNeedsNoTurnOfTheWorker) {
  EXPECT_FALSE(Endpoint{}.alive());
  EXPECT_TRUE(a->peer.alive());
  must(b->peer.close());
  must(a->peer.closed());
  const Freeze frozen{a->worker};
  EXPECT_FALSE(a->peer.alive());
  Future<> closed = a->peer.closed();
  ASSERT_TRUE(closed.ready());
  EXPECT_TRUE(succeeds(closed));
}

TEST_P(PeerIdentity, OneBlobLeadsToAWorkerAndItsMemory) {
  const Region cache = b->filled(Memory::heap, large_size, 1);
  const Grant part = cache.grant(8, 16, Access::read);
  const Bytes data = pattern(1000, 2);
  const Metadata theirs =
      a->context.import_metadata(b->worker.metadata(listener, {{"cache", cache.key()}, {"a part", part.key()}}, data));
  EXPECT_EQ(theirs.name, b->worker.name());
  EXPECT_EQ(theirs.address, listener.address());
  EXPECT_TRUE(holds(theirs.data, 2));
  ASSERT_EQ(theirs.regions.size(), 2U);
  EXPECT_EQ(theirs.regions[1].first, "a part");
  EXPECT_EQ(theirs.region("a part").address(), reinterpret_cast<std::uintptr_t>(cache.data()) + 8);
  EXPECT_TRUE(fails(attempt([&] { return theirs.region("other"); }), Errc::invalid_argument, "\"other\""));

  const Endpoint peer = must(a->worker.connect(theirs));
  Bytes copy(large_size);
  must(peer.read(copy, theirs.region("cache")));
  EXPECT_TRUE(holds(copy, 1));
}

TEST_P(PeerIdentity, ABlobDoesNotLeadToWhoeverHasTakenItsPort) {
  const Metadata of_another = a->context.import_metadata(named("gone").metadata(listener.address()));
  EXPECT_TRUE(fails(a->worker.connect(of_another), Errc::wrong_peer, b->worker.name()));
  const Worker earlier_life{Context{}, {.mode = mode(), .name = b->worker.name()}};
  const Metadata old = a->context.import_metadata(earlier_life.metadata(listener.address()));
  EXPECT_TRUE(fails(a->worker.connect(old), Errc::wrong_peer, "restarted"));
  EXPECT_EQ(b->worker.metrics().endpoints_opened, 1U);
}

TEST_P(PeerIdentity, EveryDamageToABlobIsFound) {
  const Region region = b->memory(Memory::heap, small_size);
  const std::vector<std::byte> blob = b->worker.metadata(listener, {{"r", region.key()}}, pattern(9, 1));
  const auto open = [&](const std::vector<std::byte>& bytes) {
    return attempt([&] { return a->context.import_metadata(bytes); });
  };
  for (std::size_t at = 0; at < blob.size(); ++at) {
    std::vector<std::byte> damaged = blob;
    damaged[at] ^= std::byte{4};
    EXPECT_TRUE(fails(open(damaged), Errc::invalid_key, "damaged")) << at;
    damaged.resize(at);
    EXPECT_TRUE(fails(open(damaged), Errc::invalid_key, "damaged")) << at;
  }
}

TEST_P(PeerIdentity, ARightChecksumDoesNotLetBadFieldsThrough) {
  const std::vector<std::byte> blob = named("name").metadata("host:1");
  constexpr std::size_t length_of_name = 24, name = 28;
  for (const auto& [at, words] : {std::pair{length_of_name, "past its end"}, std::pair{name, "is not text"}}) {
    std::vector<std::byte> forged = blob;
    forged[at] = std::byte{0xff};
    const std::size_t covered = forged.size() - sizeof(std::uint32_t);
    detail::put_bytes(&forged[covered], detail::bytes_of(detail::checksum(std::span{forged}.first(covered))));
    EXPECT_TRUE(fails(attempt([&] { return a->context.import_metadata(forged); }), Errc::invalid_key, words));
  }
}

TEST_P(PeerIdentity, ABlobThatNoPeerCouldUseIsNotMade) {
  const Region own = b->memory(Memory::heap, small_size), foreign = a->memory(Memory::heap, small_size);
  const auto make = [&](const NamedKeys& keys, ConstBuffer data = {}) {
    return attempt([&] { return b->worker.metadata(listener, keys, data); });
  };
  EXPECT_TRUE(fails(make({{"r", own.key()}, {"r", own.key()}}), Errc::invalid_argument, "twice"));
  EXPECT_TRUE(fails(make({{"r", foreign.key()}}), Errc::invalid_argument, "another context"));
  EXPECT_TRUE(fails(make({{"r", Key{}}}), Errc::invalid_argument, "empty key"));
  EXPECT_TRUE(fails(make({}, std::string(Metadata::max_size, 'x')), Errc::limit_exceeded, "64 MiB"));
  EXPECT_TRUE(fails(attempt([&] { return a->worker.metadata(listener); }), Errc::invalid_argument, "another worker"));
  EXPECT_TRUE(fails(attempt([&] { return b->worker.metadata("no port"); }), Errc::invalid_argument, "no port"));
}

WEFT_ON_EVERY_LINK(PeerIdentity);

}  // namespace
}  // namespace weft::test
