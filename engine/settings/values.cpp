// Reading a number with a unit, in integers, so that nothing wraps and large sizes stay exact.
#include "engine/settings/values.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <span>

namespace weft::detail {
namespace {

struct Unit {
  std::uint64_t factor;
  std::string_view spellings;  ///< A list, in lower case. The first is the one to print.
};

constexpr std::array size_units{Unit{1ULL << 40, "t tb ti tib"}, Unit{1ULL << 30, "g gb gi gib"},
                                Unit{1ULL << 20, "m mb mi mib"}, Unit{1ULL << 10, "k kb ki kib"},
                                Unit{1, "b byte bytes"}};

constexpr std::array nanosecond_units{
    Unit{3'600'000'000'000, "h hour hours"},     Unit{60'000'000'000, "min m minute minutes"},
    Unit{1'000'000'000, "s sec second seconds"}, Unit{1'000'000, "ms msec"},
    Unit{1'000, "us usec \u00b5s \u03bcs"},      Unit{1, "ns nsec"}};

constexpr std::uint64_t megabits_per_gigabit = 1000;
constexpr std::array megabit_units{Unit{megabits_per_gigabit, "g gbps gb/s gb/sec gbit/s"}};

std::optional<std::uint64_t> factor_of(std::string_view spelling, std::span<const Unit> units) {
  for (const Unit& unit : units) {
    const auto spellings = split_list(unit.spellings);
    if (std::ranges::find(spellings, spelling) != spellings.end()) return unit.factor;
  }
  return std::nullopt;
}

/// `number` times `factor`, rounded down. `number` holds only digits and points.
std::optional<std::uint64_t> scaled(std::string_view number, std::uint64_t factor) {
  const auto point = std::min(number.find('.'), number.size());
  const auto fraction = number.substr(std::min(point + 1, number.size()));
  if (point + fraction.size() == 0 || fraction.find('.') != std::string_view::npos) return std::nullopt;
  // A byte or a count has no fraction, and "4.096" is how some countries write 4096.
  if (point < number.size() && factor == 1) return std::nullopt;

  const auto times_factor = [factor](char digit) { return static_cast<std::uint64_t>(digit - '0') * factor; };
  std::uint64_t part = 0;
  for (auto i = fraction.size(); i-- > 0;) part = (part + times_factor(fraction[i])) / 10;
  std::uint64_t total = 0;
  for (const char digit : number.substr(0, point)) {
    if (__builtin_mul_overflow(total, 10U, &total) || __builtin_add_overflow(total, times_factor(digit), &total)) {
      return std::nullopt;
    }
  }
  if (__builtin_add_overflow(total, part, &total)) return std::nullopt;
  return total;
}

/// A number followed by one of `units`. One that has no unit is multiplied by `bare_factor`.
std::optional<std::uint64_t> parse_quantity(std::string_view text, std::span<const Unit> units,
                                            std::uint64_t bare_factor = 1) {
  text = trimmed(text);
  const auto number = text.substr(0, text.find_first_not_of("0123456789."));
  const std::string unit = folded(text.substr(number.size()));
  const auto factor = unit.empty() ? bare_factor : factor_of(unit, units);
  return factor ? scaled(number, *factor) : std::nullopt;
}

bool means_infinite(std::string_view text) {
  const std::string word = folded(text);
  return word == "inf" || word == "infinity";
}

template <class Value>
std::optional<Value> within(std::optional<Value> value, Value min, Value max) {
  if (!value || *value < min || *value > max) return std::nullopt;
  return value;
}

std::uint64_t nanoseconds_in(std::chrono::nanoseconds duration) { return static_cast<std::uint64_t>(duration.count()); }

std::string duration_text(std::chrono::nanoseconds duration) {
  if (duration == DurationValue::infinite) return "inf";
  const std::uint64_t count = nanoseconds_in(duration);
  if (count == 0) return "0";
  const Unit& unit = *std::ranges::find_if(nanosecond_units, [&](const Unit& u) { return count % u.factor == 0; });
  return concat(count / unit.factor, split_list(unit.spellings).front());
}

}  // namespace

std::optional<unsigned> CountValue::parse(std::string_view text) const {
  const auto count = within<std::uint64_t>(parse_quantity(text, {}), min, max);
  if (!count) return std::nullopt;
  return static_cast<unsigned>(*count);
}

std::string CountValue::range() const { return concat("a whole number in ", min, "..", max); }

std::optional<std::uint64_t> SizeValue::parse(std::string_view text) const {
  return within(means_infinite(text) ? infinite : parse_quantity(text, size_units), min, max);
}

std::string SizeValue::range() const {
  return concat("a size in ", min == 0 ? "0" : size_text(min), "..", max == infinite ? "inf" : size_text(max));
}

std::optional<std::chrono::nanoseconds> DurationValue::parse(std::string_view text) const {
  if (parse_quantity(text, {}).value_or(0) != 0) return std::nullopt;  // Is "10" seconds or milliseconds?
  const auto count = within(means_infinite(text) ? nanoseconds_in(infinite) : parse_quantity(text, nanosecond_units),
                            nanoseconds_in(min), nanoseconds_in(max));
  if (!count) return std::nullopt;
  return std::chrono::nanoseconds(*count);
}

std::string DurationValue::range() const {
  return concat("a time with its unit in ", duration_text(min), "..", duration_text(max));
}

std::optional<double> SpeedValue::parse(std::string_view text) {
  const auto megabits = parse_quantity(text, megabit_units, megabits_per_gigabit);
  if (!megabits) return std::nullopt;
  return static_cast<double>(*megabits) / megabits_per_gigabit;
}

std::string SpeedValue::range() { return "a speed in Gb/s, such as 200 or 2.5"; }

std::optional<std::uint16_t> PciIdValue::parse(std::string_view text) {
  const std::string word = folded(text);
  const bool hexadecimal = word.starts_with("0x");
  const char* const end = word.data() + word.size();
  std::uint16_t id = 0;
  const auto [stop, error] = std::from_chars(word.data() + (hexadecimal ? 2 : 0), end, id, hexadecimal ? 16 : 10);
  if (error != std::errc() || stop != end) return std::nullopt;
  return id;
}

std::string PciIdValue::range() { return "a number in 0..65535, or in hexadecimal 0x0000..0xffff"; }

}  // namespace weft::detail
