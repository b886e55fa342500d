// Every operation counts once, under its kind, lane and protocol, whichever way it went and however it ended.
#include <gmock/gmock.h>

#include <atomic>
#include <numeric>
#include <thread>

#include "support/traffic.hpp"

namespace weft::test {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::IsEmpty;
using ::testing::UnorderedElementsAre;

/// The sum of a kind's rows whose protocol starts with `protocol`.
OperationMetrics of_kind(const Metrics& metrics, std::string_view kind, std::string_view protocol = {}) {
  OperationMetrics sum;
  for (const OperationMetrics& row : metrics.operations) {
    if (row.kind != kind || !row.protocol.starts_with(protocol)) continue;
    sum.operations += row.operations;
    sum.bytes += row.bytes;
    sum.errors += row.errors;
    sum.latency += row.latency;
  }
  return sum;
}

/// Operations, bytes and errors.
using Counts = std::array<std::uint64_t, 3>;
Counts counts(const Metrics& metrics, std::string_view kind, std::string_view protocol = {}) {
  const OperationMetrics sum = of_kind(metrics, kind, protocol);
  return {sum.operations, sum.bytes, sum.errors};
}

using Counting = Pair;

TEST_P(Counting, MessagesCountAtBothEndsWithTheirLaneAndProtocol) {
  std::atomic<int> handled{0};
  b->worker.on_active_message(1, [&](const ActiveMessage& /*message*/) { ++handled; });
  const Bytes payload = pattern(large_size, 1);
  Bytes buffer(large_size);
  const auto first = [&](std::size_t size) { return std::span{payload}.first(size); };
  for (const std::size_t size : small_and_large) {
    // A receive that waits, messages that wait or are taken straight from the lane, and one that Weft allocates for.
    Future<Message> early = b->worker.receive(Tag{1}, buffer);
    std::vector<Future<void>> sends;
    sends.reserve(5);
    for (int count = 0; count < 3; ++count) sends.push_back(a->peer.send(Tag{1}, first(size)));
    sends.push_back(a->peer.send_sync(Tag{1}, first(size)));
    sends.push_back(a->peer.send_active(1, {}, first(size)));
    must(early);
    must(b->peer.receive(Tag{1}, buffer));
    must(b->worker.receive(must(b->worker.claim(Tag{1})), buffer));
    must(b->worker.receive(Tag{1}));
    ASSERT_TRUE(all_succeed(sends));
  }
  ASSERT_TRUE(eventually([&] { return handled == 2; }));

  const Metrics sender = a->peer.metrics();
  const Metrics receiver = b->peer.metrics();
  for (const auto& [protocol, size] : {std::pair{"eager", small_size}, std::pair{"rendezvous", large_size}}) {
    EXPECT_EQ(counts(sender, "send", protocol), (Counts{4, 4 * size, 0})) << protocol;
    EXPECT_EQ(counts(receiver, "receive", protocol), (Counts{4, 4 * size, 0})) << protocol;
    EXPECT_EQ(counts(sender, "active send", protocol), (Counts{1, size, 0})) << protocol;
    EXPECT_EQ(counts(receiver, "active receive", protocol), (Counts{1, size, 0})) << protocol;
  }
  for (const Metrics& side : {sender, receiver}) {
    for (const OperationMetrics& row : side.operations) EXPECT_EQ(row.lane, lane()) << row.kind << ' ' << row.protocol;
  }
  EXPECT_EQ(of_kind(sender, "send", "rendezvous").latency.timed, 4U);
  EXPECT_EQ(used(sender, "eager").operations, 5U);
}

TEST_P(Counting, OneSidedOperationsCountOnceWithOrWithoutASignal) {
  std::uint64_t rounds = 0;
  for (const Memory kind : all_memory) {
    const Region local = a->filled(kind, large_size, 1);
    const Region target = b->memory(kind, large_size);
    const Region words = b->memory(kind, 64);
    const RemoteRegion remote = a->import(target);
    const RemoteRegion counter = a->import(words);
    for (const std::size_t size : small_and_large) {
      for (const Signal& signal : {Signal{}, Signal::add(counter.slice(0, 8)), Signal::note(7)}) {
        must(a->peer.put(local.slice(0, size), remote.slice(0, size), signal));
        must(a->peer.read(local.slice(0, size), remote.slice(0, size), signal));
      }
      for (int note = 0; note < 2; ++note) must(b->worker.next_note());
    }
    const std::array two_keys{Element{local.slice(0, 8), remote.slice(0, 8)},
                              Element{local.slice(8, 8), counter.slice(8, 8)}};
    must(a->peer.put(two_keys));
    must(a->peer.fetch_add(counter.slice(16, 8), 1));
    must(a->peer.compare_swap(counter.slice(16, 8), 1, 2));
    must(a->peer.flush());

    ++rounds;
    const Metrics metrics = a->peer.metrics();
    const std::uint64_t bytes = 3 * (small_size + large_size);
    EXPECT_EQ(counts(metrics, "put", "put"), (Counts{7 * rounds, (bytes + 16) * rounds, 0})) << kind;
    EXPECT_EQ(counts(metrics, "read", "read"), (Counts{6 * rounds, bytes * rounds, 0})) << kind;
    EXPECT_EQ(counts(metrics, "atomic", "atomic"), (Counts{2 * rounds, 16 * rounds, 0})) << kind;
    EXPECT_EQ(counts(metrics, "flush"), (Counts{rounds, 0, 0})) << kind;
    EXPECT_EQ(counts(b->peer.metrics(), "note"), (Counts{4 * rounds, 32 * rounds, 0})) << kind;
    for (const OperationMetrics& row : metrics.operations) EXPECT_EQ(row.lane, lane()) << row.kind << ' ' << row.route;
  }
}

TEST_P(Counting, EveryFailureCountsOnceWithItsCode) {
  const Region source = a->memory(Memory::heap, large_size);
  const RemoteRegion released = a->import(b->memory(Memory::heap, 64));
  Bytes tiny(4);
  EXPECT_TRUE(fails(a->peer.put(source.slice(0, 64), released), Errc::stale_key));
  EXPECT_TRUE(fails(a->peer.read(source.slice(0, 64), released.slice(1, 64)), Errc::out_of_bounds));
  EXPECT_TRUE(fails(a->peer.fetch_add(released.slice(1, 8), 1), Errc::misaligned));
  EXPECT_TRUE(fails(a->peer.send(Tag{1}, source).timeout(1ms), Errc::timed_out));
  must(b->peer.send(Tag{2}, pattern(8, 1)));
  EXPECT_TRUE(fails(a->worker.receive(Tag{2}, tiny), Errc::truncated));
  EXPECT_TRUE(fails(a->peer.receive(Tag{3}, tiny).timeout(1ms), Errc::timed_out));
  EXPECT_TRUE(fails(a->worker.receive(Tag{3}, tiny).timeout(1ms), Errc::timed_out));
  must(a->peer.close());
  EXPECT_TRUE(fails(a->peer.send(Tag{1}, tiny), Errc::closed));
  EXPECT_TRUE(fails(a->peer.flush(), Errc::closed));

  const Metrics metrics = a->peer.metrics();
  EXPECT_EQ(counts(metrics, "put", "put"), (Counts{0, 0, 1}));
  for (const char* kind : {"read", "atomic", "flush"})
    EXPECT_EQ(counts(metrics, kind, "none"), (Counts{0, 0, 1})) << kind;
  EXPECT_EQ(counts(metrics, "send"), (Counts{0, 0, 2}));
  EXPECT_EQ(counts(metrics, "receive", "eager"), (Counts{0, tiny.size(), 1}));
  EXPECT_EQ(counts(metrics, "receive", "none"), (Counts{0, 0, 1}));
  // The receive from any source is the worker's alone.
  EXPECT_THAT(a->worker.metrics().failures,
              UnorderedElementsAre(FieldsAre(Errc::stale_key, 1U), FieldsAre(Errc::out_of_bounds, 1U),
                                   FieldsAre(Errc::misaligned, 1U), FieldsAre(Errc::timed_out, 3U),
                                   FieldsAre(Errc::truncated, 1U), FieldsAre(Errc::closed, 2U)));
}

TEST_P(Counting, SampledLatenciesCoverEveryOperationWhileAnotherThreadReads) {
  const std::uint64_t count = emulated ? 100 : 1000;
  std::atomic<bool> is_done{false};
  std::atomic<bool> has_stopped{false};
  std::thread reader{[&] {
    LatencyHistogram before;
    while (!is_done) {
      const OperationMetrics now = of_kind(a->worker.metrics(), "send");
      EXPECT_EQ(now.latency.count, now.operations);
      EXPECT_GE(now.latency.sum_seconds, before.sum_seconds);
      EXPECT_TRUE(std::ranges::equal(now.latency.buckets, before.buckets, std::greater_equal{}));
      before = now.latency;
      std::this_thread::sleep_for(1ms);
    }
    has_stopped = true;
  }};
  std::uint64_t word = 0;
  std::vector<Future<void>> sends;
  sends.reserve(count);
  for (std::uint64_t sent = 0; sent < count; ++sent) sends.push_back(a->peer.send(Tag{1}, ConstBuffer{&count, 8}));
  for (std::uint64_t got = 0; got < count; ++got)
    if (!wait(b->peer.receive(Tag{1}, MutableBuffer{&word, 8}))) break;
  EXPECT_TRUE(all_succeed(sends));
  is_done = true;
  EXPECT_TRUE(eventually([&] { return has_stopped.load(); }));
  reader.join();

  EXPECT_EQ(counts(a->peer.metrics(), "send"), (Counts{count, 8 * count, 0}));
  EXPECT_EQ(counts(b->peer.metrics(), "receive"), (Counts{count, 8 * count, 0}));
  const LatencyHistogram latency = of_kind(a->peer.metrics(), "send").latency;
  EXPECT_EQ(std::reduce(latency.buckets.begin(), latency.buckets.end()), count);
  EXPECT_GT(latency.timed, 0U);
  if (!emulated) {
    EXPECT_LT(latency.timed, count);
  }
}

TEST_P(Counting, AReaderNeitherTakesAWorkerOverNorRunsItsHandlers) {
  std::atomic<std::thread::id> handled_on;
  b->worker.on_active_message(1, [&](const ActiveMessage& /*message*/) { handled_on = std::this_thread::get_id(); });
  Future<void> active = a->peer.send_active(1, {});
  std::thread::id reader_id;
  std::thread{[&] {
    reader_id = std::this_thread::get_id();
    for (const Side* side : {a.get(), b.get()}) {
      EXPECT_EQ(side->worker.metrics().endpoints.size(), 1U);
      EXPECT_EQ(side->peer.metrics().endpoint_id, 1U);
    }
  }}.join();
  // Only the receive is waited for, so `a` sends only if it is still this thread's.
  Future<void> send = a->peer.send(Tag{1}, {});
  EXPECT_TRUE(succeeds(b->worker.receive(Tag{1})));
  EXPECT_TRUE(eventually([&] { return handled_on.load() != std::thread::id{}; }));
  EXPECT_NE(handled_on.load(), reader_id);
  EXPECT_TRUE(succeeds(active));
  EXPECT_TRUE(succeeds(send));
}

TEST_P(Counting, AReaderIsAnsweredWhileTheWorkersThreadSleepsInIt) {
  Future<OwnedMessage> receive = a->worker.receive(Tag{1});
  std::thread reader{[&] {
    std::this_thread::sleep_for(5ms);
    EXPECT_EQ(a->peer.metrics().endpoint_id, 1U);
    b->peer.send(Tag{1}, {});
  }};
  EXPECT_TRUE(succeeds(receive));
  reader.join();
}

TEST_P(Counting, AKnownWaitShowsInTheHistogram) {
  const auto before = std::chrono::steady_clock::now();
  Future<void> send = a->peer.send_sync(Tag{1}, {});
  catch_up(a->worker);
  std::this_thread::sleep_for(20ms);
  must(b->worker.receive(Tag{1}));
  must(send);
  const std::chrono::duration<double> at_most = std::chrono::steady_clock::now() - before;
  const LatencyHistogram latency = of_kind(a->peer.metrics(), "send").latency;
  EXPECT_GE(latency.sum_seconds, 0.02);
  EXPECT_LE(latency.sum_seconds, at_most.count());
  const std::chrono::duration<double> top = latency.percentile(100);
  EXPECT_GE(top.count(), latency.sum_seconds);
  EXPECT_LT(top.count(), 2 * latency.sum_seconds);
}

TEST_P(Counting, AWorkerListsItsOpenEndpointsAndKeepsTheTotalsOfTheOthers) {
  Guest& guest = add_peer();
  ASSERT_TRUE(delivers(b->peer, a->worker));
  ASSERT_TRUE(delivers(guest.at_b, guest.worker));
  const Metrics before = b->worker.metrics();
  ASSERT_EQ(before.endpoints.size(), 2U);
  EXPECT_EQ(before.endpoints[1].peer, guest.at_b.name());
  EXPECT_EQ(before.endpoints[1].endpoint_id, 2U);
  EXPECT_EQ(counts(before.endpoints[1], "send"), (Counts{2, small_size + large_size, 0}));

  Future<void> closing = guest.at_b.close();
  guest.at_b = {};
  EXPECT_TRUE(eventually([&] {
    const Metrics now = b->worker.metrics();
    EXPECT_EQ(counts(now, "send"), (Counts{4, 2 * (small_size + large_size), 0}));
    EXPECT_EQ(of_kind(now, "send").latency.sum_seconds, of_kind(before, "send").latency.sum_seconds);
    EXPECT_GE(now.rdma.work_requests, before.rdma.work_requests);
    return closing.ready();
  }));
  settle();
  const Metrics after = b->worker.metrics();
  EXPECT_THAT(after.endpoints, ElementsAre(::testing::Field(&Metrics::endpoint_id, 1U)));
  EXPECT_EQ(of_kind(after, "send", "rendezvous").latency.buckets,
            of_kind(before, "send", "rendezvous").latency.buckets);
  EXPECT_EQ(after.endpoints_opened, 2U);
  EXPECT_EQ(after.endpoints_lost, 0U);
  EXPECT_THAT(after.failures, IsEmpty());
}

WEFT_ON_EVERY_LINK(Counting);

TEST(Latency, APercentileLiesInsideItsBucket) {
  LatencyHistogram latency;
  EXPECT_EQ(latency.percentile(50), 0ns);
  latency.buckets[1] = 90;  // 32 to 64 ns.
  latency.buckets[5] = 10;  // 512 to 1,024 ns.
  latency.count = 100;
  EXPECT_EQ(latency.percentile(0), 32ns);
  EXPECT_EQ(latency.percentile(45), 48ns);
  EXPECT_EQ(latency.percentile(95), 768ns);
  EXPECT_EQ(latency.percentile(200), 1024ns);
}

}  // namespace
}  // namespace weft::test
