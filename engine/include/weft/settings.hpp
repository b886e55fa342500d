// Settings given in code. They win over WEFT_* variables, which win over the settings file, which wins over defaults.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

namespace weft {

/// The values of `WEFT_LOG`. Each includes those before it.
enum class LogLevel : std::uint8_t { off, error, warning, info, debug };

/// `Settings{{"transports", "tcp"}, {"paths", "4"}}`. A name may be spelled `paths` or `WEFT_PATHS`.
/// Nothing is checked until a `Context` is made. `weft info --settings` lists the names.
class Settings {
 public:
  using Entry = std::pair<std::string, std::string>;

  Settings() = default;
  Settings(std::initializer_list<Entry> entries) : entries_(entries) {}

  /// The last value set for a name holds.
  Settings& set(std::string name, std::string value) {
    entries_.emplace_back(std::move(name), std::move(value));
    return *this;
  }
  Settings& set(std::string name, std::int64_t value) { return set(std::move(name), std::to_string(value)); }

  [[nodiscard]] const std::vector<Entry>& entries() const noexcept { return entries_; }

 private:
  std::vector<Entry> entries_;
};

/// One setting as a context resolved it.
struct SettingInfo {
  std::string name;    ///< As a variable: `WEFT_PATHS`.
  std::string value;   ///< In force now.
  std::string source;  ///< `default`, `code`, `environment`, or `FILE:LINE`.
  std::string range;   ///< What it accepts.
  std::string help;
};

}  // namespace weft
