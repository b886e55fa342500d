// Turning descriptors into elements, and indices into pages.
#include "nixl_payload.hpp"

#include <cstring>

#include "page_tables.hpp"

namespace weft::python::nixl {
namespace {

void require_equal_length(std::size_t place, std::uint64_t local, std::uint64_t remote) {
  if (local == remote) return;
  raise_as("nixlInvalidParamError", "descriptor " + std::to_string(place) + " has " + std::to_string(local) +
                                        " bytes here, and " + std::to_string(remote) + " there");
}

class Elements final : public Payload {
 public:
  Elements(const Descriptors& local, AddressMap& mine, const Descriptors& remote, AddressMap& theirs)
      : edition_(mine.edition()) {
    elements_.reserve(local.size());
    for (std::size_t row = 0; row < local.size(); ++row) {
      const auto& [there, remote_region] = theirs.find(remote, row);
      const auto& [here, region] = mine.find(local, row);
      const std::uint64_t length = local[row].length;
      PySlice slice = nb::inst_ptr<PySlice>(region)->part(local[row].address - here.address, length);
      elements_.emplace_back(
          std::move(slice.slice),
          nb::inst_ptr<PyRemoteSlice>(remote_region)->part(remote[row].address - there.address, length).slice);
      if (used_.empty() || used_.back().first != here) used_.emplace_back(here, std::move(slice.memory));
    }
  }

  Future<void> move(const Endpoint& peer, bool is_read, const Signal& signal) const override {
    if (elements_.size() == 1) return move_sides(peer, is_read, signal, elements_[0].local, elements_[0].remote);
    return move_sides(peer, is_read, signal, elements_);
  }
  [[nodiscard]] std::vector<Extent> extents() const override {
    std::vector<Extent> all;
    all.reserve(used_.size());
    for (const auto& [extent, memory] : used_) all.push_back(extent);
    return all;
  }
  bool is_surely_in(const AddressMap& memory) const override { return memory.edition() == edition_; }
  [[nodiscard]] std::size_t descriptors() const override { return elements_.size(); }

 private:
  std::vector<std::pair<Extent, std::shared_ptr<Memory>>> used_;
  std::vector<Element> elements_;
  std::uint64_t edition_;
};

/// A descriptor list as a page table, and the page that stands for each descriptor. `_memory.prepare` lays it out.
struct PreparedList {
  /// Equally spaced pages in one region. Those of 0 bytes, which a table cannot hold, come after its last.
  struct Run {
    std::uint64_t first, region, length, start, stride;
  };
  /// Descriptors from `first` on, whose pages are `step` apart.
  struct Row {
    std::uint64_t first, first_page, step;
  };

  PreparedList(nb::object pages, const nb::list& all_extents, std::uint64_t count, nb::handle all_runs,
               nb::handle all_rows)
      : table(std::move(pages)), size(count), runs(records_in<Run>(all_runs)), rows(records_in<Row>(all_rows)) {
    for (const nb::handle extent : all_extents) extents.push_back(Extent::of(extent));
    const auto has_length = [&](std::uint64_t length) { return [=](const Run& run) { return run.length == length; }; };
    is_uniform = std::ranges::all_of(runs, has_length(runs.at(0).length));
    has_empty_pages = std::ranges::any_of(runs, has_length(0));
  }

  template <class Record>
  static std::vector<Record> records_in(nb::handle array) {
    const std::vector<std::int64_t> words = indices_of(array);
    std::vector<Record> records(words.size() * sizeof(std::int64_t) / sizeof(Record));
    if (!records.empty()) std::memcpy(records.data(), words.data(), records.size() * sizeof(Record));
    return records;
  }

  nb::object table;
  std::uint64_t size;
  std::vector<Run> runs;
  /// None for an engine's list, which is its cache in order, so that a descriptor's index is its page's number.
  std::vector<Row> rows;
  std::vector<Extent> extents;
  bool is_uniform, has_empty_pages;
  /// The latest edition of a map that is known to have all of `extents`.
  std::uint64_t whole_in = 0;
};

PreparedList& list_of(const Selection& selection) { return *nb::inst_ptr<PreparedList>(selection.list); }

/// Finds what a selection's descriptors are. Neighbours mostly share their row and run, so it tries the last ones
/// first.
class Cursor {
 public:
  explicit Cursor(const Selection& selection) : indices_(selection.indices), list_(list_of(selection)) {}

