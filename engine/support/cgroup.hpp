// Finds the files that hold this process's limits in a container.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace weft::detail {

/// The folders of this process's cgroups and of their visible ancestors, in version 2 and in the version 1 hierarchy
/// that has `controller`. `root` is put before every path.
std::vector<std::string> cgroup_folders(std::string_view controller, const std::string& root = {});

/// The number at `index` among a file's words. Nothing if there is none, as for "max" or "-1".
std::optional<std::uint64_t> number_in_file(const std::string& path, std::size_t index = 0);
/// The same for the word that follows `label`.
std::optional<std::uint64_t> number_after(const std::vector<std::string>& words, const std::string& label);

}  // namespace weft::detail
