// Where memory and devices lie in the machine.
#pragma once

#include <string>

namespace weft::detail {

struct Place {
  int numa_node = -1;
  std::string pci_path;  ///< Of a GPU or a card, under sysfs's devices: "pci0000:3a/0000:3a:00.0/0000:3b:00.0".
};

/// Where host memory lies, without touching it. Gives this thread's place for null, or if the kernel cannot tell.
Place place_of_host(const void* memory);
/// Where a PCI device such as "0000:3b:00.0" lies.
Place place_of_pci(const std::string& address, const std::string& sysfs = "/sys");
/// Where an RDMA device lies. One in software, such as Soft-RoCE, lies where its network interface does.
Place place_of_rdma_device(const std::string& name, const std::string& interface, const std::string& sysfs = "/sys");

}  // namespace weft::detail
