// A put's signal travels beside its data on tcp: it needs nothing from the target, and still keeps its promises.
#include "support/forwarded.hpp"
#include "support/freeze.hpp"
#include "support/transfer.hpp"

namespace weft::test {
namespace {

class OneTrip : public ForwardedPair {
 protected:
  /// Within what a new connection sends before it has measured anything.
  static constexpr std::size_t striped_size = 384 * KiB;

  void SetUp() override { connect_through_proxy({{"path_timeout", "1h"}}); }

  void withhold_all_answers() const {
    for (const std::size_t socket : proxy->open_connections()) proxy->withhold(socket, Direction::to_connector);
  }
  void release_all() const {
    for (const std::size_t socket : proxy->open_connections()) proxy->release(socket);
  }
  [[nodiscard]] bool has_no_note() const {
    must(a->peer.notify(UINT64_MAX));
    return must(b->worker.next_note()).id() == UINT64_MAX;
  }
};

TEST_P(OneTrip, IsAllThatAPutWithASignalTakes) {
  const std::vector<Layout> layouts{one_block(8), one_block(striped_size), scattered(12, {32 * KiB}),
                                    scattered(1000, {300})};
  for (const Layout& layout : layouts) {
    for (const bool is_note : {true, false}) {
      SetUp();
      const Transfer transfer{*a, *b, {Verb::put}, layout};
      const Region counter = b->memory(Memory::heap, 8);
      withhold_all_answers();
      Future<void> put = transfer.start(is_note ? Signal::note(7) : Signal::add(a->import(counter), 7));
      EXPECT_EQ(is_note ? must(b->worker.next_note()).id() : must(b->worker.wait_counter(counter, 1)), 7U);
      EXPECT_TRUE(transfer.arrived());
      EXPECT_FALSE(put.ready());
      release_all();
      must(put);
      EXPECT_TRUE(has_no_note());
      EXPECT_EQ(load_word(counter.bytes()), is_note ? 0U : 7U);
    }
  }
}

TEST_P(OneTrip, RaisesANoteOnlyWithTheLastByteBehindEveryKey) {
  const Transfer striped{*a, *b, {Verb::put}, one_block(striped_size)};
  const Transfer packed{*a, *b, {Verb::put}, one_block(100)};
  const std::vector<Element> list{striped.elements().at(0), packed.elements().at(0)};
  withhold_all_answers();
  proxy->withhold(2, Direction::to_listener);
  Future<void> put = a->peer.put(list, Signal::note(7));
  EXPECT_TRUE(has_no_note());
  proxy->release(2);
  EXPECT_EQ(must(b->worker.next_note()).id(), 7U);
  EXPECT_TRUE(striped.arrived() && packed.arrived());
  release_all();
  must(put);
}

TEST_P(OneTrip, RaisesNoNoteIfEitherKeyIsRefusedAndStillAnotherPutsNote) {
  for (const bool is_striped_refused : {true, false}) {
    const Transfer good{*a, *b, {Verb::put}, one_block(is_striped_refused ? 100 : striped_size)};
    const Transfer other{*a, *b, {Verb::put}, one_block(100)};
    const Region source = a->memory(Memory::heap, is_striped_refused ? striped_size : 100);
    const RemoteRegion released = a->import(b->memory(Memory::heap, source.size()));
    const std::vector<Element> list{{source, released}, good.elements().at(0)};
    Future<void> refused = a->peer.put(list, Signal::note(1));
    Future<void> put = other.start(Signal::note(2));
    EXPECT_TRUE(fails(refused, Errc::stale_key));
    must(put);
    EXPECT_EQ(must(b->worker.next_note()).id(), 2U);
    EXPECT_TRUE(has_no_note());
  }
}

TEST_P(OneTrip, LandsNothingAfterItsNoteThoughItsSocketsDieWithTheAnswers) {
  const Transfer transfer{*a, *b, {Verb::put}, one_block(striped_size)};
  withhold_all_answers();
  Future<void> put = transfer.start(Signal::note(7));
  must(b->worker.next_note());
  EXPECT_TRUE(transfer.arrived());
  clear(transfer.destination());
  for (const std::size_t path : {1, 2}) proxy->inject(path, Fault::reset);
  release_all();
  must(put);
  EXPECT_TRUE(has_no_note());
  EXPECT_TRUE(untouched(transfer.destination()));
}

TEST_P(OneTrip, SucceedsThoughTheTargetLeavesAsSoonAsItHasTheNote) {
  const Transfer transfer{*a, *b, {Verb::put}, one_block(striped_size)};
  for (const std::size_t path : {1, 2}) proxy->withhold(path, Direction::to_connector);
  Future<void> put = transfer.start(Signal::note(7));
  must(b->worker.next_note());
  static_cast<void>(wait(b->peer.close().timeout(1ms)));
  EXPECT_TRUE(succeeds(put));
}

TEST_P(OneTrip, ThatIsStoppedWithoutAnAnswerHasAnUnknownOutcome) {
  for (const std::size_t size : {std::size_t{8}, striped_size}) {
    const Transfer transfer{*a, *b, {Verb::put}, one_block(size)};
    withhold_all_answers();
    Future<void> put = transfer.start(Signal::note(7));
    must(b->worker.next_note());
    put.cancel();
    EXPECT_TRUE(fails(put, Errc::outcome_unknown, "the note was sent"));
    release_all();
    EXPECT_TRUE(has_no_note());
  }
}

TEST_P(OneTrip, ThatIsStoppedBeforeItsLastByteHasLeftDeliversNoNote) {
  const Transfer transfer{*a, *b, {Verb::put}, one_block(4 * MiB)};
  Freeze freeze{b->worker};
  EXPECT_TRUE(fails(transfer.start(Signal::note(7)).timeout(2ms), Errc::timed_out));
  freeze.thaw();
  EXPECT_TRUE(has_no_note());
}

WEFT_ON_LINKS(OneTrip, links("tcp"));

}  // namespace
}  // namespace weft::test
