// What the fast paths must not change: order, checks and revocation, once they are warm.

#include "support/traffic.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <thread>

namespace weft::test {
namespace {

class FastPaths : public Pair {
 protected:
  /// More puts than a lane's cached mapping lasts for.
  void put_often(const Slice& source, const RemoteSlice& target) const {
    for (int again = 0; again < 600; ++again) must(a->peer.put(source, target));
  }
};

// On shm a frame of up to 8 KiB takes the ping-pong slot if this side holds it, and any other takes the ring.
TEST_P(FastPaths, MessagesKeepTheirOrderWhenBothSidesMixSmallAndLargeOnes) {
  std::mt19937 random{7};  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  constexpr std::array<std::size_t, 7> sizes{0, 8, 8, 40, 41, 3000, 9000};
  std::uint64_t seed = 0;
  for (int round = 0; round < 400; ++round) {
    std::array<std::vector<std::pair<Bytes, std::uint64_t>>, 2> sent;
    const std::array<const Side*, 2> sides{a.get(), b.get()};
    for (std::size_t count = 1 + random() % 6; count != 0; --count) {
      const std::size_t side = random() % 2;
      sent.at(side).emplace_back(pattern(sizes.at(random() % sizes.size()), seed), seed);
      ++seed;
      must(sides.at(side)->peer.send(Tag{1}, sent.at(side).back().first));
    }
    for (std::size_t side = 0; side < 2; ++side) {
      for (const auto& [bytes, its_seed] : sent.at(side)) {
        Bytes received(sizes.back());
        received.resize(must(sides.at(1 - side)->peer.receive(Tag{1}, received)).size);
        ASSERT_EQ(received, bytes) << "message " << its_seed;
      }
    }
  }
}

// On shm all of these take the ping-pong slot, which must give the ring's room back too.
TEST_P(FastPaths, RequestsAndRepliesGoOnPastWhatARingHolds) {
  for (std::uint64_t round = 0; round < 300; ++round) {
    const std::size_t size = 8 * KiB - 16 - 7 * round;
    for (const auto& [from, to] : {std::pair{a.get(), b.get()}, {b.get(), a.get()}}) {
      const Bytes payload = pattern(size, round);
      must(from->peer.send(Tag{1}, payload));
      ASSERT_TRUE(receives(to->worker, Tag{1}, size, round));
    }
  }
}

TEST_P(FastPaths, AHandlerStillSeesItsMessageAfterItHasAnswered) {
  std::atomic<int> intact{0};
  b->worker.on_active_message(1, [&](const ActiveMessage& message) {
    static const Bytes answer = pattern(32, 2);
    static_cast<void>(message.source.send(Tag{1}, answer));
    intact += holds(message.payload, 1) ? 1 : 0;
  });
  const Bytes question = pattern(32, 1);
  for (int round = 0; round < 20; ++round) {
    Bytes answer(32);
    must(a->peer.send_active(1, {}, question));
    must(a->peer.receive(Tag{1}, answer));
    ASSERT_TRUE(holds(answer, 2));
  }
  EXPECT_TRUE(eventually([&] { return intact == 20; }));
  b->worker.on_active_message(1, {});
}

TEST_P(FastPaths, TheLastAnswerOfAWorkerThatIsDestroyedArrives) {
  Bytes word = pattern(8, 1);
  for (int round = 0; round < 10; ++round) {
    must(a->peer.send(Tag{1}, word));
    must(b->peer.receive(Tag{1}, word));
    must(b->peer.send(Tag{1}, word));
    if (round == 9) b.reset();
    clear(word);
    must(a->peer.receive(Tag{1}, word));
    ASSERT_TRUE(holds(word, 1));
  }
}

TEST_P(FastPaths, TheLastOfManyHandlesClosesTheConnectionAfterAllThatTheyPosted) {
  constexpr std::size_t threads = 3, each = 300;
  Future<> closed = b->peer.closed();
  {
    std::vector<std::jthread> senders;
    senders.reserve(threads);
    for (std::size_t thread = 0; thread < threads; ++thread) {
      senders.emplace_back([own = a->peer] {
        for (std::size_t count = 0; count < each; ++count) static_cast<void>(Endpoint{own}.send(Tag{1}, {}));
      });
    }
    a->peer = {};
  }
  for (std::size_t count = 0; count < threads * each; ++count) must(b->worker.receive(Tag{1}, MutableBuffer{}));
  EXPECT_TRUE(succeeds(closed));
}

TEST_P(FastPaths, ARegionThatWasInConstantUseIsClosedByItsRelease) {
  const Region local = a->filled(Memory::allocated, 8, 1);
  Region target = b->memory(Memory::allocated, 64);
  const Slice kept = target;
  const RemoteSlice remote = a->import(target).slice(0, 8);
  put_often(local, remote);
  must(a->peer.flush());
  clear(kept.bytes());
  target.release();
  EXPECT_TRUE(fails(a->peer.put(local, remote, {}, Completion::visible_at_target), Errc::stale_key));
  EXPECT_TRUE(fails(a->peer.read(local, remote), Errc::stale_key));
  EXPECT_TRUE(untouched(kept.bytes()));
  EXPECT_TRUE(holds(local.bytes(), 1));
}

TEST_P(FastPaths, AnEndpointThatWasInConstantUseIsClosedByItsClose) {
  const Region local = a->filled(Memory::allocated, 8, 1);
  const Region target = b->memory(Memory::allocated, 8);
  const RemoteRegion remote = a->import(target);
  put_often(local, remote);
  must(a->peer.close());
  clear(target.bytes());
  EXPECT_TRUE(fails(a->peer.put(local, remote), Errc::closed));
  EXPECT_TRUE(untouched(target.bytes()));
}

// A posted put of up to 16 bytes carries them along, and the first has to wait for its memory file.
TEST_P(FastPaths, MoreSmallPutsAndReadsThanAMailboxHoldsAllLandAndAreCounted) {
  constexpr std::size_t count = 5000, stride = 24;
  const Region source = a->filled(Memory::allocated, count * stride, 1);
  const Region target = b->memory(Memory::allocated, count * stride);
  const Region back = a->memory(Memory::heap, count * stride);
  const RemoteRegion remote = a->import(target);
  Bytes expected(count * stride);
  const auto for_each_piece = [&](const auto& post) {
    std::vector<Future<>> futures;
    futures.reserve(count);
    for (std::size_t index = 0; index < count; ++index) futures.push_back(post(index * stride, 1 + index % stride));
    for (Future<>& future : futures) must(future);
    must(a->peer.flush());
  };
  for_each_piece([&](std::size_t offset, std::size_t size) {
    fill(std::span{expected}.subspan(offset, size), 1, offset);
    return a->peer.put(source.slice(offset, size), remote.slice(offset, size));
  });
  for_each_piece([&](std::size_t offset, std::size_t size) {
    return a->peer.read(back.slice(offset, size), remote.slice(offset, size));
  });
  EXPECT_TRUE(std::ranges::equal(target.bytes(), expected));
  EXPECT_TRUE(std::ranges::equal(back.bytes(), expected));
  EXPECT_EQ(used(a->peer.metrics(), "put").operations, count);
  EXPECT_EQ(used(a->peer.metrics(), "read").operations, count);
}

// On shm these are sorted, and dealt to the two cores with a handicap.
TEST_P(FastPaths, DenseShuffledListsInFlightTogetherLandWhole) {
  constexpr std::size_t lists = 4, count = 700, size = 1000, stride = 1024, each = count * stride;
  const Region source = a->filled(Memory::allocated, lists * each, 1);
  const Region target = b->memory(Memory::allocated, lists * each);
  const RemoteRegion remote = a->import(target);
  std::vector<std::size_t> places(count);
  std::iota(places.begin(), places.end(), 0);
  std::ranges::shuffle(places, std::mt19937{7});  // NOLINT(cert-msc32-c,cert-msc51-cpp,bugprone-random-generator-seed)
  Bytes expected(lists * each);
  std::vector<Future<>> puts;
  for (std::size_t start = 0; start < lists * each; start += each) {
    std::vector<Element> list;
    for (std::size_t index = 0; index < count; ++index) {
      const std::size_t from = start + index * stride, to = start + places[index] * stride;
      list.emplace_back(source.slice(from, size), remote.slice(to, size));
      fill(std::span{expected}.subspan(to, size), 1, from);
    }
    puts.push_back(a->peer.put(list, {}, Completion::visible_at_target));
  }
  for (Future<>& put : puts) must(put);
  EXPECT_TRUE(std::ranges::equal(target.bytes(), expected));
}

WEFT_ON_EVERY_LINK(FastPaths);

using DrivenByHand = Pair;

TEST_P(DrivenByHand, AMappedReadNeedsNoHelpEvenBehindPutsThatDo) {
  const Region local = a->filled(Memory::allocated, MiB, 1);
  const Region back = a->memory(Memory::allocated, MiB);
  const Region heap = b->memory(Memory::heap, 256 * KiB);
  const Region mapped = b->filled(Memory::allocated, MiB, 2);
  must(a->peer.read(back, a->import(mapped)));
  clear(back.bytes());
  std::vector<Future<>> puts(8);
  for (Future<>& put : puts) put = a->peer.put(local.slice(0, heap.size()), a->import(heap));
  Future<> read = a->peer.read(back, a->import(mapped));
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!read.ready() && std::chrono::steady_clock::now() < deadline) a->worker.progress();
  EXPECT_TRUE(read.ready());
  must(read);
  EXPECT_TRUE(holds(back.bytes(), 2));
  for (Future<>& put : puts) must(put);
}

// The lane pauses now and then, to see whether these are a stream.
TEST_P(DrivenByHand, ProgressFindsAMessageThatHasBeenSent) {
  int handled = 0;
  b->worker.on_active_message(1, [&](const ActiveMessage& /*message*/) { ++handled; });
  for (int sent = 1; sent <= 5000; ++sent) {
    must(a->peer.send_active(1, {}));
    while (b->worker.progress()) {
    }
    ASSERT_EQ(handled, sent);
    while (a->worker.progress()) {
    }
  }
}

// In a burst, each side's calls follow each other, which is when sends and receives take their immediate paths.
TEST_P(DrivenByHand, ABurstOfEverySmallSizeArrivesWholeAndIsCounted) {
  constexpr std::size_t count = 1500, sizes = 43, room = 48;
  connect({{"max_unexpected", "4096"}});
  const Region source = a->filled(Memory::allocated, count + sizes, 1);
  std::uint64_t bytes = 0;
  for (std::size_t burst = 1; burst <= 4; ++burst) {  // More than the credit, so that must come back too.
    for (std::size_t index = 0; index < count; ++index) {
      const Slice slice = source.slice(index, index % sizes);
      must(index % 2 == 0 ? a->peer.send(Tag{index}, slice) : a->peer.send(Tag{index}, slice.bytes()));
      bytes += slice.size();
    }
    for (std::size_t index = 0; index < count; ++index) {
      Bytes buffer(room);
      const Message message =
          must(index % 3 == 0 ? b->peer.receive(Tag{index}, buffer) : b->worker.receive(Match::any(), buffer));
      ASSERT_EQ(std::tuple(message.source, message.tag, message.size), std::tuple(b->peer, Tag{index}, index % sizes));
      ASSERT_TRUE(holds(std::span{buffer}.first(message.size), 1, index));
      ASSERT_TRUE(untouched(std::span{buffer}.subspan(message.size)));
    }
    EXPECT_EQ(used(a->peer.metrics(), "eager").bytes, bytes);
    EXPECT_EQ(b->peer.metrics().bytes_received, bytes);
    EXPECT_EQ(b->peer.metrics().messages_received, burst * count);
  }
}

TEST_P(DrivenByHand, ABurstOfActiveMessagesKeepsEverySplitOfHeaderAndPayload) {
  constexpr std::size_t sizes = 43;
  std::size_t handled = 0;
  b->worker.on_active_message(1, [&](const ActiveMessage& message) {
    EXPECT_EQ(std::pair(message.header.size(), message.payload.size()), std::pair(handled / sizes, handled % sizes));
    EXPECT_TRUE(holds(message.header, 1));
    EXPECT_TRUE(holds(message.payload, 2));
    ++handled;
  });
  for (std::size_t index = 0; index < sizes * sizes; ++index)
    must(a->peer.send_active(1, pattern(index / sizes, 1), pattern(index % sizes, 2)));
  EXPECT_TRUE(eventually([&] { return handled == sizes * sizes; }));
}

TEST_P(DrivenByHand, ABadCallInTheMiddleOfABurstFailsAndTakesNoMessage) {
  const Region source = a->filled(Memory::heap, 8, 1);
  for (int sent = 0; sent < 50; ++sent) {
    must(a->peer.send(Tag{1}, source));
    ASSERT_TRUE(fails(a->peer.send(Tag{1}, ConstBuffer{nullptr, 8}), Errc::invalid_argument));
    ASSERT_TRUE(fails(a->peer.send(Tag{1}, source.slice(4, 8)), Errc::out_of_bounds));
  }
  for (int received = 0; received < 50; ++received) {
    Bytes buffer(8);
    ASSERT_TRUE(fails(b->peer.receive(Tag{1}, MutableBuffer{nullptr, 8}), Errc::invalid_argument));
    ASSERT_TRUE(fails(b->worker.receive(Match{Tag{1}}.from(a->peer), buffer), Errc::invalid_argument));
    must(b->peer.receive(Tag{1}, buffer));
    ASSERT_TRUE(holds(buffer, 1));
  }
  settle();
  EXPECT_TRUE(nothing_waits(b->worker));
}

TEST_P(DrivenByHand, TheLastHandleThatABurstGaveOutClosesTheConnectionOnWhicheverThread) {
  std::jthread{[] {}}.join();  // A process that never had a second thread drops no handle back into the batch.
  for (const bool is_elsewhere : {false, true}) {
    connect({});
    Future<> closed = b->peer.closed();
    std::vector<Message> messages(1500);
    for (std::size_t sent = 0; sent < messages.size(); ++sent) must(b->peer.send(Tag{1}, {}));
    for (Message& message : messages) message = must(a->worker.receive(Tag{1}, MutableBuffer{}));
    a->peer = {};
    messages.resize(1);
    advance(8);
    EXPECT_FALSE(closed.ready());
    for (int sent = 0; sent < 5; ++sent) must(b->peer.send(Tag{1}, {}));
    for (int received = 0; received < 5; ++received)
      messages.push_back(must(a->worker.receive(Tag{1}, MutableBuffer{})));
    if (is_elsewhere) std::jthread{[&] { messages.clear(); }}.join();
    messages.clear();
    EXPECT_TRUE(succeeds(closed));
  }
}

WEFT_ON_LINKS(DrivenByHand, (std::vector<Link>{{"shm", Mode::inline_progress}}));

}  // namespace
}  // namespace weft::test
