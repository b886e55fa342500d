// What the command line asks for.
#pragma once

#include <algorithm>

#include "service/backend.hpp"

namespace weft::bench {

inline constexpr std::array<std::string_view, 3> link_names{"shm", "tcp", "veth"};

struct Options {
  /// The names that were given, of links, of kinds of work and of back ends.
  std::vector<std::string_view> links, kinds, families;
  std::uint64_t seed = 1;
  std::size_t rounds = 15;
  std::size_t run_ms = 60;
  std::size_t trials = 3;  ///< Of each contender, to find a family's best.
  std::size_t pool_mib = 512;
  bool has_huge_pages = false;
  bool lists_all = false;
  bool damages = false;
};

inline bool is_chosen(const std::vector<std::string_view>& names, std::string_view name) {
  return names.empty() || std::ranges::count(names, name) != 0;
}

}  // namespace weft::bench
