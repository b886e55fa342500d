// One `name = value` as someone gave it, and how to refuse it.
#pragma once

#include "engine/support/text.hpp"

#include <string>
#include <string_view>
#include <utility>

namespace weft::detail {

struct Assignment {
  std::string name;
  std::string value;
  std::string source;  ///< As in `SettingInfo::source`.
};

template <class... Parts>
[[noreturn]] void refuse_setting(const Parts&... parts) {
  throw Exception(make_error(Errc::invalid_setting, parts...));
}

/// Reads the value as one of the kinds in values.hpp, or throws an error that calls the setting `name`.
template <class Kind>
auto read_value(const Kind& kind, std::string_view name, const Assignment& given) {
  auto value = kind.parse(given.value);
  if (!value) {
    refuse_setting(name, " = \"", given.value, "\" (from ", given.source, ") is not valid. It accepts ", kind.range(),
                   ".");
  }
  return *std::move(value);
}

}  // namespace weft::detail
