// A workshop's owner holds a lock on a file in it, which the kernel gives up for it when it dies.
// Workshops take the lowest free number, so that a sweep finds them without listing a folder that may be huge.
#include "cp/folders.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <algorithm>
#include <stdexcept>
#include <tuple>

#include "cp/manifest.hpp"

namespace weft::apps::cp {
namespace {

constexpr std::string_view workshop_prefix = ".weft-cp-";
constexpr const char* lock_name = "~lock";  // Last in order, so that it goes last.
constexpr unsigned always_swept = 64;       // Above that, a sweep ends at the first number that is free.

std::string workshop_name(unsigned number) { return std::string{workshop_prefix} + std::to_string(number); }

}  // namespace

File open_folder(int folder, const std::string& name) {
  return File{openat(folder, name.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)};
}

std::vector<std::string> names_in(int folder, const std::string& shown) {
  dirent** found = nullptr;
  const int count = checked(scandirat(folder, ".", &found, nullptr, nullptr), "list", shown);
  std::vector<std::string> names;
  for (dirent* entry : std::span{found, static_cast<std::size_t>(count)}) {
    if (is_plain_name(entry->d_name)) names.emplace_back(entry->d_name);
    std::free(entry);
  }
  std::free(static_cast<void*>(found));
  std::ranges::sort(names);
  return names;
}

bool remove_tree(int folder, const std::string& name) {
  if (unlinkat(folder, name.c_str(), 0) == 0 || errno == ENOENT) return true;
  if (unlinkat(folder, name.c_str(), AT_REMOVEDIR) == 0) return true;
  if (errno != ENOTEMPTY && errno != EEXIST) return false;  // A mount point gives EBUSY, whatever it holds.
  // A folder may forbid even its owner to empty it.
  std::ignore = fchmodat(folder, name.c_str(), 0700, AT_SYMLINK_NOFOLLOW);
  const File inside = open_folder(folder, name);
  if (const auto names = attempt([&] { return names_in(*inside, name); })) {
    for (const std::string& entry : *names) remove_tree(*inside, entry);
  }
  return unlinkat(folder, name.c_str(), AT_REMOVEDIR) == 0;
}

std::uint64_t identity_of(int folder, const std::string& name, int how) {
  struct statx facts{};
  if (statx(folder, name.c_str(), how, STATX_INO | STATX_CTIME | STATX_BTIME, &facts) != 0) return 0;
  const statx_timestamp time = (facts.stx_mask & STATX_BTIME) != 0 ? facts.stx_btime : facts.stx_ctime;
  return (facts.stx_ino * 0x9e37'79b9'7f4a'7c15) ^ (static_cast<std::uint64_t>(time.tv_sec) << 30U) ^ time.tv_nsec;
}

mode_t plain_mode(int folder, const std::string& name, mode_t mode) {
  const mode_t for_the_group_alone = mode & S_IRWXG & ~(mode << 3U);
  if (for_the_group_alone != 0 && (S_ISREG(mode) || S_ISDIR(mode))) {
    const File file{openat(folder, name.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)};
    if (!file || fgetxattr(*file, "system.posix_acl_access", nullptr, 0) > 0) mode &= ~for_the_group_alone;
  }
  return mode & (ACCESSPERMS | S_ISVTX);
}

Place place_beneath(int root, const std::string& path) {
  const std::vector<std::string> parts = parts_of(path);
  if (path.starts_with('/') || !std::ranges::all_of(parts, is_plain_name)) {
    throw std::runtime_error{"refusing " + in_quotes(path) +
                             ": a path starts at the served folder, and stays inside it"};
  }
  Place place{File{checked(fcntl(root, F_DUPFD_CLOEXEC, 0), "open", path)}, ".", ""};
  for (const std::string& part : parts) {
    Workshop::require_unreserved(part);
    place.folder = open_folder(*place.folder, place.name);
    if (!place.folder && (errno == ENOTDIR || errno == ELOOP)) {
      throw std::runtime_error{in_quotes(place.shown) + " is not a folder, and no symbolic link is followed"};
    }
    if (!place.folder) throw_errno("open", place.shown);
    place.name = part;
    place.shown += (place.shown.empty() ? "" : "/") + part;
  }
  return place;
}

std::filesystem::path whole_path(const std::string& path, bool keeps_last_link) {
  std::error_code error;
  const std::filesystem::path named = path.substr(0, path.find_last_not_of('/') + 1);
  if (keeps_last_link && is_symlink(named, error)) return whole_path(absolute(named).parent_path()) / named.filename();
  const std::filesystem::path whole = weakly_canonical(std::filesystem::absolute(path, error), error);
  errno = path.empty() ? ENOENT : error.value();
  if (errno != 0) throw_errno("find", path);
  return whole.has_filename() ? whole : whole.parent_path();
}

Place place_of(const std::string& path, bool keeps_last_link) {
  const std::filesystem::path whole = whole_path(path, keeps_last_link);
  // O_PATH: a folder may let us pass, and not list it.
  File folder{checked(open(whole.parent_path().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC), "find", path)};
  return {std::move(folder), whole.has_filename() ? whole.filename() : ".",
          path.substr(0, path.find_last_not_of('/') + 1)};
}

Workshop::Workshop(const Place& beside) : parent_(*beside.folder), name_(workshop_name(0)) {
  for (unsigned number = 1; mkdirat(parent_, name_.c_str(), 0700) != 0; name_ = workshop_name(number++)) {
    if (errno != EEXIST) throw_errno("create", beside.shown);
  }
  folder_ = open_folder(parent_, name_);
  if (folder_) lock_ = File{openat(*folder_, "unlocked", O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600)};
  if (!lock_) {
    const int error = errno;
    remove_tree(parent_, name_);
    errno = error;
    throw_errno("create", beside.shown);
  }
  // Where there are no locks the file keeps its first name, and so is never taken for abandoned.
  if (flock(*lock_, LOCK_EX) == 0) renameat(*folder_, "unlocked", *folder_, lock_name);
}

Workshop::~Workshop() {
  if (remove_tree(parent_, name_)) return;
  lock_ = File{};  // NFS keeps a file that is open, under another name.
  unlinkat(parent_, name_.c_str(), AT_REMOVEDIR);
}

void Workshop::sweep(int folder) {
  for (unsigned number = 0;; ++number) {
    const std::string name = workshop_name(number);
    const File inside = open_folder(folder, name);
    if (!inside && number >= always_swept) return;
    if (!inside) continue;
    const File lock{openat(*inside, lock_name, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)};
    // If the lock has lost its name, the folder's name may be another workshop's by now.
    if (lock && flock(*lock, LOCK_EX | LOCK_NB) == 0 && faccessat(*inside, lock_name, F_OK, 0) == 0)
      remove_tree(folder, name);
  }
}

bool Workshop::is_reserved(std::string_view name) {
  return name.starts_with(workshop_prefix) && name.size() > workshop_prefix.size() &&
         name.find_first_not_of("0123456789", workshop_prefix.size()) == std::string_view::npos;
}

void Workshop::require_unreserved(const std::string& name) {
  if (is_reserved(name)) throw std::runtime_error{"refusing " + in_quotes(name) + ": the name is reserved"};
}

}  // namespace weft::apps::cp
