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
    // An empty secret is an error, since it is what a failed `$(cat file)` leaves.
    if ((value.empty() && name != secret_setting) || is_kubernetes_service_variable(name)) continue;
    found.push_back({std::string(name), std::string(value), "environment"});
  }
  return found;
}

/// Module systems, build scripts and deployments set variables such as WEFT_HOME for their own ends. So an unknown one
/// is an error only if it looks like a try at a setting: a slip, an abbreviation, or the name with a word added.
bool is_meant_as(const Assignment& given, const SettingInfo& setting) {
  const std::string_view typed = std::string_view{given.name}.substr(variable_prefix.size());
  const std::string_view name = std::string_view{setting.name}.substr(variable_prefix.size());
  const bool takes_a_path = name.ends_with("_FILE") || name.ends_with("_DIRECTORY") || name == "TRACE";
  if (typed.starts_with(concat(name, "_")))
    return !typed.ends_with("_DIR") && !typed.ends_with("_HOME") && !typed.ends_with("_ROOT");
  if (typed.ends_with("_DIR") && name.ends_with("_FILE")) return false;
  if (given.value.find('/') != std::string::npos && !takes_a_path && name != "SECRET")
    return false;  // As in WEFT_PATH.
  return edit_distance(typed, name) <= (name.size() < 8 ? 1 : name.size() / 3) ||
         std::ranges::is_permutation(typed, name) || (name.starts_with(typed) && 2 * typed.size() >= name.size());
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
  for (const Assignment& one : given) {
    if (std::ranges::find(names, one.name) != names.end()) continue;
    std::vector<std::string> meant;
    for (const SettingInfo& each : known) {
      if (is_meant_as(one, each)) meant.push_back(each.name);
    }
    if (meant.empty() && one.source == "environment") continue;
    refuse_setting(one.name, " = \"", quotable(one.name, one.value), "\" (from ", one.source, ") is not a setting. ",
                   meant.size() == 1 ? concat("Did you mean ", meant.front(), "?") : spelling_advice(one.name, names));
  }
}

}  // namespace weft::detail
