// Dropping a handle ends nothing that a peer depends on, and leaks nothing.
#include "support/traffic.hpp"

namespace weft::test {
namespace {

template <class T>
concept GivesKey = requires(T&& owner) { std::forward<T>(owner).key(); };
static_assert(GivesKey<const Region&> && !GivesKey<Region> && !GivesKey<Grant> && !GivesKey<PageGrant>);
template <class T>
concept GivesGrant = requires(T&& owner) { std::forward<T>(owner).grant(); };
static_assert(GivesGrant<const Region&> && !GivesGrant<Region>);

using Dropping = Pair;

TEST_P(Dropping, AListenerLeavesItListening) {
  const std::string address = b->worker.listen().address();
  EXPECT_TRUE(delivers(must(a->worker.connect(address)), b->worker));
}

TEST_P(Dropping, AListenerKeepsItFromOneOnAnyPort) {
  const std::string published = b->worker.listen().address();
  b->worker.listen().close();
  EXPECT_TRUE(delivers(must(a->worker.connect(published)), b->worker));
}

TEST_P(Dropping, AListenerLeavesItsPeersToTheNextOnItsPort) {
  const std::string address = std::exchange(listener, {}).address();
  const Endpoint early = must(a->worker.connect(address));
  EXPECT_TRUE(delivers(early, b->worker));
  listener = b->worker.listen(address);
  must(must(listener.accept()).send(Tag{1}, {}));
  EXPECT_TRUE(succeeds(a->worker.receive(Match::any().from(early))));
}

TEST_P(Dropping, TheOnlyEndpointFailsAWaitForItsReply) {
  Future<Note> earlier = a->worker.next_note();
  must(std::exchange(a->peer, {}).send(Tag{1}, {}));
  EXPECT_TRUE(fails(a->worker.receive(Tag{2}), Errc::closed, "was dropped"));
  EXPECT_TRUE(fails(earlier, Errc::closed, "was dropped"));
  EXPECT_TRUE(succeeds(b->worker.receive(Tag{1})));
}

TEST_P(Dropping, AnEndpointIsWhatTheErrorOfItsPeersReplyNames) {
  must(std::exchange(a->peer, {}).send(Tag{1}, {}));
  must(b->peer.closed());
  EXPECT_TRUE(fails(b->peer.send(Tag{2}, {}), Errc::closed, "the peer dropped its Endpoint"));
}

TEST_P(Dropping, ARegionIsWhatTheErrorOfAPutToItNames) {
  const RemoteRegion dropped = a->import(b->context.allocate(small_size));
  EXPECT_TRUE(fails(a->peer.put(pattern(small_size, 1), dropped), Errc::stale_key, "dropped its last handle"));
}

TEST_P(Dropping, ManyListenersKeepsOnlyTheLatest) {
  std::vector<Listener> many(17);
  for (Listener& one : many) one = b->worker.listen();
  const std::string oldest = many[0].address();
  const std::string second = many[1].address();
  const Endpoint early = must(a->worker.connect(oldest));
  EXPECT_TRUE(delivers(early, b->worker));
  for (Listener& one : many) one = {};
  EXPECT_TRUE(delivers(early, b->worker));
  EXPECT_TRUE(fails(a->worker.connect(oldest), Errc::connection_refused));
  EXPECT_TRUE(succeeds(a->worker.connect(second)));
}

TEST_P(Dropping, IsNotNeededToFreeAPort) {
  listener.close();
  EXPECT_TRUE(fails(listener.accept(), Errc::closed));
  EXPECT_EQ(a->worker.listen(listener.address()).port(), listener.port());
}

TEST_P(Dropping, AnAcceptedEndpointLeavesItOpen) {
  const Region target = b->memory(Memory::heap, small_size);
  b->peer = {};
  listener = {};
  EXPECT_TRUE(delivers(a->peer, b->worker));
  must(a->peer.put(pattern(small_size, 1), a->import(target), {}, Completion::visible_at_target));
  EXPECT_TRUE(holds(target.bytes(), 1));
  a->peer = {};
  EXPECT_TRUE(eventually([&] { return b->worker.metrics().endpoints.empty(); }));
}

TEST_P(Dropping, AnEndpointSetsItsSendsNoDeadline) {
  connect({{"close_timeout", "10ms"}});
  Sends sends;
  Future<void>& send = sends.add(std::exchange(a->peer, {}), Tag{1}, large_size, 1);
  EXPECT_FALSE(send.wait_for(60ms));
  EXPECT_TRUE(receives(b->worker, Tag{1}, large_size, 1));
  EXPECT_TRUE(sends.finish());
}

WEFT_ON_EVERY_LINK(Dropping);

}  // namespace
}  // namespace weft::test
