// From a file's bytes to sections and assignments.
#include "engine/settings/key_value_file.hpp"

#include "engine/settings/secrets.hpp"
#include "engine/settings/words.hpp"
#include "engine/support/system.hpp"

#include <boost/algorithm/string/replace.hpp>
#include <boost/locale/encoding_utf.hpp>

#include <algorithm>
#include <cerrno>
#include <map>

namespace weft::detail {
namespace {

constexpr auto npos = std::string_view::npos;

bool is_blank_or_comment(std::string_view text) {
  text = trimmed(text);
  return text.empty() || text.front() == '#' || text.front() == ';';
}

/// What lies between the first character of `text` and `closer`. Only a comment may follow.
std::string_view enclosed(std::string_view name, std::string_view text, char closer, const std::string& source) {
  const auto end = text.find(closer, 1);
  if (end == npos)
    refuse_setting(source, ": the closing ", std::string(1, closer), " is missing in: ", quotable(name, text));
  if (!is_blank_or_comment(text.substr(end + 1)))
    refuse_setting(source, ": only a comment may follow ", quotable(name, text.substr(0, end + 1)));
  return text.substr(1, end - 1);
}

/// Text that was pasted from a web page looks right, but would silently name another path or secret.
void refuse_pasted_characters(std::string_view text, const std::string& source) {
  constexpr std::pair<std::string_view, std::string_view> pasted[] = {{"\u00a0", "a no-break space"},
                                                                      {"\u200b", "a zero-width space"},
                                                                      {"\ufeff", "a byte-order mark"},
                                                                      {"\u201c", "a curly quote"},
                                                                      {"\u2018", "a curly quote"}};
  for (const auto& [character, name] : pasted) {
    if (text.find(character) != npos)
      refuse_setting(source, ": the line holds ", name,
                     ". Retype it, or put a value that needs one in straight quotes.");
  }
}

/// `text` is all that follows the `=`. A comment needs a space before it, because a file's name may hold a `#`.
std::string_view value_in(std::string_view name, std::string_view text, const std::string& source) {
  const auto value = trimmed(text);
  if (value.starts_with('"') || value.starts_with('\'')) return enclosed(name, value, value.front(), source);
  const auto comment = std::min({text.find(" #"), text.find("\t#"), text.find(" ;"), text.find("\t;")});
  const auto bare = trimmed(text.substr(0, comment));
  refuse_pasted_characters(bare, source);
  // Taking a secret for a comment would let anybody in.
  if (bare.empty() && value.size() > 1 && value[1] != ' ' && folded(name).ends_with("secret"))
    refuse_setting(source, ": the secret starts like a comment. Put it in quotes.");
  return bare;
}

/// A shell would make something else of such a value, and taking it as it stands could make a secret of `$(cat file)`.
void refuse_shell_syntax(std::string_view value, char quote, bool is_exported, const std::string& source) {
  if (quote == '\'') return;
  const bool is_bare = quote != '"';
  const std::string_view special = !is_exported ? "$`" : is_bare ? "$`\\ \t;|&<>()'\"" : "$`\\";
  if (value.find_first_of(special) != npos || (is_bare && value.starts_with('~'))) {
    refuse_setting(source,
                   ": the value holds a shell's syntax, which Weft does not evaluate. Write the result, or put "
                   "the value in single quotes if it is meant as it stands.");
  }
}

/// A path or a secret in another encoding would silently be another one.
void check_utf8(std::string_view value, const std::string& source) {
  if (boost::locale::conv::utf_to_utf<char>(std::string{value}) != value)
    refuse_setting(source, ": the value is not UTF-8 text. Save the file as UTF-8.");
}

Assignment assignment_in(std::string_view line, const std::string& source) {
  const auto equals = line.find('=');
  refuse_pasted_characters(line.substr(0, equals), source);
  auto words = split_list(line.substr(0, equals));
  const bool is_exported = words.size() == 2 && folded(words.front()) == "export";
  if (is_exported) words.erase(words.begin());
  if (equals == npos || words.size() != 1) {
    constexpr std::size_t longest_quote = 80;
    refuse_setting(source, ": expected \"name = value\", but found \"", quotable(line, line.substr(0, longest_quote)),
                   "\". A comment starts with #.");
  }
  const auto value = value_in(words.front(), line.substr(equals + 1), source);
  if (!value.empty()) refuse_shell_syntax(value, trimmed(line.substr(equals + 1)).front(), is_exported, source);
  check_utf8(value, source);
  return {words.front(), std::string(value), source};
}

}  // namespace

std::string read_text_file(const std::string& path, std::string_view named_by) {
  constexpr std::size_t largest_file = 1 << 20;
  constexpr std::string_view byte_order_mark = "\ufeff";
  const auto refuse = [&](const std::string& why) { refuse_setting(named_by, ": cannot read \"", path, "\": ", why); };

  std::optional<std::string> bytes = read_file(path, largest_file + 1);
  if (!bytes) refuse(system_message(errno));
  if (bytes->size() > largest_file) refuse("it is larger than " + size_text(largest_file));
  if (bytes->starts_with("\xFE\xFF") || bytes->starts_with("\xFF\xFE")) refuse("it is UTF-16. Save it as UTF-8");
  if (bytes->starts_with(byte_order_mark)) bytes->erase(0, byte_order_mark.size());
  boost::replace_all(*bytes, "\r\n", "\n");
  std::ranges::replace(*bytes, '\r', '\n');
  return *bytes;
}

KeyValueFile read_key_value_file(const std::string& path, std::string_view named_by) {
  const std::string text = read_text_file(path, named_by);
  KeyValueFile file;
  for (std::size_t start = 0, number = 1; start < text.size(); ++number) {
    const auto end = std::min(text.find('\n', start), text.size());
    const auto line = trimmed(std::string_view(text).substr(start, end - start));
    const std::string source = concat(path, ":", number);
    start = end + 1;

    if (line.find('\0') != npos) refuse_setting(source, ": this is not text. Save the file as UTF-8.");
    if (is_blank_or_comment(line)) continue;
    if (line.front() == '[') {
      file.sections.push_back({std::string(trimmed(enclosed({}, line, ']', source))), source, {}});
    } else {
      auto& assignments = file.sections.empty() ? file.assignments : file.sections.back().assignments;
      assignments.push_back(assignment_in(line, source));
    }
  }
  return file;
}

void refuse_conflicts(const std::vector<Assignment>& assignments, std::string (*canonical_name)(std::string_view)) {
  std::map<std::string, const Assignment*> seen;
  for (const Assignment& given : assignments) {
    const auto& [name, first] = *seen.emplace(canonical_name(given.name), &given).first;
    if (first->value != given.value) {
      refuse_setting(name, " is set twice: to \"", quotable(name, first->value), "\" at ", first->source, " and to \"",
                     quotable(name, given.value), "\" at ", given.source, ". Keep one.");
    }
  }
}

}  // namespace weft::detail
