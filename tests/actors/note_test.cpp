// What a note waits for, and what its arrival and its sender's outcome say of each other.
#include "support/forwarded.hpp"
#include "support/freeze.hpp"
#include "support/traffic.hpp"

#include <set>

namespace weft::test {
namespace {

/// The ids of all the notes that have been sent to `b` so far.
std::set<std::uint64_t> notes_sent(const Side& a, const Side& b) {
  constexpr std::uint64_t last = UINT64_MAX;
  static_cast<void>(wait(a.peer.flush()));
  Future<void> sent = a.peer.notify(last);
  std::set<std::uint64_t> ids;
  for (std::uint64_t id = 0; (id = must(b.worker.next_note()).id()) != last;) ids.insert(id);
  must(sent);
  return ids;
}

using NoteOutcome = Pair;

TEST_P(NoteOutcome, IsThatOfItsTransferWheneverThatIsStopped) {
  const Region local = a->memory(Memory::heap, large_size);
  const Region target = b->memory(Memory::heap, large_size);
  const RemoteRegion remote = a->import(target);
  std::set<std::uint64_t> succeeded;
  std::set<std::uint64_t> unknown;
  std::uint64_t id = 0;
  for (const std::size_t size : small_and_large) {
    for (int steps = 0; steps < 12; ++steps) {
      for (const int form : {0, 1, 2}) {
        const Signal note = Signal::note(++id);
        const Completion completion = form == 1 ? Completion::source_reusable : Completion::visible_at_target;
        Future<void> transfer = form == 0 ? a->peer.read(local.slice(0, size), remote.slice(0, size), note)
                                          : a->peer.put(local.slice(0, size), remote.slice(0, size), note, completion);
        advance(steps);
        transfer.cancel();
        const Result<void> outcome = wait(transfer);
        if (outcome) {
          succeeded.insert(id);
        } else if ((form == 2 || (form == 1 && lane() == "tcp")) && outcome.error() == Errc::outcome_unknown) {
          unknown.insert(id);
        } else {
          EXPECT_TRUE(fails(outcome, Errc::cancelled));
          EXPECT_FALSE(outcome.failure().is_outcome_unknown());
        }
      }
    }
  }
  std::set<std::uint64_t> arrived = notes_sent(*a, *b);
  std::erase_if(arrived, [&](std::uint64_t each) { return unknown.contains(each); });
  EXPECT_EQ(arrived, succeeded);
}

TEST_P(NoteOutcome, IsKnownWithoutThePeerUnlessItMustBeVisible) {
  Freeze freeze{b->worker};
  EXPECT_TRUE(succeeds(a->peer.notify(1).timeout(1ms)));
  const Result<void> visible = wait(a->peer.notify(2, Completion::visible_at_target).timeout(1ms));
  EXPECT_TRUE(fails(visible, Errc::outcome_unknown, "the outcome is unknown"));
  EXPECT_TRUE(visible.failure().is_outcome_unknown());
  freeze.thaw();
  EXPECT_EQ(notes_sent(*a, *b), (std::set<std::uint64_t>{1, 2}));
}

TEST_P(NoteOutcome, NeedsNoSecondTripIfItFollowsFramesAndIsToBeConfirmed) {
  if (lane() != "shm") GTEST_SKIP() << "other lanes have tallies, and tests of their own";
  const Bytes payload = pattern(100, 1);
  const Region target = b->memory(Memory::heap, payload.size());
  const RemoteRegion remote = a->import(target);
  Freeze owner{b->worker};
  Future<void> put = a->peer.put(payload, remote, Signal::note(7), Completion::visible_at_target);
  must(a->worker.run([] {}));
  Freeze sender{a->worker};
  owner.thaw();
  EXPECT_EQ(must(b->worker.next_note()).id(), 7U);
  EXPECT_TRUE(std::ranges::equal(target.bytes(), payload));
  sender.thaw();
  EXPECT_TRUE(succeeds(put));
}

TEST_P(NoteOutcome, IsATimeOutIfItNeverLeft) {
  connect({{"eager_credit", "0"}});
  Bytes note(Signal::max_note_size);
  for (int held = 0; held < 2; ++held) must(a->peer.notify(note));
  const Result<void> outcome = wait(a->peer.notify(note).timeout(2ms));
  EXPECT_TRUE(fails(outcome, Errc::timed_out));
  EXPECT_FALSE(outcome.failure().is_outcome_unknown());
  for (int held = 0; held < 2; ++held) must(b->worker.next_note());
  EXPECT_TRUE(notes_sent(*a, *b).empty());
}

TEST_P(NoteOutcome, OrThatOfACounterIsUnknownOnlyIfItHadBeenSent) {
  const Region counter = b->memory(Memory::heap, 8);
  const Freeze freeze{b->worker};
  const Result<void> added = wait(a->peer.put(std::vector<Element>{}, Signal::add(a->import(counter))).timeout(2ms));
  EXPECT_TRUE(fails(added, Errc::timed_out, "outcome is unknown"));
  EXPECT_TRUE(added.failure().is_outcome_unknown());
  Future<void> noted = a->peer.notify(1, Completion::visible_at_target);
  EXPECT_TRUE(fails(a->peer.close().timeout(2ms), Errc::timed_out));
  // This note was still behind the counter that had timed out.
  EXPECT_FALSE(wait(noted).failure().is_outcome_unknown());
}

TEST_P(NoteOutcome, IsUnknownIfTheConnectionEndsAfterItWasSent) {
  const Freeze freeze{b->worker};
  Future<void> noted = a->peer.notify(1, Completion::visible_at_target);
  EXPECT_TRUE(fails(a->peer.close().timeout(2ms), Errc::timed_out));
  const Result<void> outcome = wait(noted);
  EXPECT_TRUE(fails(outcome, Errc::closed, "outcome is unknown"));
  EXPECT_TRUE(outcome.failure().is_outcome_unknown());
}

WEFT_ON_EVERY_LINK(NoteOutcome);

class BareNote : public Pair {
 protected:
  [[nodiscard]] Future<void> bare_note(std::uint64_t id) const {
    return a->peer.put(std::vector<Element>{}, Signal::note(id));
  }
  [[nodiscard]] Future<void> doomed_put() const {
    const RemoteRegion released = a->import(b->memory(Memory::heap, payload.size()));
    return a->peer.put(payload, released);
  }

