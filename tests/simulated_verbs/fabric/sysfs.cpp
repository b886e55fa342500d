// The cards' files in a /sys/class of this run's own.
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>

#include <filesystem>
#include <fstream>

#include "fabric/world.hpp"

namespace weft::simulated_verbs {
namespace {

namespace fs = std::filesystem;

bool write_line(const fs::path& file, const std::string& line) {
  std::ofstream stream{file};
  return static_cast<bool>(stream << line + '\n' << std::flush);
}

bool enter_mount_namespace() {
  if (::unshare(CLONE_NEWNS) == 0) return true;
  const std::string user = std::to_string(::geteuid()), group = std::to_string(::getegid());
  return ::unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0 && write_line("/proc/self/setgroups", "deny") &&
         write_line("/proc/self/uid_map", user + ' ' + user + " 1") &&
         write_line("/proc/self/gid_map", group + ' ' + group + " 1");
}

/// A reader sees the old line or the new one.
void show(const fs::path& file, const std::string& line) {
  const fs::path draft = "/sys/class/infiniband_verbs/draft";
  fs::create_directories(file.parent_path());
  write_line(draft, line);
  fs::rename(draft, file);
}

}  // namespace

bool make_private_sysfs() {
  if (!enter_mount_namespace() || ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0) return false;
  const File real{::open("/sys/class", O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  if (::mount("tmpfs", "/sys/class", "tmpfs", 0, "mode=755") != 0) return false;
  for (const fs::path& each : fs::directory_iterator{"/proc/self/fd/" + std::to_string(real.get())}) {
    if (each.filename().native().starts_with("infiniband")) continue;
    const fs::path to = "/sys/class" / each.filename();
    fs::create_directory(to);
    if (::mount(each.c_str(), to.c_str(), nullptr, MS_BIND | MS_REC, nullptr) != 0) return false;
  }
  return fs::create_directory("/sys/class/infiniband") && fs::create_directory("/sys/class/infiniband_verbs");
}

void show_in_sysfs(const Fabric& fabric) {
  for (unsigned number = 0; number < max_cards; ++number) {
    const Card& card = fabric.cards[number];
    const fs::path device = "/sys/class/infiniband/" + card_name(number), port = device / "ports/1";
    if (number >= fabric.card_count) {
      fs::remove_all(device);
      continue;
    }
    show(port / "rate", std::to_string(card.gbps) + " Gb/sec (4X NDR)");
    for (unsigned index = 0; index < gid_count(card); ++index)
      show(port / "gid_attrs/types" / std::to_string(index), index % 2 == 0 ? "IB/RoCE v1" : "RoCE v2");
    show(device / "tc/1/traffic_class",
         card.traffic_class < 0 ? "" : "Global tclass=" + std::to_string(card.traffic_class));
  }
}

}  // namespace weft::simulated_verbs
