// Fuzzes the settings file, the hints file, and settings given in code. The first byte says which the rest is.
#include <weft/result.hpp>

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "engine/settings/config.hpp"
#include "engine/support/system.hpp"
#include "engine/support/text.hpp"
#include "fuzz/target.hpp"
#include "transports/topology/topology.hpp"

namespace weft::fuzz {
namespace {

using namespace detail;

enum class Form : std::uint8_t { settings_file, hints_file, code };

/// Returns the file's path, which is always the same.
std::string save(const std::string& content) {
  static const Fd file{::memfd_create("settings", MFD_CLOEXEC)};
  require(::ftruncate(file.get(), 0) == 0 &&
              ::pwrite(file.get(), content.data(), content.size(), 0) == static_cast<ssize_t>(content.size()),
          "the file can be written");
  return concat("/proc/self/fd/", file.get());
}

std::string summary(const Config& config) {
  require(config.paths.value_or(1) - 1 < 64 && config.max_rails.value_or(1) - 1 < 64, "paths and rails are in 1..64");
  require(config.max_unexpected >= 16 && config.connect_timeout.count() > 0 && config.spin.count() >= 0,
          "counts and times are in range");
  std::string text;
  for (const SettingInfo& setting : config.listing) text += concat(setting.value, " from ", setting.source, "\n");
  return text;
}

std::string summary(const HintTable& table) {
  static const Config defaults = resolve_config({}, {"shm", "tcp"});
  const RailHints hints = hints_for({"eth2", 0x15b3, 0x1025, 800, 200}, table, defaults);
  require(hints.paths >= 1 && hints.paths <= hints.read_paths && hints.read_paths <= 64 && hints.min_chunk >= 4 * kib,
          "hints are in range");
  return concat(table.size(), " rules: ", hints.paths, " ", hints.read_paths, " ", hints.min_chunk, " ", hints.reason);
}

/// What the file comes to, or why it is refused.
std::string outcome(Form form, const std::string& content) {
  const std::string path = save(content);
  const Result<std::string> result = attempt([&] {
    return form == Form::hints_file ? summary(load_hints(path))
                                    : summary(resolve_config({{"config_file", path}}, {"shm", "tcp"}));
  });
  if (result) return *result;
  require(result.error() == Errc::invalid_setting, "a bad file fails with invalid_setting");
  const bool is_utf16 = content.starts_with("\xFE\xFF") || content.starts_with("\xFF\xFE");
  require(result.message().find(is_utf16 ? path : path + ":") != std::string::npos,
          "the error names the file, and the line unless all of them are unreadable");
  return result.message();
}

void try_file(Form form, const std::string& content) {
  const std::string plain = outcome(form, content);
  if (!std::ranges::all_of(content, [](char letter) { return letter > 0 && letter != '\r'; })) return;
  std::string saved = "\ufeff";
  for (const char letter : content) saved += letter == '\n' ? std::string{"\r\n"} : std::string{letter};
  require(outcome(form, saved) == plain, "a byte-order mark and CRLF change nothing");
}

void try_in_code(const std::string& content) {
  const std::size_t equals = std::min(content.find('='), content.size());
  const Settings settings{{content.substr(0, equals), content.substr(std::min(equals + 1, content.size()))}};
  const Result<std::string> result = attempt([&] { return summary(resolve_config(settings, {"shm", "tcp"})); });
  require(result || result.error() == Errc::invalid_setting, "a bad setting fails with invalid_setting");
}

}  // namespace

void try_input(Bytes input) {
  std::uint8_t first = 0;
  if (!take_front(input, first)) return;
  std::string content = text_of(input);
  // Some settings name files, which must not be the machine's. Only the slash of "Gb/s" stays.
  for (std::size_t at = 0; at < content.size(); ++at) {
    if (content[at] == '/' && (at == 0 || content[at - 1] != 'b')) content[at] = '_';
  }
  const auto form = static_cast<Form>(first % 3);
  form == Form::code ? try_in_code(content) : try_file(form, content);
}

std::vector<std::string> seeds() {
  const auto as = [](Form form, const std::string& content) { return static_cast<char>(form) + content; };
  std::vector<std::string> inputs;
  for (const SettingInfo& setting : resolve_config({}, {"shm", "tcp"}).listing) {
    inputs.push_back(as(Form::settings_file, concat(setting.name, " = ", setting.value, "\n")));
    inputs.push_back(as(Form::code, concat(setting.name, "=", setting.value)));
  }
  const std::string file = "# A comment\ntransports = shm, TCP\n\nexport WEFT_LOG='info' ; why\nMin-Chunk=1.5 MiB\n";
  inputs.push_back(as(Form::settings_file, file));
  inputs.push_back(as(Form::settings_file, "\xFF\xFEl"));
  inputs.push_back(as(Form::settings_file, "ca_file = c\n"));
  inputs.push_back(as(Form::settings_file, "ca_file = c\ncertificate_file = c\nprivate_key_file = k\nsecret = s\n"));
  inputs.push_back(as(Form::hints_file, "[storage]\nname = \"eth2\"\npaths = 4\nmin_chunk = 512k\n"));
  inputs.push_back(as(Form::hints_file,
                      "[fast]\npci_vendor = 0x15b3\npci_device = 4133\nmin_link_gbps = 400\nmin_lane_gbps = 100.5\n"
                      "read_paths = 8\n"));
  return inputs;
}

}  // namespace weft::fuzz
