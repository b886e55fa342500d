// Page tables with dimensions: handovers between caches of any layout, several tables in one operation, and grants.
#include "support/cache_shapes.hpp"
#include "support/transfer.hpp"

#include <algorithm>

namespace weft::test {
namespace {

class ShapedTable : public ListPair {
 protected:
  static constexpr std::size_t page_bytes = 64, layer_count = 3, block_count = 10;
  static constexpr std::size_t layer_bytes = 2 * block_count * page_bytes;

  /// With `is_filled`, tensor n has the pattern for n + 1.
  static std::vector<Region> make_tensors(Side& side, Memory kind, std::size_t count, std::size_t size,
                                          bool is_filled) {
    std::vector<Region> tensors;
    tensors.reserve(count);
    for (std::size_t n = 0; n < count; ++n)
      tensors.push_back(is_filled ? side.filled(kind, size, n + 1) : side.memory(kind, size));
    return tensors;
  }

  struct Cache {
    Cache(Side& side, Memory kind, bool is_filled)
        : layers(make_tensors(side, kind, layer_count, layer_bytes, is_filled)),
          table(layers, {{"kv", 2}, {"block", block_count}}, page_bytes) {}

    [[nodiscard]] std::span<std::byte> at(std::size_t layer, std::size_t kv, std::size_t block) const {
      return layers[layer].bytes().subspan((kv * block_count + block) * page_bytes, page_bytes);
    }
    [[nodiscard]] bool is_untouched() const {
      return std::ranges::all_of(layers, [](const Region& layer) { return bool{untouched(layer.bytes())}; });
    }
    /// Whether block `to` holds, in every layer, what block `from` of a filled cache does.
    [[nodiscard]] bool has_block(std::size_t to, std::size_t from) const {
      bool has_all = true;
      for (std::size_t n = 0; n < 2 * layer_count; ++n)
        has_all &= bool{holds(at(n / 2, n % 2, to), n / 2 + 1, (n % 2 * block_count + from) * page_bytes)};
      return has_all;
    }

    std::vector<Region> layers;
    PageTable table;
  };

  RemotePageTable imported(const auto& table_or_grant) { return a->context.import_table(table_or_grant.key()); }

