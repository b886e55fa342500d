// NIXL names memory by raw addresses. This finds the regions that they lie in.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "nixl.hpp"

namespace weft::python::nixl {

/// What one descriptor names.
struct Extent {
  /// From a `_memory.Extent`.
  static Extent of(nb::handle tuple);
  [[nodiscard]] std::string text() const;
  auto operator<=>(const Extent&) const = default;

  std::uint64_t type, device, address, length;
};

/// A view of rows of an address, a length and a device, in an array of 64-bit integers.
class Descriptors {
 public:
  Descriptors(nb::handle type, nb::handle array);
  /// Of a `nixlXferDList`.
  explicit Descriptors(nb::handle list);
  Descriptors(const Descriptors&) = delete;
  Descriptors& operator=(const Descriptors&) = delete;
  ~Descriptors() { PyBuffer_Release(&view_); }

  [[nodiscard]] std::size_t size() const noexcept {
    return static_cast<std::size_t>(view_.len) / (3 * sizeof(std::uint64_t));
  }
  Extent operator[](std::size_t row) const noexcept {
    const std::uint64_t* words = static_cast<const std::uint64_t*>(view_.buf) + 3 * row;
    return {type_, words[2], words[0], words[1]};
  }

 private:
  std::uint64_t type_;
  Py_buffer view_{};
};

/// One agent's regions, local or imported. Use it with the GIL held, which a look-up does not give up.
class AddressMap {
 public:
  /// A `weft.Slice` or a `weft.RemoteSlice` for each.
  using Regions = std::map<Extent, nb::object>;

  explicit AddressMap(std::string owner) : owner_(std::move(owner)) {}

  void add(nb::handle extent, nb::object region);
  void remove(nb::handle extent);
  [[nodiscard]] bool has(const Extent& extent) const { return regions_.contains(extent); }
  /// Changes whenever a region goes. No two maps have the same, and none has 0.
  [[nodiscard]] std::uint64_t edition() const noexcept { return edition_; }

  /// A region that holds the whole of that row.
  const Regions::value_type& find(const Descriptors& descriptors, std::size_t row) {
    return *sorted_[number_of(descriptors, row)].region;
  }
  /// The number of each row's region, as bytes, and the extent and the region that each number stands for.
  nb::tuple locate(nb::handle type, nb::handle rows);

 private:
  struct Place {
    const Regions::value_type* region;
    std::size_t furthest;  // Of the regions up to this one on its device, the one that ends last.
  };

  static std::uint64_t next_edition() noexcept;
  void sort();
  std::size_t number_of(const Descriptors& descriptors, std::size_t row);

  std::string owner_;
  Regions regions_;
  std::vector<Place> sorted_;  // Empty until it is needed.
  std::uint64_t edition_ = next_edition();
};

void require_not_empty(const Descriptors& descriptors);

}  // namespace weft::python::nixl
