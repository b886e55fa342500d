// The file or folder that is copied: its manifest, and its content as one stream.
#pragma once

#include <array>

#include "cp/folders.hpp"
#include "cp/manifest.hpp"

namespace weft::apps::cp {

/// Each function throws if it finds that the source has changed.
class Source {
 public:
  /// `name` is what the copy is called, unless the target says otherwise. `others` are for `Manifest::sources`.
  Source(Place place, std::string name, bool follow_links, std::set<std::uint64_t> others = {});

  [[nodiscard]] const Manifest& manifest() const { return listing_.manifest; }
  /// Fills `bytes` with what comes next.
  void read(std::span<std::byte> bytes);
  /// Looks at everything again, for what was changed, added or removed after it had been read.
  void require_unchanged() const;

 private:
  /// Device, inode, and the time of the last change, which no program can set back.
  using Stamp = std::array<std::uint64_t, 4>;
  struct Listing {
    Manifest manifest;
    std::vector<Stamp> stamps;
  };

  void list(Listing& listing, int folder, const std::string& name, const std::string& path) const;
  void open_next_with_data();
  [[noreturn]] void throw_changed(const std::string& path) const;

  Place place_;
  bool follow_links_;
  Listing listing_;
  std::size_t next_ = 0;  // The entry after that of `file_`.
  File file_;
  std::uint64_t offset_ = 0;
  std::uint64_t left_ = 0;
};

}  // namespace weft::apps::cp
