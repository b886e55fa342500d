// Trimming, folding and splitting words, and finding the nearest spelling. All of it ignores the locale.
#include "engine/settings/words.hpp"

#include "engine/support/text.hpp"

#include <algorithm>
#include <boost/algorithm/string.hpp>
#include <numeric>
#include <utility>

namespace weft::detail {

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view spaces = " \t\r\n\f\v";
  const auto first = text.find_first_not_of(spaces);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(spaces) - first + 1);
}

std::string folded(std::string_view word) {
  std::string result = boost::to_lower_copy(std::string{trimmed(word)}, std::locale::classic());
  std::ranges::replace(result, '-', '_');
  return result;
}

std::string upper_case(std::string_view word) {
  return boost::to_upper_copy(std::string{word}, std::locale::classic());
}

std::vector<std::string> split_list(std::string_view text) {
  std::vector<std::string> items;
  std::erase(boost::split(items, text, boost::is_any_of(", \t")), "");
  return items;
}

std::string joined(std::span<const std::string> words) {
  return boost::join(std::vector(words.begin(), words.end()), ", ");
}

std::string spelling_advice(std::string_view word, std::span<const std::string> known) {
  const std::string typed = folded(word);
  const auto distance = [&](const std::string& name) { return edit_distance(typed, folded(name)); };
  const auto nearest = std::ranges::min_element(known, {}, distance);
  if (nearest != known.end() && distance(*nearest) <= std::max<std::size_t>(2, nearest->size() / 3)) {
    return concat("Did you mean ", *nearest, "?");
  }
  return concat("The names are ", joined(known), ".");
}

}  // namespace weft::detail
