// The list of what one copy holds, and the rules that keep every name in it inside the copy.
#pragma once

#include <string>
#include <vector>

#include "cp/link.hpp"

namespace weft::apps::cp {

inline constexpr std::ptrdiff_t max_depth = 200;

enum class Kind : std::uint64_t { file, folder, link };

struct Entry {
  std::string path;  ///< Empty for the top, and "/a/b" below it.
  Kind kind = Kind::file;
  std::uint64_t mode = 0644;
  std::uint64_t size = 0;
  std::uint64_t modified_s = 0;
  std::uint64_t modified_ns = 0;
  bool sparse = false;
  std::string link = {};  ///< What a symbolic link points to.

  friend bool operator==(const Entry&, const Entry&) = default;
};

/// The data of a copy is the content of these files, back to back. A folder comes before what it holds.
struct Manifest {
  std::string name;  ///< Of the top.
  std::vector<Entry> entries;

  [[nodiscard]] std::uint64_t size() const;
  [[nodiscard]] Letter to_letter() const;
  /// Believes nothing: throws unless the entries form a tree that leads nowhere else.
  static Manifest from_letter(Letter letter);
};

/// Whether it names one entry of a folder, and so is not "..", say.
bool is_plain_name(std::string_view name);
/// Whether a symbolic link ends inside the copy, given that all its other links do.
bool stays_inside(const Entry& link);
/// The parts between slashes, without "" and ".".
std::vector<std::string> parts_of(std::string_view path);

}  // namespace weft::apps::cp
