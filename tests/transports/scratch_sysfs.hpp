// A sysfs in a scratch folder, with the links that the kernel's has.
#pragma once

#include <unistd.h>

#include "support/scratch_folder.hpp"

namespace weft::test {

class ScratchSysfs : public ScratchFolder {
 public:
  /// A machine has hundreds of files, which take a second on a busy disk.
  ScratchSysfs()
      : ScratchFolder(::access("/dev/shm", W_OK) == 0 ? "/dev/shm" : std::filesystem::temp_directory_path()) {}

  /// `place` reads like "pci0000:00/0000:00:01.0".
  void add_pci(const std::string& place, int numa_node, std::string_view vendor = "0x15b3",
               std::string_view device = "0x1025") {
    write("devices/" + place + "/numa_node", std::to_string(numa_node) + "\n");
    write("devices/" + place + "/vendor", vendor);
    write("devices/" + place + "/device", device);
    link("bus/pci/devices/" + place.substr(place.rfind('/') + 1), place);
  }

  /// With one port.
  void add_rdma(const std::string& name, const std::string& place, std::string_view rate) {
    write("class/infiniband/" + name + "/ports/1/rate", rate);
    link("class/infiniband/" + name + "/device", place);
  }

  void link(const std::string& name, const std::string& place) {
    const std::filesystem::path root = path();
    std::filesystem::create_directories((root / name).parent_path());
    std::filesystem::create_directories(root / "devices" / place);
    std::filesystem::create_directory_symlink(root / "devices" / place, root / name);
  }
};

}  // namespace weft::test
