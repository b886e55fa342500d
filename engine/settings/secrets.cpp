// From settings to secrets. A doubtful one is an error.
#include "engine/settings/secrets.hpp"

#include "engine/settings/key_value_file.hpp"
#include "engine/settings/words.hpp"

#include <algorithm>
#include <array>

namespace weft::detail {
namespace {

const Assignment* in_force(std::span<const Assignment> given, std::string_view name) {
  const auto last = std::find_if(given.rbegin(), given.rend(), [&](const Assignment& one) { return one.name == name; });
  return last == given.rend() || last->value.empty() ? nullptr : &*last;
}

/// Of two sources, the one with the higher rank wins.
int source_rank(const Assignment& given) {
  if (given.source == "code") return 2;
  return given.source == "environment" ? 1 : 0;
}

std::string secret_in(const Assignment& given) {
  const std::string setting = concat(given.name, " (from ", given.source, ")");
  const std::string text = given.name == secret_setting ? given.value : read_text_file(given.value, setting);
  const std::string_view secret = trimmed(text);
  if (secret.empty()) refuse_setting(setting, ": \"", given.value, "\" is empty. Make one with `weft secret FILE`.");
  // A listing reads as a settings file, and must not give a whole fleet a secret that everybody knows.
  if (secret == hidden_value) {
    refuse_setting(setting, " is ", hidden_value, ", which a listing shows in place of a secret. Give the real one.");
  }
  // Kubernetes, Docker and systemd pass such text on as it is.
  if ((secret.starts_with("$(") && secret.ends_with(')')) || (secret.starts_with("${") && secret.ends_with('}')) ||
      (secret.starts_with('`') && secret.ends_with('`'))) {
    refuse_setting(setting, " is a shell's syntax that nothing has evaluated. Name a file with WEFT_SECRET_FILE.");
  }
  return std::string{secret};
}

}  // namespace

std::string_view quotable(std::string_view name, std::string_view text) {
  const std::string word = folded(name.substr(0, name.find('=')));
  constexpr std::string_view secret = "secret";
  bool is_sensitive = word.find("passw") != std::string::npos;
  for (std::size_t at = 0; at < word.size() && !is_sensitive; ++at) {
    is_sensitive = edit_distance(std::string_view{word}.substr(at, secret.size()), secret) <= 2;
  }
  return is_sensitive ? hidden_value : text;
}

std::vector<std::string> secrets_in_force(std::span<const Assignment> given) {
  for (const Assignment& one : given) {
    if (one.name == secret_setting && one.value.empty())
      refuse_setting(one.name, " (from ", one.source, ") is empty. Give it a secret, or leave it unset.");
  }
  const Assignment* first = in_force(given, secret_setting);
  if (const Assignment* file = in_force(given, secret_file_setting)) {
    if (first != nullptr && source_rank(*first) == source_rank(*file)) {
      refuse_setting(secret_setting, " (from ", first->source, ") and ", secret_file_setting, " (from ", file->source,
                     ") are both set. Keep one.");
    }
    if (first == nullptr || source_rank(*file) > source_rank(*first)) first = file;
  }
  std::vector<std::string> secrets;
  for (const Assignment* one : {first, in_force(given, second_secret_file_setting)}) {
    if (one != nullptr) secrets.push_back(secret_in(*one));
  }
  return secrets;
}

void check_certificate_settings(std::span<const Assignment> given) {
  constexpr std::array names{"WEFT_CERTIFICATE_FILE", "WEFT_PRIVATE_KEY_FILE", "WEFT_CA_FILE"};
  const auto assignment_of = [&](const char* name) { return in_force(given, name); };
  const auto named = std::ranges::find_if(names, assignment_of);
  if (named == names.end()) return;
  const std::string setting = concat(*named, " (from ", assignment_of(*named)->source, ")");
  if (const auto missing = std::ranges::find_if_not(names, assignment_of); missing != names.end()) {
    refuse_setting(*missing, " is not set, but ", setting,
                   " is. Certificates need WEFT_CERTIFICATE_FILE, WEFT_PRIVATE_KEY_FILE and WEFT_CA_FILE.");
  }
  for (const std::string_view name : {secret_setting, secret_file_setting, second_secret_file_setting}) {
    if (const Assignment* secret = in_force(given, name))
      refuse_setting(name, " (from ", secret->source, ") and ", setting, " are both set. Keep one.");
  }
}

}  // namespace weft::detail