  std::uint64_t page(std::size_t place) {
    const std::uint64_t index = indices_[place];
    if (list_.rows.empty()) return index;
    const PreparedList::Row& row = list_.rows.size() == list_.size ? list_.rows[index] : seek(list_.rows, row_, index);
    return row.first_page + (index - row.first) * row.step;
  }
  const PreparedList::Run& run(std::size_t place) { return seek(list_.runs, run_, page(place)); }
  /// Whether it comes next in the list after the one before it, starts where that ends, and is as long.
  bool continues_previous(std::size_t place) {
    const auto describe = [&](std::size_t at, std::uint64_t lengths_on) {
      const PreparedList::Run& in = run(at);
      return std::tuple{in.region, in.length, in.start + (page(at) - in.first) * in.stride + lengths_on * in.length};
    };
    return indices_[place] == indices_[place - 1] + 1 && describe(place - 1, 1) == describe(place, 0);
  }

 private:
  template <class Record>
  static const Record& seek(const std::vector<Record>& records, std::size_t& at, std::uint64_t number) {
    if (number < records[at].first || (at + 1 < records.size() && number >= records[at + 1].first))
      at =
          static_cast<std::size_t>(std::ranges::upper_bound(records, number, {}, &Record::first) - records.begin()) - 1;
    return records[at];
  }

  const std::vector<std::uint32_t>& indices_;
  const PreparedList& list_;
  std::size_t row_ = 0, run_ = 0;
};

class ChosenPages final : public Payload {
 public:
  ChosenPages(Selection local, Selection remote, bool merges)
      : local_(std::move(local)), remote_(std::move(remote)), merges_(merges) {}

  Future<void> move(const Endpoint& peer, bool is_read, const Signal& signal) const override {
    std::vector<std::uint64_t> here, there;
    return move_sides(peer, is_read, signal, pages_of<Slice>(local_, here), pages_of<RemoteSlice>(remote_, there));
  }
  [[nodiscard]] std::vector<Extent> extents() const override {
    const std::vector<Extent>& all = list_of(local_).extents;
    std::vector<bool> is_used(all.size());
    std::vector<Extent> used;
    Cursor cursor{local_};
    for (std::size_t place = 0; place < local_.indices.size(); ++place) {
      const std::uint64_t region = cursor.run(place).region;
      if (!is_used[region]) used.push_back(all[region]);
      is_used[region] = true;
    }
    return used;
  }
  bool is_surely_in(const AddressMap& memory) const override {
    PreparedList& list = list_of(local_);
    if (list.whole_in == memory.edition()) return true;
    if (!std::ranges::all_of(list.extents, [&](const Extent& extent) { return memory.has(extent); })) return false;
    list.whole_in = memory.edition();
    return true;
  }
  [[nodiscard]] std::size_t descriptors() const override {
    std::size_t count = local_.indices.size();
    Cursor here{local_}, there{remote_};
    for (std::size_t place = 1; merges_ && place < local_.indices.size(); ++place)
      count -= here.continues_previous(place) && there.continues_previous(place) ? 1 : 0;
    return count;
  }

 private:
  /// `numbers` holds them if they are not the indices themselves.
  template <class SliceType>
  static BasicPages<SliceType> pages_of(const Selection& selection, std::vector<std::uint64_t>& numbers) {
    const PreparedList& list = list_of(selection);
    const BasicPageTable<SliceType>& table = nb::inst_ptr<PyPageTable<SliceType>>(list.table)->table;
    if (list.rows.empty() && !list.has_empty_pages) return table[selection.indices];
    numbers.reserve(selection.indices.size());
    Cursor cursor{selection};
    for (std::size_t place = 0, end = table.size(); place < selection.indices.size(); ++place) {
      if (const std::uint64_t page = cursor.page(place); page < end) numbers.push_back(page);
    }
    return table[numbers];
  }

