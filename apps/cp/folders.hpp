// Moving about in folders by descriptor, so that no symbolic link is followed, even one that is planted meanwhile.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/file.hpp"

namespace weft::apps::cp {

/// A name in an open folder. Nothing needs to have that name yet.
struct Place {
  File folder;
  std::string name;   ///< "." for the folder itself.
  std::string shown;  ///< The path, as the user knows it.
};

/// Fails on a symbolic link.
File open_folder(int folder, const std::string& name);
/// In order, and without "." and "..".
std::vector<std::string> names_in(int folder, const std::string& shown);
/// Removes as much as it can, but nothing in a mounted volume. Says whether all is gone.
bool remove_tree(int folder, const std::string& name);

/// Knows a file again through any mount, even on another host. `how` is as for `statx`. 0 if there is none.
std::uint64_t identity_of(int folder, const std::string& name, int how);
/// The mode for a copy, which gets no access list, and so must not get the group's bits that stood for one.
mode_t plain_mode(int folder, const std::string& name, mode_t mode);

/// A path that a peer names. Throws if it is absolute, or passes through ".." or a symbolic link.
Place place_beneath(int root, const std::string& path);
/// A path that the user names, on this machine, from the root. Links in it are followed, but for a last one to keep.
std::filesystem::path whole_path(const std::string& path, bool keeps_last_link = false);
Place place_of(const std::string& path, bool keeps_last_link = false);

/// A hidden folder in which a copy is put together. It is removed with all that it holds: by its destructor, or
/// if the process is killed, by the next `sweep` of the folder that it lies in.
class Workshop {
 public:
  explicit Workshop(const Place& beside);
  Workshop(const Workshop&) = delete;
  Workshop& operator=(const Workshop&) = delete;
  ~Workshop();

  int operator*() const { return *folder_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  static void sweep(int folder);
  static bool is_reserved(std::string_view name);
  /// Throws if the name is one that a workshop could have.
  static void require_unreserved(const std::string& name);

 private:
  int parent_;
  std::string name_;
  File folder_;
  File lock_;
};

}  // namespace weft::apps::cp
