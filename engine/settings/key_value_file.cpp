// From a file's bytes, as any editor saves them, to sections and assignments.
#include "engine/settings/key_value_file.hpp"

#include "engine/settings/secrets.hpp"
#include "engine/settings/words.hpp"
#include "engine/support/system.hpp"

#include <boost/locale/encoding_utf.hpp>

#include <algorithm>
#include <cerrno>
#include <map>

namespace weft::detail {
namespace {

constexpr auto npos = std::string_view::npos;

std::string read_bytes(const std::string& path, std::string_view named_by) {
  constexpr std::size_t largest_file = 1 << 20;
  const auto refuse = [&](const std::string& why) { refuse_setting(named_by, ": cannot read \"", path, "\": ", why); };

  const std::optional<std::string> bytes = read_file(path, largest_file + 1);
  if (!bytes) refuse(system_message(errno));
  if (bytes->size() > largest_file) refuse("it is larger than " + size_text(largest_file));
  return *bytes;
}

std::string from_utf16(std::string_view bytes, bool big_endian) {
  const auto byte = [&](std::size_t i) { return static_cast<unsigned char>(bytes[big_endian ? i ^ 1 : i]); };
  std::u16string units;
  for (std::size_t i = 0; i + 1 < bytes.size(); i += 2) units += static_cast<char16_t>(byte(i) | byte(i + 1) << 8);
  return boost::locale::conv::utf_to_utf<char>(units);
}

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (auto at = text.find(from); at != npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

/// UTF-8 with `\n` at line ends, and without the invisible characters that editors and web pages leave behind.
std::string plain_text(std::string bytes) {
  const bool big_endian = bytes.starts_with("\xFE\xFF");
  if (big_endian || bytes.starts_with("\xFF\xFE")) bytes = from_utf16(bytes, big_endian);
  constexpr std::pair<std::string_view, std::string_view> replacements[] = {
      {"\r\n", "\n"}, {"\r", "\n"}, {"\ufeff", ""}, {"\u200b", ""}, {"\u00a0", " "}};
  for (const auto& [from, to] : replacements) bytes = replaced(bytes, from, to);
  return bytes;
}

bool is_blank_or_comment(std::string_view text) {
  text = trimmed(text);
  return text.empty() || text.front() == '#' || text.front() == ';';
}

/// What lies between `opener`, with which `text` starts, and `closer`. Only a comment may follow.
std::string_view enclosed(std::string_view name, std::string_view text, std::string_view opener,
                          std::string_view closer, const std::string& source) {
  const auto end = text.find(closer, opener.size());
  if (end == npos) refuse_setting(source, ": the closing ", closer, " is missing in: ", quotable(name, text));
  if (!is_blank_or_comment(text.substr(end + closer.size()))) {
    refuse_setting(source, ": only a comment may follow ", quotable(name, text.substr(0, end + closer.size())));
  }
  return text.substr(opener.size(), end - opener.size());
}

/// `text` is all that follows the `=`. A comment needs a space before it, because a file's name may hold a `#`.
std::string_view value_in(std::string_view name, std::string_view text, const std::string& source) {
  // Word processors and chat programs curl the quotes.
  constexpr std::pair<std::string_view, std::string_view> quotes[] = {
      {"\"", "\""}, {"'", "'"}, {"\u201c", "\u201d"}, {"\u2018", "\u2019"}, {"\u201e", "\u201c"}};
  const auto value = trimmed(text);
  for (const auto& [opener, closer] : quotes) {
    if (value.starts_with(opener)) return enclosed(name, value, opener, closer, source);
  }
  const auto comment = std::min({text.find(" #"), text.find("\t#"), text.find(" ;"), text.find("\t;")});
  const auto bare = trimmed(text.substr(0, comment));
  // Taking a secret for a comment would let anybody in.
  if (bare.empty() && value.size() > 1 && value[1] != ' ' && folded(name).ends_with("secret"))
    refuse_setting(source, ": the secret starts like a comment. Put it in quotes.");
  return bare;
}

/// A path or a secret in another encoding would silently be another one.
void check_utf8(std::string_view value, const std::string& source) {
  if (boost::locale::conv::utf_to_utf<char>(std::string{value}) != value)
    refuse_setting(source, ": the value is not UTF-8 text. Save the file as UTF-8.");
}

Assignment assignment_in(std::string_view line, const std::string& source) {
  const auto equals = line.find('=');
  auto words = split_list(line.substr(0, equals));
  if (words.size() == 2 && folded(words.front()) == "export") words.erase(words.begin());
  if (equals == npos || words.size() != 1) {
    constexpr std::size_t longest_quote = 80;
    refuse_setting(source, ": expected \"name = value\", but found \"", quotable(line, line.substr(0, longest_quote)),
                   "\". A comment starts with #.");
  }
  const auto value = value_in(words.front(), line.substr(equals + 1), source);
  check_utf8(value, source);
  return {words.front(), std::string(value), source};
}

}  // namespace

std::string read_text_file(const std::string& path, std::string_view named_by) {
  return plain_text(read_bytes(path, named_by));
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
      file.sections.push_back({std::string(trimmed(enclosed({}, line, "[", "]", source))), source, {}});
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
