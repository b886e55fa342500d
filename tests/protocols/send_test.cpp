// The sending side of messages: the immediate path, the queue and its credits, and the rendezvous.
#include "actors/message/send.hpp"
#include "protocols/fixture.hpp"

namespace weft::detail {
namespace {

class Sending : public ProtocolTest {
 protected:
  Future<void> send(std::size_t size, std::uint64_t tag = 7) {
    return send_tagged(peer, queue, tag, {local.data(), size});
  }
  void use_up_message_credit() {
    for (std::uint32_t count = 0; count < message_credit; ++count) send(0).get();
    lane.sent.clear();
  }
};

using EagerSend = Sending;

TEST_F(EagerSend, FinishesInsideItsCall) {
  const Buffer header = filled(3, 'h');
  Future<void> sent = send_active(peer, queue, 9, header, {local.data(), 5});
  EXPECT_EQ(sent.detail_state(), nullptr);
  EXPECT_TRUE(succeeded(sent));
  EXPECT_EQ(lane.sent.at(0), join(Eager{.space = Space::active, .header_size = 3, .tag = 9}, header, filled(5, 'l')));
}

TEST_F(EagerSend, TakesTheLanesShortCallOnlyWhenNothingIsUnusual) {
  const auto dash = [&](std::size_t size) { return dash_send(peer, queue, Space::tag, 7, {}, {local.data(), size}); };
  EXPECT_FALSE(dash(8));  // The first send is a sample, and has to be timed.
  for (int count = 0; count < 8 && !dash(8); ++count) send(8).get();
  EXPECT_EQ(lane.sent.back(), join(Eager{.tag = 7}, filled(8, 'l')));
  const std::size_t frames = lane.sent.size();
  EXPECT_LT(frames, 8U);
  EXPECT_EQ(queue.messages_sent(), frames);
  EXPECT_FALSE(dash(FrameChannel::max_short_bytes + 1));
  lane.has_room = false;
  const Future<void> queued = send(8);
  lane.has_room = true;
  EXPECT_FALSE(dash(8));
  EXPECT_EQ(lane.sent.size(), frames);
}

TEST_F(EagerSend, WaitsForRoomAndKeepsItsOrder) {
  lane.has_room = false;
  Future<void> first = send(8, 1);
  lane.has_room = true;
  Future<void> second = send(8, 2);
  EXPECT_TRUE(lane.sent.empty());
  give_room();
  EXPECT_EQ(lane.take<Eager>().tag, 1U);
  EXPECT_EQ(lane.take<Eager>().tag, 2U);
  EXPECT_TRUE(succeeded(first));
  EXPECT_TRUE(succeeded(second));
}

TEST_F(EagerSend, WaitsBehindControlFrames) {
  lane.has_room = false;
  peer.outbox().send(Answer{.id = 5});
  lane.has_room = true;
  Future<void> sent = send(8);
  give_room();
  EXPECT_EQ(lane.take<Answer>().id, 5U);
  EXPECT_EQ(lane.take<Eager>().tag, 7U);
  EXPECT_TRUE(succeeded(sent));
}

TEST_F(EagerSend, WaitsForMessageCredit) {
  use_up_message_credit();
  Future<void> sent = send(8);
  turn();
  EXPECT_FALSE(sent.ready());
  EXPECT_EQ(queue.on(Credit{.messages = 1}), nullptr);
  turn();
  EXPECT_TRUE(succeeded(sent));
}

TEST_F(EagerSend, IsOnlyAnnouncedWithoutByteCredit) {
  for (std::uint64_t spent = 0; spent < byte_credit; spent += kib) send(kib).get();
  lane.sent.clear();
  const Future<void> sent = send(8);
  EXPECT_TRUE(lane.sent.empty());  // Credit may be on its way.
  turn();
  EXPECT_EQ(lane.take<ReadyToSend>().has_payload, 0);
}

TEST_F(EagerSend, OnALongLinkWaitsSomeRoundTripsForByteCredit) {
  constexpr std::chrono::milliseconds round_trip{50};
  lane.set_round_trip(round_trip);
  for (std::uint64_t spent = 0; spent < byte_credit; spent += kib) send(kib).get();
  Future<void> first = send(kib), second = send(kib);
  const Future<void> third = send(8);
  wait(2 * round_trip);
  EXPECT_EQ(queue.on(Credit{.bytes = kib, .further_bytes = kib}), nullptr);
  turn();
  EXPECT_TRUE(succeeded(first) && succeeded(second));
  lane.sent.clear();
  wait(2 * round_trip);
  EXPECT_TRUE(lane.sent.empty());
  wait(2 * round_trip);
  EXPECT_EQ(lane.take<ReadyToSend>().has_payload, 0);
}

TEST_F(EagerSend, RejectsCreditThatWasNotSpent) {
  send(8).get();
  EXPECT_NE(queue.on(Credit{.messages = 2}), nullptr);
  EXPECT_NE(queue.on(Credit{.bytes = 9}), nullptr);
  EXPECT_EQ(queue.on(Credit{.messages = 1, .bytes = 8}), nullptr);
}

TEST_F(EagerSend, CancelledWhileQueuedSendsNothing) {
  use_up_message_credit();
  Future<void> sent = send(8);
  cancel(sent);
  EXPECT_TRUE(failed(sent, Errc::cancelled, "Nothing was sent"));
  queue.on(Credit{.messages = 1});
  turn();
  EXPECT_TRUE(lane.sent.empty());
}

TEST_F(EagerSend, LosesItsPeerWhileQueued) {
  use_up_message_credit();
  Future<void> sent = send(8);
  lose_peer();
  EXPECT_TRUE(failed(sent, Errc::peer_lost, "send to the peer"));
}

TEST_F(EagerSend, CompletesWhenItsFrameHasLeft) {
  lane.next_mark = 10;
  Future<void> sent = send(8);
  queue.on_sent(9);
  EXPECT_FALSE(sent.ready());
  queue.on_sent(10);
  EXPECT_TRUE(succeeded(sent));
}

TEST_F(EagerSend, CancelledWhileDepartingSucceeds) {
  lane.next_mark = 10;
  Future<void> sent = send(8);
  cancel(sent);
  EXPECT_TRUE(succeeded(sent));
}

TEST_F(EagerSend, LosesItsPeerWhileDeparting) {
  lane.next_mark = 10;
  Future<void> sent = send(8);
  lose_peer();
  EXPECT_TRUE(failed(sent, Errc::peer_lost));
}

TEST_F(EagerSend, FromAGpuGoesOnceItsCopyIsOnTheHost) {
  Future<void> sent = send_tagged(peer, queue, 7, {gpus.memory.data(), 8});
  turn();
  EXPECT_TRUE(lane.sent.empty());
  gpu.finish_job();
  turn();
  EXPECT_EQ(lane.sent.at(0), join(Eager{.tag = 7}, filled(8, 'g')));
  EXPECT_TRUE(succeeded(sent));
}

TEST_F(EagerSend, FromAGpuFailsOnlyOnceTheGpuHasLetGo) {
  Future<void> cancelled = send_tagged(peer, queue, 7, {gpus.memory.data(), 8});
  Future<void> lost = send_tagged(peer, queue, 7, {gpus.memory.data(), 8});
  cancel(cancelled);
  lose_peer();
  EXPECT_FALSE(cancelled.ready() || lost.ready() || peer_down);
  gpu.finish_job();
  gpu.finish_job();
  EXPECT_TRUE(failed(cancelled, Errc::cancelled));
  EXPECT_TRUE(failed(lost, Errc::peer_lost));
}

/// Starts in the state `announced`.
class RendezvousSending : public Sending {
 protected:
  void clear_to_send(const Handle& window) {
    EXPECT_EQ(queue.on(ClearToSend{.send_id = announcement.send_id, .size = chunk_size, .window = window}), nullptr);
  }
  void receipt(Receipt::Fate fate) {
    queue.on(Receipt{.fate = fate, .protocol = Protocol::direct, .send_id = announcement.send_id});
  }
  [[nodiscard]] Handle other_window() const {
    Handle window = their_key;
    window.generation += 2;
    return window;
  }

