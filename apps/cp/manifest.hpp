// The list of what one copy holds, and the rules that keep every name in it inside the copy.
#pragma once

#include <set>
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
};

/// The data of a copy is the content of these files, back to back. A folder comes before what it holds.
struct Manifest {
  std::string name;  ///< Of the top.
  std::vector<Entry> entries;
  /// The `identity_of` each source of the command. None may lie in a folder that the copy replaces.
  std::set<std::uint64_t> sources = {};

  [[nodiscard]] std::uint64_t size() const;
  /// A symbolic link that leads out of the copy, or null.
  [[nodiscard]] const Entry* link_out() const;
  [[nodiscard]] Letter to_letter() const;
  /// Believes nothing: throws unless the entries form a tree that leads nowhere else.
  static Manifest from_letter(Letter letter);
};

/// Whether it names one entry of a folder, and so is not "..", say.
bool is_plain_name(std::string_view name);
/// The parts between slashes, without "" and ".".
std::vector<std::string> parts_of(std::string_view path);

}  // namespace weft::apps::cp
