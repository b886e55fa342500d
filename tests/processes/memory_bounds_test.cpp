// What peers can make a worker hold, and that it is given back.
#include "processes/holdings.hpp"
#include "processes/party.hpp"

namespace weft::test {
namespace {

class MemoryBounds : public Processes {
 protected:
  void SetUp() override {
    if (emulated) GTEST_SKIP() << "it moves too much for an emulated machine";
  }
  static void expect_growth_below(std::size_t before, std::size_t most) {
    if (sanitized) return;  // A sanitizer's heap keeps what is freed.
    EXPECT_TRUE(comes_true([&] { return memory_in_use() < before + most; })) << memory_in_use() - before << " bytes";
  }
};

TEST_P(MemoryBounds, HoldForLargeActiveMessagesOnManyIds) {
  static constexpr std::uint16_t ids = 16;
  static constexpr std::size_t size = 17 * MiB;
  Host host{on_lane()};
  std::size_t most = 0;
  for (std::uint16_t id = 0; id < ids; ++id)
    host.worker.on_active_message(id,
                                  [&](const ActiveMessage& /*message*/) { most = std::max(most, memory_in_use()); });
  const std::size_t before = memory_in_use();
  Child child{[](const Channel& parent) {
    const Visitor visitor{parent};
    const Bytes payload(size);
    std::vector<Future<void>> sends;
    sends.reserve(ids);
    for (std::uint16_t id = 0; id < ids; ++id) sends.push_back(visitor.peer.send_active(id, {}, payload));
    EXPECT_TRUE(all_succeed(sends));
    parent.tell("sent");
    parent.await_finish();
  }};
  host.admit(child);
  child.await("sent");
  EXPECT_TRUE(comes_true([&] { return host.worker.metrics().messages_received > ids; }));  // With the greeting.
  if (!sanitized) {
    EXPECT_LT(most, before + 3 * size);
  }
}

TEST_P(MemoryBounds, CountTheHeadersOfActiveMessages) {
  Host host{on_lane({{"max_unexpected", "170"}})};
  const Endpoint peer = must(host.worker.connect(host.listener.address()));
  const Bytes header(Endpoint::max_header_size);
  std::vector<Future<void>> sends(100);
  for (Future<void>& send : sends) send = peer.send_active(1, header);
  EXPECT_FALSE(sends[10].wait_for(a_while));
  EXPECT_TRUE(comes_true([&] { return host.worker.metrics().unexpected_messages == 10; }));
  host.worker.on_active_message(1, [](const ActiveMessage& /*message*/) {});
  EXPECT_TRUE(all_succeed(sends));
}

TEST_P(MemoryBounds, ABurstIsGivenBack) {
  if (lane() != "shm") GTEST_SKIP() << "the memory is the same on every lane";
  Host host{on_lane()};
  const Endpoint peer = must(host.worker.connect(host.listener.address()));
  ASSERT_TRUE(delivers(peer, host.worker));
  const std::size_t before = memory_in_use();
  {
    std::vector<Future<void>> sends(count_from("TEST_BURST", 40'000));
    for (std::uint64_t tag = 0; tag < sends.size(); ++tag) sends[tag] = peer.send_sync(Tag{tag}, {});
    must(peer.flush());
    std::cout << "the burst took " << (memory_in_use() - before) / MiB << " MiB\n";
    for (std::uint64_t tag = 0; tag < sends.size(); ++tag) host.worker.receive(Tag{tag}, MutableBuffer{});
    EXPECT_TRUE(all_succeed(sends));
  }
  catch_up(host.worker);
  expect_growth_below(before, 20 * MiB);
}

TEST_P(MemoryBounds, HoldForWhatDepartedPeersLeave) {
  const Settings settings = on_lane({{"max_unexpected", "2048"}});
  const Host host{settings};
  const Side client{settings, Mode::threaded};
  const Bytes payload(2 * KiB);
  std::size_t sent = 0;
  const auto visit = [&] {
    const Result<Endpoint> peer = wait(client.worker.connect(host.listener.address()));
    if (!peer) return peer.failure();
    for (int count = 0; count < 1000; ++count, ++sent) peer->send(Tag{1}, payload);
    must(peer->close());
    return Error{};
  };
  Error refusal;
  for (int visits = 0; visits < 12 && !refusal; ++visits) refusal = visit();
  EXPECT_TRUE(check_failure(refusal, {Errc::connection_refused}, "peers that have gone"));
  EXPECT_EQ(host.worker.metrics().unexpected_messages, sent);
  for (; sent != 0; --sent) host.worker.receive(Tag{1});
  EXPECT_TRUE(comes_true([&] { return !visit(); }));
}

TEST_P(MemoryBounds, HoldForPeersThatNobodyAccepts) {
  const Host host{on_lane()};
  const Side client{on_lane(), Mode::threaded};
  const auto visit = [&] { return must(client.worker.connect(host.listener.address())); };
  must(visit().send(Tag{1}, {}));
  for (int count = 0; count < 100; ++count) must(visit().close());
  ASSERT_TRUE(comes_true([&] { return host.worker.metrics().endpoints.empty(); }));

  const Endpoint sender = must(host.listener.accept());
  EXPECT_TRUE(succeeds(sender.receive(Tag{1}, {})));
  int kept = 0;
  while (wait(host.listener.accept().timeout(a_while))) ++kept;
  EXPECT_GE(kept, 63);
  EXPECT_LE(kept, 65);
}

WEFT_ON_EVERY_LANE(MemoryBounds);

}  // namespace
}  // namespace weft::test
