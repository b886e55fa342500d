// The close handshake, and the ends of a connection.
#include "protocols/fixture.hpp"

namespace weft::detail {
namespace {

class Closing : public ProtocolTest {
 protected:
  using State = Lifecycle::State;

  Future<void> start_close() {
    Future<void> closing = peer.lifecycle().close_and_wait();
    turn();
    return closing;
  }
  void hear_close() {
    peer.lifecycle().on(Close{});
    turn();
  }
};

TEST_F(Closing, DrainsThenSendsCloseThenWaitsForThePeers) {
  Future<void> written = put(chunk_size);
  Future<void> closing = start_close();
  EXPECT_EQ(peer.state(), State::draining);
  Future<void> late = put(8);
  EXPECT_TRUE(failed(late, Errc::closed, "the endpoint was closed"));
  complete_chunk();
  EXPECT_TRUE(succeeded(written));
  lane.take<Close>();
  EXPECT_EQ(peer.state(), State::close_sent);
  hear_close();
  EXPECT_TRUE(succeeded(closing));
  ASSERT_TRUE(peer_down);
  EXPECT_FALSE(*peer_down);
}

TEST_F(Closing, ByThePeerIsAnsweredOnceThisSideHasDrained) {
  const Future<void> written = put(chunk_size);
  Future<void> ended = peer.lifecycle().closed();
  hear_close();
  EXPECT_TRUE(lane.sent.empty());
  complete_chunk();
  lane.take<Close>();
  EXPECT_TRUE(succeeded(ended));
  EXPECT_EQ(peer_down.value().code(), Errc::closed);
}

TEST_F(Closing, DoesNotEndWhileItsCloseWaitsForRoom) {
  lane.has_room = false;
  hear_close();
  EXPECT_EQ(peer.state(), State::close_sent);
  give_room();
  lane.take<Close>();
  EXPECT_EQ(peer.state(), State::gone);
}

TEST_F(Closing, IsCutAfterTheTimeout) {
  Future<void> closing = start_close();
  wait(config.close_timeout);
  EXPECT_TRUE(failed(closing, Errc::timed_out, "WEFT_CLOSE_TIMEOUT"));
}

TEST_F(Closing, CancelledWhileDrainingCutsTheConnection) {
  Future<void> written = put(chunk_size);
  Future<void> closing = start_close();
  cancel(closing);
  EXPECT_TRUE(failed(written, Errc::closed));
  EXPECT_EQ(peer.state(), State::ended);
  complete_chunk(ChunkStatus::dropped);
  EXPECT_TRUE(failed(closing, Errc::cancelled, "was cut"));
}

TEST_F(Closing, CancelledAfterSendingCloseCutsTheConnection) {
  Future<void> closing = start_close();
  cancel(closing);
  EXPECT_TRUE(failed(closing, Errc::cancelled));
  EXPECT_EQ(peer.state(), State::gone);
}

TEST_F(Closing, ACancelledWaitForTheEndLeavesTheConnectionOpen) {
  Future<void> ended = peer.lifecycle().closed();
  cancel(ended);
  EXPECT_TRUE(failed(ended, Errc::cancelled));
  EXPECT_TRUE(peer.is_open());
}

TEST_F(Closing, LosesItsPeerWhileDraining) {
  const Future<void> written = put(8);
  Future<void> closing = start_close();
  lose_peer();
  EXPECT_TRUE(failed(closing, Errc::peer_lost));
  EXPECT_EQ(peer_down.value().code(), Errc::peer_lost);
}

TEST_F(Closing, LosesItsPeerAfterSendingClose) {
  Future<void> closing = start_close();
  lose_peer();
  EXPECT_TRUE(failed(closing, Errc::peer_lost));
}

TEST_F(Closing, AnEndedConnectionKeepsItsFirstCauseAndLastsWhileItIsHeld) {
  std::optional<PeerServices::Hold> hold{std::in_place, peer};
  lose_peer();
  peer.lifecycle().cut({Errc::cancelled, "too late"});
  Future<void> closing = start_close();
  EXPECT_EQ(peer.state(), State::ended);
  hold.reset();
  turn();
  EXPECT_TRUE(failed(closing, Errc::peer_lost));
}

TEST_F(Closing, TheLastOfABatchOfHandlesIsNoticedByTheNextTurn) {
  Endpoint kept = peer.batched_handle();
  for (int count = 0; count < 3000; ++count) static_cast<void>(peer.batched_handle());
  turn();
  EXPECT_TRUE(peer.has_handles);
  kept = peer.batched_handle();
  kept = {};
  turn();
  EXPECT_FALSE(peer.has_handles);
}

TEST_F(Closing, APeerThatLeavesTooManyRepliesUnreadIsLost) {
  lane.has_room = false;
  peer.outbox().most_replies = 1;
  peer.outbox().send(Answer{});
  turn();
  EXPECT_TRUE(peer.is_open());
  peer.outbox().send(Answer{});
  turn();
  EXPECT_EQ(peer_down.value().code(), Errc::protocol_error);
}

}  // namespace
}  // namespace weft::detail
