// The calls that each operation makes, and signals that travel beside their data.
#include "fabric/support.hpp"

namespace weft::test {
namespace {

using FabricCounts = CardPair;
WEFT_ON_LINKS(FabricCounts, links("fabric"));

TEST_P(FabricCounts, EachOperationTakesTheCallsThatTheManualLists) {
  // No silence is long enough for a probe.
  connect_unpacked({{"rendezvous_protocol", "read"}, {"path_timeout", "10min"}});
  using Calls = std::map<std::string, std::uint64_t>;
  const auto count_calls = [](const Calls& before) {
    Calls calls;
    for (const std::string name : {"sends", "reads", "writes", "marked_writes", "registrations"}) {
      const std::uint64_t earlier = before.contains(name) ? before.at(name) : 0;
      if (const std::uint64_t count = count_of_double(("simulated_libfabric_" + name).c_str()) - earlier)
        calls[name] = count;
    }
    return calls;
  };
  // Each side may add a packet that only returns credit, and an answer may be left over from the first run.
  const auto expect_calls = [&](const char* name, const Calls& wanted, std::uint64_t packets, const auto& operation) {
    SCOPED_TRACE(name);
    operation();
    settle();
    const Calls before = count_calls({});
    operation();
    Calls calls = count_calls(before);
    EXPECT_LE(calls["sends"], packets + 3);
    calls.erase("sends");
    EXPECT_EQ(calls, wanted);
  };
  // One chunk, however slow the path has seemed.
  const Region local = a->filled(Memory::heap, 32 * KiB, 1), target = b->memory(Memory::heap, 32 * KiB);
  const RemoteRegion remote = a->import(target);
  const std::array list{Element{local.slice(0, KiB), remote.slice(KiB, KiB)},
                        Element{local.slice(KiB, KiB), remote.slice(0, KiB)}};
  const char* signalled_writes = provider_is("efa") ? "marked_writes" : "writes";

  expect_calls("put", {{"writes", 1}}, 0, [&] { must(a->peer.put(local, remote)); });
  expect_calls("read", {{"reads", 1}}, 0, [&] { must(a->peer.read(local, remote)); });
  expect_calls("list with a note", {{signalled_writes, 2}}, 3, [&] {
    must(a->peer.put(list, Signal::note(1)));
    must(b->worker.next_note());
  });
  expect_calls("put with a counter", {{signalled_writes, 1}}, 3,
               [&] { must(a->peer.put(local.slice(8, 8), remote.slice(8, 8), Signal::add(remote.slice(0, 8)))); });
  expect_calls("atomic", {}, 2, [&] { must(a->peer.fetch_add(remote.slice(0, 8), 1)); });
  const auto send = [&](std::size_t size) {
    Future<void> sent = a->peer.send(Tag{1}, local.slice(0, size));
    must(b->worker.receive(Tag{1}, target));
    must(sent);
  };
  expect_calls("small message", {}, 1, [&] { send(8); });
  expect_calls("large message", {{"reads", 1}, {"registrations", 1}}, 2, [&] { send(32 * KiB); });
}

/// A list with a note, whose writes land and are not acknowledged.
class FabricMarks : public CardPair {
 protected:
  Future<void> put_until_noted() {
    source = a->filled(Memory::heap, 64 * KiB, 1);
    target = b->memory(Memory::heap, 64 * KiB);
    const RemoteRegion remote = a->import(target);
    std::vector<Element> list;
    for (std::size_t end = 64 * KiB; end != 0; end -= 4 * KiB)
      list.emplace_back(source.slice(end - 4 * KiB, 4 * KiB), remote.slice(end - 4 * KiB, 4 * KiB));
    control_double("simulated_libfabric_replies", 1);
    Future<void> put = a->peer.put(list, Signal::note(7));
    must(b->worker.next_note());
    EXPECT_TRUE(holds(target.bytes(), 1));
    return put;
  }

  Region source;
  Region target;
};
WEFT_ON_LINKS(FabricMarks, links("fabric"));

TEST_P(FabricMarks, ANoteNeedsNoSecondTrip) {
  if (!provider_is("efa")) GTEST_SKIP() << "Slingshot carries no data beside a write";
  Future<void> put = put_until_noted();
  EXPECT_FALSE(put.wait_for(0s));
  control_double("simulated_libfabric_replies", 0);
  EXPECT_TRUE(succeeds(put));
}

TEST_P(FabricMarks, WritesThatFailAfterTheirNoteWasRaisedAreNotRepeated) {
  if (!provider_is("efa")) GTEST_SKIP() << "Slingshot carries no data beside a write";
  Future<void> put = put_until_noted();
  fill(target.bytes(), 2);
  control_double("simulated_libfabric_replies", 2);
  EXPECT_TRUE(succeeds(put));
  settle();
  EXPECT_TRUE(holds(target.bytes(), 2));
  EXPECT_FALSE(b->worker.next_note().wait_for(0s));
}

}  // namespace
}  // namespace weft::test
