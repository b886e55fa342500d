// The settings that give a secret or certificates, and keeping a secret out of all that Weft prints.
#pragma once

#include "engine/settings/values.hpp"

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace weft::detail {

inline constexpr std::string_view secret_setting = "WEFT_SECRET";
inline constexpr std::string_view secret_file_setting = "WEFT_SECRET_FILE";
inline constexpr std::string_view second_secret_file_setting = "WEFT_SECOND_SECRET_FILE";
/// What stands for a secret in listings and errors.
inline constexpr std::string_view hidden_value = "(hidden)";

/// `text` for an error message, unless `name`, which may be misspelled or a whole line, suggests that it is a secret.
std::string_view quotable(std::string_view name, std::string_view text);

/// `given` has canonical names, and its later entries win.
/// Throws `Errc::invalid_setting`.
std::vector<std::string> secrets_in_force(std::span<const Assignment> given);
/// Throws `Errc::invalid_setting` unless all three files are named and there is no secret, or none is named.
void check_certificate_settings(std::span<const Assignment> given);

}  // namespace weft::detail
