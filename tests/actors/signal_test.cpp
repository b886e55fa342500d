// Signals: a counter add or a note that takes effect once, after the data.
#include "support/traffic.hpp"

#include <set>

namespace weft::test {
namespace {

class Signals : public Pair {
 protected:
  // Small chunks on many paths give a signal every chance to overtake one.
  void SetUp() override { connect({{"paths", "4"}, {"min_chunk", "16384"}}); }
};

TEST_P(Signals, AddToACounterOnceAfterAllOfAPutsData) {
  for (const Memory data_kind : all_memory) {
    for (const Memory counter_kind : all_memory) {
      for (const std::size_t size : {small_size, long_size}) {
        const Region source = a->memory(data_kind, size);
        const Region target = b->memory(data_kind, size);
        const Region counter = b->memory(counter_kind, 8);
        // The second round finds the memory mapped, where it can be.
        for (const std::uint64_t round : {1, 2}) {
          fill(source.bytes(), round);
          auto put = a->peer.put(source, a->import(target), Signal::add(a->import(counter), 7));
          EXPECT_EQ(must(b->worker.wait_counter(counter, 7 * round - 6)), 7 * round);
          EXPECT_TRUE(holds(target.bytes(), round)) << data_kind;
          must(put);
        }
        must(a->peer.flush());
        EXPECT_EQ(load_word(counter.bytes()), 14U);
      }
    }
  }
}

TEST_P(Signals, DeliverANoteOnceWithItsSenderAfterTheData) {
  Guest& guest = add_peer();
  for (const Memory kind : all_memory) {
    const Region source = guest.filled(kind, long_size, 1);
    const Region target = b->memory(kind, long_size);
    auto put = guest.peer.put(source, guest.import(target), Signal::note(0xfedcba9876543210));
    const Note note = must(b->worker.next_note());
    EXPECT_TRUE(holds(target.bytes(), 1)) << kind;
    EXPECT_EQ(note.id(), 0xfedcba9876543210);
    EXPECT_TRUE(note.source == guest.at_b);
    EXPECT_EQ(note.source.name(), guest.at_b.name());
    must(put);
  }
  must(guest.peer.flush());
  EXPECT_TRUE(fails(b->worker.next_note().timeout(5ms), Errc::timed_out));
}

TEST_P(Signals, OnAReadTellTheOwnerThatItMayReuseTheMemory) {
  for (const Memory from : all_memory) {
    for (const Memory to : all_memory) {
      const Region source = b->memory(from, long_size);
      const Region copy = a->memory(to, long_size);
      const Region counter = b->memory(from, 8);
      for (const bool by_note : {true, false}) {
        const std::uint64_t seed = by_note ? 1 : 2;
        fill(source.bytes(), seed);
        auto read =
            a->peer.read(copy, a->import(source), by_note ? Signal::note(5) : Signal::add(a->import(counter), 5));
        EXPECT_EQ(by_note ? must(b->worker.next_note()).id() : must(b->worker.wait_counter(counter, 1)), 5U);
        clear(source.bytes());
        must(read);
        EXPECT_TRUE(holds(copy.bytes(), seed)) << from << " to " << to;
      }
    }
  }
}

TEST_P(Signals, ThatAreCountersOrBareNotesComeAfterEarlierPutsToo) {
  for (const Memory kind : all_memory) {
    const Region source = a->memory(kind, long_size);
    const Region target = b->memory(kind, long_size);
    const Region counter = b->memory(kind, 8);
    const RemoteRegion remote = a->import(target);
    fill(source.bytes(), 1);
    a->peer.put(source.slice(8, long_size - 8), remote.slice(8, long_size - 8));
    a->peer.put(source.slice(0, 8), remote.slice(0, 8), Signal::add(a->import(counter)));
    must(b->worker.wait_counter(counter, 1));
    EXPECT_TRUE(holds(target.bytes(), 1)) << kind;
    must(a->peer.flush());

    fill(source.bytes(), 2);
    a->peer.put(source, remote);
    a->peer.put(ConstBuffer{}, remote.slice(0, 0), Signal::note(1));
    must(b->worker.next_note());
    EXPECT_TRUE(holds(target.bytes(), 2)) << kind;
    must(a->peer.flush());
  }
}

TEST_P(Signals, NeedNoData) {
  const Region counter = b->memory(Memory::allocated, 8);
  const RemoteRegion remote = a->import(counter);
  const std::vector<Element> none;
  must(a->peer.put(ConstBuffer{}, remote.slice(0, 0), Signal::add(remote, 1)));
  must(a->peer.read(MutableBuffer{}, remote.slice(0, 0), Signal::add(remote, 2)));
  must(a->peer.put(none, Signal::add(remote, 4)));
  must(a->peer.read(none, Signal::add(remote, 8)));
  EXPECT_EQ(must(b->worker.wait_counter(counter, 15)), 15U);
}

TEST_P(Signals, CarryNotesOfEverySizeAndKeepThemUntilAskedFor) {
  const std::vector<Element> none;
  std::set<std::size_t> sent{1000, 12 * KiB, 16 * KiB, 40'000, Signal::max_note_size - 1, Signal::max_note_size};
  for (std::size_t size = 0; size <= 70; ++size) sent.insert(size);
  for (const std::size_t size : sent) a->peer.put(none, Signal::note(pattern(size, size)));
  must(a->peer.flush());

  std::set<std::size_t> sizes;
  for (std::size_t i = 0; i < sent.size(); ++i) {
    const Note note = must(b->worker.next_note());
    EXPECT_TRUE(holds(note.bytes(), note.bytes().size()));
    sizes.insert(note.bytes().size());
  }
  EXPECT_EQ(sizes, sent);
}

TEST_P(Signals, ThatAreLongNotesWaitAtTheSenderOnceTheReceiverHoldsItsLimitAndHoldNoMessageUp) {
  connect({{"eager_credit", "0"}});
  const std::vector<Element> none;
  std::vector<Future<void>> puts;
  puts.reserve(8);
  for (std::uint64_t seed = 0; seed < 8; ++seed)
    puts.push_back(a->peer.put(none, Signal::note(pattern(Signal::max_note_size, seed))));
  must(puts[1]);
  settle();
  EXPECT_FALSE(puts[2].ready());

  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    const Note copy = [&] {
      const Note note = must(b->worker.next_note());
      return Note{note};
    }();
    EXPECT_EQ(copy.bytes().size(), Signal::max_note_size);
    EXPECT_TRUE(holds(copy.bytes(), seed));
  }
  must(puts.back());
}

TEST_P(Signals, NeverTakeEffectIfTheirDataFails) {
  for (const Memory kind : all_memory) {
    for (const std::size_t size : small_and_large) {
      const Region local = a->memory(kind, size);
      const Region counter = b->memory(kind, 8);
      const RemoteRegion released = a->import(b->memory(kind, size));
      for (const Signal& signal : {Signal::add(a->import(counter)), Signal::note(1)}) {
        EXPECT_TRUE(fails(a->peer.put(local, released, signal), Errc::stale_key));
        EXPECT_TRUE(fails(a->peer.read(local, released, signal), Errc::stale_key));
      }
      settle();
      EXPECT_EQ(load_word(counter.bytes()), 0U);
    }
  }
  EXPECT_TRUE(fails(b->worker.next_note().timeout(5ms), Errc::timed_out));
}

TEST_P(Signals, ThatAreWrongStopThePutBeforeAnyByteMoves) {
  const Region source = a->filled(Memory::allocated, small_size, 1);
  const Region target = b->memory(Memory::allocated, small_size);
  const Region counters = b->memory(Memory::allocated, 16);
  const Region readable = b->memory(Memory::allocated, 8, Access::read);
  const auto put_with = [&](const Signal& signal) { return wait(a->peer.put(source, a->import(target), signal)); };

  EXPECT_TRUE(fails(put_with(Signal::add(a->import(counters).slice(4, 8))), Errc::misaligned));
  EXPECT_TRUE(fails(put_with(Signal::add(a->import(counters).slice(16, 8))), Errc::out_of_bounds));
  EXPECT_TRUE(fails(put_with(Signal::add(a->import(readable))), Errc::access_denied));
  EXPECT_TRUE(fails(put_with(Signal::add(a->import(source).slice(0, 8))), Errc::wrong_peer));
  EXPECT_TRUE(fails(put_with(Signal::note(pattern(Signal::max_note_size + 1, 1))),
                    {Errc::invalid_argument, Errc::limit_exceeded}, "65536"));
  settle();
  EXPECT_TRUE(untouched(target.bytes()));
  EXPECT_TRUE(untouched(counters.bytes()));
}

WEFT_ON_EVERY_LINK(Signals);

}  // namespace
}  // namespace weft::test
