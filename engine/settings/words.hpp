// Reading words as people type them: any letter case, stray spaces, small slips.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace weft::detail {

std::string_view trimmed(std::string_view text);

/// The form in which names and keywords are compared: trimmed, in lower case, with `_` for `-`.
std::string folded(std::string_view word);
std::string upper_case(std::string_view word);

/// The items between commas or spaces. None is empty.
std::vector<std::string> split_list(std::string_view text);
std::string joined(std::span<const std::string> words);

/// How many letters must be added, dropped or replaced to turn one word into the other.
std::size_t edit_distance(std::string_view from, std::string_view to);
/// What to tell someone who typed `word`: the name in `known` that they probably meant, or else all of them.
std::string spelling_advice(std::string_view word, std::span<const std::string> known);

}  // namespace weft::detail
