// Handles may be destroyed in any order, with work unfinished, and from the worker's own callbacks.
#include "support/freeze.hpp"
#include "support/traffic.hpp"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <random>

namespace weft::test {
namespace {

using Destroying = Pair;

TEST_P(Destroying, AWorkerFailsItsUnfinishedOperationsAndLaterOnes) {
  const Region buffer = b->memory(Memory::allocated, large_size);
  const Region target = a->memory(Memory::heap, large_size);
  const RemoteRegion remote = b->import(target);
  const Endpoint orphan = b->peer;
  const Freeze freeze{a->worker};
  auto receive = b->worker.receive(Tag{1}, buffer);
  auto claim = b->worker.claim(Tag{2});
  auto note = b->worker.next_note();
  auto counter = b->worker.wait_counter(buffer.slice(0, 8), 1);
  auto accept = listener.accept();
  auto send = orphan.send(Tag{1}, buffer);
  auto put = orphan.put(buffer, remote, {}, Completion::visible_at_target);
  b.reset();

  EXPECT_TRUE(fails(receive, Errc::closed));
  EXPECT_TRUE(fails(claim, Errc::closed));
  EXPECT_TRUE(fails(note, Errc::closed));
  EXPECT_TRUE(fails(counter, Errc::closed));
  EXPECT_TRUE(fails(accept, Errc::closed));
  EXPECT_TRUE(fails(send, Errc::closed));
  EXPECT_TRUE(fails(put, Errc::closed));

  EXPECT_TRUE(fails(orphan.send(Tag{1}, {}), Errc::closed));
  EXPECT_TRUE(fails(orphan.put(buffer, remote), Errc::closed));
  EXPECT_TRUE(fails(orphan.receive(Tag{1}, buffer), Errc::closed));
  EXPECT_TRUE(fails(listener.accept(), Errc::closed));
}

TEST_P(Destroying, AWorkerTellsItsPeersThatItClosed) {
  const Endpoint kept = b->peer;
  Sends sends;
  Future<void>& send = sends.add(a->peer, Tag{1}, large_size, 1);
  auto receive = a->peer.receive(Tag{1}, {});
  settle();
  b.reset();
  EXPECT_TRUE(fails(send, Errc::closed));
  EXPECT_TRUE(fails(receive, Errc::closed));
  EXPECT_TRUE(fails(a->peer.send(Tag{1}, {}), Errc::closed));
}

TEST_P(Destroying, AWorkerStillDeliversTheSendsThatHadCompleted) {
  constexpr std::size_t count = 100;
  {
    const Freeze freeze{b->worker};
    Sends sends;
    for (std::size_t i = 0; i < count; ++i) sends.add(a->peer, Tag{1}, small_size, i);
    ASSERT_TRUE(sends.finish());
    a.reset();
  }
  for (std::size_t i = 0; i < count; ++i) ASSERT_TRUE(receives(b->worker, Tag{1}, small_size, i));
}

TEST_P(Destroying, AWorkerInMidTransferEndsThePeersOperationsToo) {
  for (const Memory kind : all_memory) {
    for (const int steps : race_steps) {
      connect({});
      const Region source = a->filled(kind, long_size, 1);
      Bytes heap(long_size);
      const Region target = kind == Memory::heap ? b->context.register_memory(heap) : b->context.allocate(long_size);
      const Endpoint kept = b->peer;
      auto receive = b->worker.receive(Tag{1}, target);
      auto send = a->peer.send(Tag{1}, source);
      advance(steps);
      b.reset();
      const Result<Message> received = wait(receive);
      EXPECT_TRUE(received ? holds(target.bytes(), 1) : fails(received, Errc::closed));
      clear(target.bytes());

      // The goodbye may be stuck behind half a frame, and then the peer sees only the connection end.
      const Result<void> sent = wait(send);
      EXPECT_TRUE(sent ? succeeds(sent) : fails(sent, {Errc::closed, Errc::peer_lost}));
      EXPECT_TRUE(untouched(target.bytes())) << kind << " after " << steps << " steps";
    }
  }
}

TEST_P(Destroying, AContextLeavesItsWorkerAndRegionsWorking) {
  auto context = std::make_unique<Context>(on_lane());
  const Worker worker{*context, mode()};
  const Region region = context->allocate(small_size);
  context.reset();

  const Endpoint peer = must(worker.connect(listener.address()));
  const Endpoint accepted = must(listener.accept());
  EXPECT_TRUE(delivers(peer, b->worker));
  const Bytes source = pattern(small_size, 1);
  must(accepted.put(source, b->import(region), {}, Completion::visible_at_target));
  EXPECT_TRUE(holds(region.bytes(), 1));
}

TEST_P(Destroying, EverythingIsSafeInAnyOrder) {
  for (std::uint32_t seed = 0; seed < (emulated ? 12 : 24); ++seed) {
    std::vector<std::shared_ptr<void>> handles;
    const auto keep = [&]<class Handle>(Handle handle) -> Handle& {
      const auto kept = std::make_shared<Handle>(std::move(handle));
      handles.push_back(kept);
      return *kept;
    };
    const Context& context = keep(Context{on_lane()});
    const Context& their_context = keep(Context{on_lane()});
    const Worker& worker = keep(Worker{context, mode()});
    const Worker& their_worker = keep(Worker{their_context, mode()});
    const Listener& their_listener = keep(their_worker.listen());
    const Endpoint& peer = keep(must(worker.connect(their_listener.address())));
    keep(must(their_listener.accept()));
    const Region& region = keep(context.allocate(large_size));
    const Region& their_region = keep(their_context.allocate(large_size));
    const RemoteRegion& remote = keep(context.import_key(keep(their_region.grant()).key()));

    auto claimed = peer.send(Tag{1}, region);
    keep(must(their_worker.claim(Tag{1})));
    keep(peer.send(Tag{2}, region));
    keep(their_worker.receive(Tag{3}));
    keep(their_listener.accept());
    auto put = peer.put(region, remote, Signal::note(1));

    std::ranges::shuffle(handles, std::mt19937{seed});
    for (std::shared_ptr<void>& handle : handles) handle.reset();
    EXPECT_TRUE(claimed.wait_for(patience)) << "seed " << seed;
    EXPECT_TRUE(put.wait_for(patience)) << "seed " << seed;
  }
}

TEST_P(Destroying, AnEndpointFromItsOwnContinuationClosesIt) {
  auto done = a->peer.receive(Tag{1}, {}).then([this](const Message& /*message*/) { a->peer = {}; });
  must(b->peer.send(Tag{1}, {}));
  EXPECT_TRUE(succeeds(done));
  EXPECT_TRUE(succeeds(b->peer.closed()));
}

TEST_P(Destroying, AWorkerFromItsOwnContinuationEndsItsOtherOperations) {
  auto other = b->worker.receive(Tag{2});
  auto done = b->worker.receive(Tag{1}).then([this](const OwnedMessage& /*message*/) {
    listener = {};
    b.reset();
  });
  a->peer.send(Tag{1}, {});
  ASSERT_TRUE(succeeds(done));
  EXPECT_TRUE(fails(other, Errc::closed));
  EXPECT_TRUE(a->peer.closed().wait_for(patience));
}

TEST_P(Destroying, AWorkerFromItsOwnHandlerEndsItsOtherOperations) {
  auto worker = std::make_unique<Worker>(b->context, mode());
  const Listener own_listener = worker->listen();
  const Endpoint peer = must(a->worker.connect(own_listener.address()));
  auto other = worker->receive(Tag{1});
  std::promise<void> destroyed;
  const std::future<void> gone = destroyed.get_future();
  worker->on_active_message(1, [&](const ActiveMessage& /*message*/) {
    worker.reset();
    destroyed.set_value();
  });
  catch_up(*worker);
  peer.send_active(1, {});
  EXPECT_TRUE(fails(other, Errc::closed));
  EXPECT_EQ(gone.wait_for(patience), std::future_status::ready);
}

TEST_P(Destroying, BothSidesGivesEveryDescriptorBack) {
  const auto open_descriptors = [] {
    return std::ranges::distance(std::filesystem::directory_iterator{"/proc/self/fd"});
  };
  const auto use_and_destroy = [&] {
    connect({});
    const Region source = a->memory(Memory::allocated, large_size);
    const Region target = b->memory(Memory::allocated, large_size);
    must(a->peer.put(source, a->import(target)));
    EXPECT_TRUE(delivers(b->peer, a->worker));
    listener = {};
    a.reset();
    b.reset();
  };
  // The first round opens whatever the process keeps for good.
  use_and_destroy();
  const auto before = open_descriptors();
  for (int round = 0; round < 3; ++round) use_and_destroy();
  EXPECT_TRUE(eventually([&] { return open_descriptors() <= before; })) << open_descriptors() << " after " << before;
}

WEFT_ON_EVERY_LINK(Destroying);

}  // namespace
}  // namespace weft::test
