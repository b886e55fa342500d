// What is known about a network device, and how many rails and paths to use on it.
#pragma once

#include "engine/settings/config.hpp"

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace weft::detail {

struct DeviceDescription {
  std::string name;
  std::uint16_t pci_vendor = 0;  ///< 0 where there is none, as on loopback.
  std::uint16_t pci_device = 0;
  double link_gbps = 0;  ///< The whole link; 0 if unknown.
  double lane_gbps = 0;  ///< One of its signalling lanes (XDR is 200); 0 if unknown.
};

/// How to use one rail.
struct RailHints {
  unsigned paths = 0;       ///< For puts, messages and medium reads.
  unsigned read_paths = 0;  ///< For large reads; never fewer than `paths`.
  std::uint64_t min_chunk = 0;
  std::string reason;  ///< Where the numbers come from, for `explain()`.
};

/// Applies to the devices that fit all its conditions, and sets the hints that it names.
struct HintRule {
  std::optional<std::string> name{};
  std::optional<std::uint16_t> pci_vendor{};
  std::optional<std::uint16_t> pci_device{};
  double min_lane_gbps = 0;
  double min_link_gbps = 0;

  std::optional<unsigned> paths{};
  std::optional<unsigned> read_paths{};
  std::optional<std::uint64_t> min_chunk{};
  std::string origin;
};

/// Later rules override earlier ones.
using HintTable = std::vector<HintRule>;

/// The built-in rules, followed by those in the site's file if `file` is not empty. Throws `Errc::invalid_setting`.
HintTable load_hints(const std::string& file);

/// Pure. Explicit settings in `config` win over every rule.
RailHints hints_for(const DeviceDescription& device, const HintTable& table, const Config& config);

/// Pure. The indices of the devices that `config` allows, fastest first and otherwise in the order given.
/// The first `rail_limit` of them are used; the others stand in for one that cannot be reached.
std::vector<std::size_t> rank_rails(std::span<const DeviceDescription> devices, const Config& config);
unsigned rail_limit(const Config& config);
/// Takes in the peer's settings, where a zero is `auto`. An explicit setting wins over `auto`, and the lower of two
/// explicit ones over the higher.
void narrow_to_peer(Config& config, unsigned paths, unsigned max_rails);

/// Reads a network interface's identity and speed. What `sysfs` lacks stays 0.
DeviceDescription describe_interface(const std::string& name, const std::string& sysfs = "/sys");
/// The same for a port of an RDMA device.
DeviceDescription describe_rdma_port(const std::string& name, unsigned port, const std::string& sysfs = "/sys");
/// The network interface that the same card has on that port, such as "ib0", or empty.
std::string interface_of_rdma_port(const std::string& name, unsigned port, const std::string& sysfs = "/sys");

}  // namespace weft::detail
