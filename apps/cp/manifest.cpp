// Writing a manifest, and reading one from a peer that may lie.
#include "cp/manifest.hpp"

#include <algorithm>
#include <climits>
#include <set>
#include <stdexcept>

#include "common/file.hpp"

namespace weft::apps::cp {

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

bool stays_inside(const Entry& link) {
  // ".." may only lead the way. After a name, which may be a link itself, it could end anywhere.
  const std::vector<std::string> parts = parts_of(link.link);
  const auto names = std::ranges::find_if(parts, is_plain_name);
  const std::ptrdiff_t folders_above = std::ranges::count(link.path, '/') - 1;
  return !link.link.empty() && !link.link.starts_with('/') && link.link.find('\0') == std::string::npos &&
         names - parts.begin() <= folders_above && std::all_of(names, parts.end(), is_plain_name);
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
    require(std::ranges::count(path, '/') <= max_depth, entry.path, "it lies too deep");
    require(entry.kind == Kind::file || (entry.kind <= Kind::link && entry.size == 0), entry.path,
            "it is no file, folder or link");
    require(entry.kind != Kind::link || stays_inside(entry), entry.path, "the link leads out of the copy");
    if (entry.kind == Kind::folder) folders.insert(entry.path);
    manifest.entries.push_back(std::move(entry));
  }
  require(!manifest.entries.empty(), "", "it has no entries");
  return manifest;
}

}  // namespace weft::apps::cp
