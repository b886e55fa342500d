// A place in eight bytes, in a form that a peer can compare with another of the same machine.
#pragma once

#include <vector>

#include "transports/topology/place.hpp"

namespace weft::detail {

/// It crosses the wire as it is, and any bytes are safe. A zero is unknown, so most numbers are raised by one.
struct Site {
  static constexpr std::uint8_t unlisted_gpu = UINT8_MAX;

  std::uint8_t node = 0;
  std::uint8_t socket = 0;
  std::uint8_t gpu = 0;  ///< For GPU memory: the GPU's place in `gpus_of_machine`, from 1.
  std::uint8_t root_bus = 0;
  std::uint16_t domain = 0;
  /// The buses of the PCI switches above it: that nearest to the processor, and that nearest to the device.
  std::uint8_t outer_switch = 0;
  std::uint8_t inner_switch = 0;

  friend bool operator==(const Site&, const Site&) = default;
};
static_assert(sizeof(Site) == 8);

/// The smallest part of a machine that holds two sites, the nearest first.
enum class Closeness : std::uint8_t { pci_switch, pci_switches, root_complex, node, unknown, socket, machine };
Closeness closeness(Site one, Site other) noexcept;

Site site_of(const Place& place, const std::string& sysfs = "/sys");

struct ListedGpu {
  std::string pci_path;
  Site site;
};
/// All that NVIDIA's driver has, in the order of their PCI addresses, as `nvidia-smi` counts them. It starts no CUDA.
std::vector<ListedGpu> list_gpus_in(const std::string& sysfs);
const std::vector<ListedGpu>& gpus_of_machine();

/// As `place_of_host`, which makes a system call unless `memory` is null.
Site site_of_host(const void* memory);
/// `pci_address` is what `Gpus::pci_address` gives.
Site site_of_gpu(const std::string& pci_address);

}  // namespace weft::detail
