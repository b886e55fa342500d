// What stands behind a page table, local or remote. It is checked as it is built, and transfers rely on that.
#pragma once

#include <weft/page_table.hpp>

#include <unordered_map>

#include "engine/memory/region_state.hpp"

namespace weft::detail {

inline constexpr std::string_view tensor_dimension = "tensor";
inline constexpr std::string_view page_dimension = "page";

struct TableState {
  /// A `RegionState` or a `RemoteState`, with what a table needs to know of it.
  struct Memory {
    Ref<Counted> region;
    std::uint64_t size = 0;
    Location location;
  };
  /// A run of pages. In a table with dimensions it is one whole tensor, as a single page.
  struct Run {
    std::uint32_t region = 0;  ///< Its place in `regions`.
    std::uint64_t offset = 0;
    std::uint64_t page_size = 0;
    std::uint64_t stride = 0;
    std::uint64_t first_page = 0;
    std::uint64_t count = 0;

    [[nodiscard]] std::uint64_t extent() const noexcept { return count == 0 ? 0 : (count - 1) * stride + page_size; }
    [[nodiscard]] bool is_like(const Run& other) const noexcept {
      return page_size == other.page_size && stride == other.stride;
    }
  };
  struct Axis : Dimension {
    /// In a granted table, the owner's index for each index. Empty if they are the same.
    std::vector<std::uint32_t> granted{};
  };

  // These three throw.
  /// Comes before any tensor.
  void set_shape(std::vector<Axis> shape, std::uint64_t size_of_page);
  /// `offset` and `size` are of a slice of `memory`.
  void add_tensor(const Memory& memory, std::uint64_t offset, std::uint64_t size);
  void add_run(const Memory& memory, std::uint64_t offset, std::uint64_t size, Run run);

  [[nodiscard]] bool has_shape() const noexcept { return page_size != 0; }
  /// The place in `runs` of the run that holds a page. The number is below `pages`.
  [[nodiscard]] std::size_t run_of(std::uint64_t page) const noexcept;
  /// How many pages a caller can choose from.
  [[nodiscard]] std::uint64_t size() const noexcept;
  [[nodiscard]] std::vector<Dimension> dimensions() const;

  std::vector<Ref<Counted>> regions;  ///< Each once.
  std::vector<Run> runs;
  std::uint64_t pages = 0;  ///< Of all runs.
  Location location;

  // For a table with dimensions.
  std::vector<Axis> axes;
  std::uint64_t page_size = 0;
  std::uint64_t tensor_extent = 0;

  /// In a table of runs that was granted by page number, the page of the runs for each number.
  std::vector<std::uint64_t> granted_pages;

 private:
  std::unordered_map<const Counted*, std::uint32_t> region_places_;
};

/// A table as bytes, which a peer imports. `keys` stand for its regions, which are not looked at.
std::vector<std::byte> encode_table(const TableState& table, std::span<const Key> keys);
/// Throws `Errc::invalid_key`.
RemotePageTable import_table(Bytes bytes);

}  // namespace weft::detail
