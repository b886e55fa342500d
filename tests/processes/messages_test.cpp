// Tagged and active messages between processes.
#include "processes/party.hpp"

#include <algorithm>

namespace weft::test {
namespace {

/// Every power of two up to a few chunks, with its neighbours.
std::vector<std::size_t> all_sizes() {
  std::vector<std::size_t> sizes{0};
  for (std::size_t size = 2; size <= (emulated ? 512 * KiB : sanitized ? MiB : 4 * MiB); size *= 2) {
    sizes.insert(sizes.end(), {size - 1, size, size + 1});
  }
  return sizes;
}

/// Both processes run this at once, so messages cross. Each kind of memory sends to each kind.
void exchange_all_sizes(Side& side, bool is_host) {
  const std::vector<std::size_t> sizes = all_sizes();
  std::uint64_t number = 0;
  for (const Memory from : all_memory) {
    for (const Memory to : all_memory) {
      const Region source = side.memory(from, sizes.back());
      const Region room = side.memory(to, sizes.back() + 1);
      for (const std::size_t size : sizes) {
        SCOPED_TRACE(::testing::Message() << size << " bytes from " << from << " to " << to);
        const Tag tag{++number};
        fill(source.bytes().first(size), 2 * number + (is_host ? 1 : 0));
        clear(room.bytes().first(size + 1));
        Future<void> sent = side.peer.send(tag, source.slice(0, size));
        ASSERT_EQ(must(side.worker.receive(tag, room)).size, size);
        must(sent);
        ASSERT_TRUE(holds(room.bytes().first(size), 2 * number + (is_host ? 0 : 1)));
        ASSERT_TRUE(untouched(room.bytes().subspan(size, 1)));
      }
    }
  }
}

/// What a visitor sends in a stream: mostly eager messages, with a rendezvous now and then.
constexpr std::size_t stream_length = 300;
std::size_t size_in_stream(std::uint64_t number) { return number % 50 == 9 ? large_size : number; }

void send_stream(const Channel& parent) {
  const Visitor visitor{parent};
  parent.await("go");
  Sends sends;
  for (std::uint64_t number = 0; number < stream_length; ++number) {
    sends.add(visitor.peer, Tag{number}, size_in_stream(number), number);
  }
  EXPECT_TRUE(sends.finish());
  parent.await_finish();
}

class Messages : public Processes {
 protected:
  static Metrics exchange(const Settings& settings) {
    Host host{on_lane(settings)};
    const Child child{[](const Channel& parent) {
      Visitor visitor{parent, Mode::inline_progress};
      exchange_all_sizes(visitor, false);
      must(visitor.peer.close());
    }};
    host.admit(child);
    exchange_all_sizes(host, true);
    EXPECT_TRUE(succeeds(host.peer.closed()));
    return host.worker.metrics();
  }
};

TEST_P(Messages, OfAllSizesCrossEagerlyOrByRendezvous) {
  const Metrics metrics = exchange({});
  EXPECT_GT(used(metrics, "eager", lane()).operations, 0U) << describe(metrics);
  EXPECT_GT(used(metrics, "rendezvous").operations, 0U) << describe(metrics);
}

TEST_P(Messages, OfAllSizesCrossByEachRendezvousProtocol) {
  for (const std::string protocol : {"direct", "read", "fragments"}) {
    SCOPED_TRACE(protocol);
    const Metrics metrics = exchange({{"rendezvous_protocol", protocol}, {"rendezvous_threshold", "1"}});
    EXPECT_GT(used(metrics, "rendezvous " + protocol).operations, 0U) << describe(metrics);
  }
}

TEST_P(Messages, ActiveOnesReachAHandlerThatAnswers) {
  Host host{on_lane()};
  const Child child{[](const Channel& parent) {
    const Visitor visitor{parent};
    visitor.worker.on_active_message(7, [](const ActiveMessage& message) {
      EXPECT_TRUE(holds(message.header, 1));
      EXPECT_TRUE(holds(message.payload, 2));
      message.source.send(Tag{message.header.size() + message.payload.size()}, ConstBuffer{});
    });
    parent.await_finish();
  }};
  host.admit(child);
  for (const std::size_t size : small_and_large) {
    const Bytes payload = pattern(size, 2);
    must(host.peer.send_active(7, pattern(40, 1), payload));
    EXPECT_EQ(must(host.worker.receive(Match::any())).tag.value, 40 + size);
  }
}

WEFT_ON_EVERY_LANE(Messages);

TEST(AnySource, IsFedByShmAndTcpPeersAtOnceEachInItsOwnOrder) {
  const std::array lanes{"shm", "tcp", "shm", "tcp"};
  Host host{{}};
  std::deque<Child> children;
  std::vector<Endpoint> peers;
  for (const char* lane : lanes) {
    children.emplace_back([](const Channel& parent) { send_stream(parent); });
    peers.push_back(host.admit(children.back(), {{"transports", lane}}));
    EXPECT_EQ(peers.back().metrics().paths.at(0).lane, lane);
  }

  // Some receives are always posted, so that messages both find one waiting and arrive unexpected.
  std::deque<Future<OwnedMessage>> posted;
  for (int i = 0; i < 8; ++i) posted.push_back(host.worker.receive(Match::any()));
  for (const Child& child : children) child.tell("go");
  std::vector<std::uint64_t> next(peers.size());
  for (std::size_t received = 0; received < peers.size() * stream_length; ++received) {
    const OwnedMessage message = must(posted.front());
    posted.pop_front();
    posted.push_back(host.worker.receive(Match::any()));
    const std::uint64_t number = next.at(std::ranges::find(peers, message.source) - peers.begin())++;
    ASSERT_EQ(message.tag.value, number);
    ASSERT_EQ(message.size, size_in_stream(number));
    ASSERT_TRUE(holds(message.bytes, number));
  }
  for (Future<OwnedMessage>& spare : posted) EXPECT_TRUE(fails(spare.timeout(1ms), Errc::timed_out));
}

}  // namespace
}  // namespace weft::test
