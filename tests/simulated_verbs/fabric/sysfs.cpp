// The cards' files in a /sys/class of this run's own.
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>

#include <cstdio>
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

fs::path folder_of(unsigned card) { return "/sys/class/infiniband/" + card_name(card); }

std::string pci_address(unsigned bus, unsigned slot = 0) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "0000:%02x:%02x.0", bus, slot);
  return text.data();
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

bool show_gpus_in_sysfs(unsigned gpus, unsigned cards) {
  const fs::path bus = "/sys/bus/pci";
  if (::mount("tmpfs", "/sys/bus", "tmpfs", 0, "mode=755") != 0) return false;
  for (unsigned gpu = 0; gpu < gpus; ++gpu) {
    const unsigned root = 0x20 * (gpu + 1);
    const fs::path upstream =
        bus / ("pci" + pci_address(root).substr(0, 7)) / pci_address(root) / pci_address(root + 1);
    const auto plug = [&](unsigned slot, unsigned its_bus, const fs::path& link) {
      const fs::path function = upstream / pci_address(root + 2, slot) / pci_address(its_bus);
      fs::create_directories(function);
      write_line(function / "numa_node", std::to_string(2 * gpu / gpus));
      fs::create_directories(link.parent_path());
      fs::create_directory_symlink(function, link);
    };
    const unsigned gpu_bus = 0xfa + gpu;  // As tests/simulated_cuda has it.
    for (const char* list : {"devices", "drivers/nvidia"}) plug(0, gpu_bus, bus / list / pci_address(gpu_bus));
    for (unsigned card = gpu; card < cards; card += gpus) plug(1 + card, root + 3 + card, folder_of(card) / "device");
  }
  return true;
}

void show_in_sysfs(const Fabric& fabric) {
  for (unsigned number = 0; number < max_cards; ++number) {
    const Card& card = fabric.cards[number];
    const fs::path device = folder_of(card.is_second_port ? number - 1 : number);
    const fs::path port = device / (card.is_second_port ? "ports/2" : "ports/1");
    if (number >= fabric.card_count || card.is_second_port) fs::remove_all(folder_of(number));
    if (number >= fabric.card_count) continue;
    show(port / "rate", std::to_string(card.gbps) + " Gb/sec (4X NDR)");
    for (unsigned index = 0; index < gid_count(card); ++index)
      show(port / "gid_attrs/types" / std::to_string(index), index % 2 == 0 ? "IB/RoCE v1" : "RoCE v2");
    show(device / "tc/1/traffic_class",
         card.traffic_class < 0 ? "" : "Global tclass=" + std::to_string(card.traffic_class));
  }
}

}  // namespace weft::simulated_verbs