  Selection local_, remote_;
  bool merges_;
};

/// NIXL's indices are `int`s.
constexpr std::uint64_t index_limit = std::uint64_t{INT32_MAX} + 1;

/// Gives the highest, or one at or above the limit if any is negative or too large. It has no branch, and vectorises.
template <class Index>
std::uint32_t narrow(std::span<const std::byte> bytes, std::vector<std::uint32_t>& indices) {
  indices.resize(bytes.size() / sizeof(Index));
  std::uint32_t* const to = indices.data();
  Index bits = 0;
  std::int32_t highest = 0;
  for (std::size_t at = 0; at < bytes.size() / sizeof(Index); ++at) {
    Index index = 0;
    std::memcpy(&index, bytes.data() + at * sizeof index, sizeof index);
    bits |= index;
    highest = std::max(highest, static_cast<std::int32_t>(index));
    to[at] = static_cast<std::uint32_t>(index);
  }
  return bits < index_limit ? static_cast<std::uint32_t>(highest) : UINT32_MAX;
}

/// False unless `given` is one row of 32-bit or 64-bit integers.
bool copy_from_array(nb::handle given, Selection& to) {
  Py_buffer view;
  if (PyObject_CheckBuffer(given.ptr()) == 0) return false;
  if (PyObject_GetBuffer(given.ptr(), &view, PyBUF_FORMAT | PyBUF_C_CONTIGUOUS) != 0) return PyErr_Clear(), false;
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> releasing{&view, PyBuffer_Release};
  const std::string_view format = view.format;
  if (view.ndim != 1 || format.size() != 1 || format.find_first_of("iIlLqQ") != 0) return false;
  const std::span bytes{static_cast<const std::byte*>(view.buf), static_cast<std::size_t>(view.len)};
  to.highest = view.itemsize == 4 ? narrow<std::uint32_t>(bytes, to.indices) : narrow<std::uint64_t>(bytes, to.indices);
  return true;
}

nb::object index_array(nb::handle given) {
  static constinit FromPackage convert{"weft.nixl._transfers", "index_array"};
  return convert(given);
}

void require_in_list(const Selection& selection, const std::string_view side) {
  const std::uint64_t size = list_of(selection).size, end = std::min(size, index_limit);
  if (selection.highest < end) return;
  const std::vector<std::int64_t> given = indices_of(index_array(selection.given_indices));
  const auto wrong = std::ranges::find_if(given, [&](std::uint64_t index) { return index >= end; });
  raise_as("nixlInvalidParamError", std::string{side} + " index " + std::to_string(wrong - given.begin()) + " is " +
                                        (wrong != given.end() ? std::to_string(*wrong) : "out of range") +
                                        ", in a list of " + std::to_string(size));
}

}  // namespace

void require_equal_lengths(const Descriptors& local, const Descriptors& remote) {
  if (local.size() != remote.size()) {
    raise_as("nixlInvalidParamError", "there are " + std::to_string(local.size()) + " local descriptors, and " +
                                          std::to_string(remote.size()) + " remote ones");
  }
  for (std::size_t row = 0; row < local.size(); ++row) require_equal_length(row, local[row].length, remote[row].length);
}

std::shared_ptr<const Payload> payload_of(const Descriptors& local, AddressMap& mine, const Descriptors& remote,
                                          AddressMap& theirs) {
  require_not_empty(local);
  return std::make_shared<const Elements>(local, mine, remote, theirs);
}

Selection::Selection(nb::handle prepared, nb::handle given) : list(nb::borrow(prepared)), given_indices(given) {
  if (!copy_from_array(given, *this)) copy_from_array(index_array(given), *this);
}

std::shared_ptr<const Payload> payload_of(Selection local, Selection remote, bool merges) {
  const std::size_t count = local.indices.size();
  if (count != remote.indices.size() || count == 0) {
    raise_as("nixlInvalidParamError", "there are " + std::to_string(count) + " local indices and " +
                                          std::to_string(remote.indices.size()) + " remote");
  }
  require_in_list(local, "local");
  require_in_list(remote, "remote");
  Cursor here{local}, there{remote};
  const std::size_t to_compare = list_of(local).is_uniform && list_of(remote).is_uniform ? 1 : count;
  for (std::size_t place = 0; place < to_compare; ++place)
    require_equal_length(place, here.run(place).length, there.run(place).length);
  return std::make_shared<const ChosenPages>(std::move(local), std::move(remote), merges);
}

void bind_prepared_list(nb::module_& module) {
  nb::class_<PreparedList>(module, "_PreparedList")
      .def(nb::init<nb::object, const nb::list&, std::uint64_t, nb::handle, nb::handle>(), "table"_a, "extents"_a,
           "size"_a, "runs"_a, "rows"_a);
}

}  // namespace weft::python::nixl
