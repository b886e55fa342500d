// /proc/self/cgroup names the groups, and /proc/self/mountinfo says where their hierarchies are mounted.
#include "engine/support/cgroup.hpp"

#include <algorithm>
#include <charconv>
#include <sstream>

#include "engine/support/fork.hpp"
#include "engine/support/system.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

std::optional<std::uint64_t> number_at(const std::vector<std::string>& words, std::size_t index) {
  std::uint64_t number = 0;
  if (index >= words.size()) return std::nullopt;
  const std::string& word = words[index];
  if (std::from_chars(word.data(), word.data() + word.size(), number).ec != std::errc{}) return std::nullopt;
  return number;
}

/// The words of mountinfo's lines for cgroups.
using CgroupMounts = std::vector<std::vector<std::string>>;

std::optional<CgroupMounts> read_cgroup_mounts(const std::string& root) {
  const std::optional<std::string> text = read_file(root + "/proc/self/mountinfo", 16 * mib);
  if (!text) return std::nullopt;
  std::istringstream lines{*text};
  CgroupMounts mounts;
  for (std::string line; getline(lines, line);) {
    if (line.find(" - cgroup") != std::string::npos) mounts.push_back(words_in(line));
  }
  return mounts;
}

/// A process may move to another group, but the mounts stay. A host may have thousands, so they are read once.
CgroupMounts cgroup_mounts(const std::string& root) {
  if (!root.empty()) return read_cgroup_mounts(root).value_or(CgroupMounts{});
  static constinit ProcessMutex mutex;
  auto& own = made_once([] { return std::optional<CgroupMounts>{}; });
  if (const std::scoped_lock lock{mutex}; own) return *own;
  std::optional<CgroupMounts> found = read_cgroup_mounts(root);
  const std::scoped_lock lock{mutex};
  own = std::move(found);
  return own.value_or(CgroupMounts{});
}

bool names_controller(const std::string& list, std::string_view controller) {
  return concat(",", list, ",").find(concat(",", controller, ",")) != std::string::npos;
}

/// Version 2 is the line without controllers.
std::optional<std::string> own_group(const std::string& groups, std::string_view controller) {
  std::istringstream lines{groups};
  for (std::string id, controllers, path;
       getline(lines, id, ':') && getline(lines, controllers, ':') && getline(lines, path);) {
    if (names_controller(controllers, controller)) return path == "/" ? "" : path;
  }
  return std::nullopt;
}

}  // namespace

std::vector<std::string> cgroup_folders(std::string_view controller, const std::string& root) {
  const std::string groups = read_file(root + "/proc/self/cgroup", mib).value_or("");
  std::vector<std::string> folders;
  for (const std::vector<std::string>& words : cgroup_mounts(root)) {
    if (words.size() < 10) continue;
    const bool is_v2 = words[words.size() - 3] == "cgroup2";
    if (!is_v2 && !names_controller(words.back(), controller)) continue;
    const std::optional<std::string> group = own_group(groups, is_v2 ? "" : controller);
    // A container may have only its own part of the hierarchy mounted.
    const std::string top = words[3] == "/" ? "" : words[3];
    if (!group || !(*group + "/").starts_with(top + "/")) continue;
    const std::string mount_point = root + words[4];
    for (std::string below = group->substr(top.size());; below.resize(below.rfind('/'))) {
      folders.push_back(mount_point + below);
      if (below.empty()) break;
    }
  }
  return folders;
}

std::optional<std::uint64_t> number_in_file(const std::string& path, std::size_t index) {
  return number_at(words_in(read_file(path, kib).value_or("")), index);
}

std::optional<std::uint64_t> number_after(const std::vector<std::string>& words, const std::string& label) {
  return number_at(words, static_cast<std::size_t>(std::ranges::find(words, label) - words.begin()) + 1);
}

}  // namespace weft::detail
