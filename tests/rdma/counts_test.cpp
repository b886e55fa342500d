// Work requests, doorbells and completions for each operation: the figures that hold on any card.
#include "rdma/support/verbs_pair.hpp"

namespace weft::test {
namespace {

class Counts : public VerbsPair {
 protected:
  /// What both sides ask of their cards for a second run of `operation`. The first has fetched the keys.
  /// Also checks Weft's counts against what reached the driver.
  RdmaMetrics cost_of(const std::function<void()>& operation) {
    operation();
    settle();
    take_card_log();
    const RdmaMetrics before = both_sides();
    operation();
    const RdmaMetrics after = both_sides();
    seen = take_card_log();
    const RdmaMetrics cost{.work_requests = after.work_requests - before.work_requests,
                           .inline_requests = after.inline_requests - before.inline_requests,
                           .doorbells = after.doorbells - before.doorbells,
                           .completions = after.completions - before.completions,
                           .registrations = after.registrations - before.registrations,
                           .bytes_copied = after.bytes_copied - before.bytes_copied};
    EXPECT_EQ(cost.work_requests, seen.work_requests);
    EXPECT_EQ(cost.inline_requests, seen.inline_requests);
    EXPECT_EQ(cost.doorbells, seen.doorbells);
    return cost;
  }

  RdmaMetrics cost_of(Verb verb, const Layout& layout) {
    const Transfer transfer{*a, *b, {verb}, layout};
    return cost_of([&] {
      clear(transfer.destination());
      EXPECT_TRUE(transfer.run());
    });
  }

  using Requests = std::map<ibv_wr_opcode, std::size_t>;
  /// A repeat of `operation` registers and copies nothing, and takes exactly these requests besides its packets. Each
  /// side may add one that only returns credit.
  void expect_cost(const char* name, const Requests& requests, std::size_t packets,
                   const std::function<void()>& operation) {
    SCOPED_TRACE(name);
    const RdmaMetrics cost = cost_of(operation);
    const std::size_t sends = seen.by_opcode[IBV_WR_SEND_WITH_IMM];
    seen.by_opcode.erase(IBV_WR_SEND_WITH_IMM);
    EXPECT_EQ(seen.by_opcode, requests);
    EXPECT_LE(sends, packets + 2);
    EXPECT_EQ(cost.registrations, 0U);
    EXPECT_EQ(cost.bytes_copied, 0U);
  }

  CardLog seen;

