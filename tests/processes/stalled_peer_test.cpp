// A peer that is slow, or never receives, costs the others nothing: not their progress, not memory, and not a byte.
#include "processes/holdings.hpp"
#include "processes/party.hpp"

#include <iostream>

namespace weft::test {
namespace {

using StalledPeer = Processes;

TEST_P(StalledPeer, WithEveryQueueToItFullHoldsUpNoOtherPeer) {
  const Settings scarce = on_lane({{"max_unexpected", "64"}, {"shm_copy", "ring"}});
  Host host{scarce};
  Side other{scarce, Mode::threaded};
  other.peer = must(other.worker.connect(host.listener.address()));
  const Endpoint to_other = must(host.listener.accept());
  Child child{[](const Channel& parent) {
    Visitor visitor{parent};
    const Region memory = visitor.memory(Memory::heap, long_size);
    visitor.peer.send_active(1, {}, memory);
    visitor.peer.send(Tag{2}, memory);
    tell_key(parent, visitor, memory.key());
    parent.await_finish();
  }};
  host.admit(child);
  const RemoteRegion remote = hear_key(child, host);
  Claim announced = must(host.worker.claim(Tag{2}));
  child.stop();

  // Each of these waits for it: a handler's payload, a receive, room in the lane, and credit.
  std::atomic<int> handled{0};
  host.worker.on_active_message(1,
                                [&](const ActiveMessage& message) { handled += message.source == to_other ? 1 : 0; });
  const Region local = host.memory(Memory::heap, long_size);
  Future<Message> receive = host.worker.receive(std::move(announced), host.memory(Memory::allocated, long_size));
  for (int count = 0; count < 8; ++count) host.peer.put(local, remote);
  for (int count = 0; count < 128; ++count) host.peer.send(Tag{1}, local.slice(0, 8 * KiB));
  Future<void> last = host.peer.send(Tag{1}, ConstBuffer{});

  EXPECT_TRUE(delivers(to_other, other.worker));
  EXPECT_TRUE(delivers(other.peer, host.worker));
  const Region theirs = other.filled(Memory::heap, large_size, 1);
  const Region room = host.memory(Memory::heap, large_size);
  EXPECT_TRUE(succeeds(other.peer.send_active(1, {}, theirs)));
  EXPECT_TRUE(comes_true([&] { return handled == 1; }));
  EXPECT_TRUE(succeeds(to_other.read(room, host.import(theirs))));
  EXPECT_TRUE(holds(room.bytes(), 1));
  EXPECT_TRUE(succeeds(to_other.close()));
  EXPECT_TRUE(fails(last.timeout(1ms), Errc::timed_out));
  child.kill();
  // A card reads without the peer's worker.
  const Result<Message> received = wait(receive);
  EXPECT_TRUE((received && lane() == "verbs") || fails(received, Errc::peer_lost, host.peer.name()));
  host.worker.on_active_message(1, {});
}

TEST_P(StalledPeer, LetsRepliesThatItNeverReceivesTimeOutWithMemoryFlatOnBothSides) {
  constexpr std::size_t batch = 250;
  const std::size_t replies = count_from("TEST_REPLIES", emulated ? 500 : sanitized ? 1000 : 10'000);
  Host host{on_lane()};
  const Child child{[](const Channel& parent) {
    const Visitor visitor{parent};
    while (parent.next_command()) {
      EXPECT_TRUE(nothing_waits(visitor.worker));
      parent.tell(std::to_string(memory_in_use()));
    }
  }};
  host.admit(child);
  const std::array payloads{host.memory(Memory::heap, large_size), host.memory(Memory::allocated, large_size)};
  std::uint64_t request = 0;
  // Returns the memory of each side afterwards.
  const auto reply = [&](std::size_t count) {
    for (std::size_t done = 0; done < count; done += batch) {
      std::vector<Future<void>> sends(batch);
      for (Future<void>& send : sends) {
        const Region& payload = payloads.at(++request % 2);
        send = (request % 4 < 2 ? host.peer.send(Tag{request}, payload) : host.peer.send_active(7, {}, payload));
        send.timeout(1ms);
      }
      // On a slow machine, the answer to a withdrawal may come too late.
      for (Future<void>& send : sends) EXPECT_TRUE(fails(send, {Errc::timed_out, Errc::outcome_unknown}, "deadline"));
      must(host.peer.flush());
    }
    child.tell("measure");
    return std::array{memory_in_use(), std::size_t{std::stoul(child.hear())}};
  };
  // The first ones fill the pools and go once round the ring.
  const auto before = reply(sanitized || emulated ? batch : 32 * batch);
  const auto after = reply(replies);
  for (const std::size_t side : {0U, 1U}) {
    std::cout << (side == 0 ? "sender: " : "receiver: ") << before.at(side) / KiB << " KiB, and after " << replies
              << " replies " << after.at(side) / KiB << " KiB\n";
    if (!sanitized && !emulated) {
      EXPECT_LT(after.at(side), before.at(side) + MiB);
    }
  }
}

TEST_P(StalledPeer, ThatIsStoppedLetsOperationsTimeOutWithMemoryFlat) {
  if (sanitized || emulated) GTEST_SKIP() << "a sanitizer keeps what was freed, and emulation is too slow";
  Host host{on_lane({{"packing", "always"}})};
  Child child{[](const Channel& parent) {
    Visitor visitor{parent};
    const Region memory = visitor.memory(Memory::heap, 16 * MiB);
    tell_key(parent, visitor, memory.key());
    parent.await_finish();
  }};
  host.admit(child);
  const RemoteRegion remote = hear_key(child, host);
  const Region local = host.memory(Memory::heap, remote.size());
  child.stop();
  // This fills the lane. What has got into that has to be remembered.
  EXPECT_TRUE(fails(host.peer.put(local, remote).timeout(a_while), Errc::timed_out));
  const auto memory_after = [&](int batches) {
    for (int batch = 0; batch < batches; ++batch) {
      std::vector<Future<void>> futures;
      for (int count = 0; count < 200; ++count) {
        futures.push_back(host.peer.send(Tag{1}, local).timeout(1ms));
        futures.push_back(host.peer.put(local.slice(0, large_size), remote.slice(0, large_size)).timeout(1ms));
        futures.push_back(host.peer.read(local, remote).timeout(1ms));
      }
      for (Future<void>& future : futures) EXPECT_TRUE(fails(future, Errc::timed_out));
    }
    return memory_in_use();
  };
  const std::size_t before = memory_after(4);
  // The pool grows in steps of 2 MiB, and one may come late, when more operations than before happen to overlap.
  EXPECT_LT(memory_after(100), before + 3 * MiB);
  child.kill();
}

/// Elements with a gap after each, so that none merge.
std::vector<Element> with_gaps(const Region& local, const RemoteRegion& remote) {
  std::vector<Element> list;
  for (std::size_t at = 0; at < remote.size(); at += 8 * KiB)
    list.emplace_back(local.slice(at, 8000), remote.slice(at, 8000));
  return list;
}

TEST_P(StalledPeer, InMidListChangesNoByteOnceItsGrantHasBeenRevoked) {
  const std::size_t size = 16 * MiB;
  for (const Memory kind : all_memory) {
    SCOPED_TRACE(kind);
    // Both workers are inline and take turns, so the list is certainly cut short.
    Host host{on_lane({{"paths", "1"}, {"max_rails", "1"}}), Mode::inline_progress};
    const Child child{[](const Channel& parent) {
      Visitor visitor{parent, Mode::inline_progress};
      const RemoteRegion target = hear_key(parent, visitor);
      const Region source = visitor.filled(Memory::heap, target.size(), 1);
      Future<void> put = visitor.peer.put(with_gaps(source, target), Signal::note(1), Completion::visible_at_target);
      for (; parent.hear() == "step"; parent.tell("done")) visitor.worker.progress();
      EXPECT_TRUE(fails(put, Errc::revoked));
      must(visitor.peer.close());
    }};
    host.admit(child);
    const Region pages = host.memory(kind, size);
    Grant grant = pages.grant();
    tell_key(child, host, grant.key());
    ASSERT_TRUE(comes_true([&] {
      child.tell("step");
      child.await("done");
      host.worker.progress();
      return load_word(pages.bytes()) != 0;
    }));
    must(grant.revoke());
    ASSERT_EQ(load_word(pages.bytes(), size - 8 * KiB), 0U);
    clear(pages.bytes());

    child.tell("go on");
    must(host.peer.closed());
    EXPECT_TRUE(untouched(pages.bytes()));
    EXPECT_TRUE(fails(host.worker.next_note().timeout(1ms), Errc::timed_out)) << "a signal came without its data";
  }
}

WEFT_ON_EVERY_LANE(StalledPeer);

}  // namespace
}  // namespace weft::test
