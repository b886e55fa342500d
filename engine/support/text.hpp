// Building messages for people.
#pragma once

#include <weft/error.hpp>

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace weft::detail {

inline void append(std::string& text, std::string_view part) { text += part; }
template <class Number>
  requires std::is_integral_v<Number>
void append(std::string& text, Number number) {
  text += std::to_string(number);
}

/// Joins strings and integers.
template <class... Parts>
[[gnu::cold]] std::string concat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

template <class... Parts>
[[gnu::cold]] Error make_error(Errc code, const Parts&... parts) {
  return {code, concat(parts...)};
}

inline Errc code_of(const Error& error) noexcept { return static_cast<Errc>(error.code().value()); }

/// The system's words for an `errno` value.
std::string system_message(int error_number);
/// `text` with a question mark for each control character, and for each sequence that is not UTF-8. What a peer or a
/// user wrote then cannot end a line of the log, or command a terminal.
std::string printable(std::string_view text);
/// What lies between the white space.
std::vector<std::string> words_in(const std::string& text);
/// "576 B", "32 KiB", "1.5 MiB".
std::string size_text(std::uint64_t bytes);
/// `number` with a fixed count of decimals.
std::string decimal_text(double number, int decimals);

}  // namespace weft::detail
