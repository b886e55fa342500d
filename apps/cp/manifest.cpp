// Writing a manifest, and reading one from a peer that may lie.
#include "cp/manifest.hpp"

#include <algorithm>
#include <climits>
#include <map>
#include <stdexcept>

#include "common/file.hpp"

namespace weft::apps::cp {
namespace {

/// Follows a copy's links as the kernel will, each of them once.
class LinkFollower {
 public:
  explicit LinkFollower(const std::vector<Entry>& entries) {
    for (const Entry& entry : entries) by_path_.emplace(entry.path, &entry);
  }

  /// The folder that an entry is or leads to, or null. From anything else ".." could lead anywhere, so it counts as
  /// out.
  const Entry* folder_at(const Entry* entry, int depth = 0) {
    if (entry == nullptr || entry->kind == Kind::file || depth > longest_chain) return nullptr;
    if (entry->kind == Kind::folder) return entry;
    const auto [known, is_new] = ends_.try_emplace(entry);
    if (!is_new) return known->second;
    const Entry* at = above(entry);
    const std::string& text = entry->link;
    if (at == nullptr || text.empty() || text.starts_with('/') || text.find('\0') != std::string::npos) out = entry;
    for (const std::string& part : parts_of(text)) {
      if (part == "..") {
        at = above(at);
        if (at == nullptr) out = entry;
      } else if (at != nullptr) {
        at = folder_at(find(at->path + '/' + part), depth + 1);
      }
      if (out != nullptr) break;
    }
    return known->second = at;
  }

  const Entry* out = nullptr;

 private:
  static constexpr int longest_chain = 40;  // As in Linux.

  [[nodiscard]] const Entry* find(std::string_view path) const {
    const auto found = by_path_.find(path);
    return found != by_path_.end() ? found->second : nullptr;
  }
  const Entry* above(const Entry* entry) const {
    return entry == nullptr || entry->path.empty() ? nullptr : find(entry->path.substr(0, entry->path.rfind('/')));
  }

  std::map<std::string_view, const Entry*> by_path_;
  std::map<const Entry*, const Entry*> ends_;
};

}  // namespace

bool is_plain_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." && name.find_first_of("/\0", 0, 2) == std::string_view::npos;
}

std::vector<std::string> parts_of(std::string_view path) {
  std::vector<std::string> parts;
  while (!path.empty()) {
    const std::string_view part = path.substr(0, path.find('/'));
    if (!part.empty() && part != ".") parts.emplace_back(part);
    path.remove_prefix(std::min(path.size(), part.size() + 1));
  }
  return parts;
}

const Entry* Manifest::link_out() const {
  LinkFollower links{entries};
  for (const Entry& entry : entries) links.folder_at(&entry);
  return links.out;
}

std::uint64_t Manifest::size() const {
  std::uint64_t sum = 0;
  for (const Entry& entry : entries) {
    if (entry.size > LLONG_MAX - sum) throw std::runtime_error{"the copy is too large"};
    sum += entry.size;
  }
  return sum;
}

Letter Manifest::to_letter() const {
  Letter letter;
  letter.add(name).add(entries.size());
  for (const Entry& entry : entries) {
    letter.add(entry.path).add(static_cast<std::uint64_t>(entry.kind)).add(entry.mode).add(entry.size);
    letter.add(entry.modified_s).add(entry.modified_ns).add(entry.sparse).add(entry.link);
  }
  letter.add(sources.size());
  for (const std::uint64_t source : sources) letter.add(source);
  return letter;
}

Manifest Manifest::from_letter(Letter letter) {
  Manifest manifest{letter.take_text(), {}};
  std::set<std::string, std::less<>> folders;
  const auto require = [&](bool condition, const std::string& path, const char* otherwise) {
    if (!condition) throw std::runtime_error{"refusing " + in_quotes(manifest.name + path) + ": " + otherwise};
  };
  require(is_plain_name(manifest.name), "", "it is not a plain name");
  for (std::uint64_t left = letter.take_number(); left > 0; --left) {
    Entry entry{letter.take_text(),   Kind{letter.take_number()}, letter.take_number(),      letter.take_number(),
                letter.take_number(), letter.take_number(),       letter.take_number() != 0, letter.take_text()};
    const std::string_view path = entry.path;
    const std::size_t slash = path.rfind('/');
    const bool is_placed = manifest.entries.empty()
                               ? path.empty()
                               : slash != std::string_view::npos && folders.contains(path.substr(0, slash)) &&
                                     is_plain_name(path.substr(slash + 1));
    require(is_placed, entry.path, "it is not a plain name in a folder of the copy");
    require(std::ranges::count(path, '/') <= max_depth && path.size() < PATH_MAX, entry.path, "it lies too deep");
    require(entry.kind == Kind::file || (entry.kind <= Kind::link && entry.size == 0), entry.path,
            "it is no file, folder or link");
    if (entry.kind == Kind::folder) folders.insert(entry.path);
    manifest.entries.push_back(std::move(entry));
  }
  require(!manifest.entries.empty(), "", "it has no entries");
  if (const Entry* link = manifest.link_out()) require(false, link->path, "the link leads out of the copy");
  for (std::uint64_t left = letter.take_number(); left > 0; --left) manifest.sources.insert(letter.take_number());
  return manifest;
}

}  // namespace weft::apps::cp
