// A peer that ends or is killed: whatever waits for it fails with a clear error, and what had completed is kept.
#include "processes/party.hpp"

namespace weft::test {
namespace {

enum class Ending : std::uint8_t { killed, exits, destroys_its_worker };
constexpr std::array deaths{Ending::killed, Ending::exits};
constexpr std::array all_endings{Ending::killed, Ending::exits, Ending::destroys_its_worker};

std::ostream& operator<<(std::ostream& stream, Ending ending) {
  constexpr std::array words{"the peer is killed", "the peer exits", "the peer destroys its worker"};
  return stream << words.at(static_cast<std::size_t>(ending));
}

Errc error_after(Ending ending) { return ending == Ending::destroys_its_worker ? Errc::closed : Errc::peer_lost; }

/// The child has to be in `await_ending`.
void end(Child& child, Ending ending) {
  if (ending == Ending::killed) return child.kill();
  if (ending == Ending::exits) child.tell("exit");
  child.finish();
}

/// Until then, calls `answer` for each other command.
void await_ending(const Channel& parent, const std::function<void()>& answer = {}) {
  while (const std::optional<std::string> command = parent.next_command()) {
    if (command == "exit") exit_abruptly();
    answer();
  }
}

/// Far more than a ring, or the buffers of all sockets, can hold.
const std::size_t endless = (emulated ? 16 : 32) * MiB;

bool has_begun(std::span<const std::byte> destination) {
  for (std::size_t at = 0; at < destination.size(); at += 4 * KiB) {
    if (destination[at] != std::byte{0}) return true;
  }
  return false;
}

enum class Part : std::uint8_t { receives, sends, is_written, is_read, puts, reads };

bool takes_data(Part part) { return part == Part::receives || part == Part::is_written || part == Part::reads; }

/// Plays its part in one long transfer, a step at a time, and says after each whether data has reached it.
const auto stepper = [](const Channel& parent) {
  Visitor visitor{parent, Mode::inline_progress};
  const auto part = hear_choice<Part>(parent);
  const Region memory =
      takes_data(part) ? visitor.memory(Memory::heap, endless) : visitor.filled(Memory::heap, endless, 1);
  parent.tell(memory.key().text());
  const RemoteRegion remote = hear_key(parent, visitor);
  if (part == Part::receives) visitor.peer.receive(Tag{1}, memory);
  if (part == Part::sends) visitor.peer.send(Tag{1}, memory);
  if (part == Part::puts) visitor.peer.put(memory, remote, Signal::note(1));
  if (part == Part::reads) visitor.peer.read(memory, remote, Signal::note(1));
  await_ending(parent, [&] {
    visitor.worker.progress();
    parent.tell(takes_data(part) && has_begun(memory.bytes()) ? "begun" : "not yet");
  });
};

class PeerDeath : public Processes {
 protected:
  using Start = std::function<Future<void>(Host&, const Region& local, const RemoteRegion& remote)>;

