// From a file's bytes, as any editor saves them, to sections and assignments.
#include "engine/settings/key_value_file.hpp"

#include "engine/settings/secrets.hpp"
#include "engine/settings/words.hpp"

#include <boost/locale/encoding_utf.hpp>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <map>
#include <memory>

namespace weft::detail {
namespace {

constexpr auto npos = std::string_view::npos;

std::string read_bytes(const std::string& path, std::string_view named_by) {
  constexpr std::size_t largest_file = 1 << 20;
  const auto refuse = [&](const std::string& why) { refuse_setting(named_by, ": cannot read \"", path, "\": ", why); };

  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!file) refuse(system_message(errno));
  std::string bytes(largest_file + 1, '\0');
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  if (std::ferror(file.get()) != 0) refuse(system_message(errno));
  if (bytes.size() > largest_file) refuse("it is larger than " + size_text(largest_file));
  return bytes;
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

/// What lies between the first character of `text` and `closer`. Only a comment may follow.
std::string_view enclosed(std::string_view name, std::string_view text, char closer, const std::string& source) {
  const auto end = text.find(closer, 1);
  if (end == npos)
    refuse_setting(source, ": the closing ", std::string(1, closer), " is missing in: ", quotable(name, text));
  if (!is_blank_or_comment(text.substr(end + 1))) {
    refuse_setting(source, ": only a comment may follow ", quotable(name, text.substr(0, end + 1)));
  }
  return text.substr(1, end - 1);
}

/// `text` is all that follows the `=`. A comment needs a space before it, because a file's name may hold a `#`.
std::string_view value_in(std::string_view name, std::string_view text, const std::string& source) {
  const auto value = trimmed(text);
  if (value.starts_with('"') || value.starts_with('\'')) return enclosed(name, value, value.front(), source);
  const auto comment = std::min({text.find(" #"), text.find("\t#"), text.find(" ;"), text.find("\t;")});
  return trimmed(text.substr(0, comment));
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
  return {words.front(), std::string(value_in(words.front(), line.substr(equals + 1), source)), source};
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
