// What a peer claims costs no memory: past each limit comes a refusal that names it, with little room to spare.
// ctest gives each case a process of its own, and the cap is lifted afterwards.
#include <malloc.h>
#include <sys/resource.h>

#include <fstream>
#include <numeric>

#include "support/sanitizers.hpp"
#include "wire/target.hpp"

namespace weft::test {
namespace {

using namespace detail;

/// Leaves this process 24 MiB more address space than it has.
class MemoryCap : Immovable {
 public:
  MemoryCap() {
    std::size_t pages = 0;
    std::ifstream{"/proc/self/statm"} >> pages;
    getrlimit(RLIMIT_AS, &before_);
    const rlimit capped{pages * static_cast<std::size_t>(getpagesize()) + 24 * MiB, before_.rlim_max};
    EXPECT_EQ(setrlimit(RLIMIT_AS, &capped), 0);
  }
  ~MemoryCap() { setrlimit(RLIMIT_AS, &before_); }

 private:
  rlimit before_{};
};

class UnderAMemoryCap : public WireTarget {
 protected:
  void SetUp() override {
    if (sanitized) GTEST_SKIP() << "a sanitizer has a heap of its own, and needs its address space";
  }

  static Wire sealed(Wire bytes) {
    extend(bytes, checksum(bytes));
    return bytes;
  }

  /// A blob with these fields, of any size.
  [[nodiscard]] Wire blob_of(const std::vector<Wire>& fields) const {
    Wire blob = worker.metadata(listener);
    blob.resize(24);
    for (const Wire& field : fields) extend(blob, wire(static_cast<std::uint32_t>(field.size()), field));
    put_bytes(&blob[4], bytes_of(static_cast<std::uint32_t>(blob.size() + 4)));
    return sealed(std::move(blob));
  }

  /// The key of a table over `pool`, with these numbers after the region's key, and then so many zeros.
  [[nodiscard]] Wire table_of(std::initializer_list<std::uint64_t> numbers, std::size_t zeros = 0) const {
    Wire key = PageTable{pool, 1}.key();
    key.resize(6 + pool.key().size());
    for (std::uint64_t number : numbers) {
      for (; number >= 128; number >>= 7U) key.push_back(static_cast<std::byte>(number | 128U));
      key.push_back(static_cast<std::byte>(number));
    }
    key.resize(key.size() + zeros);
    return sealed(std::move(key));
  }

  [[nodiscard]] Wire pools_key() const {
    const Key key = pool.key();
    return {key.begin(), key.end()};
  }

