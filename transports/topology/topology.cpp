// Choosing rails and paths from descriptions of devices. Nothing here looks at the machine.
#include "transports/topology/topology.hpp"

#include "engine/settings/values.hpp"
#include "engine/settings/words.hpp"

#include <algorithm>

namespace weft::detail {
namespace {

constexpr unsigned default_rails = 2;
constexpr unsigned default_paths = 2;
constexpr std::uint64_t default_min_chunk = 128 << 10;

bool fits(const DeviceDescription& device, const HintRule& rule) {
  return upper_case(rule.name.value_or(device.name)) == upper_case(device.name) &&
         rule.pci_vendor.value_or(device.pci_vendor) == device.pci_vendor &&
         rule.pci_device.value_or(device.pci_device) == device.pci_device && device.lane_gbps >= rule.min_lane_gbps &&
         device.link_gbps >= rule.min_link_gbps;
}

/// One hint, and who had the last word on it.
template <class Value>
struct Decision {
  Value value;
  std::string origin;

  void override_with(const std::optional<Value>& other, const std::string& other_origin) {
    if (other) *this = {*other, other_origin};
  }
};

void narrow(std::optional<unsigned>& mine, unsigned theirs) {
  if (theirs != 0) mine = std::min({mine.value_or(theirs), theirs, path_or_rail_count.max});
}

}  // namespace

RailHints hints_for(const DeviceDescription& device, const HintTable& table, const Config& config) {
  Decision<unsigned> paths{default_paths, {}};
  Decision<unsigned> read_paths{0, {}};
  Decision<std::uint64_t> min_chunk{default_min_chunk, {}};
  for (const HintRule& rule : table) {
    if (!fits(device, rule)) continue;
    paths.override_with(rule.paths, rule.origin);
    read_paths.override_with(rule.read_paths, rule.origin);
    min_chunk.override_with(rule.min_chunk, rule.origin);
  }
  paths.override_with(config.paths, "WEFT_PATHS");
  read_paths.override_with(config.paths, "WEFT_PATHS");
  min_chunk.override_with(config.min_chunk, "WEFT_MIN_CHUNK");

  std::vector<std::string> origins;
  for (const std::string& origin : {paths.origin, read_paths.origin, min_chunk.origin}) {
    if (!origin.empty() && std::ranges::find(origins, origin) == origins.end()) origins.push_back(origin);
  }
  return {paths.value, std::max(paths.value, read_paths.value), min_chunk.value,
          origins.empty() ? "the defaults" : joined(origins)};
}

std::vector<std::size_t> rank_rails(std::span<const DeviceDescription> devices, const Config& config) {
  std::vector<std::size_t> ranked;
  for (std::size_t i = 0; i < devices.size(); ++i) {
    if (config.allows_device(devices[i].name)) ranked.push_back(i);
  }
  std::ranges::sort(ranked, {}, [&](std::size_t i) { return std::pair(-devices[i].link_gbps, i); });
  return ranked;
}

unsigned rail_limit(const Config& config) { return config.max_rails.value_or(default_rails); }

void narrow_to_peer(Config& config, unsigned paths, unsigned max_rails) {
  narrow(config.paths, paths);
  narrow(config.max_rails, max_rails);
}

}  // namespace weft::detail