  /// Both workers are inline and take turns, and shm copies through its ring. So when the first bytes arrive and the
  /// peer dies, most of the data has certainly not moved.
  static void expect_loss_in_mid_transfer(Part part, const Start& start) {
    for (const Ending ending : deaths) {
      SCOPED_TRACE(ending);
      // A card moves whatever has been posted to it, which on one path is only a part.
      const Settings stepwise =
          lane() == "verbs" ? Settings{{"paths", "1"}, {"max_rails", "1"}} : Settings{{"shm_copy", "ring"}};
      Host host{on_lane(stepwise), Mode::inline_progress};
      const Region local =
          takes_data(part) ? host.filled(Memory::heap, endless, 1) : host.memory(Memory::heap, endless);
      Child child{stepper};
      const std::string name = host.admit(child).name();
      tell_choice(child, part);
      const RemoteRegion remote = hear_key(child, host);
      tell_key(child, host, local.key());

      Future<void> pending = start(host, local, remote);
      ASSERT_TRUE(comes_true([&] {
        host.worker.progress();
        if (!takes_data(part) && has_begun(local.bytes())) return true;
        child.tell("step");
        return child.hear() == "begun";
      }));
      end(child, ending);
      EXPECT_TRUE(fails(pending, Errc::peer_lost, name));
      EXPECT_TRUE(fails(host.peer.closed(), Errc::peer_lost, name));
      EXPECT_TRUE(fails(host.peer.send(Tag{2}, ConstBuffer{}), Errc::peer_lost, name));
      EXPECT_TRUE(fails(host.worker.next_note(), Errc::peer_lost, name)) << "a signal came without its data";
    }
  }
};

TEST_P(PeerDeath, FailsASendInMidTransfer) {
  expect_loss_in_mid_transfer(Part::receives, [](Host& host, const Region& local, const RemoteRegion& /*remote*/) {
    return host.peer.send(Tag{1}, local);
  });
}

TEST_P(PeerDeath, FailsAReceiveInMidTransfer) {
  expect_loss_in_mid_transfer(Part::sends, [](Host& host, const Region& local, const RemoteRegion& /*remote*/) {
    return host.peer.receive(Tag{1}, local).then([](const Message& /*message*/) {});
  });
}

TEST_P(PeerDeath, FailsAPutInMidTransfer) {
  expect_loss_in_mid_transfer(Part::is_written, [](Host& host, const Region& local, const RemoteRegion& remote) {
    return host.peer.put(local, remote);
  });
}

TEST_P(PeerDeath, FailsAReadInMidTransfer) {
  expect_loss_in_mid_transfer(Part::is_read, [](Host& host, const Region& local, const RemoteRegion& remote) {
    return host.peer.read(local, remote);
  });
}

TEST_P(PeerDeath, InItsOwnPutOrReadRaisesNoSignal) {
  for (const Part part : {Part::puts, Part::reads}) {
    expect_loss_in_mid_transfer(
        part, [](Host& host, const Region& /*local*/, const RemoteRegion& /*remote*/) { return host.peer.closed(); });
  }
}

TEST_P(PeerDeath, InAStreamOfReadsNeverPassesOffWrongDataAsRead) {
  for (const Memory kind : all_memory) {
    SCOPED_TRACE(kind);
    Host host{on_lane()};
    Child child{[](const Channel& parent) {
      Visitor visitor{parent};
      const Region memory = visitor.filled(hear_choice<Memory>(parent), long_size, 1);
      tell_key(parent, visitor, memory.key());
      await_ending(parent);
    }};
    host.admit(child);
    tell_choice(child, kind);
    const RemoteRegion remote = hear_key(child, host);
    const Region local = host.memory(kind, long_size);
    must(host.peer.read(local, remote));

    // Mapped memory outlives its owner, so reads may go on succeeding until the death is noticed.
    EXPECT_TRUE(comes_true([&] {
      clear(local.bytes());
      Future<void> read = host.peer.read(local, remote);
      child.kill();
      const Result<void> outcome = wait(read);
      EXPECT_TRUE(outcome ? holds(local.bytes(), 1) : fails(outcome, Errc::peer_lost));
      return !outcome;
    }));
  }
}

TEST_P(PeerDeath, EndsEverythingThatWaitsForThatPeerAndNothingElse) {
  for (const Ending ending : all_endings) {
    SCOPED_TRACE(ending);
    Host host{on_lane()};
    Side bystander{on_lane(), Mode::threaded};
    bystander.peer = must(bystander.worker.connect(host.listener.address()));
    const Endpoint to_bystander = must(host.listener.accept());
    Child child{[](const Channel& parent) {
      const Visitor visitor{parent};
      await_ending(parent);
    }};
    host.admit(child);

    const Region payload = host.memory(Memory::heap, large_size);
    Future<void> unmatched = host.peer.send(Tag{1}, payload);
    Future<void> synchronous = host.peer.send_sync(Tag{1}, ConstBuffer{});
    Future<Message> from_it = host.peer.receive(Tag{2}, MutableBuffer{});
    Future<Message> from_anyone = host.worker.receive(Tag{3}, MutableBuffer{});
    must(host.peer.flush());
    end(child, ending);

    EXPECT_TRUE(fails(unmatched, error_after(ending)));
    EXPECT_TRUE(fails(synchronous, error_after(ending)));
    EXPECT_TRUE(fails(from_it, error_after(ending)));
    must(bystander.peer.send(Tag{3}, ConstBuffer{}));
    EXPECT_TRUE(must(from_anyone).source == to_bystander);
  }
}

TEST_P(PeerDeath, KeepsTheMessagesThatHadCompleted) {
  static constexpr std::uint64_t count = 200;
  for (const Ending ending : all_endings) {
    SCOPED_TRACE(ending);
    Host host{on_lane()};
    Child child{[](const Channel& parent) {
      const Visitor visitor{parent};
      const bool orderly = hear_choice<Ending>(parent) == Ending::destroys_its_worker;
      for (std::uint64_t number = 0; number < count; ++number) must(visitor.peer.send(Tag{1}, pattern(number, number)));
      // A worker that is destroyed sends what it still holds. A process that dies cannot.
      if (!orderly) must(visitor.peer.flush());
      parent.tell("sent");
      await_ending(parent);
    }};
    host.admit(child);
    tell_choice(child, ending);
    child.await("sent");
    end(child, ending);
    const Result<void> closed = wait(host.peer.closed());
    EXPECT_TRUE(ending == Ending::destroys_its_worker ? succeeds(closed) : fails(closed, Errc::peer_lost));

    for (std::uint64_t number = 0; number < count; ++number) {
      ASSERT_TRUE(receives(host.worker, Match{Tag{1}}.from(host.peer), number, number));
    }
    EXPECT_TRUE(fails(host.peer.receive(Tag{1}, MutableBuffer{}), error_after(ending)));
  }
}

TEST_P(PeerDeath, EndsACloseThatWaitsForIt) {
  Host host{on_lane({{"close_timeout", "inf"}})};
  Child child{[](const Channel& parent) {
    const Visitor visitor{parent};
    await_ending(parent);
  }};
  host.admit(child);
  child.stop();
  Future<void> closing = host.peer.close();
  EXPECT_FALSE(closing.wait_for(a_while));
  child.kill();
  EXPECT_TRUE(fails(closing, Errc::peer_lost));
}

TEST_P(PeerDeath, InTheMiddleOfItsOwnCloseEndsTheConnection) {
  for (const Ending ending : deaths) {
    SCOPED_TRACE(ending);
    Host host{on_lane({{"close_timeout", "inf"}})};
    Child child{[](const Channel& parent) {
      // Inline, so that the close gets no further than its first step.
      const Visitor visitor{parent, Mode::inline_progress};
      parent.await("close");
      visitor.peer.close();
      parent.tell("closing");
      await_ending(parent);
    }};
    host.admit(child);
    Future<void> unmatched = host.peer.send_sync(Tag{1}, ConstBuffer{});
    child.tell("close");
    child.await("closing");
    end(child, ending);
    EXPECT_TRUE(fails(unmatched, {Errc::peer_lost, Errc::closed}));
    const Result<void> closed = wait(host.peer.closed());
    EXPECT_TRUE(closed || fails(closed, Errc::peer_lost)) << closed.message();
  }
}

WEFT_ON_EVERY_LANE(PeerDeath);

}  // namespace
}  // namespace weft::test