 private:
  [[nodiscard]] RdmaMetrics both_sides() const {
    RdmaMetrics sum = a->worker.metrics().rdma;
    const RdmaMetrics other = b->worker.metrics().rdma;
    for (const auto count : {&RdmaMetrics::work_requests, &RdmaMetrics::inline_requests, &RdmaMetrics::doorbells,
                             &RdmaMetrics::completions, &RdmaMetrics::registrations, &RdmaMetrics::bytes_copied}) {
      sum.*count += other.*count;
    }
    return sum;
  }
};

TEST_P(Counts, EachOperationTakesTheRequestsThatTheManualLists) {
  if (ports[0].limits.atomic_cap == IBV_ATOMIC_NONE || ports[0].limits.max_mw == 0)
    GTEST_SKIP() << "this card lacks atomics or memory windows";
  connect_rails({{"paths", "1"}, {"max_rails", "1"}, {"rendezvous_protocol", "read"}}, 1);
  // One chunk, however slow the path has seemed.
  const Region local = a->filled(Memory::heap, 32 * KiB, 1);
  const Region target = b->memory(Memory::heap, 32 * KiB);
  const Region counter = b->memory(Memory::heap, 8);
  const RemoteRegion remote = a->import(target);
  const RemoteRegion word = a->import(counter);
  constexpr ibv_wr_opcode flush = IBV_WR_ATOMIC_FETCH_AND_ADD;

  expect_cost("put", {{IBV_WR_RDMA_WRITE, 1}, {flush, 1}}, 0, [&] { must(a->peer.put(local, remote)); });
  expect_cost("read", {{IBV_WR_RDMA_READ, 1}}, 0, [&] { must(a->peer.read(local, remote)); });
  expect_cost("put with a note", {{IBV_WR_RDMA_WRITE_WITH_IMM, 1}, {flush, 1}}, 3, [&] {
    must(a->peer.put(local, remote, Signal::note(1)));
    must(b->worker.next_note());
  });
  expect_cost("put with a counter", {{IBV_WR_RDMA_WRITE_WITH_IMM, 1}, {flush, 1}}, 3,
              [&] { must(a->peer.put(local, remote, Signal::add(word))); });
  expect_cost("small put with a note", {{IBV_WR_RDMA_WRITE_WITH_IMM, 1}, {flush, 1}}, 3, [&] {
    must(a->peer.put(local.slice(0, 8), remote.slice(0, 8), Signal::note(1)));
    must(b->worker.next_note());
  });
  expect_cost("atomic", {}, 2, [&] { must(a->peer.fetch_add(word, 1)); });
  const auto send = [&](std::size_t size) {
    Future<Message> received = b->worker.receive(Tag{1}, target);
    must(a->peer.send(Tag{1}, local.slice(0, size)));
    must(received);
  };
  expect_cost("small message", {}, 1, [&] { send(8); });
  expect_cost("large message", {{IBV_WR_RDMA_READ, 1}, {IBV_WR_LOCAL_INV, 1}, {IBV_WR_BIND_MW, 1}}, 2,
              [&] { send(local.size()); });
}

TEST_P(Counts, ABareBufferIsPagedInOrCopiedAndNeverRegistered) {
  for (const bool may_page : {true, false}) {
    limit_cards({.has_on_demand_paging = may_page});
    connect_rails({{"paths", "1"}, {"max_rails", "1"}}, 1);
    Bytes buffer = pattern(2 * MiB + 5, 1), other(buffer.size());
    const Region target = b->memory(Memory::heap, buffer.size());
    const RemoteRegion remote = a->import(target);
    const auto expect_no_registration = [&](const std::function<void()>& operation) {
      const RdmaMetrics cost = cost_of(operation);
      EXPECT_EQ(cost.registrations, 0U);
      EXPECT_THAT(seen.registrations_of(buffer), IsEmpty());
      EXPECT_THAT(seen.registrations_of(other), IsEmpty());
      return cost.bytes_copied;
    };
    const auto send = [&](const Side& from, ConstBuffer source, const Side& to, auto& destination) {
      Future<Message> received = to.worker.receive(Tag{1}, destination);
      must(from.peer.send(Tag{1}, source));
      must(received);
    };
    std::uint64_t copied = expect_no_registration([&] { must(a->peer.put(buffer, remote)); });
    clear(buffer);
    copied += expect_no_registration([&] { must(a->peer.read(buffer, remote)); });
    clear(target.bytes());
    copied += expect_no_registration([&] { send(*a, buffer, *b, target); });
    clear(buffer);
    copied += expect_no_registration([&] { send(*b, target, *a, buffer); });
    expect_no_registration([&] { send(*a, buffer, *b, other); });
    EXPECT_TRUE(holds(other, 1));
    if (!may_page || simulated_verbs::is_present()) {
      EXPECT_EQ((copied + MiB) / buffer.size(), may_page ? 0U : 4U);
    }
    EXPECT_EQ(a->peer.metrics().fallbacks + b->peer.metrics().fallbacks, 0U);
  }
}

TEST_P(Counts, AMessageFromAReadOnlyRegionRegistersNothing) {
  if (ports[0].limits.max_mw == 0) GTEST_SKIP() << "this card has no memory windows, so each key is a registration";
  connect_rails({{"paths", "1"}, {"max_rails", "1"}}, 1);
  const Bytes constant = pattern(MiB, 1);
  const Region source = a->context.register_read_only(constant), target = b->memory(Memory::heap, MiB);
  const RdmaMetrics cost = cost_of([&] {
    Future<Message> received = b->worker.receive(Tag{1}, target);
    must(a->peer.send(Tag{1}, source));
    must(received);
  });
  EXPECT_TRUE(holds(target.bytes(), 1));
  EXPECT_EQ(cost.registrations + cost.bytes_copied, 0U);
}

TEST_P(Counts, AListOfPagesTakesOneRequestAPageAndFewDoorbellsAndCompletions) {
  constexpr std::size_t pages = 1024;
  connect_rails();
  for (const Verb verb : all_verbs) {
    SCOPED_TRACE(name_of(verb));
    const RdmaMetrics cost = cost_of(verb, scattered(pages, {4 * KiB}));
    EXPECT_GE(cost.work_requests, pages);
    EXPECT_LE(cost.work_requests, pages + 64);
    EXPECT_LE(cost.doorbells, 32U);
    EXPECT_LE(cost.completions, 32U);
    EXPECT_GT(cost.completions, 0U);
    EXPECT_LE(seen.signalled_requests, 32U);
    EXPECT_GE(verb == Verb::put ? seen.bytes_written : seen.bytes_read, pages * 4 * KiB);
    EXPECT_EQ(cost.bytes_copied, 0U);
    EXPECT_EQ(cost.registrations, 0U);
  }
}

TEST_P(Counts, TinyElementsArePackedIntoFarFewerRequests) {
  connect_rails();
  for (const Verb verb : all_verbs) EXPECT_LE(cost_of(verb, scattered(1024, {16})).work_requests, 32U) << name_of(verb);
}

TEST_P(Counts, PiecesThatAreNeighboursAtTheTargetShareRequests) {
  constexpr std::size_t pieces = 64;
  if (ports[0].limits.max_sge < 4) GTEST_SKIP() << "this card has too few scatter entries";
  connect_rails({{"packing", "never"}});
  Layout gathered;
  for (std::size_t i = 0; i < pieces; ++i) gathered.push_back({i * 8 * KiB, i * 4 * KiB, 4 * KiB});
  EXPECT_LE(cost_of(Verb::put, gathered).work_requests, pieces / 2);
}

TEST_P(Counts, SmallSendsAreInlineAndFewAreSignalled) {
  constexpr std::size_t sends = 128;
  connect_rails();
  const RdmaMetrics cost = cost_of([&] {
    for (std::size_t i = 0; i < sends; ++i) {
      const Bytes payload = pattern(8, i);
      EXPECT_TRUE(succeeds(a->peer.send(Tag{i}, payload)));
      EXPECT_TRUE(receives(b->worker, Tag{i}, 8, i));
    }
  });
  EXPECT_GE(cost.inline_requests, sends);
  // The rest return credit.
  EXPECT_LE(cost.work_requests, sends + sends / 2);
  EXPECT_LE(cost.completions, sends / 4);
  EXPECT_LE(seen.signalled_requests, sends / 4);
}

TEST_P(Counts, ARendezvousGoesStraightBetweenTheUsersBuffers) {
  for (const std::string protocol : {"direct", "read"}) {
    SCOPED_TRACE(protocol);
    connect_rails({{"rendezvous_protocol", protocol}});
    const Region source = a->filled(Memory::heap, MiB, 1);
    const Region destination = b->memory(Memory::heap, MiB);
    const RdmaMetrics cost = cost_of([&] {
      clear(destination.bytes());
      Future<Message> received = b->worker.receive(Tag{1}, destination);
      EXPECT_TRUE(succeeds(a->peer.send(Tag{1}, source)));
      EXPECT_TRUE(succeeds(received));
      EXPECT_TRUE(holds(destination.bytes(), 1));
    });
    EXPECT_EQ(used(a->peer.metrics(), "rendezvous " + protocol).bytes, 2 * MiB) << describe(a->peer.metrics());
    EXPECT_GE(protocol == "direct" ? seen.bytes_written : seen.bytes_read, MiB);
    EXPECT_LT(seen.bytes_sent, 4 * KiB);
    EXPECT_EQ(cost.bytes_copied, 0U);
    EXPECT_THAT(seen.registrations_of(source.bytes()), IsEmpty());
    EXPECT_THAT(seen.registrations_of(destination.bytes()), IsEmpty());
  }
}

WEFT_ON_VERBS(Counts);

}  // namespace
}  // namespace weft::test