  const Bytes payload = pattern(small_size, 1);
};

TEST_P(BareNote, IsNotSentIfAnEarlierPutFailsWhileItWaits) {
  Freeze freeze{b->worker};
  for (int layer = 0; layer < 3; ++layer) static_cast<void>(doomed_put());
  Future<void> note = bare_note(1);
  freeze.thaw();
  EXPECT_TRUE(fails(note, Errc::stale_key, "an earlier transfer failed"));
  // That error has told of all three.
  EXPECT_TRUE(succeeds(bare_note(2)));
  EXPECT_EQ(notes_sent(*a, *b), std::set<std::uint64_t>{2});
}

TEST_P(BareNote, IsNotSentUntilAnEarlierFailureHasBeenSeen) {
  const Region target = b->memory(Memory::heap, 8);
  const std::vector<std::function<Future<void>()>> failures{[&] { return doomed_put(); },
                                                            [&] { return a->peer.put(payload, a->import(target)); }};
  for (const auto& fail : failures) {
    Future<void> put = fail();
    ASSERT_TRUE(put.wait_for(patience));
    for (int unread = 0; unread < 2; ++unread) EXPECT_TRUE(bare_note(1).wait_for(patience));
    EXPECT_TRUE(succeeds(a->peer.notify(2)));
    EXPECT_FALSE(wait(put));
    EXPECT_TRUE(succeeds(bare_note(3)));
    EXPECT_EQ(notes_sent(*a, *b), (std::set<std::uint64_t>{2, 3}));
  }
}

TEST_P(BareNote, IsNotWhatARequestWithoutBlocksSends) {
  const Region local = a->memory(Memory::heap, 64), target = b->memory(Memory::heap, 64);
  const PageTable mine{local, {{"block", 4}}, 16};
  const RemotePageTable theirs{a->import(target), {{"block", 4}}, 16};
  Future<void> other_request = doomed_put();
  ASSERT_TRUE(other_request.wait_for(patience));
  const std::vector<int> none;
  EXPECT_TRUE(succeeds(a->peer.read(mine.select("block", none), theirs.select("block", none), Signal::note(1))));
  EXPECT_EQ(notes_sent(*a, *b), std::set<std::uint64_t>{1});
}

TEST_P(BareNote, IsNotSentIfTheFailureIsSeenOnlyAfterItWasIssued) {
  Future<void> put = doomed_put();
  ASSERT_TRUE(put.wait_for(patience));
  Freeze freeze{a->worker};
  Future<void> note = bare_note(1);
  EXPECT_FALSE(put.result());
  freeze.thaw();
  EXPECT_TRUE(fails(note, Errc::stale_key));
}

TEST_P(BareNote, IsSentOnceTheFailureOfAWhenAllHasBeenSeen) {
  Future<void> all = when_all(doomed_put(), doomed_put());
  ASSERT_TRUE(all.wait_for(patience));
  EXPECT_TRUE(bare_note(1).wait_for(patience));
  EXPECT_TRUE(fails(all, Errc::stale_key));
  EXPECT_TRUE(succeeds(bare_note(2)));
  EXPECT_EQ(notes_sent(*a, *b), std::set<std::uint64_t>{2});
}

TEST_P(BareNote, IsSentOnceAFlushHasReportedTheFailure) {
  {
    const Freeze freeze{a->worker};
    static_cast<void>(doomed_put());
  }
  EXPECT_TRUE(fails(a->peer.flush(), Errc::stale_key));
  EXPECT_TRUE(succeeds(bare_note(1)));
}

TEST_P(BareNote, FollowsAPutThatWasCancelledBeforeItButNotOneCancelledAfter) {
  const Region target = b->memory(Memory::heap, payload.size());
  Freeze freeze{b->worker};
  a->peer.put(payload, a->import(target)).cancel();
  Future<void> after_cancel = bare_note(1);
  Future<void> put = a->peer.put(payload, a->import(target));
  Future<void> before_cancel = bare_note(2);
  put.cancel();
  EXPECT_TRUE(fails(before_cancel, Errc::cancelled, "an earlier transfer failed"));
  freeze.thaw();
  EXPECT_TRUE(succeeds(after_cancel));
  EXPECT_EQ(notes_sent(*a, *b), std::set<std::uint64_t>{1});
}

TEST_P(BareNote, IsNotSentBehindAPutThatAnotherThreadCancelledBeforeItStarted) {
  const Region target = b->memory(Memory::heap, payload.size());
  const Freeze peer{b->worker};
  // The worker takes each thread's posts in turn, so one of the two rounds has the cancel come first.
  for (const bool is_posted_here : {true, false}) {
    Future<void> put;
    Future<void> note;
    const auto post = [&] {
      put = a->peer.put(payload, a->import(target));
      note = bare_note(1);
    };
    Freeze freeze{a->worker};
    is_posted_here ? post() : std::thread{post}.join();
    is_posted_here ? std::thread{[&] { put.cancel(); }}.join() : put.cancel();
    freeze.thaw();
    EXPECT_TRUE(fails(note, Errc::cancelled, "an earlier transfer failed"));
    EXPECT_TRUE(fails(put, Errc::cancelled));
  }
}

TEST_P(BareNote, GoesByWhetherItOrAnotherThreadsCancelWasIssuedFirst) {
  if (lane() == "verbs") GTEST_SKIP() << "a card finishes the put though the peer is frozen";
  const Region target = b->memory(Memory::heap, payload.size());
  const auto in_thread = [](bool is_other, const std::function<void()>& call) {
    is_other ? std::thread{call}.join() : call();
  };
  for (const bool is_cancel_first : {false, true}) {
    // The worker takes each thread's posts in turn, so one of these rounds has it get to the later call first.
    for (const bool is_cancelled_here : {true, false}) {
      Freeze peer{b->worker};
      Future<void> put = a->peer.put(payload, a->import(target));
      catch_up(a->worker);
      Future<void> note;
      Freeze freeze{a->worker};
      if (is_cancel_first) in_thread(!is_cancelled_here, [&] { put.cancel(); });
      in_thread(is_cancelled_here, [&] { note = bare_note(1); });
      if (!is_cancel_first) in_thread(!is_cancelled_here, [&] { put.cancel(); });
      freeze.thaw();
      ASSERT_TRUE(fails(put, Errc::cancelled));
      if (is_cancel_first) {
        EXPECT_FALSE(note.wait_for(5ms)) << "it did not wait until the put could no longer land";
      }
      peer.thaw();
      EXPECT_TRUE(is_cancel_first ? succeeds(note) : fails(note, Errc::cancelled, "an earlier transfer failed"));
      EXPECT_EQ(notes_sent(*a, *b).size(), is_cancel_first ? 1U : 0U);
    }
  }
}

WEFT_ON_EVERY_LINK(BareNote);

using BehindAStuckTransfer = ForwardedPair;

TEST_P(BehindAStuckTransfer, ANoteWaitsForItsOwnDataAloneAndACounterOrABareNoteForAll) {
  connect_through_proxy();
  const Region local = a->filled(Memory::heap, large_size, 1);
  const Region target = b->memory(Memory::heap, large_size);
  const Region counter = b->memory(Memory::heap, 8);
  const RemoteRegion remote = a->import(target);
  for (const std::size_t path : {1, 2}) proxy->inject(path, Fault::hold);
  Future<void> stuck = a->peer.put(local, remote);
  Future<void> bare = a->peer.put(std::vector<Element>{}, Signal::note(4));
  Future<void> counted = a->peer.put(local.slice(0, 8), remote.slice(0, 8), Signal::add(a->import(counter)));

  Bytes copy(small_size);
  must(a->peer.read(copy, remote.slice(0, small_size), Signal::note(1)));
  must(a->peer.put(local.slice(0, small_size), remote.slice(0, small_size), Signal::note(2)));
  must(a->peer.notify(3));
  for (const std::uint64_t id : {1, 2, 3}) EXPECT_EQ(must(b->worker.next_note()).id(), id);
  EXPECT_FALSE(stuck.ready() || bare.ready() || counted.ready());
  EXPECT_EQ(load_word(counter.bytes()), 0U);

  for (const std::size_t path : {1, 2}) proxy->release(path);
  EXPECT_EQ(must(b->worker.next_note()).id(), 4U);
  EXPECT_TRUE(holds(target.bytes(), 1));
  must(when_all(std::move(stuck), std::move(bare), std::move(counted)));
}

TEST_P(BehindAStuckTransfer, AReadWithANoteEndsWithoutAnAnswerToTheNote) {
  connect_through_proxy();
  const Region local = a->memory(Memory::heap, large_size);
  const Region source = b->filled(Memory::heap, large_size, 1);
  proxy->inject(message_socket, Fault::hold);
  EXPECT_TRUE(succeeds(a->peer.read(local, a->import(source), Signal::note(1))));
  EXPECT_EQ(a->peer.metrics().paths_lost, 0U);
  proxy->release(message_socket);
  EXPECT_EQ(must(b->worker.next_note()).id(), 1U);
}

WEFT_ON_LINKS(BehindAStuckTransfer, links("tcp"));

}  // namespace
}  // namespace weft::test
