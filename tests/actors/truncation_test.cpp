// Messages that are larger than their buffer.
#include "support/traffic.hpp"

namespace weft::test {
namespace {

class Truncation : public Pair {
 protected:
  void expect_truncation(std::size_t size, std::size_t room, Memory kind, bool receive_first) {
    SCOPED_TRACE(::testing::Message{} << size << " bytes into " << room << " of " << kind);
    const Region source = a->filled(kind, size, 1);
    const Region target = b->memory(kind, size);
    Future<Message> receive;
    if (receive_first) receive = b->worker.receive(Tag{1}, target.slice(0, room));
    catch_up(b->worker);
    auto send = a->peer.send(Tag{1}, source);
    Sends later;
    later.add(a->peer, Tag{1}, size, 2);
    settle();
    if (!receive_first) receive = b->worker.receive(Tag{1}, target.slice(0, room));

    const Result<Message> result = wait(receive);
    EXPECT_TRUE(fails(result, Errc::truncated, std::to_string(size)));
    EXPECT_EQ(result.failure().real_size(), size);
    EXPECT_TRUE(succeeds(send));
    EXPECT_TRUE(receives(b->worker, Tag{1}, size, 2));
    EXPECT_TRUE(later.finish());
    EXPECT_TRUE(holds(target.bytes().first(room), 1));
    EXPECT_TRUE(untouched(target.bytes().subspan(room)));
  }

  void expect_truncation_every_way(std::size_t size) {
    for (const Memory kind : all_memory) {
      for (const std::size_t room : {std::size_t{0}, size / 3, size - 1}) {
        for (const bool receive_first : {true, false}) expect_truncation(size, room, kind, receive_first);
      }
    }
  }
};

TEST_P(Truncation, OfAnEagerMessageGivesItsRealSizeAndHarmsNothingElse) { expect_truncation_every_way(small_size); }

TEST_P(Truncation, OfARendezvousGivesItsRealSizeAndHarmsNothingElse) {
  for (const char* protocol : {"direct", "read", "fragments"}) {
    SCOPED_TRACE(protocol);
    connect({{"rendezvous_protocol", protocol}});
    expect_truncation_every_way(300 * KiB);
  }
}

TEST_P(Truncation, StillCompletesASynchronousSend) {
  const Bytes payload = pattern(small_size, 1);
  auto send = a->peer.send_sync(Tag{1}, payload);
  EXPECT_TRUE(fails(b->worker.receive(Tag{1}, {}), Errc::truncated));
  EXPECT_TRUE(succeeds(send));
}

WEFT_ON_EVERY_LINK(Truncation);

}  // namespace
}  // namespace weft::test
