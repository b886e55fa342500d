// Gathering assignments from the settings file, the variables and the code.
#include "engine/settings/sources.hpp"

#include "engine/settings/key_value_file.hpp"
#include "engine/settings/secrets.hpp"

#include <unistd.h>

#include <algorithm>

namespace weft::detail {
namespace {

constexpr std::string_view variable_prefix = "WEFT_";

std::string variable_name(std::string_view name) {
  const std::string upper = upper_case(folded(name));
  return upper.starts_with(variable_prefix) ? upper : concat(variable_prefix, upper);
}

/// Kubernetes gives every pod such variables for each service in its namespace, and one may be called `weft`.
bool is_kubernetes_service_variable(std::string_view name) {
  return name.ends_with("_SERVICE_HOST") || name.ends_with("_PORT") || name.find("_PORT_") != std::string_view::npos;
}

std::vector<Assignment> from_environment() {
  std::vector<Assignment> found;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    const auto equals = variable.find('=');
    if (!variable.starts_with(variable_prefix) || equals == std::string_view::npos) continue;
    const auto name = variable.substr(0, equals);
    const auto value = trimmed(variable.substr(equals + 1));
    if (value.empty() || is_kubernetes_service_variable(name)) continue;
    found.push_back({std::string(name), std::string(value), "environment"});
  }
  return found;
}

bool names_config_file(const Assignment& given) { return variable_name(given.name) == config_file_setting; }

/// The assignments in the settings file that `overrides` names, if it names one.
std::vector<Assignment> from_file(const std::vector<Assignment>& overrides) {
  const auto named = std::find_if(overrides.rbegin(), overrides.rend(), names_config_file);
  if (named == overrides.rend() || named->value.empty()) return {};

  KeyValueFile file = read_key_value_file(named->value, concat(config_file_setting, " (from ", named->source, ")"));
  if (!file.sections.empty()) {
    const Section& section = file.sections.front();
    refuse_setting(section.source, ": a settings file has no sections, but found [", section.label,
                   "]. Remove the heading, or name the file with WEFT_HINTS_FILE if it holds hints.");
  }
  if (const auto nested = std::ranges::find_if(file.assignments, names_config_file); nested != file.assignments.end()) {
    refuse_setting(nested->source, ": ", config_file_setting, " can be set only in code or as a variable.");
  }
  refuse_conflicts(file.assignments, variable_name);
  return std::move(file.assignments);
}

}  // namespace

std::vector<Assignment> gather_settings(const Settings& settings) {
  std::vector<Assignment> overrides = from_environment();
  for (const auto& [name, value] : settings.entries()) overrides.push_back({name, std::string(trimmed(value)), "code"});
  std::vector<Assignment> all = from_file(overrides);
  all.insert(all.end(), overrides.begin(), overrides.end());
  for (Assignment& given : all) given.name = variable_name(given.name);
  return all;
}

void refuse_unknown_settings(std::span<const Assignment> given, std::span<const SettingInfo> known) {
  std::vector<std::string> names(known.size());
  std::ranges::transform(known, names.begin(), &SettingInfo::name);
  for (const auto& [name, value, source] : given) {
    if (std::ranges::find(names, name) != names.end()) continue;
    refuse_setting(name, " = \"", quotable(name, value), "\" (from ", source, ") is not a setting. ",
                   spelling_advice(name, names));
  }
}

}  // namespace weft::detail
