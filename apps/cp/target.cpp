// Inside the workshop everything is created anew, in folders that this code has just made: no path meets a link.
#include "cp/target.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <ranges>
#include <stdexcept>

#include "common/stop.hpp"

namespace weft::apps::cp {
namespace {

constexpr const char* draft = "copy";  // The top's name in the workshop.

/// With more entries than this, one sync of the file system takes less time than one for each.
constexpr std::size_t most_single_syncs = 128;
constexpr std::size_t block_size = 4096;      // The smallest hole.
constexpr std::uint64_t writeback = 4 << 20;  // Less is better left for the kernel to gather.

bool is_all_zero(std::span<const std::byte> bytes) {
  return bytes[0] == std::byte{0} && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0;
}

std::array<timespec, 2> times_of(const Entry& entry) {
  return {{{0, UTIME_OMIT}, {static_cast<time_t>(entry.modified_s), static_cast<long>(entry.modified_ns)}}};
}

Place choose_place(Place given, Naming naming, const Manifest& manifest) {
  const std::string& name = manifest.name;
  if (naming == Naming::slash) naming = manifest.entries[0].kind == Kind::folder ? Naming::as_cp : Naming::folder;
  File inside = naming == Naming::exact ? File{} : open_folder(*given.folder, given.name);
  if (inside) return {std::move(inside), name, given.shown.empty() ? name : given.shown + '/' + name};
  if (naming == Naming::folder || (naming == Naming::as_cp && errno == EACCES)) throw_errno("copy into", given.shown);
  if (given.name == ".") throw std::runtime_error{"with -T, name the copy"};
  given.folder = open_folder(*given.folder, ".");
  if (!given.folder) throw_errno("open the folder of", given.shown);
  return given;
}

}  // namespace

Target::Target(Place place, Wishes wishes, const Manifest& manifest)
    : place_(choose_place(std::move(place), wishes.naming, manifest)),
      replacing_(wishes.replacing),
      entries_(manifest.entries),
      sources_(manifest.sources) {
  Workshop::require_unreserved(place_.name);
  Workshop::sweep(*place_.folder);
  is_taken();
  if (entries_[0].kind == Kind::file && access("/proc/self/fd", F_OK) == 0) {
    nameless_ = File{openat(*place_.folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600)};
  }
  if (!nameless_) workshop_.emplace(place_);
}

/// Throws if what has the name may not be replaced.
bool Target::is_taken() {
  struct stat old{};
  if (fstatat(*place_.folder, place_.name.c_str(), &old, AT_SYMLINK_NOFOLLOW) != 0) {
    if (errno != ENOENT) throw_errno("create", shown());
    return false;
  }
  const auto refuse = [this](const char* why) { throw std::runtime_error{in_quotes(shown()) + why}; };
  const bool is_file = entries_[0].kind == Kind::file;
  if (replacing_ == Replacing::nothing) refuse(" exists, and -n keeps it");
  if (is_file && S_ISDIR(old.st_mode)) refuse(" is a folder, which a file never replaces");
  if (!S_ISREG(old.st_mode) && !S_ISDIR(old.st_mode) && !S_ISLNK(old.st_mode)) refuse(" is a special file");
  if (replacing_ != Replacing::anything && !(is_file && S_ISREG(old.st_mode))) {
    refuse(" exists. With --replace the copy takes its place, and all that it holds is deleted");
  }
  survey_old(*place_.folder, place_.name, "");
  return true;
}

/// Notes the rights of what is to be replaced, and throws if more would go with it than the user can have meant.
void Target::survey_old(int folder, const std::string& name, const std::string& path) {
  throw_if_stop_requested();
  const auto refuse = [&](const char* why) {
    throw std::runtime_error{"cannot replace " + in_quotes(shown()) + ": " + in_quotes(shown() + path) + why};
  };
  constexpr int how = AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT;
  struct statx old{};
  struct statx above{};
  if (statx(folder, name.c_str(), how, STATX_BASIC_STATS, &old) != 0) return;
  // Before Linux 5.8 only the device tells of a mount. It also tells of a subvolume.
  const bool is_folder = S_ISDIR(old.stx_mode);
  const bool is_elsewhere = is_folder && statx(folder, "", AT_EMPTY_PATH, 0, &above) == 0 &&
                            (old.stx_dev_major != above.stx_dev_major || old.stx_dev_minor != above.stx_dev_minor);
  if (is_elsewhere || (old.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0) refuse(" is a mounted volume");
  const std::uint64_t identity = identity_of(folder, name, how);
  if (!path.empty() && identity != 0 && sources_.contains(identity)) refuse(" in it is a source of this command");
  if (!S_ISLNK(old.stx_mode)) old_rights_[path] = {plain_mode(folder, name, old.stx_mode), old.stx_gid};
  const File inside = is_folder ? open_folder(folder, name) : File{};
  if (!inside) return;
  const std::string prefix = path + '/';
  for (const std::string& child : names_in(*inside, shown() + path)) survey_old(*inside, child, prefix + child);
}

/// Nobody but the owner gets a right that they did not have to what is replaced.
mode_t Target::mode_for(int file, const Entry& entry) const {
  const auto mode = static_cast<mode_t>(entry.mode & (ACCESSPERMS | S_ISVTX));
  const auto found = old_rights_.find(entry.path);
  if (found == old_rights_.end()) return mode;
  const Rights& old = found->second;
  struct stat facts{};
  check(fstat(file, &facts), "set the mode of", entry);
  const mode_t for_group = (facts.st_gid == old.group ? old.mode : old.mode & (old.mode << 3U)) & S_IRWXG;
  return (mode & (S_ISVTX | S_IRWXU | for_group | (old.mode & S_IRWXO))) | (old.mode & S_ISVTX);
}

void Target::check(long result, const char* doing, const Entry& entry) const {
  if (result < 0) throw_errno(doing, shown() + entry.path);
}

void Target::create_until_data_is_due() {
  while (!file_ && next_ < entries_.size()) {
    throw_if_stop_requested();
    const Entry& entry = entries_[next_++];
    const std::string path = draft + entry.path;
    if (entry.kind == Kind::folder) {
      check(mkdirat(**workshop_, path.c_str(), 0700), "create", entry);
    } else if (entry.kind == Kind::link) {
      check(symlinkat(entry.link.c_str(), **workshop_, path.c_str()), "create", entry);
      check(utimensat(**workshop_, path.c_str(), times_of(entry).data(), AT_SYMLINK_NOFOLLOW), "date", entry);
    } else {
      file_ = File{nameless_ ? fcntl(*nameless_, F_DUPFD_CLOEXEC, 0)
                             : openat(**workshop_, path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)};
      check(*file_, "create", entry);
      offset_ = 0;
      if (entry.size == 0) finish(*std::exchange(file_, File{}), entry);
    }
  }
}

void Target::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    create_until_data_is_due();
    const Entry& entry = entries_[next_ - 1];
    const std::span piece = bytes.first(std::min<std::uint64_t>(bytes.size(), entry.size - offset_));
    if (entry.sparse) {
      write_around_zeros(piece, entry);
    } else {
      check(write_at(*file_, piece, offset_), "write", entry);
      // The disk starts on each whole stretch now, and not at the sync.
      const std::uint64_t from = offset_ / writeback * writeback, to = (offset_ + piece.size()) / writeback * writeback;
      if (to != from)
        sync_file_range(*file_, static_cast<off_t>(from), static_cast<off_t>(to - from), SYNC_FILE_RANGE_WRITE);
    }
    offset_ += piece.size();
    bytes = bytes.subspan(piece.size());
    if (offset_ == entry.size) finish(*std::exchange(file_, File{}), entry);
  }
}

