// Checks a page table's shape and memory, once, when it is described.
#include <algorithm>
#include <cctype>
#include <numeric>

#include "engine/pages/table_state.hpp"
#include "engine/support/text.hpp"

namespace weft {
namespace detail {
namespace {

template <class... Parts>
[[noreturn]] void refuse_table(Errc code, const Parts&... parts) {
  make_error(code, "page table: ", parts...).raise();
}

bool is_plain_name(std::string_view name) noexcept {
  const auto is_plain = [](unsigned char letter) {
    return letter < 128 && (std::isalnum(letter) != 0 || letter == '_');
  };
  return !name.empty() && name.size() <= 32 && std::ranges::all_of(name, is_plain);
}

void check_names(std::span<const TableState::Axis> axes) {
  if (axes.size() >= Choices::capacity) {
    refuse_table(Errc::limit_exceeded, "it has ", axes.size(), " dimensions, and the limit is ", Choices::capacity - 1);
  }
  for (std::size_t index = 0; index < axes.size(); ++index) {
    const std::string& name = axes[index].name;
    if (!is_plain_name(name))
      refuse_table(Errc::invalid_argument, "dimension ", index,
                   " needs a name of 1 to 32 letters, digits or underscores");
    if (name == tensor_dimension)
      refuse_table(Errc::invalid_argument, "the name \"tensor\" is taken: the list of tensors makes that dimension");
    if (std::ranges::count(axes, name, &Dimension::name) != 1)
      refuse_table(Errc::invalid_argument, "two dimensions are named \"", name, "\"");
  }
}

/// How many bytes a tensor spans. Its pages can't overlap if each stride clears all that the smaller strides span.
std::uint64_t checked_extent(std::span<const TableState::Axis> axes, std::uint64_t page_size) {
  std::vector<const TableState::Axis*> by_stride;
  for (const TableState::Axis& axis : axes) by_stride.push_back(&axis);
  std::ranges::sort(by_stride, {}, &Dimension::stride);
  std::uint64_t extent = page_size;
  for (const TableState::Axis* axis : by_stride) {
    if (axis->size == 0) continue;  // As in a grant of no blocks.
    const std::uint64_t last = axis->granted.empty() ? axis->size - 1 : std::ranges::max(axis->granted);
    if (last != 0 && axis->stride < extent) {
      refuse_table(Errc::invalid_argument, "the dimension \"", axis->name, "\" has a stride of ", axis->stride,
                   " bytes, but each of its entries spans ", extent, ", so pages would overlap");
    }
    std::uint64_t span = 0;
    if (__builtin_mul_overflow(last, axis->stride, &span) || __builtin_add_overflow(extent, span, &extent))
      refuse_table(Errc::out_of_bounds, "the dimension \"", axis->name, "\" spans more bytes than memory holds");
  }
  return extent;
}

TableState::Memory memory_of(const Slice& slice) {
  RegionState* region = RegionState::of(slice.detail_region());
  if (region == nullptr) return {};
  return {Ref<Counted>{region}, region->size(), region->location()};
}

TableState::Memory memory_of(const RemoteSlice& slice) {
  const RemoteState* region = RemoteState::of(slice.detail_region());
  if (region == nullptr) return {};
  return {Ref<Counted>{slice.detail_region()}, region->size, region->location};
}

}  // namespace

void TableState::set_shape(std::vector<Axis> shape, std::uint64_t size_of_page) {
  if (size_of_page == 0) refuse_table(Errc::invalid_argument, "it has pages of 0 bytes");
  check_names(shape);
  // A product that wraps gives a stride which the check of the extent refuses.
  std::uint64_t packed = size_of_page;
  for (std::size_t index = shape.size(); index-- != 0;) {
    Axis& axis = shape[index];
    if (axis.stride == 0) axis.stride = packed;
    packed = axis.stride * axis.size;
  }
  tensor_extent = checked_extent(shape, size_of_page);
  axes = std::move(shape);
  page_size = size_of_page;
}

void TableState::add_tensor(const Memory& memory, std::uint64_t offset, std::uint64_t size) {
  if (memory.region && size < tensor_extent) {
    refuse_table(Errc::out_of_bounds, "tensor ", runs.size(), " has ", size, " bytes, but its dimensions span ",
                 tensor_extent);
  }
  // A granted index may repeat, so pages that fit in memory can still be too many.
  const auto times = [](double count, const Axis& axis) { return count * static_cast<double>(axis.size); };
  if (std::accumulate(axes.begin(), axes.end(), static_cast<double>(runs.size() + 1), times) > 0x1p62)
    refuse_table(Errc::limit_exceeded, "it has more pages than can be numbered");
  add_run(memory, offset, size, {.page_size = tensor_extent, .stride = tensor_extent, .count = 1});
}

void TableState::add_run(const Memory& memory, std::uint64_t offset, std::uint64_t size, Run run) {
  const auto refuse = [&](Errc code, const auto&... parts) {
    refuse_table(code, has_shape() ? "tensor " : "run ", runs.size(), " ", parts...);
  };
  if (!memory.region) refuse(Errc::invalid_argument, "has no region");
  if (run.page_size == 0) refuse(Errc::invalid_argument, "has pages of 0 bytes");
  if (run.count > 1 && run.stride < run.page_size) {
    refuse(Errc::invalid_argument, "has a stride of ", run.stride, ", so its ", run.page_size,
           "-byte pages would overlap");
  }
  if (!fits(offset, size, memory.size))
    refuse(Errc::out_of_bounds, "asks for ", size, " bytes at offset ", offset, " of a ", memory.size, "-byte region");
  std::uint64_t last_offset = 0;
  if (run.count != 0 &&
      (__builtin_mul_overflow(run.count - 1, run.stride, &last_offset) || !fits(last_offset, run.page_size, size))) {
    refuse(Errc::out_of_bounds, "has ", run.count, " pages of ", run.page_size, " bytes, ", run.stride,
           " apart, which do not fit in ", size, " bytes");
  }
  if (run.count > INT64_MAX - pages) refuse(Errc::limit_exceeded, "has more pages than can be numbered");
  if (!runs.empty() && !memory.location.mixes_with(location))
    refuse(Errc::mixed_memory, "lies in ", memory.location.name(), ", but the earlier ones in ", location.name());

  const auto [place, is_new] = region_places_.try_emplace(memory.region.get(), regions.size());
  if (is_new) regions.push_back(memory.region);
  run.region = place->second;
  run.offset = offset;
  run.first_page = pages;
  runs.push_back(run);
  pages += run.count;
  location = memory.location;
}

std::size_t TableState::run_of(std::uint64_t page) const noexcept {
  const auto run = std::ranges::partition_point(runs, [&](const Run& at) { return at.first_page + at.count <= page; });
  return static_cast<std::size_t>(run - runs.begin());
}

std::uint64_t TableState::size() const noexcept {
  std::uint64_t size = granted_pages.empty() ? pages : granted_pages.size();
  for (const Axis& axis : axes) size *= axis.size;
  return size;
}

std::vector<Dimension> TableState::dimensions() const {
  if (!granted_pages.empty()) return {{std::string{page_dimension}, granted_pages.size()}};
  std::vector<Dimension> all{{std::string{tensor_dimension}, runs.size()}};
  all.insert(all.end(), axes.begin(), axes.end());
  if (has_shape()) return all;
  const Run shortest = runs.empty() ? Run{} : std::ranges::min(runs, {}, &Run::count);
  all.push_back({std::string{page_dimension}, shortest.count, shortest.stride});
  return all;
}

}  // namespace detail

using detail::TableState;

template <class SliceType>
BasicPageTable<SliceType>::BasicPageTable(std::span<const SliceType> tensors, std::vector<Dimension> dimensions,
                                          std::size_t page_size)
    : state_(std::make_shared<TableState>()) {
  std::vector<TableState::Axis> axes;
  axes.reserve(dimensions.size());
  for (Dimension& dimension : dimensions) {
    if (dimension.size == 0)
      detail::refuse_table(Errc::invalid_argument, "dimension ", axes.size(), " has a size of 0");
    axes.push_back({std::move(dimension)});
  }
  state_->set_shape(std::move(axes), page_size);
  if (tensors.empty()) detail::refuse_table(Errc::invalid_argument, "it has no tensors");
  for (const SliceType& tensor : tensors) state_->add_tensor(detail::memory_of(tensor), tensor.offset(), tensor.size());
}

template <class SliceType>
BasicPageTable<SliceType>& BasicPageTable<SliceType>::add(const SliceType& memory, std::size_t page_size,
                                                          std::size_t stride, std::size_t count) {
  if (state_ && (state_->has_shape() || !state_->granted_pages.empty()))
    detail::refuse_table(Errc::invalid_argument, "runs cannot be added to a table that has dimensions or was granted");
  // Copies of the table, and transfers that are under way, keep the state that they had.
  if (state_.use_count() != 1) state_ = state_ ? std::make_shared<TableState>(*state_) : std::make_shared<TableState>();
  state_->add_run(detail::memory_of(memory), memory.offset(), memory.size(),
                  {.page_size = page_size, .stride = stride, .count = count});
  return *this;
}

template <class SliceType>
std::size_t BasicPageTable<SliceType>::size() const noexcept {
  return state_ ? state_->size() : 0;
}

template <class SliceType>
bool BasicPageTable<SliceType>::has_dimensions() const noexcept {
  return state_ && state_->has_shape();
}

template <class SliceType>
std::vector<Dimension> BasicPageTable<SliceType>::dimensions() const {
  return state_ ? state_->dimensions() : TableState{}.dimensions();
}

template <class SliceType>
std::vector<std::byte> BasicPageTable<SliceType>::key() const
  requires std::same_as<SliceType, Slice>
{
  const TableState empty;
  const TableState& table = state_ ? *state_ : empty;
  std::vector<Key> keys;
  for (const detail::Ref<detail::Counted>& held : table.regions) {
    const detail::RegionState& region = *detail::RegionState::of(held.get());
    if (region.is_released()) detail::refuse_table(Errc::invalid_argument, "one of its regions was released");
    keys.push_back(region.key());
  }
  return detail::encode_table(table, keys);
}

template class BasicPageTable<Slice>;
template class BasicPageTable<RemoteSlice>;

}  // namespace weft
