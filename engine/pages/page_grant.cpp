// A grant of scattered pages. Each tensor gets one entry of the key table, with a mask of the bytes that are open.
#include "engine/pages/choose_pages.hpp"
#include "engine/support/text.hpp"

namespace weft {
namespace detail {
namespace {

using Ranges = std::vector<ByteRanges::Range>;

/// The grid is not empty, and has a single start. This spoils it.
Ranges pages_of_one_tensor(PageGrid& grid) {
  grid.axes.front().count = 1;
  grid.simplify();
  if (grid.page_count() > longest_list) list_too_long(grid.page_count(), "pages in a tensor").raise();
  Ranges pages(grid.page_count());
  GridCursor cursor{grid};
  for (ByteRanges::Range& page : pages) {
    page = {cursor.page().offset, cursor.page().offset + cursor.page().size};
    cursor.advance(cursor.page().size);
  }
  return pages;
}

class PageGrantState final : public Counted {
 public:
  PageGrantState(const Pages& pages, Access access) : access_(access) {
    PageGrid grid;
    if (const Error error = choose_pages(ChosenPages{pages}, {}, grid))
      make_error(code_of(error), "grant: ", error.message()).raise();
    // A request may need no blocks, and its importer still selects from the same dimensions.
    const bool has_shape = grid.table && grid.table->has_shape();
    if (has_shape || (grid.bytes != 0 && pages.detail_choices.is_set)) grant_selected(grid);
    if (grid.bytes != 0 && !pages.detail_choices.is_set) grant_numbered(*grid.table, IndexView{pages.indices});
    std::vector<Key> keys;
    keys.reserve(grants.size());
    for (const Ref<GrantState>& grant : grants) keys.push_back(grant->key());
    key = encode_table(shown_, keys);
  }

  std::vector<Ref<GrantState>> grants;
  std::vector<std::byte> key;

 private:
  /// Opens the masked bytes of a run, which the importer will find at the start of a region of their own.
  void grant_run(Counted* region, std::uint64_t offset, TableState::Run run, std::shared_ptr<const ByteRanges> mask) {
    if (mask->covers(0, run.extent())) mask = nullptr;
    grants.push_back(GrantState::make(*RegionState::of(region), offset, run.extent(), access_, std::move(mask)));
    run.region = static_cast<std::uint32_t>(shown_.runs.size());
    run.offset = 0;
    shown_.runs.push_back(run);
  }

  /// All tensors have the same pages open, so one mask serves them.
  void grant_selected(PageGrid& grid) {
    std::vector<TableState::Axis> axes;
    for (const PageGrid::Axis& axis : grid.axes) {
      const std::span<const std::uint32_t> indices = axis.indices.words();
      if (!axis.picks_start)
        axes.push_back({{std::string{axis.name}, axis.count, axis.stride}, {indices.begin(), indices.end()}});
    }
    shown_.set_shape(std::move(axes), grid.page_size);

    const PoolVector<PageGrid::Place> tensors = std::exchange(grid.starts, {PageGrid::Place{}});
    const bool is_empty = grid.bytes == 0;
    const std::uint64_t offset = is_empty ? 0 : std::exchange(grid.offset, 0);
    const auto mask = std::make_shared<const ByteRanges>(is_empty ? Ranges{} : pages_of_one_tensor(grid));
    for (const PageGrid::Place& tensor : tensors)
      grant_run(grid.regions[tensor.region], tensor.offset + offset, {.page_size = shown_.tensor_extent, .count = 1},
                mask);
  }

  void grant_numbered(const TableState& table, const IndexView& numbers) {
    struct Touched {
      const TableState::Run* run;
      std::uint64_t first_page;  // Among the runs that the importer sees.
      Ranges pages{};
    };
    std::vector<Touched> touched;
    std::map<std::size_t, std::size_t> places;
    for (std::size_t position = 0; position < numbers.size(); ++position) {
      const std::uint64_t number = std::min(numbers[position], table.pages - 1);
      const auto [place, is_new] = places.try_emplace(table.run_of(number), touched.size());
      const TableState::Run& run = table.runs[place->first];
      if (is_new) touched.push_back({&run, std::exchange(shown_.pages, shown_.pages + run.count)});
      const std::uint64_t page = number - run.first_page;
      touched[place->second].pages.push_back({page * run.stride, page * run.stride + run.page_size});
      shown_.granted_pages.push_back(touched[place->second].first_page + page);
    }
    for (auto& [run, first_page, pages] : touched)
      grant_run(table.regions[run->region].get(), run->offset, *run,
                std::make_shared<const ByteRanges>(std::move(pages)));
  }

  Access access_;
  TableState shown_;  // What the importer gets, without the regions.
};

}  // namespace
}  // namespace detail

using detail::PageGrantState;

PageGrant::PageGrant(const Pages& pages, Access access) : state_(new PageGrantState{pages, access}) {}

std::vector<std::byte> PageGrant::key() const& {
  if (!state_) detail::make_error(Errc::invalid_argument, "key: the grant is empty or was moved from").raise();
  return static_cast<const PageGrantState&>(*state_).key;
}

Future<void> PageGrant::revoke() {
  if (!state_)
    return Future<void>{detail::make_error(Errc::invalid_argument, "revoke: the grant is empty or was moved from")};
  return detail::revoke_grants(static_cast<const PageGrantState&>(*state_).grants);
}

}  // namespace weft
