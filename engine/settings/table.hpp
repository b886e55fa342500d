// The table that parses, defaults, lists and documents every setting.
#pragma once

#include "engine/settings/assignment.hpp"
#include "engine/settings/config.hpp"

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace weft::detail {

inline constexpr std::string_view variable_prefix = "WEFT_";
inline constexpr std::string_view config_file_setting = "WEFT_CONFIG_FILE";

struct SettingDefinition {
  std::string name;  ///< As a variable.
  std::string default_value;
  std::string range;
  std::string help;
  /// Puts the value in its field, or throws `Errc::invalid_setting`.
  std::function<void(Config&, const Assignment&)> store;
};

std::vector<SettingDefinition> setting_table(const std::vector<std::string>& transports = {});

}  // namespace weft::detail
