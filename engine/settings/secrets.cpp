// From settings to keys. The text of a secret goes no further than this file.
#include "engine/settings/secrets.hpp"

#include "engine/settings/key_value_file.hpp"
#include "engine/settings/words.hpp"

#include <algorithm>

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

Digest key_for(const Assignment& given) {
  const std::string setting = concat(given.name, " (from ", given.source, ")");
  if (!has_libcrypto()) {
    refuse_setting(setting, " needs OpenSSL's libcrypto, and this Weft was built without it. Install its headers ",
                   "(libssl-dev, or openssl-devel), and build Weft again.");
  }
  const std::string text = given.name == secret_setting ? given.value : read_text_file(given.value, setting);
  const std::string_view secret = trimmed(text);
  if (secret.empty()) refuse_setting(setting, ": \"", given.value, "\" is empty. Make one with: openssl rand -hex 32");
  // A listing reads as a settings file, and must not give a whole fleet a secret that everybody knows.
  if (secret == hidden_value) {
    refuse_setting(setting, " is ", hidden_value, ", which a listing shows in place of a secret. Give the real one.");
  }
  return hmac(Digest{}, std::as_bytes(std::span{secret}));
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

std::vector<Digest> secret_keys(std::span<const Assignment> given) {
  const Assignment* first = in_force(given, secret_setting);
  if (const Assignment* file = in_force(given, secret_file_setting)) {
    if (first != nullptr && source_rank(*first) == source_rank(*file)) {
      refuse_setting(secret_setting, " (from ", first->source, ") and ", secret_file_setting, " (from ", file->source,
                     ") are both set. Keep one.");
    }
    if (first == nullptr || source_rank(*file) > source_rank(*first)) first = file;
  }
  std::vector<Digest> keys;
  for (const Assignment* one : {first, in_force(given, second_secret_file_setting)}) {
    if (one != nullptr) keys.push_back(key_for(*one));
  }
  return keys;
}

}  // namespace weft::detail
