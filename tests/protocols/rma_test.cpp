// The initiator's side of puts, reads, signals, atomics and flushes.
#include "actors/message/send.hpp"
#include "protocols/fixture.hpp"

namespace weft::detail {
namespace {

class Rma : public ProtocolTest {
 protected:
  [[nodiscard]] Signal counter() const { return Signal::add(remote.slice(3 * chunk_size, 8), 2); }
  Future<std::uint64_t> fetch_add() { return atomic(peer, rma, remote.slice(0, 8), {AtomicKind::add, 1, 0}); }
  /// Leaves a cancelled put in the lane, which blocks the fence until its chunk is completed.
  void block_fence() {
    Future<void> cancelled = put(chunk_size);
    cancel(cancelled);
    EXPECT_TRUE(failed(cancelled, Errc::cancelled, "may be part written"));
  }
};

using PutOrRead = Rma;

TEST_F(PutOrRead, CopiesMappedMemoryInsideItsCall) {
  lane.mapped = theirs.data();
  Future<void> written = put(8, counter());
  EXPECT_EQ(written.detail_state(), nullptr);
  EXPECT_EQ(theirs[7], std::byte{'l'});
  EXPECT_EQ(theirs[3 * chunk_size], std::byte{'t' + 2});
  EXPECT_EQ(read(16).detail_state(), nullptr);
  EXPECT_EQ(local[15], std::byte{'t'});
  EXPECT_TRUE(lane.sent.empty());
}

TEST_F(PutOrRead, CompletesWithItsLastChunk) {
  Future<void> fetched = read(2 * chunk_size);
  complete_chunk();
  EXPECT_FALSE(fetched.ready());
  complete_chunk();
  EXPECT_TRUE(succeeded(fetched));
}

TEST_F(PutOrRead, NamesTheTargetsRefusal) {
  Future<void> written = put(8);
  answer({.refusal = Refusal::gone, .id = lane.take<Packed>().id});
  EXPECT_TRUE(failed(written, Errc::stale_key, "put to the peer"));
}

TEST_F(PutOrRead, APutWaitsUntilACancelledOneCannotLand) {
  block_fence();
  lane.mapped = theirs.data();
  Future<void> written = put(8);
  EXPECT_EQ(theirs[0], std::byte{'t'});
  complete_chunk(ChunkStatus::dropped);
  EXPECT_TRUE(succeeded(written));
  EXPECT_EQ(theirs[0], std::byte{'l'});
}

TEST_F(PutOrRead, CancelledAtTheFenceNeverStarts) {
  block_fence();
  Future<void> written = put(8);
  cancel(written);
  EXPECT_TRUE(failed(written, Errc::cancelled));
  complete_chunk(ChunkStatus::dropped);
  EXPECT_TRUE(lane.sent.empty());
}

TEST_F(PutOrRead, LosesItsPeerAtTheFence) {
  block_fence();
  Future<void> written = put(8);
  lose_peer();
  EXPECT_TRUE(failed(written, Errc::peer_lost));
}

TEST_F(PutOrRead, CancelledWhileMovingKeepsTheBufferAndRaisesNoSignal) {
  lane.frees_abandoned = false;
  Future<void> written = put(chunk_size, counter());
  cancel(written);
  EXPECT_FALSE(written.ready());
  complete_chunk();
  EXPECT_TRUE(failed(written, Errc::cancelled));
  EXPECT_TRUE(lane.sent.empty());
}

TEST_F(PutOrRead, LosesItsPeerWhileMoving) {
  lane.frees_abandoned = false;
  Future<void> fetched = read(chunk_size);
  lose_peer();
  cancel(fetched);  // It is releasing, and keeps its first cause.
  EXPECT_FALSE(fetched.ready());
  complete_chunk(ChunkStatus::dropped);
  EXPECT_TRUE(failed(fetched, Errc::peer_lost, "read from the peer"));
}

using Signals = Rma;

TEST_F(Signals, ACounterFollowsAPackedPutWithoutWaiting) {
  Future<void> written = put(8, counter());
  const auto data = lane.take<Packed>();
  const auto signal = lane.take<Atomic>();
  EXPECT_EQ(signal.expected, data.id);
  answer({.id = data.id});
  EXPECT_FALSE(written.ready());
  answer({.id = signal.id});
  EXPECT_TRUE(succeeded(written));
}

TEST_F(Signals, ACounterWaitsForEarlierData) {
  const Future<void> earlier = put(chunk_size);
  Future<void> written = put(8, counter());
  answer({.id = lane.take<Packed>().id});
  EXPECT_TRUE(lane.sent.empty());
  complete_chunk();
  answer({.refusal = Refusal::misaligned, .id = lane.take<Atomic>().id});
  EXPECT_TRUE(failed(written, Errc::misaligned, "the data has moved, but the signal failed"));
}

TEST_F(Signals, ACounterThatAwaitsItsTurnIsNotRaisedAfterACancelOrALoss) {
  const Future<void> earlier = put(chunk_size);
  Future<void> cancelled = put(8, counter()), lost = put(8, counter());
  for (int count = 0; count < 2; ++count) answer({.id = lane.take<Packed>().id});
  cancel(cancelled);
  lose_peer();
  EXPECT_FALSE(failure_of(cancelled).is_outcome_unknown());
  EXPECT_FALSE(failure_of(lost).is_outcome_unknown());
  EXPECT_TRUE(lane.sent.empty());
}

TEST_F(Signals, ACounterThatWasSentLeavesTheOutcomeUnknownAfterACancelOrALoss) {
  Future<void> cancelled = put(0, counter()), lost = put(0, counter());
  EXPECT_EQ(lane.sent.size(), 2U);
  cancel(cancelled);
  EXPECT_FALSE(rma.fence().is_open());
  lose_peer();
  EXPECT_TRUE(failure_of(cancelled).is_outcome_unknown());
  EXPECT_TRUE(failure_of(lost).is_outcome_unknown());
}

TEST_F(Signals, ANoteWaitsOnlyForItsOwnData) {
  const Future<void> earlier = put(chunk_size);
  Future<void> written = put(8, Signal::note(5));
  answer({.id = lane.take<Packed>().id});
  EXPECT_EQ(lane.sent.at(0), join(NotePart{.note_size = 8}, std::uint64_t{5}));
  EXPECT_TRUE(succeeded(written));
}

TEST_F(Signals, ABareNoteIsRefusedWhenEarlierDataFails) {
  const Future<void> earlier = put(chunk_size);
  Future<void> note = put(0, Signal::note(5));
  complete_chunk(ChunkStatus::refused, Refusal::gone);
  EXPECT_TRUE(failed(note, Errc::stale_key, "the note was not sent"));
  EXPECT_TRUE(lane.sent.empty());
}

TEST_F(Signals, AQueuedNoteIsTakenBackByACancelOrALoss) {
  lane.has_room = false;
  Future<void> cancelled = put(0, Signal::note(5));
  cancel(cancelled);
  Future<void> lost = put(0, Signal::note(6));
  lose_peer();
  EXPECT_FALSE(failure_of(cancelled).is_outcome_unknown());
  EXPECT_TRUE(failed(lost, Errc::peer_lost));
}

TEST_F(Signals, ADepartingNoteSurvivesACancelButNotALoss) {
  lane.next_mark = 1;
  Future<void> cancelled = put(0, Signal::note(5)), lost = put(0, Signal::note(6));
  cancel(cancelled);
  lose_peer();
  EXPECT_TRUE(succeeded(cancelled));
  EXPECT_TRUE(failure_of(lost).is_outcome_unknown());
}

TEST_F(Signals, ACancelledNoteThatMustArriveWaitsBrieflyForItsAnswer) {
  Future<void> answered = put(0, Signal::note(5), Completion::visible_at_target);
  Future<void> unanswered = put(0, Signal::note(6), Completion::visible_at_target);
  cancel(answered);
  cancel(unanswered);
  lane.take<NotePart>();
  answer({.id = lane.take<Flush>().id});
  EXPECT_TRUE(succeeded(answered));
  EXPECT_FALSE(unanswered.ready());
  wait(std::chrono::milliseconds{50});
  EXPECT_TRUE(failed(unanswered, Errc::outcome_unknown));
}

using Atomics = Rma;

TEST_F(Atomics, OnMappedMemoryFinishInsideTheirCall) {
  lane.mapped = theirs.data();
  EXPECT_EQ(fetch_add().detail_state(), nullptr);
  EXPECT_EQ(theirs[0], std::byte{'t' + 1});
}

TEST_F(Atomics, KeepTheirOrderBehindOneThatThePeerHas) {
  Future<std::uint64_t> first = fetch_add();
  lane.mapped = theirs.data();
  lane.has_card = true;
  const Future<std::uint64_t> second = fetch_add();
  EXPECT_EQ(lane.sent.size(), 2U);
  answer({.id = lane.take<Atomic>().id, .value = 41});
  ASSERT_TRUE(first.ready());
  EXPECT_EQ(first.get(), 41U);
}

TEST_F(Atomics, GoToThePeerIfTheCardDeclines) {
  lane.has_card = true;
  Future<std::uint64_t> added = fetch_add();
  EXPECT_TRUE(lane.sent.empty());
  lane.atomic->on_outcome(LaneAtomic::Outcome::declined, 0);
  answer({.id = lane.take<Atomic>().id});
  EXPECT_TRUE(succeeded(added));
}

TEST_F(Atomics, AreNotRepeatedIfTheCardIsInDoubt) {
  lane.has_card = true;
  Future<std::uint64_t> added = fetch_add();
  lane.atomic->on_outcome(LaneAtomic::Outcome::in_doubt, 0);
  EXPECT_TRUE(failed(added, Errc::outcome_unknown));
  EXPECT_TRUE(lane.sent.empty());
}

TEST_F(Atomics, CancelledStayInFlightUntilTheyAreAnswered) {
  lane.has_card = true;
  Future<std::uint64_t> with_lane = fetch_add();
  lane.has_card = false;
  Future<std::uint64_t> with_peer = fetch_add();
  cancel(with_lane);
  cancel(with_peer);
  EXPECT_TRUE(failure_of(with_lane).is_outcome_unknown());
  EXPECT_TRUE(failure_of(with_peer).is_outcome_unknown());
  lane.atomic->on_outcome(LaneAtomic::Outcome::applied, 0);
  EXPECT_FALSE(rma.inflight().empty());
  answer({.id = lane.take<Atomic>().id});
  EXPECT_TRUE(rma.inflight().empty());
}

TEST_F(Atomics, LoseTheirPeerButWaitForTheCard) {
  lane.has_card = true;
  Future<std::uint64_t> with_lane = fetch_add();
  lane.has_card = false;
  Future<std::uint64_t> with_peer = fetch_add();
  lose_peer();
  EXPECT_TRUE(failed(with_peer, Errc::peer_lost, "may have been applied"));
  EXPECT_FALSE(with_lane.ready());
  lane.atomic->on_outcome(LaneAtomic::Outcome::in_doubt, 0);
  EXPECT_TRUE(failed(with_lane, Errc::peer_lost));
}

using Flushing = Rma;

TEST_F(Flushing, NeedsNothingFromThePeerWhenNothingIsOutstanding) {
  Future<void> flushed = flush(peer, rma);
  EXPECT_TRUE(succeeded(flushed));
  EXPECT_TRUE(lane.sent.empty());
  EXPECT_EQ(peer.kernel_post_checks, 1);
}

TEST_F(Flushing, WaitsForEarlierPutsAndHasEarlierMessagesConfirmedOnce) {
  const Future<void> written = put(chunk_size);
  send_tagged(peer, queue, 7, {}).get();
  Future<void> flushed = flush(peer, rma);
  lane.take<Eager>();
  answer({.id = lane.take<Flush>().id});
  EXPECT_FALSE(flushed.ready());
  complete_chunk();
  EXPECT_TRUE(succeeded(flushed));
  EXPECT_TRUE(flush(peer, rma).ready());
}

TEST_F(Flushing, AsksAboutANoteThatAnEarlierPutSendsLater) {
  const Future<void> written = put(chunk_size, Signal::note(5));
  Future<void> flushed = flush(peer, rma);
  complete_chunk();
  lane.take<NotePart>();
  EXPECT_FALSE(flushed.ready());
  answer({.id = lane.take<Flush>().id});
  EXPECT_TRUE(succeeded(flushed));
}

TEST_F(Flushing, ReportsAFailureWhoseFutureWasDropped) {
  static_cast<void>(put(chunk_size));
  Future<void> flushed = flush(peer, rma);
  complete_chunk(ChunkStatus::refused, Refusal::gone);
  EXPECT_TRUE(failed(flushed, Errc::stale_key, "whose future was dropped"));
}

TEST_F(Flushing, DoesNotSucceedIfTheLaneKnowsThatThePeerIsGone) {
  lane.has_peer_gone = true;
  Future<void> flushed = flush(peer, rma);
  EXPECT_FALSE(flushed.ready());
  lose_peer();
  EXPECT_TRUE(failed(flushed, Errc::peer_lost));
}

TEST_F(Flushing, EndsOnACancelOrALossInEachState) {
  const Future<void> written = put(chunk_size);
  std::array<Future<void>, 3> cancelled, lost;
  const auto start_two = [&](std::size_t state) {
    cancelled.at(state) = flush(peer, rma);
    lost.at(state) = flush(peer, rma);
  };
  start_two(0);  // These wait only for the put.
  send_tagged(peer, queue, 7, {}).get();
  start_two(1);  // These have asked the peer.
  lane.has_room = false;
  const Future<void> queued = send_tagged(peer, queue, 7, {});
  start_two(2);  // These wait behind the message.
  for (Future<void>& flushed : cancelled) cancel(flushed);
  lose_peer();
  for (Future<void>& flushed : cancelled) EXPECT_TRUE(failed(flushed, Errc::cancelled));
  for (Future<void>& flushed : lost) EXPECT_TRUE(failed(flushed, Errc::peer_lost, "flush to the peer"));
}

}  // namespace
}  // namespace weft::detail
