// The kinds of value that a setting can take. Each has `parse`, which gives nothing for text that it does not accept,
// and `range`, which says what it accepts. Both come from the same limits, so they cannot disagree.
#pragma once

#include "engine/settings/words.hpp"
#include "engine/support/text.hpp"

#include <chrono>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace weft::detail {

/// One `name = value` as someone gave it.
struct Assignment {
  std::string name;
  std::string value;
  std::string source;  ///< As in `SettingInfo::source`.
};

template <class... Parts>
[[noreturn]] void refuse_setting(const Parts&... parts) {
  throw Exception(make_error(Errc::invalid_setting, parts...));
}

/// Reads the value as one of the kinds below, or throws an error that calls the setting `name`.
template <class Kind>
auto read_value(const Kind& kind, std::string_view name, const Assignment& given) {
  auto value = kind.parse(given.value);
  if (!value) {
    refuse_setting(name, " = \"", given.value, "\" (from ", given.source, ") is not valid. It accepts ", kind.range(),
                   ".");
  }
  return *std::move(value);
}

struct CountValue {
  unsigned min;
  unsigned max;

  [[nodiscard]] std::optional<unsigned> parse(std::string_view text) const;
  [[nodiscard]] std::string range() const;
};

/// Bytes: `4096`, `4k`, `4 KiB`, `1.5M`. Every unit is a power of 1024.
struct SizeValue {
  /// What `inf` reads as. It is accepted only where it is the `max`.
  static constexpr std::uint64_t infinite = std::numeric_limits<std::uint64_t>::max();

  std::uint64_t min = 0;
  std::uint64_t max = infinite;

  [[nodiscard]] std::optional<std::uint64_t> parse(std::string_view text) const;
  [[nodiscard]] std::string range() const;
};

/// `200us`, `1.5 s`. Only zero may go without a unit.
struct DurationValue {
  /// What `inf` reads as. It is a century, so that adding it to the present cannot overflow.
  static constexpr std::chrono::nanoseconds infinite = std::chrono::years(100);

  std::chrono::nanoseconds min{};
  std::chrono::nanoseconds max = infinite;

  [[nodiscard]] std::optional<std::chrono::nanoseconds> parse(std::string_view text) const;
  [[nodiscard]] std::string range() const;
};

/// Gigabits a second: `200`, `2.5`, `400 Gb/s`.
struct SpeedValue {
  static std::optional<double> parse(std::string_view text);
  static std::string range();
};

/// A PCI vendor or device: `0x1025` as sysfs shows it, or `4133` as `ibv_devinfo` does.
struct PciIdValue {
  static std::optional<std::uint16_t> parse(std::string_view text);
  static std::string range();
};

/// One of a few keywords.
template <class Meaning>
struct ChoiceValue {
  std::vector<std::pair<std::string, Meaning>> choices;

  [[nodiscard]] std::optional<Meaning> parse(std::string_view text) const {
    for (const auto& [keyword, meaning] : choices) {
      if (keyword == folded(text)) return meaning;
    }
    return std::nullopt;
  }
  [[nodiscard]] std::string range() const {
    std::vector<std::string> keywords;
    keywords.reserve(choices.size());
    for (const auto& choice : choices) keywords.push_back(choice.first);
    return "one of " + joined(keywords);
  }
};

/// Another kind, or `auto`, which reads as an empty optional.
template <class Kind>
struct OrAuto {
  using Value = decltype(std::declval<Kind>().parse(""));

  Kind kind;

  [[nodiscard]] std::optional<Value> parse(std::string_view text) const {
    const Value value = kind.parse(text);
    if (!value && folded(text) != "auto") return std::nullopt;
    return std::optional<Value>(std::in_place, value);
  }
  [[nodiscard]] std::string range() const { return "auto, or " + kind.range(); }
};

/// Limits that the settings and the hints file share.
inline constexpr CountValue path_or_rail_count{1, 64};
inline constexpr SizeValue chunk_size{4 << 10, 64 << 20};

}  // namespace weft::detail
