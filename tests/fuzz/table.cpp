// Fuzzes the keys of page tables, and then does what a transfer does: selects, pairs two sides up, and walks both.
// An input's steps are a key and a choice from it, and perhaps another key and choice for the other side.
#include <weft/weft.hpp>

#include <cmath>
#include <list>
#include <numeric>

#include "engine/pages/choose_pages.hpp"
#include "engine/pages/table_state.hpp"
#include "engine/support/text.hpp"
#include "fuzz/checksums.hpp"

namespace weft::fuzz {
namespace {

using namespace detail;

constexpr std::uint64_t longest_walk = 512;

std::optional<RemotePageTable> table_in(Bytes key) {
  std::vector<std::byte> mended{key.begin(), key.end()};
  mend_checksums(mended);
  Result<RemotePageTable> table = attempt([&] { return import_table(mended); });
  if (table) return std::move(*table);
  require(table.error() == Errc::invalid_key || table.error() == Errc::limit_exceeded,
          "a bad key fails with invalid_key or limit_exceeded");
  require(printable(table.message()) == table.message(), "a refusal is one line of text");
  return std::nullopt;
}

/// For each dimension a byte says how it is chosen from, and those after it what. With 'n' in front, all are numbers.
bool choose(const RemotePageTable& table, Bytes script, PageGrid& grid) {
  const auto next = [&] {
    std::int8_t number = 0;
    return take_front(script, number) ? number : std::int8_t{0};
  };
  std::list<std::vector<std::int32_t>> lists;
  const auto take_list = [&](std::size_t length) -> const std::vector<std::int32_t>& {
    std::ranges::generate(lists.emplace_back(length), next);
    return lists.back();
  };
  const std::vector<Dimension> dimensions = table.dimensions();
  if (table.has_dimensions()) {
    const auto times = [](double product, const Dimension& it) { return product * static_cast<double>(it.size); };
    const double pages = std::accumulate(dimensions.begin(), dimensions.end(), 1.0, times);
    require(std::abs(static_cast<double>(table.size()) - pages) <= pages / 1e9, "a table's pages can be counted");
  }
  const bool is_numbered = next() == 'n';
  RemotePages pages = is_numbered ? table[take_list(script.size())] : table.select();
  for (const Dimension& dimension : std::span{dimensions}.first(is_numbered ? 0 : dimensions.size())) {
    const auto how = static_cast<std::uint8_t>(next());
    if (how % 4 == 1) pages = pages.select(dimension.name, take_list(how / 4));
    if (how % 4 == 2) pages = pages.select(dimension.name, IndexRange{static_cast<std::size_t>(next()), how / 4U});
    if (how % 4 == 3) pages = pages.select(dimension.name, dimension.size - how / 4U);
  }
  return !choose_pages(ChosenPages{pages}, {}, grid) && grid.bytes != 0;
}

/// Gives a sum over the bytes that it has passed, which depends neither on their order nor on how they were cut.
std::optional<std::uint64_t> walk(const PageGrid& grid) {
  GridCursor cursor{grid};
  std::uint64_t sum = 0, left = grid.bytes;
  for (std::uint64_t step = 0; step < longest_walk && left != 0; ++step) {
    const PageGrid::Place page = cursor.page();
    require(page.size != 0 && page.size <= left, "the pages add up to the grid's bytes");
    require(fits(page.offset, page.size, RemoteState::of(grid.regions.at(page.region))->size),
            "each page lies inside its key");
    const auto below = [&](std::uint64_t end) { return (end + page.region) * end * end; };
    sum += below(page.offset + page.size) - below(page.offset);
    left -= page.size;
    cursor.advance(page.size);
  }
  return left == 0 ? std::optional{sum} : std::nullopt;
}

}  // namespace

void try_input(Bytes input) {
  std::vector<Bytes> steps = steps_in(input, 4);
  if (steps.empty()) return;
  std::ignore = attempt([&] { return import_table(steps[0]); });
  steps.resize(4);
  std::array<PageGrid, 2> grids;
  std::array<std::optional<std::uint64_t>, 2> sums;
  for (const std::size_t side : {0U, 1U}) {
    const std::optional<RemotePageTable> table = table_in(steps[steps[2 * side].empty() ? 0 : 2 * side]);
    if (!table || !choose(*table, steps[2 * side + 1], grids[side])) return;
    sums[side] = walk(grids[side]);
  }
  if (grids[0].bytes != grids[1].bytes || pair_up(grids[0], grids[1])) return;
  for (const std::size_t side : {0U, 1U}) {
    const std::optional<std::uint64_t> sum = walk(grids[side]);
    require(!sum || !sums[side] || sum == sums[side], "pairing up keeps each side's bytes");
  }
}

std::vector<std::string> seeds() {
  const Context context;
  const Region one = context.allocate(4096), other = context.allocate(4096);
  const PageTable cache{std::vector<Slice>{one, other}, {{"kv", 2}, {"block", 4}, {"head", 2}}, 16};
  const PageTable turned{one, {{"layer", 2}, {"head", 2}, {"kv", 2}, {"block", 2, 64}}, 32};
  PageTable runs{one.slice(0, 256), 32};
  runs.add(other, 32, 48, 8).add(other.slice(1024, 64), 7, 7, 2);
  const std::array numbers{3, 1, 11, 9};
  const PageGrant of_runs{runs[numbers], Access::read};
  const PageGrant of_cache{cache.select("block", std::span{numbers}.first(2)), Access::read};

  const std::string mark{step_mark};
  std::vector<std::string> inputs;
  for (const std::vector<std::byte>& key : {cache.key(), turned.key(), runs.key(), of_runs.key(), of_cache.key()}) {
    for (const std::string& choice : {std::string{}, std::string{"n\1\2"}, std::string{"s\5\1\6\1\11\1\0", 8}})
      inputs.push_back(concat(text_of(key), mark, choice, mark, mark, choice));
    inputs.push_back(concat(text_of(key), mark, mark, text_of(turned.key())));
  }
  return inputs;
}

}  // namespace weft::fuzz
