// The rules that give devices their hints: those built in, and those in the site's file.
#include "transports/topology/topology.hpp"

#include "engine/settings/key_value_file.hpp"

#include <algorithm>

namespace weft::detail {
namespace {

struct DeviceNameValue {
  static std::optional<std::string> parse(std::string_view text) {
    // A list or a pattern would match no device, and nothing would say so.
    if (text.empty() || text.find_first_of(" \t,;#*?") != std::string_view::npos) return std::nullopt;
    return std::string(text);
  }
  static std::string range() { return "the exact name of one device"; }
};

void store(const Assignment& given, HintRule& rule) {
  std::vector<std::string> names;
  const auto read = [&](const char* name, auto& field, const auto& kind) {
    if (folded(given.name) == names.emplace_back(name)) field = read_value(kind, name, given);
  };
  read("name", rule.name, DeviceNameValue{});
  read("pci_vendor", rule.pci_vendor, PciIdValue{});
  read("pci_device", rule.pci_device, PciIdValue{});
  read("min_lane_gbps", rule.min_lane_gbps, SpeedValue{});
  read("min_link_gbps", rule.min_link_gbps, SpeedValue{});
  read("paths", rule.paths, path_or_rail_count);
  read("read_paths", rule.read_paths, path_or_rail_count);
  read("min_chunk", rule.min_chunk, chunk_size);
  if (std::ranges::find(names, folded(given.name)) != names.end()) return;
  refuse_setting(given.source, ": \"", given.name, "\" is not a condition or a hint. ",
                 spelling_advice(given.name, names));
}

HintRule rule_in(const Section& section) {
  refuse_conflicts(section.assignments, folded);
  HintRule rule{.origin = concat("rule [", section.label, "] at ", section.source)};
  for (const Assignment& given : section.assignments) store(given, rule);
  if (!rule.paths && !rule.read_paths && !rule.min_chunk) {
    refuse_setting(rule.origin, " gives no hint. Add paths, read_paths or min_chunk.");
  }
  return rule;
}

}  // namespace

HintTable load_hints(const std::string& file) {
  HintTable table{{.pci_vendor = 0x15b3,
                   .pci_device = 0x1025,
                   .min_lane_gbps = 200,
                   .paths = 2,
                   .read_paths = 4,
                   .origin = "the built-in rule for ConnectX-9 at XDR speed"}};
  if (file.empty()) return table;

  const KeyValueFile site = read_key_value_file(file, "WEFT_HINTS_FILE");
  if (!site.assignments.empty()) {
    const Assignment& stray = site.assignments.front();
    refuse_setting(stray.source, ": \"", stray.name,
                   "\" belongs to no rule. Put a heading such as [my rule] above it.");
  }
  for (const Section& section : site.sections) table.push_back(rule_in(section));
  return table;
}

}  // namespace weft::detail
