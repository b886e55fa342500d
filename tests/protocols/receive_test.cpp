// The receiving side of messages: the parser, the immediate path, the inbox and its credits, and the rendezvous.
#include "actors/message/receive.hpp"
#include "protocols/fixture.hpp"

namespace weft::detail {
namespace {

class Receiving : public ProtocolTest {
 protected:
  static constexpr std::uint64_t send_id = 1;

  Future<Message> post(MutableBuffer buffer) {
    return receive(dispatcher, {7, Match::all_bits, &inbox}, peer.handle(), buffer);
  }
  Future<Message> post() { return post(local); }
  ProtocolViolation arrive(const Buffer& frame) {
    EagerMessage message;
    if (const ProtocolViolation violation = parse_eager(frame, message)) return violation;
    return inbox.try_deliver(message) ? nullptr : inbox.on(message);
  }
  /// With a window the receiver reads the payload. Without one it asks for it.
  void announce(const Handle& window = {}) {
    EXPECT_EQ(inbox.on(ReadyToSend{.tag = 7, .size = chunk_size, .send_id = send_id, .window = window}, {}), nullptr);
  }

  const Buffer small = join(Eager{.tag = 7}, filled(8, 'm'));
};

TEST(EagerParser, SplitsTheHeaderFromThePayload) {
  const Buffer frame = join(Eager{.space = Space::active, .header_size = 2, .tag = 3}, filled(2, 'h'), filled(4, 'p'));
  EagerMessage message;
  ASSERT_EQ(parse_eager(frame, message), nullptr);
  EXPECT_EQ(copy_of(message.header()), filled(2, 'h'));
  EXPECT_EQ(copy_of(message.payload()), filled(4, 'p'));
}

TEST(EagerParser, NamesWhatIsWrong) {
  const auto violation = [](const Buffer& frame) {
    EagerMessage message;
    return parse_eager(frame, message);
  };
  EXPECT_STREQ(violation(Buffer(15)), "sent a frame that is cut short");
  EXPECT_STREQ(violation(join(Eager{.header_size = 1})), "sent a header that is longer than its frame");
  EXPECT_STREQ(violation(join(Eager{.header_size = 1}, Buffer(1))), "sent a tagged message with a header");
  EXPECT_STREQ(violation(join(Eager{.space = Space::note})), "sent an unknown kind of message");
  EXPECT_STREQ(violation(join(Eager{.space = Space::active, .tag = 65'536})),
               "sent an active message whose id has more than 16 bits");
}

using EagerReceive = Receiving;

TEST_F(EagerReceive, IsFilledFromTheLaneIfItWasPostedFirst) {
  Future<Message> received = post();
  arrive(small);
  ASSERT_TRUE(received.ready());
  EXPECT_EQ(received.get().size, 8U);
  EXPECT_EQ(copy_of(Bytes{local}.first(9)), join(filled(8, 'm'), filled(1, 'l')));
  EXPECT_TRUE(inbox.empty());
}

TEST_F(EagerReceive, TakesTheNextFrameInsideItsCall) {
  dispatcher.on_tagged_frame(inbox);
  lane.incoming.push_back(small);
  Future<Message> received = post();
  EXPECT_EQ(received.detail_state(), nullptr);
  EXPECT_TRUE(succeeded(received));
  EXPECT_TRUE(lane.incoming.empty());
}

TEST_F(EagerReceive, TakesAnUnexpectedMessageBeforeTheNextFrame) {
  arrive(join(Eager{.tag = 7}, filled(3, 'u')));
  lane.incoming.push_back(small);
  EXPECT_EQ(post().get().size, 3U);
  EXPECT_EQ(lane.incoming.size(), 1U);
}

TEST_F(EagerReceive, LeavesToTheLoopAFrameThatIsNotSimplyItsOwn) {
  dispatcher.on_tagged_frame(inbox);
  for (const Buffer& frame :
       {join(Eager{.tag = 8}), join(Eager{.space = Space::active, .tag = 7}), join(Eager{.header_size = 1, .tag = 7}),
        join(Flush{.id = 7}), join(Eager{.tag = 7}, Buffer(9))}) {
    lane.incoming = {frame};
    Future<Message> received = post({local.data(), 8});
    cancel(received);
    EXPECT_TRUE(failed(received, Errc::cancelled));
    EXPECT_EQ(lane.incoming.size(), 1U);
  }
}

TEST_F(EagerReceive, ReturnsCreditInBatchesAsMessagesAreTaken) {
  constexpr std::uint32_t batch = message_credit / 4;
  for (std::uint32_t count = 0; count < batch; ++count) arrive(small);
  for (std::uint32_t count = 0; count < batch; ++count) {
    EXPECT_TRUE(lane.sent.empty());
    post().get();
  }
  const auto credit = lane.take<Credit>();
  EXPECT_EQ(credit.messages, batch);
  EXPECT_EQ(credit.bytes, 8 * batch);
}

TEST_F(EagerReceive, ReturnsCreditAtOnceToASenderThatHasRunOut) {
  for (std::uint32_t count = 0; count < message_credit; ++count) ASSERT_EQ(arrive(small), nullptr);
  post().get();
  EXPECT_EQ(lane.take<Credit>().messages, 1U);
  EXPECT_EQ(arrive(small), nullptr);
  EXPECT_STREQ(arrive(small), "sent more unexpected messages than WEFT_MAX_UNEXPECTED allows");
}

TEST_F(EagerReceive, GrowsItsCreditOnlyOnALongLinkAndUnlessThatIsSet) {
  const auto growth_in_a_stream = [&] {
    std::uint64_t growth = 0;
    for (std::uint64_t received = 0; received < 2 * byte_credit; received += 8) {
      arrive(small);
      post().get();
      if (!lane.sent.empty()) growth += lane.take<Credit>().further_bytes;
    }
    return growth;
  };
  EXPECT_EQ(growth_in_a_stream(), 0U);
  lane.set_round_trip(std::chrono::years{100});
  config.may_grow_eager_credit = false;
  EXPECT_EQ(growth_in_a_stream(), 0U);
  config.may_grow_eager_credit = true;
  EXPECT_EQ(growth_in_a_stream(), 3 * byte_credit);
}

TEST_F(EagerReceive, LosesItsPeerWhilePosted) {
  Future<Message> received = post();
  lose_peer();
  EXPECT_TRUE(failed(received, Errc::peer_lost));
}

TEST_F(EagerReceive, GetsWhatArrivedBeforeThePeerWasLost) {
  arrive(small);
  lose_peer();
  Future<Message> first = post(), second = post();
  EXPECT_TRUE(succeeded(first));
  EXPECT_TRUE(failed(second, Errc::peer_lost));
}

TEST_F(EagerReceive, JoinsTheFramesOfANote) {
  Future<Note> note = next_note(dispatcher);
  EXPECT_EQ(inbox.on(NotePart{.note_size = 100}, filled(60, 'a')), nullptr);
  EXPECT_FALSE(note.ready());
  EXPECT_EQ(inbox.on(NotePart{.note_size = 100}, filled(40, 'b')), nullptr);
  ASSERT_TRUE(note.ready());
  EXPECT_EQ(copy_of(note.get().bytes()), join(filled(60, 'a'), filled(40, 'b')));
}

using RendezvousReceiving = Receiving;

TEST_F(RendezvousReceiving, ReadsTheSendersWindow) {
  announce(their_key);
  Future<Message> received = post();
  EXPECT_EQ(lane.chunks.at(0)->direction, Direction::read);
  complete_chunk();
  EXPECT_EQ(lane.take<Receipt>().protocol, Protocol::fetch);
  EXPECT_TRUE(succeeded(received));
}

TEST_F(RendezvousReceiving, SucceedsAlthoughNoMemoryIsLeftForTheReceipt) {
  Error breakdown;
  peer.loop().on_breakdown([&](const Error& cause) { breakdown = cause; });
  announce(their_key);
  Future<Message> received = post();
  lane.is_out_of_memory = true;
  complete_chunk();
  EXPECT_TRUE(succeeded(received));
  turn();
  EXPECT_EQ(code_of(breakdown), Errc::out_of_resources);
  EXPECT_TRUE(inbox.empty());
}

TEST_F(RendezvousReceiving, OpensAWindowUntilTheSenderHasFilledIt) {
  Future<Message> received = post();
  announce();
  const Handle window = lane.take<ClearToSend>().window;
  EXPECT_EQ(behind(window).size(), chunk_size);
  inbox.on(Sent{.send_id = send_id, .window_id = window.id() + 1});  // For an earlier receive's window.
  EXPECT_FALSE(received.ready());
  inbox.on(Sent{.send_id = send_id, .window_id = window.id()});
  EXPECT_EQ(lane.take<Receipt>().fate, Receipt::Fate::received);
  EXPECT_TRUE(succeeded(received));
  EXPECT_FALSE(is_open(window));
}

TEST_F(RendezvousReceiving, CancelledWhileAwaitingDataLeavesTheMessageToTheNext) {
  announce();
  Future<Message> received = post();
  const Handle window = lane.take<ClearToSend>().window;
  cancel(received);
  EXPECT_TRUE(failed(received, Errc::cancelled, "stays for the next receive"));
  EXPECT_FALSE(is_open(window));
  const Future<Message> next = post();
  EXPECT_NE(lane.take<ClearToSend>().window, window);
}

TEST_F(RendezvousReceiving, CancelledWhileReadingKeepsTheBufferUntilTheLaneLetsGo) {
  lane.frees_abandoned = false;
  announce(their_key);
  Future<Message> received = post();
  cancel(received);
  EXPECT_FALSE(received.ready());
  Striper::on_released(*lane.chunks.at(0));
  EXPECT_TRUE(failed(received, Errc::cancelled));
  complete_chunk(ChunkStatus::dropped);
  EXPECT_TRUE(lane.sent.empty());
  EXPECT_FALSE(inbox.empty());
}

TEST_F(RendezvousReceiving, CancelledAfterAClaimDiscardsTheMessage) {
  announce();
  Claim claimed = claim(dispatcher, {7, Match::all_bits}, {}).get();
  Future<Message> received = receive_claimed(dispatcher, claimed, local);
  lane.take<ClearToSend>();
  cancel(received);
  EXPECT_TRUE(failed(received, Errc::cancelled, "discarded"));
  EXPECT_EQ(lane.take<Receipt>().fate, Receipt::Fate::discarded);
}

TEST_F(RendezvousReceiving, WaitsOnIfTheSenderWithdrawsBeforeWriting) {
  announce();
  Future<Message> received = post();
  lane.take<ClearToSend>();
  inbox.on(Withdraw{.send_id = send_id});
  EXPECT_EQ(lane.take<Receipt>().fate, Receipt::Fate::withdrawn);
  EXPECT_FALSE(received.ready());
  arrive(small);
  EXPECT_TRUE(succeeded(received));
}

TEST_F(RendezvousReceiving, FailsIfTheSenderWithdrawsAfterWriting) {
  announce();
  Future<Message> received = post();
  inbox.on(Withdraw{.has_written = 1, .send_id = send_id});
  EXPECT_TRUE(failed(received, Errc::withdrawn));
  EXPECT_TRUE(inbox.empty());
}

TEST_F(RendezvousReceiving, TakesARefusedReadForAWithdrawalOnItsWay) {
  announce(their_key);
  Future<Message> received = post();
  complete_chunk(ChunkStatus::refused, Refusal::gone);
  inbox.on(Withdraw{.send_id = send_id});
  EXPECT_FALSE(received.ready());
  arrive(small);
  EXPECT_TRUE(succeeded(received));
}

TEST_F(RendezvousReceiving, LosesItsPeerWhileUnmatched) {
  announce();
  lose_peer();
  EXPECT_TRUE(inbox.empty());
}

TEST_F(RendezvousReceiving, LosesItsPeerWhileAwaitingData) {
  announce();
  Future<Message> received = post();
  const Handle window = lane.take<ClearToSend>().window;
  lose_peer();
  EXPECT_TRUE(failed(received, Errc::peer_lost, "the sender, the peer, is gone"));
  EXPECT_FALSE(is_open(window));
}

TEST_F(RendezvousReceiving, LosesItsPeerWhileReading) {
  lane.frees_abandoned = false;
  announce(their_key);
  Future<Message> received = post();
  lose_peer();
  EXPECT_FALSE(received.ready());
  complete_chunk(ChunkStatus::dropped);
  EXPECT_TRUE(failed(received, Errc::peer_lost));
}

TEST_F(RendezvousReceiving, StaysCancelledIfItLosesItsPeerWhileReleasing) {
  lane.frees_abandoned = false;
  announce(their_key);
  Future<Message> received = post();
  cancel(received);
  lose_peer();
  complete_chunk(ChunkStatus::dropped);
  EXPECT_TRUE(failed(received, Errc::cancelled));
  EXPECT_TRUE(inbox.empty());
}

TEST_F(RendezvousReceiving, FinishesAnUploadInSpiteOfACancelAndALoss) {
  Future<Message> received = post({gpus.memory.data(), 8});
  arrive(small);
  cancel(received);
  lose_peer();
  EXPECT_FALSE(received.ready() || peer_down);
  gpu.finish_job();
  EXPECT_TRUE(succeeded(received));
  EXPECT_EQ(copy_of(Bytes{gpus.memory}.first(8)), filled(8, 'm'));
}

TEST_F(RendezvousReceiving, IsRefusedByASideThatCloses) {
  announce();
  peer.lifecycle().close();
  EXPECT_EQ(lane.take<Receipt>().fate, Receipt::Fate::closing);
  announce();
  EXPECT_EQ(lane.take<Receipt>().fate, Receipt::Fate::closing);
}

/// Starts with the payload of a large active message being fetched, and a small one behind it.
class ActiveMessageQueue : public Receiving {
 protected:
  ActiveMessageQueue() {
    const auto record = [this](const ActiveMessage& message) { handled.push_back(message.payload.size()); };
    dispatcher.active_messages.set(3,
                                   std::make_shared<ActiveMessages::Handler>(ActiveMessages::Handler{record, nullptr}));
    inbox.on(ReadyToSend{.space = Space::active, .tag = 3, .size = chunk_size, .send_id = send_id, .window = their_key},
             {});
    turn();
    arrive(join(Eager{.space = Space::active, .tag = 3}, Buffer(8)));
    turn();
  }

  std::vector<std::size_t> handled;
};

TEST_F(ActiveMessageQueue, KeepsASmallMessageBehindALargeOne) {
  EXPECT_TRUE(handled.empty());
  complete_chunk();
  EXPECT_EQ(handled, (std::vector<std::size_t>{chunk_size, 8}));
}

TEST_F(ActiveMessageQueue, SkipsAMessageThatIsWithdrawn) {
  inbox.on(Withdraw{.send_id = send_id});
  turn();
  EXPECT_EQ(handled, std::vector<std::size_t>{8});
}

TEST_F(ActiveMessageQueue, HandlesWhatHadArrivedWhenThePeerIsLost) {
  lose_peer();
  EXPECT_EQ(handled, std::vector<std::size_t>{8});
}

}  // namespace
}  // namespace weft::detail
