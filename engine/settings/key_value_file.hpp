// The one reader of `key = value` files: the settings file and the hints file.
#pragma once

#include "engine/settings/values.hpp"

#include <string>
#include <string_view>
#include <vector>

namespace weft::detail {

struct Section {
  std::string label;
  std::string source;  ///< `FILE:LINE` of the heading.
  std::vector<Assignment> assignments;
};

struct KeyValueFile {
  std::vector<Assignment> assignments;  ///< Those above the first heading.
  std::vector<Section> sections;
};

/// The file that the setting `named_by` names, without a byte-order mark, and with `\n` at line ends. Throws
/// `Errc::invalid_setting`.
std::string read_text_file(const std::string& path, std::string_view named_by);

/// Reads the file that the setting `named_by` names. Throws `Errc::invalid_setting` with the file and the line.
KeyValueFile read_key_value_file(const std::string& path, std::string_view named_by);

/// Throws if one name is given two values. Which of them the author meant would be a guess.
void refuse_conflicts(const std::vector<Assignment>& assignments, std::string (*canonical_name)(std::string_view));

}  // namespace weft::detail
