// Where a copy ends up. It is put together out of sight, and gets its name in one step when all of it is on disk.
#pragma once

#include <map>
#include <optional>

#include "cp/folders.hpp"
#include "cp/manifest.hpp"

namespace weft::apps::cp {

/// What the path that the user gave stands for.
enum class Naming : std::uint64_t {
  as_cp,   ///< The folder to copy into if it is one, and otherwise the copy.
  folder,  ///< The folder to copy into.
  exact,   ///< The copy.
  slash,   ///< As for cp, but it ends in a slash, so it cannot be a file.
};

/// What may be replaced. A file never replaces a folder.
enum class Replacing : std::uint64_t { files, nothing, anything };

struct Wishes {
  Naming naming = Naming::as_cp;
  Replacing replacing = Replacing::files;
};

/// Destroying it before `commit` leaves the folder as it was.
class Target {
 public:
  /// Throws at once if something is in the way. Keep the manifest alive.
  Target(Place place, Wishes wishes, const Manifest& manifest);

  [[nodiscard]] const std::string& shown() const { return place_.shown; }
  /// Takes the next bytes of the stream.
  void write(std::span<const std::byte> bytes);
  /// Says whether it replaced something.
  bool commit();

 private:
  struct Rights {
    mode_t mode;
    gid_t group;
  };

  bool is_taken();
  void survey_old(int folder, const std::string& name, const std::string& path);
  [[nodiscard]] mode_t mode_for(int file, const Entry& entry) const;
  void write_around_zeros(std::span<const std::byte> piece, const Entry& entry) const;
  void create_until_data_is_due();
  void finish(int file, const Entry& entry) const;
  void check(long result, const char* doing, const Entry& entry) const;

  Place place_;
  Replacing replacing_;
  const std::vector<Entry>& entries_;
  const std::set<std::uint64_t>& sources_;
  std::map<std::string, Rights> old_rights_;  // Of what is replaced, by an entry's path.
  // A single file needs no workshop until its last moment, and so leaves nothing even if we are killed.
  File nameless_;
  std::optional<Workshop> workshop_;
  std::size_t next_ = 0;  // The entry after that of `file_`.
  File file_;
  std::uint64_t offset_ = 0;
};

}  // namespace weft::apps::cp