  void expect_handover(const Handover& handover, const Way& way) {
    SCOPED_TRACE(handover);
    const bool is_put = way.verb == Verb::put;
    const auto make = [&](Side& owner, Memory kind, const CacheSide& side, bool is_source) {
      return make_tensors(owner, kind, handover.tensor_count(side), handover.tensor_size(side), is_source);
    };
    const std::vector<Region> near = make(*a, way.local, handover.local, is_put);
    const std::vector<Region> far = make(*b, way.remote, handover.remote, !is_put);
    const PageTable mine{near, handover.dimensions(handover.local), handover.head_size};
    const RemotePageTable theirs = imported(PageTable{far, handover.dimensions(handover.remote), handover.head_size});
    ASSERT_TRUE(succeeds(
        post(a->peer, way.verb, chosen_in(mine, handover.local), chosen_in(theirs, handover.remote), Signal::note(7))));
    EXPECT_EQ(must(b->worker.next_note()).id(), 7U);
    const std::vector<Bytes> images = is_put ? handover.expected(handover.local, handover.remote)
                                             : handover.expected(handover.remote, handover.local);
    for (std::size_t n = 0; n < images.size(); ++n)
      EXPECT_EQ(std::memcmp((is_put ? far : near)[n].data(), images[n].data(), images[n].size()), 0) << "tensor " << n;
  }
};

TEST_P(ShapedTable, CachesOfAnyLayoutBlockSizeAndWidthHandOver) {
  const std::vector<Way> ways = all_ways();
  std::size_t turn = 0;
  for (const Handover& handover : all_handovers()) {
    for (const Way& way : ways) {
      if (handover.local.blocks < 100 || ++turn % 3 == 0) expect_handover(handover, way);
    }
  }
}

TEST_P(ShapedTable, EachIndexIsCheckedAgainstItsOwnDimension) {
  const Cache source{*a, Memory::heap, true}, target{*b, Memory::heap, false};
  const RemotePageTable theirs = imported(target.table);
  const std::array good{0, 1}, past{0, 10}, negative{0, -1};
  const auto put = [&](std::initializer_list<PageChoice> local, std::initializer_list<PageChoice> remote) {
    return a->peer.put(source.table.select(local), theirs.select(remote));
  };
  EXPECT_TRUE(fails(put({{"block", past}}, {{"block", good}}), Errc::out_of_bounds,
                    "local pages ask for block 10 at position 1"));
  EXPECT_TRUE(
      fails(put({{"block", good}}, {{"block", negative}}), Errc::out_of_bounds, "remote pages ask for block -1"));
  EXPECT_TRUE(fails(put({{"kv", 2}}, {{"kv", 0}}), Errc::out_of_bounds, "dimension \"kv\" has 2"));
  EXPECT_TRUE(fails(put({{"tensor", 0}}, {{"tensor", 3}}), Errc::out_of_bounds, "dimension \"tensor\" has 3"));
  EXPECT_TRUE(
      fails(put({{"block", IndexRange{9, 2}}}, {{"block", good}}), Errc::out_of_bounds, "block 9 and the 1 after"));
  EXPECT_TRUE(fails(put({{"blocks", good}}, {}), Errc::invalid_argument, "It has: tensor, kv, block"));
  EXPECT_TRUE(fails(put({{"kv", 0}, {"kv", 1}}, {}), Errc::invalid_argument, "twice"));
  EXPECT_TRUE(fails(put({{"block", good}}, {{"block", 1}}), Errc::length_mismatch, "768 bytes"));
  EXPECT_TRUE(fails(a->peer.put(source.table[good], theirs[good]), Errc::invalid_argument, "select"));
  EXPECT_TRUE(
      fails(a->peer.put(source.table[good].select("kv", 0), theirs.select()), Errc::invalid_argument, "by number"));
  settle();
  EXPECT_TRUE(target.is_untouched());
}

TEST_P(ShapedTable, AnIndexArrayIsACopyThatIsCheckedLikeAnyList) {
  const Cache source{*a, Memory::heap, true}, target{*b, Memory::heap, false};
  const RemotePageTable theirs = imported(target.table);
  std::vector<std::int64_t> blocks{9, 4};
  const IndexArray from{blocks};
  const auto put_to = [&](const IndexArray& to) {
    return post(a->peer, Verb::put, source.table.select("block", from), theirs.select("block", to));
  };
  for (const std::int64_t bad : {10L, -3L, (1L << 32) + 1}) {
    blocks = {0, bad};
    EXPECT_TRUE(
        fails(put_to(IndexArray{blocks}), Errc::out_of_bounds, "block " + std::to_string(bad) + " at position 1"));
  }
  ASSERT_TRUE(succeeds(put_to(IndexArray{std::array{2, 3}})));
  EXPECT_TRUE(target.has_block(2, 9));
  EXPECT_TRUE(target.has_block(3, 4));
}

TEST_P(ShapedTable, RunsCanBeChosenFromByTensorAndPage) {
  const Cache source{*a, Memory::heap, true}, target{*b, Memory::allocated, false};
  PageTable runs;
  for (const Region& layer : source.layers) {
    for (const std::size_t kv : {0, 1})
      runs.add(layer.slice(kv * layer_bytes / 2, layer_bytes / 2), page_bytes, page_bytes, block_count);
  }
  const RemotePageTable theirs = imported(target.table);
  EXPECT_TRUE(
      fails(a->peer.put(runs.select({{"page", 10}}), theirs.select({{"block", 0}})), Errc::out_of_bounds, "page 10"));
  ASSERT_TRUE(succeeds(post(a->peer, Verb::put, runs.select({{"page", std::array{9, 2}}}),
                            theirs.select({{"block", std::array{0, 5}}}))));
  EXPECT_TRUE(target.has_block(0, 9));
  EXPECT_TRUE(target.has_block(5, 2));

  // The same blocks of each run, by number.
  std::vector<std::int64_t> numbers;
  for (std::int64_t run = 0; run < 6; ++run) numbers.insert(numbers.end(), {run * 10 + 7, run * 10 + 1});
  ASSERT_TRUE(succeeds(post(a->peer, Verb::put, runs[numbers], theirs.select({{"block", IndexRange{2, 2}}}))));
  EXPECT_TRUE(target.has_block(2, 7));
  EXPECT_TRUE(target.has_block(3, 1));
}

TEST_P(ShapedTable, SidesThatNestUnequalDimensionsDifferentlyAreRefused) {
  const Region near = a->memory(Memory::heap, 1024), far = b->memory(Memory::heap, 1024);
  const PageTable mine{near, {{"block", 4}, {"token", 4}}, 64};
  const RemotePageTable theirs{a->import(far), {{"token", 8}, {"block", 2}}, 64};
  EXPECT_TRUE(fails(a->peer.put(mine.select(), theirs.select()), Errc::invalid_argument, "\"block\" before \"token\""));
}

TEST_P(ShapedTable, AShapeIsCheckedWhenItIsDescribed) {
  const Region memory = a->memory(Memory::heap, 1024);
  const auto make = [&](std::vector<Dimension> dimensions, std::size_t page_size = 64) {
    return attempt([&] { return PageTable{memory, dimensions, page_size}; });
  };
  EXPECT_EQ(make({{"kv", 2}, {"block", 8}})->size(), 16U);
  EXPECT_EQ(make({{"kv", 2, 64}, {"block", 8, 128}})->dimensions()[2].stride, 128U);
  EXPECT_TRUE(fails(make({{"kv", 2}, {"block", 9}}), Errc::out_of_bounds, "tensor 0 has 1024 bytes"));
  EXPECT_TRUE(fails(make({{"kv", 2, 256}, {"block", 8}}), Errc::invalid_argument, "overlap"));
  EXPECT_TRUE(fails(make({{"kv", 1UL << 62U}, {"block", 1UL << 62U}}), {Errc::out_of_bounds, Errc::invalid_argument}));
  EXPECT_TRUE(fails(make({{"kv", 0}}), Errc::invalid_argument, "size of 0"));
  EXPECT_TRUE(fails(make({{"kv", 1}}, 0), Errc::invalid_argument, "0 bytes"));
  EXPECT_TRUE(fails(make({{"kv", 1}, {"kv", 1}}), Errc::invalid_argument, "two dimensions"));
  EXPECT_TRUE(fails(make({{"tensor", 1}}), Errc::invalid_argument, "taken"));
  EXPECT_TRUE(fails(make({{"a\nb", 1}}), Errc::invalid_argument, "needs a name"));
  EXPECT_TRUE(fails(make(std::vector<Dimension>(8, {"x", 1})), Errc::limit_exceeded, "8 dimensions"));
  EXPECT_TRUE(fails(attempt([&] { make({{"kv", 1}})->add(memory, 1, 1, 1); }), Errc::invalid_argument, "runs"));
}

TEST_P(ShapedTable, SeveralTablesMoveAsOneOperationOrNotAtAll) {
  const Cache keys{*a, Memory::heap, true}, index{*a, Memory::allocated, true};
  const Cache far_keys{*b, Memory::allocated, false}, far_index{*b, Memory::heap, false};
  const RemotePageTable to_keys = imported(far_keys.table), to_index = imported(far_index.table);
  const auto put = [&](int last_block) {
    const std::array pairs{PagePair{keys.table.select({{"block", 4}}), to_keys.select({{"block", 1}})},
                           PagePair{index.table.select({{"block", 5}}), to_index.select({{"block", last_block}})}};
    return a->peer.put(pairs, Signal::note(static_cast<std::uint64_t>(last_block)));
  };
  EXPECT_TRUE(fails(put(10), Errc::out_of_bounds, "in pair 1, the remote pages ask for block 10"));
  settle();
  EXPECT_TRUE(far_keys.is_untouched());
  ASSERT_TRUE(succeeds(put(9)));
  EXPECT_EQ(must(b->worker.next_note()).id(), 9U);
  EXPECT_TRUE(far_keys.has_block(1, 4));
  EXPECT_TRUE(far_index.has_block(9, 5));
}

TEST_P(ShapedTable, OneReleasedTensorFailsTheTransferAndKeepsItsNoteBack) {
  const Cache source{*a, Memory::heap, true};
  Cache target{*b, Memory::heap, false};
  const RemotePageTable theirs = imported(target.table);
  target.layers[1].release();
  EXPECT_TRUE(fails(a->peer.put(source.table.select(), theirs.select(), Signal::note(1)), Errc::stale_key));
  ASSERT_TRUE(
      succeeds(a->peer.put(source.table.select({{"tensor", 0}}), theirs.select({{"tensor", 0}}), Signal::note(2))));
  EXPECT_EQ(must(b->worker.next_note()).id(), 2U);
  EXPECT_TRUE(fails(attempt([&] { return target.table.key(); }), Errc::invalid_argument, "released"));
  EXPECT_TRUE(fails(attempt([&] { return PageGrant{target.table.select(), Access::read}; }), Errc::invalid_argument,
                    "released"));
}

TEST_P(ShapedTable, OneGrantCoversScatteredBlocksOfAllLayersUntilItIsRevoked) {
  for (const Memory kind : all_memory) {
    const Cache source{*a, Memory::heap, true}, target{*b, kind, false};
    PageGrant grant{target.table.select({{"block", std::array{8, 0, 3}}}), Access::write};
    const RemotePageTable granted = imported(grant);
    EXPECT_EQ(granted.size(), layer_count * 2 * 3);
    const auto put = [&](int from, int to) {
      return post(a->peer, Verb::put, source.table.select({{"block", from}}), granted.select({{"block", to}}));
    };
    EXPECT_TRUE(fails(put(0, 3), Errc::out_of_bounds, "dimension \"block\" has 3"));
    EXPECT_TRUE(
        fails(a->peer.read(source.table.select({{"block", IndexRange{0, 3}}}), granted.select()), Errc::access_denied));
    ASSERT_TRUE(
        succeeds(post(a->peer, Verb::put, source.table.select({{"block", std::array{1, 2, 9}}}), granted.select())));
    ASSERT_TRUE(succeeds(put(6, 1)));
    ASSERT_TRUE(succeeds(grant.revoke()));
    EXPECT_TRUE(fails(put(7, 0), Errc::revoked));
    EXPECT_TRUE(target.has_block(8, 1));
    EXPECT_TRUE(target.has_block(0, 6));
    EXPECT_TRUE(target.has_block(3, 9));
    EXPECT_TRUE(untouched(target.at(2, 1, 1)));
  }
}

TEST_P(ShapedTable, AGrantMayTakeARangeOrPagesByNumber) {
  const Cache near{*a, Memory::heap, false}, far{*b, Memory::heap, true};
  const PageGrant range{far.table.select({{"block", IndexRange{4, 2}}}), Access::read};
  ASSERT_TRUE(succeeds(a->peer.read(near.table.select({{"block", std::array{1, 0}}}), imported(range).select())));
  EXPECT_TRUE(near.has_block(1, 4));
  EXPECT_TRUE(near.has_block(0, 5));

  PageTable runs;
  for (const Region& layer : far.layers) runs.add(layer, page_bytes, page_bytes, 20);
  const PageGrant numbered{runs[std::array{45, 3, 41}], Access::read};
  const RemotePageTable granted = imported(numbered);
  const Region three = a->memory(Memory::heap, 3 * page_bytes);
  const PageTable mine{three, page_bytes};
  EXPECT_TRUE(fails(a->peer.read(mine[std::array{0}], granted[std::array{3}]), Errc::out_of_bounds));
  ASSERT_TRUE(succeeds(a->peer.read(mine[std::array{2, 1, 0}], granted[std::array{2, 1, 0}])));
  EXPECT_TRUE(holds(three.slice(0, page_bytes).bytes(), 3, 5 * page_bytes));
  EXPECT_TRUE(holds(three.slice(page_bytes, page_bytes).bytes(), 1, 3 * page_bytes));
  EXPECT_TRUE(holds(three.slice(2 * page_bytes, page_bytes).bytes(), 3, page_bytes));
}

TEST_P(ShapedTable, AGrantOfNoBlocksKeepsItsDimensions) {
  const Cache source{*a, Memory::heap, true}, target{*b, Memory::heap, false};
  const std::vector<int> none;
  for (const PageChoice& blocks : {PageChoice{"block", none}, PageChoice{"block", IndexRange{block_count, 0}}}) {
    PageGrant grant{target.table.select({blocks}), Access::write};
    const RemotePageTable granted = imported(grant);
    EXPECT_EQ(granted.size(), 0U);
    EXPECT_TRUE(succeeds(a->peer.put(source.table.select({{"tensor", 2}, {"kv", 1}, {"block", none}}),
                                     granted.select({{"tensor", 2}, {"kv", 1}}))));
    EXPECT_TRUE(fails(a->peer.put(source.table.select("block", 0), granted.select("block", 0)), Errc::out_of_bounds,
                      "dimension \"block\" has 0"));
    EXPECT_TRUE(succeeds(grant.revoke()));
  }
  EXPECT_TRUE(target.is_untouched());
}

TEST_P(ShapedTable, ADamagedKeyIsRefused) {
  const Cache cache{*b, Memory::heap, false};
  const PageGrant grant{cache.table.select({{"block", std::array{1, 7}}}), Access::read};
  const Bytes key = grant.key();
  const auto import = [&](std::span<const std::byte> bytes) {
    return attempt([&] { return a->context.import_table(bytes); });
  };
  for (std::size_t at = 0; at < key.size(); ++at) {
    Bytes damaged = key;
    damaged[at] ^= std::byte{4};
    EXPECT_TRUE(fails(import(damaged), Errc::invalid_key, "damaged"));
    EXPECT_TRUE(fails(import(std::span{key}.first(at)), Errc::invalid_key, "damaged"));
  }
  const Key of_region = cache.layers[0].key();
  EXPECT_TRUE(fails(import(of_region), Errc::invalid_key, "page table"));
}

WEFT_ON_EVERY_LINK(ShapedTable);

}  // namespace
}  // namespace weft::test
