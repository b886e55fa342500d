// Gathers settings from their four sources and lays each over the one before: defaults, file, variables, code.
#include "engine/settings/config.hpp"

#include "engine/settings/key_value_file.hpp"
#include "engine/settings/secrets.hpp"
#include "engine/settings/table.hpp"
#include "engine/settings/words.hpp"
#include "engine/support/log_sink.hpp"

#include <unistd.h>

#include <algorithm>

namespace weft::detail {
namespace {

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

/// Leaves each name in its canonical form.
void store_all(std::vector<Assignment>& all, const std::vector<SettingDefinition>& table, Config& config) {
  std::vector<std::string> names(table.size());
  std::ranges::transform(table, names.begin(), &SettingDefinition::name);
  for (Assignment& given : all) {
    given.name = variable_name(given.name);
    const std::string& name = given.name;
    const auto row = static_cast<std::size_t>(std::ranges::find(names, name) - names.begin());
    if (row == names.size()) {
      refuse_setting(name, " = \"", quotable(name, given.value), "\" (from ", given.source, ") is not a setting. ",
                     spelling_advice(name, names));
    }
    table[row].store(config, given);
    config.listing[row].value =
        name == secret_setting && !given.value.empty() ? std::string{hidden_value} : given.value;
    config.listing[row].source = given.source;
  }
}

}  // namespace

Config resolve_config(const Settings& settings, const std::vector<std::string>& transports) {
  const auto table = setting_table(transports);
  Config config;
  config.log_sink = std::make_shared<LogSink>();
  for (const SettingDefinition& setting : table) {
    setting.store(config, {setting.name, setting.default_value, "default"});
    config.listing.push_back({setting.name, setting.default_value, "default", setting.range, setting.help});
  }

  std::vector<Assignment> overrides = from_environment();
  for (const auto& [name, value] : settings.entries()) overrides.push_back({name, std::string(trimmed(value)), "code"});
  std::vector<Assignment> all = from_file(overrides);
  all.insert(all.end(), overrides.begin(), overrides.end());
  store_all(all, table, config);
  config.secrets = secret_keys(all);
  return config;
}

}  // namespace weft::detail