/// Leaves a hole for each block that is all zero.
void Target::write_around_zeros(std::span<const std::byte> piece, const Entry& entry) const {
  std::size_t start = 0;  // Of the bytes that are yet to be written.
  for (std::size_t at = 0, end = 0; at < piece.size(); at = end) {
    end = std::min(piece.size(), at + block_size - (offset_ + at) % block_size);
    if (!is_all_zero(piece.subspan(at, end - at))) continue;
    check(write_at(*file_, piece.subspan(start, at - start), offset_ + start), "write", entry);
    start = end;
  }
  check(write_at(*file_, piece.subspan(start), offset_ + start), "write", entry);
}

void Target::finish(int file, const Entry& entry) const {
  if (entry.sparse) check(ftruncate(file, static_cast<off_t>(entry.size)), "write", entry);
  // A folder cannot be moved unless its owner may write to it. `commit` takes that back.
  const mode_t to_move = entry.path.empty() && entry.kind == Kind::folder ? S_IWUSR : 0;
  check(fchmod(file, mode_for(file, entry) | to_move), "set the mode of", entry);
  check(futimens(file, times_of(entry).data()), "date", entry);
  if (entries_.size() <= most_single_syncs) check(fsync(file), "sync", entry);
  check(close(fcntl(file, F_DUPFD_CLOEXEC, 0)), "write", entry);  // NFS reports a failed write when it is closed.
}

bool Target::commit() {
  create_until_data_is_due();
  const Entry& top = entries_[0];
  File folder;  // In the end, the top.
  for (const Entry& entry : std::views::reverse(entries_)) {
    if (entry.kind != Kind::folder) continue;
    folder = open_folder(**workshop_, draft + entry.path);
    check(*folder, "open", entry);
    finish(*folder, entry);
  }
  if (entries_.size() > most_single_syncs) check(syncfs(**workshop_), "sync", top);
  throw_if_stop_requested();
  if (nameless_) {
    const std::string path = "/proc/self/fd/" + std::to_string(*nameless_);
    check(linkat(AT_FDCWD, path.c_str(), *workshop_.emplace(place_), draft, AT_SYMLINK_FOLLOW), "create", top);
    check(fsync(*nameless_), "sync", top);  // Its count of links.
  }

  const bool replaces = is_taken();
  const unsigned how = !replaces ? RENAME_NOREPLACE : folder ? RENAME_EXCHANGE : 0;
  int renamed = renameat2(**workshop_, draft, *place_.folder, place_.name.c_str(), how);
  if (renamed != 0 && errno == EINVAL) {  // NFS, for one, knows neither flag.
    if (replaces) throw std::runtime_error{"this file system cannot replace " + in_quotes(shown()) + " in one step"};
    renamed = renameat(**workshop_, draft, *place_.folder, place_.name.c_str());
  }
  check(renamed, "create", top);
  if (folder && (top.mode & S_IWUSR) == 0) check(fchmod(*folder, mode_for(*folder, top)), "set the mode of", top);
  check(fsync(*place_.folder), "sync the folder that now holds", top);
  if (!remove_tree(**workshop_, draft)) {
    throw std::runtime_error{in_quotes(shown()) +
                             " was replaced, but not all that it held could be deleted. The rest is in " +
                             in_quotes(workshop_->name()) + " beside it"};
  }
  workshop_.reset();
  return replaces;
}

}  // namespace weft::apps::cp
