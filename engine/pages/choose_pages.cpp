// Choosing by dimension, and choosing by page number. Numbers that name the same blocks in each run, as serving engines
// make them, become the same two loops as a choice by dimension.
#include "engine/pages/choose_pages.hpp"

#include <algorithm>

#include "engine/support/fork.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

bool is_list(const PageChoice* choice) noexcept { return choice != nullptr && Internals::is_list(*choice); }

IndexRange range_of(const PageChoice* choice, std::uint64_t size) noexcept {
  return choice != nullptr ? Internals::range(*choice) : IndexRange{0, size};
}

class PageChooser {
 public:
  PageChooser(const TableState& table, const char* side, Location reader, PageGrid& grid)
      : table_(table), side_(side), reader_(reader), grid_(grid), region_places_(table.regions.size(), unchosen) {}

  Error by_dimension(const Choices& choices) {
    if (choices.size > Choices::capacity)
      return make_error(Errc::invalid_argument, "the ", side_,
                        " pages make more choices than the table has dimensions.");
    const std::span given{choices.items.data(), choices.size};
    if (Error error = check_names(given)) return error;
    for (const PageChoice& choice : given) {
      if (Error error = IndexView{Internals::indices(choice)}.check()) return error;
    }
    const auto choice_for = [&](std::string_view name) {
      const auto found =
          std::ranges::find_if(given, [&](const PageChoice& at) { return Internals::dimension(at) == name; });
      return found != given.end() ? &*found : nullptr;
    };
    if (!table_.granted_pages.empty()) return choose_granted(choice_for(page_dimension));
    grid_.page_size = table_.page_size;
    if (Error error = choose_in_runs(choice_for(tensor_dimension), choice_for(page_dimension))) return error;
    for (const TableState::Axis& axis : table_.axes) {
      if (Error error = choose_axis(choice_for(axis.name), axis.name, axis.size, axis.stride, axis.granted))
        return error;
    }
    return {};
  }

  Error by_number(const Indices& indices) {
    const IndexView numbers{indices};
    if (table_.has_shape()) {
      return make_error(Errc::invalid_argument, "the ", side_,
                        " table has dimensions, so its pages have no numbers. Choose them with select.");
    }
    if (Error error = numbers.check()) return error;
    if (table_.granted_pages.empty()) return choose_numbered(numbers);
    const PageChoice all{page_dimension, indices};
    return choose_granted(&all);
  }

  /// Sets the grid's size.
  Error conclude() {
    if (std::ranges::count(grid_.axes, 0U, &PageGrid::Axis::count) != 0) return {};
    bool is_too_much = false;
    grid_.bytes = grid_.page_size;
    if (grid_.page_size != 0) {
      for (const PageGrid::Axis& axis : grid_.axes)
        is_too_much |= __builtin_mul_overflow(grid_.bytes, axis.count, &grid_.bytes);
    } else {
      for (const PageGrid::Place& page : grid_.starts)
        is_too_much |= __builtin_add_overflow(grid_.bytes, page.size, &grid_.bytes);
    }
    if (!is_too_much && grid_.bytes <= most_paged_bytes) return {};
    return make_error(Errc::limit_exceeded, "the ", side_, " pages hold more than the limit of ",
                      size_text(most_paged_bytes), ".");
  }

 private:
  static constexpr std::uint32_t unchosen = UINT32_MAX;

  void add_start(const TableState::Run& run, std::uint64_t offset) {
    std::uint32_t& place = region_places_[run.region];
    if (place == unchosen) {
      place = static_cast<std::uint32_t>(grid_.regions.size());
      grid_.regions.push_back(table_.regions[run.region].get());
    }
    grid_.starts.push_back({place, run.offset + offset, run.page_size});
  }

  [[nodiscard]] bool has_dimension(std::string_view name) const noexcept {
    if (name == tensor_dimension) return table_.granted_pages.empty();
    return table_.has_shape() ? std::ranges::count(table_.axes, name, &Dimension::name) != 0 : name == page_dimension;
  }

