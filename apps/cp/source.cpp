// Listing a tree, and reading its files one after the other.
#include "cp/source.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <stdexcept>

#include "common/stop.hpp"

namespace weft::apps::cp {
namespace {

std::array<std::uint64_t, 4> stamp_of(const struct stat& facts) {
  // A workshop that comes or goes changes its folder's times. What a folder holds is compared instead.
  if (S_ISDIR(facts.st_mode)) return {facts.st_dev, facts.st_ino};
  return {facts.st_dev, facts.st_ino, static_cast<std::uint64_t>(facts.st_ctim.tv_sec),
          static_cast<std::uint64_t>(facts.st_ctim.tv_nsec)};
}

bool is_hole(int file, std::uint64_t offset, std::size_t size) {
  const off_t next_data = lseek(file, static_cast<off_t>(offset), SEEK_DATA);
  return next_data < 0 ? errno == ENXIO : std::cmp_greater_equal(next_data, offset + size);
}

/// The files of /proc, for one, claim to be empty.
bool has_a_byte(int folder, const std::string& name, int how) {
  const File file{openat(folder, name.c_str(), how | O_NONBLOCK | O_NOCTTY)};
  std::array<std::byte, 1> first{};
  return file && read_at(*file, first, 0) > 0;
}

}  // namespace

Source::Source(Place place, std::string name, bool follow_links, std::set<std::uint64_t> others)
    : place_(std::move(place)), follow_links_(follow_links) {
  listing_.manifest.name = std::move(name);
  list(listing_, *place_.folder, place_.name, "");
  others.insert(identity_of(*place_.folder, place_.name, AT_SYMLINK_NOFOLLOW));
  listing_.manifest.sources = std::move(others);
  if (const Entry* link = manifest().link_out()) {
    throw std::runtime_error{"cannot copy " + in_quotes(place_.shown + link->path) +
                             ": the symbolic link leads out of the copy. With -L, a local source's links are followed"};
  }
}

void Source::list(Listing& listing, int folder, const std::string& name, const std::string& path) const {
  throw_if_stop_requested();
  const std::string shown = place_.shown + path;
  const auto refuse = [&](const char* why) {
    throw std::runtime_error{"cannot copy " + in_quotes(shown) + ": " + why};
  };
  struct stat facts{};
  checked(fstatat(folder, name.c_str(), &facts, follow_links_ ? 0 : AT_SYMLINK_NOFOLLOW), "copy", shown);
  Entry entry{.path = path,
              .mode = plain_mode(folder, name, facts.st_mode),
              .modified_s = static_cast<std::uint64_t>(facts.st_mtim.tv_sec),
              .modified_ns = static_cast<std::uint64_t>(facts.st_mtim.tv_nsec)};
  const int how = O_RDONLY | O_CLOEXEC | (follow_links_ ? 0 : O_NOFOLLOW);
  if (S_ISREG(facts.st_mode)) {
    if (facts.st_size == 0 && has_a_byte(folder, name, how)) refuse("it holds more than its size says");
    entry.size = static_cast<std::uint64_t>(facts.st_size);
    entry.sparse = facts.st_blocks * 512 < facts.st_size;
  } else if (S_ISDIR(facts.st_mode)) {
    entry.kind = Kind::folder;
    if (std::ranges::count(path, '/') >= max_depth) refuse("it lies too deep");
  } else if (S_ISLNK(facts.st_mode)) {
    entry.kind = Kind::link;
    std::array<char, PATH_MAX> text{};
    entry.link.assign(text.data(), checked(readlinkat(folder, name.c_str(), text.data(), text.size()), "read", shown));
  } else {
    refuse("it is no file, folder or symbolic link");
  }
  listing.manifest.entries.push_back(std::move(entry));
  listing.stamps.push_back(stamp_of(facts));

  if (!S_ISDIR(facts.st_mode)) return;
  const File inside{checked(openat(folder, name.c_str(), how | O_DIRECTORY), "open", shown)};
  const std::string prefix = path + '/';
  for (const std::string& child : names_in(*inside, shown)) {
    const bool is_workshop = Workshop::is_reserved(child) && (open_folder(*inside, child) || errno != ENOTDIR);
    if (!is_workshop) list(listing, *inside, child, prefix + child);
  }
}

void Source::read(std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    if (left_ == 0) open_next_with_data();
    const Entry& entry = manifest().entries[next_ - 1];
    const std::span piece = bytes.first(std::min<std::uint64_t>(bytes.size(), left_));
    if (entry.sparse && is_hole(*file_, offset_, piece.size())) {
      std::memset(piece.data(), 0, piece.size());  // Reading it would fill the page cache with zeros.
    } else {
      const ssize_t got = read_at(*file_, piece, offset_);
      if (got < 0) throw_errno("read", place_.shown + entry.path);
      if (std::cmp_less(got, piece.size())) throw_changed(entry.path);
    }
    offset_ += piece.size();
    left_ -= piece.size();
    bytes = bytes.subspan(piece.size());
  }
}

void Source::open_next_with_data() {
  while (manifest().entries.at(next_).size == 0) ++next_;
  const Entry& entry = manifest().entries[next_];
  const std::string shown = place_.shown + entry.path;
  // Whatever the path leads to by now, nothing is read unless it is the very file that was listed.
  file_ = File{
      checked(openat(*place_.folder, (place_.name + entry.path).c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC),
              "open", shown)};
  struct stat facts{};
  checked(fstat(*file_, &facts), "open", shown);
  if (stamp_of(facts) != listing_.stamps[next_]) throw_changed(entry.path);
  constexpr std::uint64_t usual_read_ahead = 128 << 10;
  if (entry.size > usual_read_ahead) posix_fadvise(*file_, 0, 0, POSIX_FADV_SEQUENTIAL);
  offset_ = 0;
  left_ = entry.size;
  ++next_;
}

void Source::require_unchanged() const {
  Listing now;
  list(now, *place_.folder, place_.name, "");
  const std::vector<Entry>& before = manifest().entries;
  for (std::size_t index = 0; index < std::min(before.size(), now.stamps.size()); ++index) {
    const Entry& entry = now.manifest.entries[index];
    // The stamps vouch for the rest.
    if (entry.path != before[index].path || entry.mode != before[index].mode || entry.size != before[index].size ||
        now.stamps[index] != listing_.stamps[index]) {
      throw_changed(before[index].path);
    }
  }
  if (now.stamps.size() != before.size()) throw_changed("");
}

void Source::throw_changed(const std::string& path) const {
  throw std::runtime_error{in_quotes(place_.shown + path) + " changed while it was being copied"};
}

}  // namespace weft::apps::cp
