// Where settings come from: the file, the variables and the code, each of which overrides the one before.
#pragma once

#include <weft/settings.hpp>

#include "engine/settings/values.hpp"

namespace weft::detail {

inline constexpr std::string_view config_file_setting = "WEFT_CONFIG_FILE";

/// All assignments, the strongest last, with their names spelled as variables.
std::vector<Assignment> gather_settings(const Settings& settings);
void refuse_unknown_settings(std::span<const Assignment> given, std::span<const SettingInfo> known);

}  // namespace weft::detail
