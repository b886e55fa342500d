// Numbers and system errors as words.
#include "engine/support/text.hpp"

#include <array>
#include <boost/nowide/utf/utf.hpp>
#include <charconv>
#include <iterator>
#include <sstream>
#include <system_error>

namespace weft::detail {

std::string system_message(int error_number) { return std::generic_category().message(error_number); }

std::string printable(std::string_view text) {
  namespace utf = boost::nowide::utf;
  std::string kept;
  for (const auto* at = text.begin(); at != text.end();) {
    const auto* const first = at;
    const utf::code_point code = utf::utf_traits<char>::decode(at, text.end());
    const bool is_control = code < 0x20 || (code >= 0x7f && code < 0xa0) || code == 0x2028 || code == 0x2029;
    kept += is_control || !utf::is_valid_codepoint(code) ? "?" : std::string_view{first, at};
  }
  return kept;
}

std::vector<std::string> words_in(const std::string& text) {
  std::istringstream stream{text};
  return {std::istream_iterator<std::string>{stream}, {}};
}

std::string size_text(std::uint64_t bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  constexpr double rounds_up_to_next_unit = 1023.95;
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; amount >= rounds_up_to_next_unit; ++unit) amount /= 1024;

  std::string number = decimal_text(amount, 1);
  if (number.ends_with(".0")) number.resize(number.size() - 2);
  return concat(number, " ", units.at(unit));
}

std::string decimal_text(double number, int decimals) {
  std::array<char, 400> text{};  // The largest number has 309 digits.
  return {text.data(), std::to_chars(text.begin(), text.end(), number, std::chars_format::fixed, decimals).ptr};
}

}  // namespace weft::detail
