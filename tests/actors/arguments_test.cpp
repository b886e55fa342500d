// Arguments: wrong ones move no byte, descriptors need not outlive the call, and no size is too small.
#include "support/freeze.hpp"
#include "support/traffic.hpp"

#include <limits>
#include <memory>
#include <numeric>

namespace weft::test {
namespace {

constexpr std::size_t region_size = 4096;
constexpr std::size_t size_max = std::numeric_limits<std::size_t>::max();

/// A patterned region at `a`, and an empty one at `b`.
class TwoRegions : public Pair {
 protected:
  void prepare(Memory kind) {
    local = a->filled(kind, region_size, 1);
    target = b->memory(kind, region_size);
    remote = a->import(target);
  }
  void expect_that_nothing_moved() {
    settle();
    EXPECT_TRUE(holds(local.bytes(), 1));
    EXPECT_TRUE(untouched(target.bytes()));
    EXPECT_TRUE(nothing_waits(b->worker));
  }

  Region local;
  Region target;
  RemoteRegion remote;
};

class BadArgument : public TwoRegions {
 protected:
  /// For a put and a read, each with the slices alone and as the last element of a list.
  void expect_refusal(const Slice& here, const RemoteSlice& there, Errc code) {
    EXPECT_TRUE(fails(a->peer.put(here, there), code));
    EXPECT_TRUE(fails(a->peer.read(here, there), code));
    const std::array elements{Element{local.slice(0, 8), remote.slice(0, 8)}, Element{here, there}};
    EXPECT_TRUE(fails(a->peer.put(elements), code, "element 1"));
    EXPECT_TRUE(fails(a->peer.read(elements), code, "element 1"));
    expect_that_nothing_moved();
  }
};

TEST_P(BadArgument, SliceOneBytePastTheEndIsOutOfBounds) {
  for (const Memory kind : all_memory) {
    prepare(kind);
    expect_refusal(local.slice(0, 64), remote.slice(region_size - 63, 64), Errc::out_of_bounds);
    expect_refusal(local.slice(region_size - 63, 64), remote.slice(64, 64), Errc::out_of_bounds);
  }
}

TEST_P(BadArgument, OffsetArithmeticCannotWrap) {
  for (const Memory kind : all_memory) {
    prepare(kind);
    expect_refusal(local.slice(0, 16), remote.slice(size_max - 7, 16), Errc::out_of_bounds);
    expect_refusal(local.slice(size_max - 7, 16), remote.slice(64, 16), Errc::out_of_bounds);
    expect_refusal(local.slice(8, size_max), remote.slice(8, size_max), Errc::out_of_bounds);
    expect_refusal(local.slice(0, 16), remote.slice(4 * GiB, 16), Errc::out_of_bounds);
    EXPECT_TRUE(fails(a->peer.fetch_add(remote.slice(size_max - 7, 8), 1), Errc::out_of_bounds));
    EXPECT_TRUE(fails(attempt([&] { return local.slice(size_max, 2).bytes(); }), Errc::out_of_bounds));
    EXPECT_TRUE(fails(attempt([&] { return local.grant(size_max, 2, Access::read); }), Errc::out_of_bounds));
    EXPECT_TRUE(fails(attempt([&] { PageTable{}.add(local, 8, size_max / 2 + 1, 3); }), Errc::out_of_bounds));
  }
}

TEST_P(BadArgument, SidesOfUnequalLengthAreRefused) {
  prepare(Memory::allocated);
  expect_refusal(local.slice(0, 64), remote.slice(64, 65), Errc::length_mismatch);
  expect_refusal(local.slice(0, 65), remote.slice(64, 64), Errc::length_mismatch);
}

TEST_P(BadArgument, ErrorGivesTheNumbers) {
  prepare(Memory::heap);
  const Result<void> result = wait(a->peer.put(local.slice(0, 777), remote.slice(3333, 777)));
  for (const char* words : {"put", "777", "3333", "4096"}) EXPECT_TRUE(fails(result, Errc::out_of_bounds, words));
}

TEST_P(BadArgument, MessageBufferIsCheckedToo) {
  prepare(Memory::allocated);
  const Slice outside = local.slice(region_size, 1);
  EXPECT_TRUE(fails(a->peer.send(Tag{1}, outside), Errc::out_of_bounds));
  EXPECT_TRUE(fails(a->peer.send_sync(Tag{1}, outside), Errc::out_of_bounds));
  EXPECT_TRUE(fails(a->peer.send_active(1, {}, outside), Errc::out_of_bounds));
  EXPECT_TRUE(fails(a->worker.receive(Tag{1}, outside), Errc::out_of_bounds));
  expect_that_nothing_moved();
}

TEST_P(BadArgument, NullPointerWithASizeIsRefused) {
  prepare(Memory::heap);
  const MutableBuffer null{nullptr, 8};
  EXPECT_TRUE(fails(a->peer.send(Tag{1}, null), Errc::invalid_argument));
  EXPECT_TRUE(fails(a->worker.receive(Tag{1}, null), Errc::invalid_argument));
  EXPECT_TRUE(fails(a->peer.put(null, remote.slice(0, 8)), Errc::invalid_argument));
  EXPECT_TRUE(fails(a->peer.read(null, remote.slice(0, 8)), Errc::invalid_argument));
  expect_that_nothing_moved();
}

TEST_P(BadArgument, EmptyHandleIsRefused) {
  prepare(Memory::heap);
  EXPECT_TRUE(fails(a->peer.put(local.slice(0, 8), RemoteRegion{}.slice(0, 8)), Errc::invalid_argument));
  EXPECT_TRUE(fails(a->peer.fetch_add(RemoteSlice{}, 1), Errc::invalid_argument));
  EXPECT_TRUE(fails(a->worker.receive(Claim{}, local), Errc::invalid_argument));
  EXPECT_TRUE(fails(Endpoint{}.send(Tag{1}, local), Errc::invalid_argument));
  EXPECT_TRUE(fails(Endpoint{}.put(local, remote), Errc::invalid_argument));
  EXPECT_TRUE(fails(Endpoint{}.flush(), Errc::invalid_argument));
  EXPECT_TRUE(fails(Listener{}.accept(), Errc::invalid_argument));
  expect_that_nothing_moved();
}

TEST_P(BadArgument, SourceFromAnotherWorkerIsRefused) {
  EXPECT_TRUE(fails(b->worker.receive(Match::any().from(a->peer)), Errc::invalid_argument));
}

WEFT_ON_EVERY_LINK(BadArgument);

// The posting worker is frozen, so that each descriptor is certainly gone before its operation starts.
using Descriptor = TwoRegions;

TEST_P(Descriptor, ListMayBeFreedOnReturn) {
  prepare(Memory::heap);
  const Region copy = a->memory(Memory::heap, region_size);
  for (const bool reading : {false, true}) {
    Future<void> transfer;
    {
      const Freeze freeze{a->worker};
      std::vector<Element> elements;
      for (std::size_t end = region_size; end > 0; end -= 64) {
        elements.emplace_back((reading ? copy : local).slice(end - 64, 64), a->import(target).slice(end - 64, 64));
      }
      transfer = reading ? a->peer.read(elements) : a->peer.put(elements, {}, Completion::visible_at_target);
      std::ranges::fill(elements, Element{});
    }
    ASSERT_TRUE(succeeds(transfer));
    EXPECT_TRUE(holds((reading ? copy : target).bytes(), 1));
  }
}

TEST_P(Descriptor, IndicesAndTablesMayBeFreedOnReturn) {
  prepare(Memory::heap);
  Future<void> put;
  {
    const Freeze freeze{a->worker};
    const auto here = std::make_unique<PageTable>(local, 256);
    const auto there = std::make_unique<RemotePageTable>(a->import(target), 256);
    std::vector<std::uint32_t> indices(here->size());
    std::iota(indices.rbegin(), indices.rend(), 0);
    put = a->peer.put((*here)[indices], (*there)[indices], {}, Completion::visible_at_target);
    std::ranges::fill(indices, 0);
  }
  ASSERT_TRUE(succeeds(put));
  EXPECT_TRUE(holds(target.bytes(), 1));
}

TEST_P(Descriptor, SignalsMayBeFreedOnReturn) {
  prepare(Memory::heap);
  const Region counter = b->memory(Memory::heap, 8);
  {
    const Freeze freeze{a->worker};
    Bytes note = pattern(Signal::max_note_size, 2);
    a->peer.put(local.slice(0, 8), remote.slice(0, 8), Signal::note(note));
    clear(note);
    a->peer.put(local.slice(8, 8), remote.slice(8, 8), Signal::add(a->import(counter), 3));
  }
  const Note note = must(b->worker.next_note());
  EXPECT_TRUE(holds(note.bytes(), 2));
  EXPECT_EQ(must(b->worker.wait_counter(counter, 1)), 3U);
  must(a->peer.flush());
}

TEST_P(Descriptor, ActiveMessageHeaderMayBeFreedOnReturn) {
  const auto seen = std::make_shared<std::promise<Bytes>>();
  std::future<Bytes> header_seen = seen->get_future();
  b->worker.on_active_message(
      1, [seen](const ActiveMessage& message) { seen->set_value({message.header.begin(), message.header.end()}); });
  {
    const Freeze freeze{a->worker};
    Bytes header = pattern(Endpoint::max_header_size, 1);
    a->peer.send_active(1, header);
    clear(header);
  }
  ASSERT_TRUE(eventually([&] { return header_seen.wait_for(0s) == std::future_status::ready; }));
  EXPECT_TRUE(header_seen.get() == pattern(Endpoint::max_header_size, 1));
}

WEFT_ON_EVERY_LINK(Descriptor);

using ZeroSize = TwoRegions;

TEST_P(ZeroSize, MessageArrives) {
  auto send = a->peer.send(Tag{1}, {});
  auto synchronous = a->peer.send_sync(Tag{2}, {});
  const Message message = must(b->worker.receive(Tag{1}, {}));
  EXPECT_EQ(message.size, 0U);
  EXPECT_TRUE(message.source == b->peer);
  EXPECT_TRUE(must(b->worker.receive(Tag{2})).bytes.empty());
  EXPECT_TRUE(succeeds(send));
  EXPECT_TRUE(succeeds(synchronous));
}

TEST_P(ZeroSize, PutAndReadSucceedAlsoAtTheEndOfARegion) {
  for (const Memory kind : all_memory) {
    prepare(kind);
    for (const std::size_t offset : {std::size_t{0}, region_size}) {
      EXPECT_TRUE(succeeds(a->peer.put(local.slice(offset, 0), remote.slice(offset, 0))));
      EXPECT_TRUE(succeeds(a->peer.read(local.slice(offset, 0), remote.slice(offset, 0))));
    }
    expect_that_nothing_moved();
  }
}

TEST_P(ZeroSize, ListsAndPageChoicesSucceed) {
  prepare(Memory::allocated);
  const std::vector<Element> no_elements;
  const std::vector<Element> empty_elements(3, Element{local.slice(8, 0), remote.slice(8, 0)});
  for (const auto& elements : {no_elements, empty_elements}) {
    EXPECT_TRUE(succeeds(a->peer.put(elements)));
    EXPECT_TRUE(succeeds(a->peer.read(elements)));
  }
  const PageTable here{local, 256};
  const RemotePageTable there{remote, 256};
  const std::vector<std::uint32_t> none;
  EXPECT_TRUE(succeeds(a->peer.put(here[none], there[none])));
  EXPECT_TRUE(succeeds(a->peer.read(here[none], there[none])));
  expect_that_nothing_moved();
}

WEFT_ON_EVERY_LINK(ZeroSize);

}  // namespace
}  // namespace weft::test
