// Transfers over tcp paths that are slow, fall silent or die, behind one forwarded port.
#include "support/comes_true.hpp"
#include "support/forwarded.hpp"
#include "support/freeze.hpp"
#include "support/traffic.hpp"
#include "support/transfer.hpp"

namespace weft::test {
namespace {

constexpr std::size_t first_path = 1;
constexpr std::size_t second_path = 2;
/// Less than the smallest chunk, so that a fault after this many bytes strikes inside a path's first one.
constexpr std::uint64_t inside_a_chunk = 50'001;

/// The way that the data goes when the connecting side posts.
Direction flow_of(Verb verb) { return verb == Verb::put ? Direction::to_listener : Direction::to_connector; }

using ForwardedPort = ForwardedPair;

TEST_P(ForwardedPort, CarriesEveryPathOfBothSides) {
  connect_through_proxy({{"paths", "3"}});
  EXPECT_EQ(proxy->connections(), 4U);
  for (const Verb verb : all_verbs) {
    EXPECT_TRUE(Transfer(*a, *b, {verb}, one_block(long_size)).run());
    EXPECT_TRUE(Transfer(*b, *a, {verb}, one_block(long_size)).run());
  }
  EXPECT_EQ(paths_used(b->peer.metrics()), 3U);
  for (const Direction direction : {Direction::to_listener, Direction::to_connector}) {
    std::uint64_t bytes = 0;
    for (const std::size_t connection : proxy->open_connections()) bytes += proxy->delivered(connection, direction);
    EXPECT_GE(bytes, 2 * long_size);
  }
}

TEST_P(ForwardedPort, IsDialledAgainByTheConnectorWhenTheListenerLosesAPath) {
  connect_through_proxy();
  listener = {};  // The worker keeps it.
  proxy->inject_after(first_path, Direction::to_listener, inside_a_chunk, Fault::reset);
  EXPECT_TRUE(Transfer(*b, *a, {Verb::read}, one_block(long_size)).run());
  ASSERT_TRUE(heals());
  EXPECT_EQ(proxy->connections(), 2 + default_paths);
}

TEST_P(ForwardedPort, ThatHoldsANewSocketUpIsNotBlamedOnTheMtu) {
  connect_through_proxy({{"path_timeout", "200ms"}});
  Freeze freeze{b->worker};
  proxy->inject(first_path, Fault::reset);
  ASSERT_TRUE(comes_true([&] {
    a->worker.progress();
    return proxy->connections() > 1 + default_paths;
  }));
  // The join gets through, and the probe does not.
  proxy->inject_after(1 + default_paths, Direction::to_connector, 2000, Fault::hold);
  freeze.thaw();
  EXPECT_TRUE(eventually([&] { return a->peer.explain().find("answered its probe: ") != std::string::npos; }));
  EXPECT_EQ(a->peer.explain().find("MTU"), std::string::npos);
}

WEFT_ON_LINKS(ForwardedPort, links("tcp"));

class SlowPath : public ForwardedPair {
 protected:
  /// Moves a block, and returns how much of it went over the first path.
  std::uint64_t share_of(Verb verb, std::size_t size) {
    const std::uint64_t before = proxy->delivered(first_path, flow_of(verb));
    EXPECT_TRUE(Transfer(*a, *b, {verb}, one_block(size)).run());
    return proxy->delivered(first_path, flow_of(verb)) - before;
  }
};

TEST_P(SlowPath, TakesLessThanTheOther) {
  constexpr std::size_t size = 16 * MiB;
  for (const Verb verb : all_verbs) {
    connect_through_proxy();
    proxy->limit_rate(first_path, 4 * MiB);
    EXPECT_LT(share_of(verb, size), size / 3) << name_of(verb);
    EXPECT_EQ(a->peer.metrics().paths_lost, 0U) << "slow is not dead";
  }
}

TEST_P(SlowPath, OnceKnownIsNotGivenMoreThanTheSmallestChunkToFinishLast) {
  constexpr std::size_t chunk = 128 * KiB;
  connect_through_proxy({{"min_chunk", std::to_string(chunk)}});
  proxy->limit_rate(first_path, MiB);
  share_of(Verb::read, 8 * chunk);
  // The other path moves all of this in less time than the slow one needs for one chunk.
  EXPECT_LT(share_of(Verb::read, 8 * chunk), 2 * chunk);
}

WEFT_ON_LINKS(SlowPath, links("tcp"));

class DyingPath : public ForwardedPair {
 protected:
  static Settings impatient() { return {{"path_timeout", "200ms"}}; }
};

TEST_P(DyingPath, HandsItsChunksToTheOthersAndIsDialledAgain) {
  for (const Verb verb : all_verbs) {
    for (const Fault fault : {Fault::reset, Fault::finish}) {
      SCOPED_TRACE(::testing::Message() << name_of(verb) << (fault == Fault::reset ? ", reset" : ", finished"));
      connect_through_proxy();
      proxy->inject_after(first_path, flow_of(verb), inside_a_chunk, fault);
      ASSERT_TRUE(Transfer(*a, *b, {verb}, one_block(long_size)).run());
      ASSERT_TRUE(heals());
      EXPECT_EQ(a->peer.metrics().paths_lost, 1U);
      EXPECT_EQ(a->peer.metrics().errors, 0U);

      // With the other path gone for good, only the new one can carry this.
      const std::size_t replacement = proxy->connections() - 1;
      const std::uint64_t before = proxy->delivered(replacement, flow_of(verb));
      proxy->refuse(true);
      proxy->inject(second_path, fault);
      ASSERT_TRUE(Transfer(*a, *b, {verb}, one_block(long_size)).run());
      EXPECT_GE(proxy->delivered(replacement, flow_of(verb)) - before, long_size);
    }
  }
}

TEST_P(DyingPath, MayBreakAListAtAnyByteAndItsSignalStillComesOnceAfterTheData) {
  const Layout layout = scattered(96, {16 * KiB, 5});
  for (const Verb verb : all_verbs) {
    // In the chunk's header, in its list of segments, and in its data.
    for (const std::uint64_t cut : {1, 9, 31, 100, 300, 20'000, 100'000}) {
      SCOPED_TRACE(::testing::Message() << name_of(verb) << " cut after " << cut << " bytes");
      connect_through_proxy({{"packing", "never"}});
      const Transfer transfer{*a, *b, {verb}, layout};
      const Region counter = b->memory(Memory::heap, 8);
      proxy->inject_after(first_path, flow_of(verb), cut, Fault::reset);
      Future<void> done = transfer.start(Signal::add(a->import(counter)));
      must(b->worker.wait_counter(counter, 1));
      EXPECT_TRUE(transfer.arrived());
      ASSERT_TRUE(succeeds(done));
      EXPECT_FALSE(proxy->is_open(first_path));
      settle();
      EXPECT_EQ(load_word(counter.bytes()), 1U);
    }
  }
}

TEST_P(DyingPath, CostsNothingWhenItTakesARequestOrAnAnswerWithIt) {
  for (const Verb verb : all_verbs) {
    connect_through_proxy();
    const Direction against_the_data = flow_of(verb == Verb::put ? Verb::read : Verb::put);
    // Whichever of these sockets carries them.
    for (const std::size_t victim : {message_socket, first_path}) {
      proxy->inject_after(victim, against_the_data, 1, Fault::reset);
    }
    EXPECT_TRUE(Transfer(*a, *b, {verb}, one_block(long_size)).run()) << name_of(verb);
    EXPECT_FALSE(proxy->is_open(message_socket) && proxy->is_open(first_path));
  }
}

TEST_P(DyingPath, CostsARendezvousNothingByAnyProtocol) {
  for (const char* protocol : {"direct", "read", "fragments"}) {
    SCOPED_TRACE(protocol);
    connect_through_proxy({{"rendezvous_protocol", protocol}});
    for (const std::size_t victim : {message_socket, first_path}) {
      proxy->inject_after(victim, Direction::to_listener, inside_a_chunk, Fault::reset);
    }
    Sends sends;
    sends.add(a->peer, Tag{1}, long_size, 1);
    EXPECT_TRUE(receives(b->worker, Tag{1}, long_size, 1));
    EXPECT_TRUE(sends.finish());
    EXPECT_FALSE(proxy->is_open(message_socket) && proxy->is_open(first_path));
    settle();
    EXPECT_TRUE(nothing_waits(b->worker));
  }
}

TEST_P(DyingPath, TheLastOneLeavesItsChunksToTheMessageSocket) {
  for (const Verb verb : all_verbs) {
    connect_through_proxy();
    proxy->refuse(true);
    for (const std::size_t victim : {first_path, second_path}) {
      proxy->inject_after(victim, flow_of(verb), inside_a_chunk, Fault::reset);
    }
    EXPECT_TRUE(Transfer(*a, *b, {verb}, one_block(long_size)).run()) << name_of(verb);
    EXPECT_EQ(paths_up(a->peer.metrics()), 0U);
    EXPECT_TRUE(delivers(a->peer, b->worker));
  }
}

TEST_P(DyingPath, ASilentOneIsGivenUp) {
  for (const Verb verb : all_verbs) {
    connect_through_proxy(impatient());
    proxy->inject_after(first_path, flow_of(verb), inside_a_chunk, Fault::stall);
    EXPECT_TRUE(Transfer(*a, *b, {verb}, one_block(long_size)).run()) << name_of(verb);
    EXPECT_GE(a->peer.metrics().paths_lost, 1U);
  }
}

TEST_P(DyingPath, ASilentMessageSocketIsGivenUp) {
  connect_through_proxy(impatient());
  proxy->inject(message_socket, Fault::stall);
  EXPECT_TRUE(delivers(a->peer, b->worker));
  EXPECT_TRUE(delivers(b->peer, a->worker));
}

TEST_P(DyingPath, CannotWriteLateIntoABufferThatWasHandedBack) {
  for (const Verb verb : all_verbs) {
    SCOPED_TRACE(name_of(verb));
    connect_through_proxy(impatient());
    const Transfer transfer{*a, *b, {verb}, one_block(long_size)};
    proxy->inject_after(first_path, flow_of(verb), inside_a_chunk, Fault::hold);
    ASSERT_TRUE(transfer.run());
    ASSERT_GT(proxy->held(first_path, flow_of(verb)), 0U);

    clear(transfer.destination());
    proxy->release(first_path);
    ASSERT_TRUE(eventually([&] { return !proxy->is_open(first_path); }));
    settle();
    EXPECT_TRUE(untouched(transfer.destination()));
  }
}

TEST_P(DyingPath, IsRetriedWithBackOffUntilItAnswers) {
  connect_through_proxy();
  proxy->refuse(true);
  const auto start = std::chrono::steady_clock::now();
  proxy->inject(first_path, Fault::reset);
  ASSERT_TRUE(eventually([&] { return proxy->refused() >= 5; }));
  // The four pauses between five attempts are at least 10, 20, 40 and 80 ms.
  EXPECT_GE(std::chrono::steady_clock::now() - start, 150ms);
  EXPECT_EQ(paths_up(a->peer.metrics()), 1U);

  proxy->refuse(false);
  EXPECT_TRUE(heals());
  EXPECT_EQ(a->peer.metrics().paths_lost, 1U);
}

TEST_P(DyingPath, WithEverySocketDeadThePeerIsLost) {
  for (const Verb verb : all_verbs) {
    SCOPED_TRACE(name_of(verb));
    connect_through_proxy();
    const Transfer transfer{*a, *b, {verb}, one_block(long_size)};
    const Region counter = b->memory(Memory::heap, 8);
    proxy->refuse(true);
    for (const std::size_t victim : proxy->open_connections()) {
      proxy->inject_after(victim, flow_of(verb), inside_a_chunk, Fault::reset);
    }
    EXPECT_TRUE(fails(transfer.start(Signal::add(a->import(counter))), Errc::peer_lost, a->peer.name()));
    EXPECT_TRUE(fails(a->peer.closed(), Errc::peer_lost));
    EXPECT_TRUE(fails(b->peer.closed(), Errc::peer_lost));
    EXPECT_EQ(load_word(counter.bytes()), 0U);
  }
}

WEFT_ON_LINKS(DyingPath, links("tcp"));

}  // namespace
}  // namespace weft::test
