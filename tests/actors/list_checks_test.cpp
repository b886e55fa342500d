// Each element of a list is checked against its own region and key, and one bad element rejects the whole list.
#include "support/transfer.hpp"

#include <limits>

namespace weft::test {
namespace {

class ListChecks : public ListPair {
 protected:
  static constexpr std::size_t small = 4096;

  /// Puts `bad` first, far enough in to fall into a later chunk, and last, in a list that is otherwise good.
  void expect_rejected(const Way& way, const Element& bad, Errc code) {
    constexpr std::size_t count = 1500;
    const Transfer transfer{*a, *b, way, scattered(count, {16})};
    const Region counter = b->memory(way.remote, 8);
    const Signal signal = Signal::add(a->import(counter));
    for (const std::size_t position : {std::size_t{0}, std::size_t{1234}, count}) {
      std::vector<Element> list = transfer.elements();
      list.insert(list.begin() + static_cast<std::ptrdiff_t>(position), bad);
      EXPECT_TRUE(fails(post(a->peer, way.verb, list, signal), code, "element " + std::to_string(position)));
    }
    settle();
    EXPECT_TRUE(untouched(transfer.destination()));
    EXPECT_EQ(load_word(counter.bytes()), 0U);
    EXPECT_TRUE(transfer.run()) << "without the bad element";
  }

  /// A key that its owner has ended is found out only there, so other elements may have moved by then.
  void expect_refused_by_owner(const Way& way, const RemoteSlice& gone, Errc code) {
    const Transfer transfer{*a, *b, way, scattered(20, {100, 20 * KiB})};
    const Region local = a->memory(way.local, gone.size());
    const Region counter = b->memory(way.remote, 8);
    std::vector<Element> list = transfer.elements();
    list.insert(list.begin() + 10, Element{local, gone});
    EXPECT_TRUE(fails(post(a->peer, way.verb, list, Signal::add(a->import(counter))), code));
    settle();
    EXPECT_EQ(load_word(counter.bytes()), 0U);
    EXPECT_TRUE(transfer.run()) << "without the bad element";
  }
};

// The regions of the bad element are smaller than those of its neighbours, in which it would fit.
TEST_P(ListChecks, AnElementOneByteOverEitherOfItsRegionsRejectsTheList) {
  for_each_way([&](const Way& way) {
    const Transfer own{*a, *b, way, one_block(small)};
    expect_rejected(way, {own.local.slice(small - 63, 64), own.key.slice(0, 64)}, Errc::out_of_bounds);
    expect_rejected(way, {own.local.slice(0, 64), own.key.slice(small - 63, 64)}, Errc::out_of_bounds);
    EXPECT_TRUE(untouched(own.destination()));
  });
}

TEST_P(ListChecks, AnElementWhoseEndWrapsAroundRejectsTheList) {
  constexpr std::size_t top = std::numeric_limits<std::size_t>::max();
  for (const Verb verb : all_verbs) {
    const Transfer own{*a, *b, {verb}, one_block(small)};
    expect_rejected({verb}, {own.local.slice(top - 7, 64), own.key.slice(0, 64)}, Errc::out_of_bounds);
    expect_rejected({verb}, {own.local.slice(0, 64), own.key.slice(top - 7, 64)}, Errc::out_of_bounds);
    expect_rejected({verb}, {own.local.slice(8, top), own.key.slice(8, top)}, Errc::out_of_bounds);
  }
}

TEST_P(ListChecks, AnElementThatLeavesItsGrantRejectsTheList) {
  for_each_way([&](const Way& way) {
    const Transfer own{*a, *b, way, one_block(small)};
    const Grant grant = own.remote.grant(1024, 100, Access::read_write);
    expect_rejected(way, {own.local.slice(0, 101), a->import(grant).slice(0, 101)}, Errc::out_of_bounds);
  });
}

TEST_P(ListChecks, AnElementWithUnequalLengthsRejectsTheList) {
  for (const Verb verb : all_verbs) {
    const Transfer own{*a, *b, {verb}, one_block(small)};
    expect_rejected({verb}, {own.local.slice(0, 64), own.key.slice(0, 65)}, Errc::length_mismatch);
    expect_rejected({verb}, {own.local.slice(0, 64), own.key.slice(0, 0)}, Errc::length_mismatch);
  }
}

TEST_P(ListChecks, AnElementWhoseKeyLacksTheRightRejectsTheList) {
  for_each_way([&](const Way& way) {
    const Region local = a->memory(way.local, small);
    const Region remote = b->memory(way.remote, small, way.verb == Verb::put ? Access::read : Access::write);
    expect_rejected(way, {local, a->import(remote)}, Errc::access_denied);
  });
}

TEST_P(ListChecks, ReadOnlyLocalMemoryRejectsAReadButServesAPut) {
  const Bytes constant = pattern(small, 1);
  const Region local = a->context.register_read_only(constant);
  const Region remote = b->memory(Memory::heap, small);
  const std::array list{Element{local, a->import(remote)}};
  expect_rejected({Verb::read}, list[0], Errc::access_denied);
  ASSERT_TRUE(succeeds(post(a->peer, Verb::put, list)));
  EXPECT_TRUE(holds(remote.bytes(), 1));
}

TEST_P(ListChecks, AnElementWithTheKeyOfAnotherContextRejectsTheList) {
  Side stranger{on_lane(), mode()};
  for_each_way([&](const Way& way) {
    for (Side* owner : {&stranger, a.get()}) {
      const Transfer own{*a, *owner, way, one_block(small)};
      expect_rejected(way, {own.local, own.key}, Errc::wrong_peer);
      EXPECT_TRUE(untouched(own.destination()));
    }
  });
}

TEST_P(ListChecks, AnElementOfAReleasedRegionFailsTheListAndItsSignal) {
  for_each_setting_and_way([&](const Way& way) {
    Transfer own{*a, *b, way, one_block(small)};
    ASSERT_TRUE(own.run());
    own.remote.release();
    expect_refused_by_owner(way, own.key, Errc::stale_key);
  });
}

TEST_P(ListChecks, AnElementOfARevokedGrantFailsTheListAndItsSignal) {
  for_each_setting_and_way([&](const Way& way) {
    const Region remote = b->memory(way.remote, small);
    Grant grant = remote.grant();
    const RemoteRegion key = a->import(grant);
    ASSERT_TRUE(succeeds(grant.revoke()));
    expect_refused_by_owner(way, key, Errc::revoked);
  });
}

WEFT_ON_EVERY_LINK(ListChecks);

}  // namespace
}  // namespace weft::test