  Future<void> sent = send(chunk_size);
  const ReadyToSend announcement = lane.take<ReadyToSend>();
};

TEST_F(RendezvousSending, OffersItsPayloadUntilTheReceipt) {
  EXPECT_EQ(announcement.size, chunk_size);
  EXPECT_EQ(behind(announcement.window).data(), local.data());
  EXPECT_FALSE(sent.ready());
  receipt(Receipt::Fate::received);
  EXPECT_TRUE(succeeded(sent));
  EXPECT_FALSE(is_open(announcement.window));
}

TEST_F(RendezvousSending, FillsTheReceiversWindowAndStillWaitsForTheReceipt) {
  clear_to_send(their_key);
  EXPECT_EQ(lane.chunks.at(0)->key, their_key);
  complete_chunk();
  EXPECT_EQ(lane.take<Sent>().window_id, their_key.id());
  EXPECT_FALSE(sent.ready());
  receipt(Receipt::Fate::received);
  EXPECT_TRUE(succeeded(sent));
}

TEST_F(RendezvousSending, StaysAnnouncedWhenTheReceiveIsCancelled) {
  clear_to_send(their_key);
  complete_chunk(ChunkStatus::refused, Refusal::gone);
  EXPECT_TRUE(lane.sent.empty());
  clear_to_send(other_window());
  complete_chunk();
  EXPECT_EQ(lane.take<Sent>().window_id, other_window().id());
}

TEST_F(RendezvousSending, RestartsOnlyWhenTheOldChunksAreBack) {
  clear_to_send(their_key);
  clear_to_send(other_window());
  ASSERT_EQ(lane.chunks.size(), 1U);
  EXPECT_TRUE(lane.chunks[0]->is_abandoned);
  complete_chunk(ChunkStatus::dropped);
  EXPECT_EQ(lane.chunks.at(0)->key, other_window());
}

TEST_F(RendezvousSending, WithdrawsWhenItsTransferFails) {
  clear_to_send(their_key);
  complete_chunk(ChunkStatus::failed);
  EXPECT_EQ(lane.take<Withdraw>().send_id, announcement.send_id);
  receipt(Receipt::Fate::withdrawn);
  EXPECT_TRUE(failed(sent, Errc::gpu_failure));
}

TEST_F(RendezvousSending, FailsWhenTheReceiverDiscardsIt) {
  receipt(Receipt::Fate::discarded);
  EXPECT_TRUE(failed(sent, Errc::withdrawn, "discarded"));
}

TEST_F(RendezvousSending, CancelledWhileAnnouncedFailsOnTheReceipt) {
  cancel(sent);
  EXPECT_EQ(lane.take<Withdraw>().has_written, 0);
  EXPECT_FALSE(is_open(announcement.window));
  clear_to_send(their_key);  // It crossed the withdrawal.
  EXPECT_TRUE(lane.chunks.empty());
  EXPECT_FALSE(sent.ready());
  receipt(Receipt::Fate::withdrawn);
  EXPECT_TRUE(failed(sent, Errc::cancelled));
}

TEST_F(RendezvousSending, CancelledTooLateSucceeds) {
  cancel(sent);
  receipt(Receipt::Fate::received);
  EXPECT_TRUE(succeeded(sent));
}

TEST_F(RendezvousSending, CancelledDoesNotWaitLongForASilentReceiver) {
  cancel(sent);
  wait(std::chrono::milliseconds{49});
  EXPECT_FALSE(sent.ready());
  wait(std::chrono::milliseconds{1});
  EXPECT_TRUE(failed(sent, Errc::cancelled));
}

TEST_F(RendezvousSending, CancelledAfterAllWasSentIsInDoubtWithoutAnAnswer) {
  clear_to_send(their_key);
  complete_chunk();
  cancel(sent);
  wait(std::chrono::milliseconds{50});
  EXPECT_TRUE(failed(sent, Errc::outcome_unknown, "has not answered"));
}

TEST_F(RendezvousSending, CancelledAfterAReadBeganIsInDoubtWithoutAnAnswer) {
  queue.on(Reading{.send_id = announcement.send_id});
  cancel(sent);
  wait(std::chrono::milliseconds{50});
  EXPECT_TRUE(failed(sent, Errc::outcome_unknown));
}

TEST_F(RendezvousSending, CancelledWhileSendingKeepsThePayloadUntilTheLaneLetsGo) {
  lane.frees_abandoned = false;
  clear_to_send(their_key);
  cancel(sent);
  EXPECT_EQ(lane.take<Withdraw>().has_written, 1);
  receipt(Receipt::Fate::withdrawn);
  EXPECT_FALSE(sent.ready());
  Striper::on_released(*lane.chunks.at(0));
  EXPECT_TRUE(failed(sent, Errc::cancelled));
  EXPECT_FALSE(queue.is_idle());
  complete_chunk(ChunkStatus::dropped);
  EXPECT_TRUE(queue.is_idle());
}

TEST_F(RendezvousSending, CancelledWhileRestartingSendsNoMore) {
  clear_to_send(their_key);
  clear_to_send(other_window());
  cancel(sent);
  complete_chunk(ChunkStatus::dropped);
  EXPECT_TRUE(lane.chunks.empty());
  receipt(Receipt::Fate::withdrawn);
  EXPECT_TRUE(failed(sent, Errc::cancelled));
}

TEST_F(RendezvousSending, LosesItsPeerWhileAnnounced) {
  lose_peer();
  EXPECT_TRUE(failed(sent, Errc::peer_lost));
  EXPECT_FALSE(is_open(announcement.window));
}

TEST_F(RendezvousSending, LosesItsPeerWhileSending) {
  lane.frees_abandoned = false;
  clear_to_send(their_key);
  lose_peer();
  EXPECT_FALSE(sent.ready());
  complete_chunk(ChunkStatus::dropped);
  EXPECT_TRUE(failed(sent, Errc::peer_lost));
}

TEST_F(RendezvousSending, LosesItsPeerWhileRestarting) {
  clear_to_send(their_key);
  clear_to_send(other_window());
  lose_peer();
  EXPECT_TRUE(failed(sent, Errc::peer_lost));
  complete_chunk(ChunkStatus::dropped);
  EXPECT_TRUE(lane.chunks.empty());
}

TEST_F(RendezvousSending, LosesItsPeerWhileWithdrawing) {
  cancel(sent);
  lose_peer();
  EXPECT_TRUE(failed(sent, Errc::cancelled));
}

TEST_F(RendezvousSending, KeepsItsOutcomeIfItIsCancelledAndLosesItsPeerWhileReleasing) {
  lane.frees_abandoned = false;
  clear_to_send(their_key);
  receipt(Receipt::Fate::discarded);
  cancel(sent);
  lose_peer();
  complete_chunk(ChunkStatus::dropped);
  EXPECT_TRUE(failed(sent, Errc::withdrawn));
}

}  // namespace
}  // namespace weft::detail