  Error check_names(std::span<const PageChoice> choices) const {
    const auto name_of = [](const PageChoice& choice) { return Internals::dimension(choice); };
    for (const PageChoice& choice : choices) {
      const std::string_view name = name_of(choice);
      if (!has_dimension(name)) {
        std::string known;
        for (const Dimension& dimension : table_.dimensions()) known += (known.empty() ? "" : ", ") + dimension.name;
        return make_error(Errc::invalid_argument, "the ", side_, " table has no dimension \"", name,
                          "\". It has: ", known, ".");
      }
      if (std::ranges::count(choices, name, name_of) != 1)
        return make_error(Errc::invalid_argument, "the ", side_, " pages choose from \"", name, "\" twice.");
    }
    return {};
  }

  /// `choice` is null for all of the dimension.
  Error check(const PageChoice* choice, std::string_view name, std::uint64_t size) const {
    const auto outside = [&](const auto&... culprit) {
      return make_error(Errc::out_of_bounds, "the ", side_, " pages ask for ", name, " ", culprit...,
                        ", but the table's dimension \"", name, "\" has ", size, ".");
    };
    if (is_list(choice)) {
      const IndexView list{Internals::indices(*choice)};
      for (std::size_t position = 0; position < list.size(); ++position) {
        if (list[position] >= size) return outside(list.text(position), " at position ", position);
      }
      return {};
    }
    const IndexRange range = range_of(choice, size);
    if (fits(range.first, range.count, size)) return {};
    const auto first = static_cast<std::int64_t>(range.first);
    return range.count <= 1 ? outside(first) : outside(first, " and the ", range.count - 1, " after it");
  }

  /// Checks the chosen indices, and then visits them.
  template <class Visit>
  Error visit_indices(const PageChoice* choice, std::string_view name, std::uint64_t size, Visit visit) const {
    if (Error error = check(choice, name, size)) return error;
    if (is_list(choice)) {
      const IndexView list{Internals::indices(*choice)};
      // The bound holds even if another thread changes the list meanwhile.
      for (std::size_t position = 0; position < list.size(); ++position) visit(std::min(list[position], size - 1));
    } else {
      const IndexRange range = range_of(choice, size);
      for (std::uint64_t index = range.first; index != range.first + range.count; ++index) visit(index);
    }
    return {};
  }

  Error choose_axis(const PageChoice* choice, std::string_view name, std::uint64_t size, std::uint64_t stride,
                    std::span<const std::uint32_t> granted) {
    PageGrid::Axis& axis = grid_.axes.emplace_back(PageGrid::Axis{name, 0, stride});
    if (is_list(choice)) {
      const IndexView list{Internals::indices(*choice)};
      if (size > IndexList::limit) {
        return make_error(Errc::limit_exceeded, "the ", side_, " table's dimension \"", name, "\" has ", size,
                          " entries, and a list can choose among ", IndexList::limit, " at most.");
      }
      axis.count = list.size();
      std::optional<IndexList> indices = IndexList::checked(list, 0, size, reader_);
      if (!indices) {
        const Error culprit = check(choice, name, size);
        return culprit ? culprit : make_error(Errc::invalid_argument, "the indices changed during the call.");
      }
      const auto owners_index = [&](std::size_t at) { return granted[indices->words()[at]]; };
      axis.indices = granted.empty() ? std::move(*indices) : IndexList{list.size(), reader_, owners_index};
      return {};
    }
    if (Error error = check(choice, name, size)) return error;
    const IndexRange range = range_of(choice, size);
    axis.count = range.count;
    if (granted.empty()) {
      grid_.offset += range.first * stride;
    } else {
      axis.indices = IndexList{range.count, reader_, [&](std::size_t at) { return granted[range.first + at]; }};
    }
    return {};
  }

  /// Also chooses the tensors of a table with dimensions.
  Error choose_in_runs(const PageChoice* tensors, const PageChoice* pages) {
    const TableState::Run* first = nullptr;
    std::uint64_t shortest = UINT64_MAX;
    bool are_alike = true;
    grid_.starts.reserve(tensors == nullptr ? table_.runs.size() : 0);
    Error error = visit_indices(tensors, tensor_dimension, table_.runs.size(), [&](std::uint64_t index) {
      const TableState::Run& run = table_.runs[index];
      if (first == nullptr) first = &run;
      are_alike &= run.is_like(*first) && (pages != nullptr || run.count == first->count);
      shortest = std::min(shortest, run.count);
      add_start(run, 0);
    });
    if (error) return error;
    grid_.axes.push_back({tensor_dimension, grid_.starts.size(), 0, true});
    if (table_.has_shape() || first == nullptr) return {};
    if (!are_alike) {
      return make_error(Errc::invalid_argument, "the chosen runs of the ", side_,
                        " table differ in page size, stride or length. Choose from each kind in a pair of its own.");
    }
    grid_.page_size = first->page_size;
    return choose_axis(pages, page_dimension, shortest, first->stride, {});
  }