  [[nodiscard]] Result<Metadata> open_blob(const Wire& blob) const {
    const MemoryCap cap;
    return attempt([&] { return context.import_metadata(blob); });
  }
  [[nodiscard]] Result<RemotePageTable> open_table(const Wire& key) const {
    const MemoryCap cap;
    return attempt([&] { return context.import_table(key); });
  }
};

TEST_F(UnderAMemoryCap, MetadataPastALimitIsRefused) {
  const Wire text = filler(4096), longer = filler(4097), key = pools_key();
  EXPECT_TRUE(open_blob(blob_of({text, text, {}, text, key})));
  for (const Wire& blob : {blob_of({longer}), blob_of({text, longer}), blob_of({text, text, {}, longer, key})})
    EXPECT_TRUE(fails(open_blob(blob), Errc::limit_exceeded, "4097 bytes, and the limit is 4096"));
  EXPECT_TRUE(fails(open_blob(blob_of({text, text, {}, text, key, text, key})), Errc::invalid_key, "two regions"));
  EXPECT_TRUE(fails(open_blob(filler(64 * MiB + 1)), Errc::limit_exceeded, "the limit is 64 MiB"));
  EXPECT_TRUE(fails(attempt([&] { return worker.metadata(listener, {{std::string(4097, 'n'), pool.key()}}); }),
                    Errc::limit_exceeded, "the limit is 4096"));
}

TEST_F(UnderAMemoryCap, AKeyOfAnyLengthIsRefusedUncopied) {
  const Wire huge = filler(64 * MiB, 'd');
  const MemoryCap cap;
  EXPECT_TRUE(fails(attempt([&] { return context.import_key(huge); }), Errc::invalid_key, "67108864 bytes"));
}

TEST_F(UnderAMemoryCap, ATablesKeyPastALimitIsRefused) {
  // After the regions come the page size, the dimensions if that is not 0, the runs, and else the granted pages.
  constexpr std::uint64_t runs = (1U << 22U) + 1, indices = (1U << 24U) + 1;
  EXPECT_EQ(open_table(table_of({1, 0, 3}, 6))->size(), 3U);
  const std::vector<std::pair<Wire, std::string>> cases{
      {filler(64 * MiB + 1), "bytes, and the limit is 67108864"},
      {table_of({1, 8}, 64), "8 dimensions, and the limit is 7"},
      {table_of({1, 0, runs}, 2 * runs), "tensors or runs, and the limit is 4194304"},
      {table_of({1, 1, 1, 'a', indices, 1, indices}), "granted indices in one list, and the limit is 16777216"},
      {table_of({0, 1, 0, 0, 1, 1, 1, indices}), "granted indices in one list, and the limit is 16777216"}};
  for (const auto& [key, words] : cases) EXPECT_TRUE(fails(open_table(key), Errc::limit_exceeded, words));
  EXPECT_TRUE(fails(open_table(table_of({0, 1, 0, 0, 1, 1, 1, indices - 1})), Errc::invalid_key, "do not fit"));
}

TEST_F(UnderAMemoryCap, RepeatedIndicesCannotMakeMorePagesThanCanBeCounted) {
  Wire key = table_of({1, 7});
  key.resize(key.size() - 4);
  for (const char name : {'a', 'b', 'c', 'd', 'e', 'f', 'g'})
    extend(key,
           wire(std::array<std::uint8_t, 7>{1, static_cast<std::uint8_t>(name), 128, 8, 1, 128, 8}, filler(1024, 0)));
  extend(key, std::array<std::uint8_t, 3>{1, 0, 0});
  EXPECT_TRUE(fails(open_table(sealed(key)), Errc::limit_exceeded, "more pages than can be numbered"));
}

TEST_F(UnderAMemoryCap, SizesAndCountsInFramesAreRefusedUnspent) {
  const std::vector<std::pair<Wire, std::string>> cases{
      {wire(NotePart{.note_size = UINT32_MAX}), "the limit of 64 KiB"},
      {wire(ReadyToSend{.size = 1, .send_id = UINT32_MAX}), "an id that is out of range"},
      {wire(ReadyToSend{.has_payload = 1, .size = UINT64_MAX}), "do not add up"},
      {wire(Packed{.kind = FrameKind::packed_read, .key = handle_in(pool.key())}, PackedExtent{0, UINT32_MAX}),
       "more at once than a frame holds"},
      {wire(Packed{.key = handle_in(pool.key())}, PackedExtent{0, UINT32_MAX}), "longer than its frame"},
      {wire(Staged{.extents = UINT32_MAX}), "sizes make no sense"},
      {wire(Credit{.messages = UINT32_MAX}), "more credit than was spent"}};
  for (const auto& bad : cases) {
    on_each_lane([&](MockPeer& mock) {
      const MemoryCap cap;
      expect_cut_off(mock, [&] { mock.send(bad.first); }, bad.second);
    });
  }
  on_each_lane([&](MockPeer& mock) {
    const MemoryCap cap;
    mock.send(wire(ReadyToSend{.tag = 1, .size = std::uint64_t{1} << 60U, .send_id = 1}));
    EXPECT_TRUE(
        fails(worker.receive(Match{Tag{1}}.from(mock.endpoint)), Errc::limit_exceeded, "WEFT_MAX_ALLOCATED_MESSAGE"));
  });
}

/// bench/scale has the times.
TEST_F(UnderAMemoryCap, AnImportTakesMemoryInProportionToItsEntries) {
  const auto memory_for = [](const auto& open) {
    const auto in_use = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
    const std::size_t before = in_use();
    const auto opened = open();
    EXPECT_TRUE(opened) << opened.message();
    return in_use() - std::min(before, in_use());
  };
  const auto for_regions = [&](std::size_t count) {
    NamedKeys keys;
    while (keys.size() < count) keys.emplace_back(std::to_string(keys.size()), pool.key());
    const Wire blob = worker.metadata(listener, keys);
    return memory_for([&] { return open_blob(blob); });
  };
  const auto for_tensors = [&](std::size_t count) {
    const Wire key = PageTable{std::vector<Slice>(count, pool), {{"block", 64}}, 64}.key();
    return memory_for([&] { return open_table(key); });
  };
  const auto for_pages = [&](std::size_t count) {
    std::vector<std::uint32_t> numbers(count);
    std::iota(numbers.rbegin(), numbers.rend(), 0);
    const PageTable table{pool, 1};
    const PageGrant grant{table[numbers], Access::read};
    const Wire key = grant.key();
    return memory_for([&] { return open_table(key); });
  };
  for (const std::size_t count : {1000U, 10'000U}) {
    EXPECT_LE(for_regions(count), 512 * count);
    EXPECT_LE(for_tensors(count), 128 * count);
    EXPECT_LE(for_pages(10 * count), 16 * (10 * count));
  }
}

}  // namespace
}  // namespace weft::test
