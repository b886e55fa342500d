// A peer is stopped between its check of a key and its launch, where nothing can call the copy back.
#include "gpu/support/gpu_pair.hpp"

#include <fstream>

namespace weft::test {
namespace {

/// Each case waits five seconds, and is idle meanwhile.
class GpuStoppedPeer : public GpuPair {
 protected:
  static constexpr std::size_t size = 256 * KiB;

  void SetUp() override {
    GpuPair::SetUp();
    if (!IsSkipped() && !is_simulated()) GTEST_SKIP() << "only the simulated driver can stop a process there";
  }
  void TearDown() override {
    if (!IsSkipped()) far->resume();
    GpuPair::TearDown();
  }

  void stop_far_end_at_its_next_copy() {
    far->run([](Party&) { stop_before_next_copy(); });
  }
  [[nodiscard]] bool far_end_stops() {
    return eventually([&] {
      std::string number, name, state;
      std::ifstream{"/proc/" + std::to_string(far->pid()) + "/stat"} >> number >> name >> state;
      return state == "T";
    });
  }
};

TEST_P(GpuStoppedPeer, HoldsARevokeForABoundedTimeAndItsLateReadFails) {
  const Block pages = near->make(Kind::gpu, size, 1), copy = far->make(Kind::gpu, size);
  Grant grant = (*here)[pages].region().grant();
  const auto read = [copy, key = grant.key()](Party& party) {
    return party.peer.read(party[copy].region(), party.context.import_key(key));
  };
  outcome(far->start(read)).value();
  const Started late = far->start([read](Party& party) {
    return party.worker.next_note().then([read, &party](const Note&) { return read(party); });
  });
  stop_far_end_at_its_next_copy();
  const Future<void> go = here->peer.notify("go");
  ASSERT_TRUE(far_end_stops());

  EXPECT_TRUE(fails(grant.revoke(), Errc::timed_out, "do not reuse the memory"));
  far->resume();
  EXPECT_TRUE(fails(outcome(late), Errc::revoked));
  EXPECT_TRUE(succeeds(grant.revoke()));
}

TEST_P(GpuStoppedPeer, HoldsACancelledReceiveForABoundedTime) {
  connect({{"rendezvous_protocol", "direct"}});
  const Block buffer = near->make(Kind::gpu, size), payload = far->make(Kind::gpu, size, 1);
  far->start([=](Party& party) { return party.peer.send(Tag{1}, party[payload].span()); });
  stop_far_end_at_its_next_copy();
  Future<Message> received = here->worker.receive(Tag{1}, (*here)[buffer].span());
  ASSERT_TRUE(far_end_stops());
  received.cancel();
  EXPECT_TRUE(fails(received, Errc::cancelled, "may still touch the buffer"));
}

TEST_P(GpuStoppedPeer, FailsAReceiveFromAnySourceThatWouldTakeAnotherPeersMessage) {
  connect({{"rendezvous_protocol", "direct"}});
  const Block buffer = near->make(Kind::gpu, size), payload = far->make(Kind::gpu, size, 1);
  const Worker other{here->context};
  const Listener listener = here->worker.listen();
  const Endpoint from_other = must(other.connect(listener.address()));
  far->start([=](Party& party) { return party.peer.send(Tag{1}, party[payload].span()); });
  stop_far_end_at_its_next_copy();
  Future<Message> received = here->worker.receive(Tag{1}, (*here)[buffer].span());
  ASSERT_TRUE(far_end_stops());
  const Bytes small = pattern(8, 2);
  must(from_other.send(Tag{1}, small));
  EXPECT_THAT(wait(received).message(), ::testing::HasSubstr("may still touch the buffer"));
}

TEST_P(GpuStoppedPeer, HoldsACancelledSendForABoundedTime) {
  connect({{"rendezvous_protocol", "read"}});
  const Block payload = near->make(Kind::gpu, size, 1), buffer = far->make(Kind::gpu, size);
  const Started received = far->start([=](Party& party) { return party.worker.receive(Tag{1}, party[buffer].span()); });
  stop_far_end_at_its_next_copy();
  Future<void> sent = here->peer.send(Tag{1}, (*here)[payload].span());
  ASSERT_TRUE(far_end_stops());
  sent.cancel();
  EXPECT_THAT(wait(sent).message(), ::testing::HasSubstr("may still touch the buffer"));

  // The receiver must not take what the buffer holds by then for the message.
  near->refill(payload, 2);
  far->resume();
  const Future<void> next = here->peer.send(Tag{1}, (*here)[payload].span().first(size / 2));
  const Result<std::uint64_t> result = outcome(received);
  EXPECT_TRUE(!result || *result == size / 2);
}

TEST_P(GpuStoppedPeer, HoldsACancelledPutThatItCopiesForABoundedTime) {
  const Move move = prepare(Verb::put, {Kind::gpu, Kind::virtual_private}, one_block(size));
  stop_far_end_at_its_next_copy();
  Future<void> put = start(move);
  ASSERT_TRUE(far_end_stops());
  put.cancel();
  EXPECT_TRUE(fails(put, Errc::cancelled));
}

WEFT_ON_ROUTES(GpuStoppedPeer, (std::vector<Route>{{"shm,cuda_ipc", Mode::threaded, Place::other_process}}));

}  // namespace
}  // namespace weft::test