  Error choose_granted(const PageChoice* pages) {
    PoolVector<std::uint64_t> numbers;
    const Error error = visit_indices(pages, page_dimension, table_.granted_pages.size(),
                                      [&](std::uint64_t index) { numbers.push_back(table_.granted_pages[index]); });
    return error ? error : choose_numbered(IndexView{numbers});
  }

  /// Whether the numbers are rows of equal length that name the same pages, each row in one run.
  bool try_rows(const IndexView& numbers) {
    const auto run_at = [&](std::size_t position) -> const TableState::Run* {
      const std::uint64_t page = numbers[position];
      const TableState::Run* run = page < table_.pages ? &table_.runs[table_.run_of(page)] : nullptr;
      return run != nullptr && run->first_page + run->count <= IndexList::limit ? run : nullptr;
    };
    const TableState::Run* first = run_at(0);
    if (first == nullptr) return false;
    std::size_t length = run_at(numbers.size() - 1) == first ? numbers.size() : 1;
    while (length < numbers.size() && numbers[length] - first->first_page < first->count) ++length;
    if (numbers.size() % length != 0) return false;

    const IndexView first_row = numbers.part(0, length);
    PoolVector<const TableState::Run*> runs{first};
    std::uint64_t shortest = first->count;
    for (std::size_t position = length; position < numbers.size(); position += length) {
      const TableState::Run* run = runs.emplace_back(run_at(position));
      if (run == nullptr || !run->is_like(*first) ||
          !numbers.part(position, length).is_shifted(first_row, run->first_page - first->first_page)) {
        return false;
      }
      shortest = std::min(shortest, run->count);
    }
    std::optional<IndexList> pages = IndexList::checked(first_row, first->first_page, shortest, reader_);
    if (!pages) return false;
    for (const TableState::Run* run : runs) add_start(*run, 0);
    // The axes have no names, since numbered pages pair up in their order alone.
    grid_.axes.push_back({{}, runs.size(), 0, true});
    grid_.axes.push_back({{}, length, first->stride, false, std::move(*pages)});
    grid_.page_size = first->page_size;
    return true;
  }

  Error choose_numbered(const IndexView& numbers) {
    if (numbers.size() != 0 && try_rows(numbers)) return {};
    grid_.axes.push_back({{}, numbers.size(), 0, true});
    grid_.starts.reserve(numbers.size());
    const TableState::Run* run = table_.runs.data();
    bool are_equal = true;
    for (std::size_t position = 0; position < numbers.size(); ++position) {
      const std::uint64_t page = numbers[position];
      if (page >= table_.pages) {
        return make_error(Errc::out_of_bounds, "the page at position ", position, " asks for page ",
                          numbers.text(position), " of a ", side_, " table of ", table_.pages, " pages.");
      }
      if (page - run->first_page >= run->count) run = &table_.runs[table_.run_of(page)];
      add_start(*run, (page - run->first_page) * run->stride);
      are_equal &= run->page_size == grid_.starts.front().size;
    }
    if (are_equal && !grid_.starts.empty()) grid_.page_size = grid_.starts.front().size;
    return {};
  }

  const TableState& table_;
  const char* side_;
  Location reader_;
  PageGrid& grid_;
  PoolVector<std::uint32_t> region_places_;  // For each of the table's regions, its place among the grid's.
};

}  // namespace

Error choose_pages(ChosenPages pages, Location reader, PageGrid& grid) {
  const TableState& empty = made_once([] { return TableState{}; });
  if (!pages.choices.is_set && pages.choices.size != 0)
    return make_error(Errc::invalid_argument, "the ", pages.side,
                      " pages were chosen by number, so select cannot follow.");
  grid.table = std::move(pages.table);
  PageChooser chooser{grid.table ? *grid.table : empty, pages.side, reader, grid};
  const Error error = pages.choices.is_set ? chooser.by_dimension(pages.choices) : chooser.by_number(pages.numbers);
  return error ? error : chooser.conclude();
}

}  // namespace weft::detail
