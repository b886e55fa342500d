// Settings: their values, their sources, the settings file, and the errors for each.
#include "engine/settings/config.hpp"

#include "engine/support/text.hpp"
#include "support/scratch_folder.hpp"
#include "support/setting_refusal.hpp"

#include <gmock/gmock.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <map>

namespace weft::detail {
namespace {

using namespace std::chrono_literals;
using namespace std::string_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

/// Gives each test an empty environment, whatever the shell that runs it has set.
class ConfigTest : public testing::Test {
 protected:
  ConfigTest() { set_environment({}); }
  ~ConfigTest() override { environ = original_environment_; }

  void set_environment(std::vector<std::string> variables) {
    variables_ = std::move(variables);
    pointers_.clear();
    for (auto& variable : variables_) pointers_.push_back(variable.data());
    pointers_.push_back(nullptr);
    environ = pointers_.data();
  }

  Settings file_with(std::string_view bytes) { return {{"config_file", folder.write("weft.conf", bytes)}}; }

  static Config resolve_config(const Settings& settings) {
    return detail::resolve_config(settings, {"shm", "tcp", "fabric", "verbs", "cuda_ipc"});
  }
  static Config with(const std::string& name, const std::string& value) { return resolve_config({{name, value}}); }
  static std::string refusal(const Settings& settings) {
    return test::setting_refusal([&] { resolve_config(settings); });
  }
  static std::string source_of(const Config& config, const std::string& name) {
    const auto found = std::ranges::find(config.listing, name, &SettingInfo::name);
    return found == config.listing.end() ? "not listed" : found->source;
  }

  test::ScratchFolder folder;

 private:
  char** original_environment_ = environ;
  std::vector<std::string> variables_;
  std::vector<char*> pointers_;
};

using SettingValues = ConfigTest;
using SettingSources = ConfigTest;
using SettingsFile = ConfigTest;
using SettingsPage = ConfigTest;

TEST_F(SettingValues, DefaultsNeedNoInput) {
  const Config config = resolve_config({});
  EXPECT_TRUE(config.transports.has("shm") && config.transports.has("tcp"));
  EXPECT_THAT(config.net_devices, IsEmpty());
  EXPECT_FALSE(config.paths || config.max_rails || config.min_chunk || config.rendezvous_threshold);
  EXPECT_EQ(config.eager_credit, 4U << 20);
  EXPECT_EQ(config.max_unexpected, 131072U);
  EXPECT_EQ(config.max_allocated_message, 1U << 30);
  EXPECT_TRUE(config.allow_fallback);
  EXPECT_EQ(config.spin, 200us);
  EXPECT_EQ(config.connect_timeout, 10s);
  EXPECT_EQ(config.close_timeout, 30s);
  EXPECT_EQ(config.path_timeout, 5s);
  EXPECT_EQ(config.log, LogLevel::warning);
}

TEST_F(SettingValues, KeywordsAndPathsReachTheirFields) {
  const Config config = resolve_config({{"rendezvous_protocol", "Fragments"},
                                        {"packing", "never"},
                                        {"shm_copy", "RING"},
                                        {"fallback", "error"},
                                        {"log", " debug "},
                                        {"hints_file", "/etc/My Hints"},
                                        {"shm_directory", "/run/Weft"}});
  EXPECT_EQ(config.rendezvous_protocol, RendezvousChoice::fragments);
  EXPECT_EQ(config.packing, PackingChoice::never);
  EXPECT_EQ(config.shm_copy, ShmCopyChoice::ring);
  EXPECT_FALSE(config.allow_fallback);
  EXPECT_EQ(config.log, LogLevel::debug);
  EXPECT_EQ(config.hints_file, "/etc/My Hints");
  EXPECT_EQ(config.shm_directory, "/run/Weft");
  EXPECT_THAT(refusal({{"log", "loud"}}), HasSubstr("off, error, warning, info, debug"));
}

TEST_F(SettingValues, ListsTakeCommasAndSpaces) {
  const TransportSet chosen = with("transports", "TCP, cuda_ipc,").transports;
  EXPECT_TRUE(chosen.has("tcp") && chosen.has("cuda_ipc"));
  EXPECT_FALSE(chosen.has("shm") || chosen.has("verbs"));
  EXPECT_TRUE(with("transports", "auto").transports.has("verbs"));
  EXPECT_THAT(with("net_devices", "enP1s0, br-lan").net_devices, ElementsAre("enP1s0", "br-lan"));

  for (const char* value : {"shm,udp", ",", ""}) {
    EXPECT_THAT(refusal({{"transports", value}}), HasSubstr("shm, tcp, fabric, verbs, cuda_ipc"));
  }
  EXPECT_THAT(refusal({{"net_devices", "all,eth0"}}), HasSubstr("WEFT_NET_DEVICES"));
}

TEST_F(SettingValues, PathsAndRailsRunFromOneTo64) {
  EXPECT_EQ(with("paths", "1").paths, 1U);
  EXPECT_EQ(with("max_rails", "64").max_rails, 64U);
  for (const char* name : {"WEFT_PATHS", "WEFT_MAX_RAILS"}) {
    for (const char* value :
         {"0", "65", "255", "256", "300", "inf", "-1", "2.5", "2k", "4294967298", "18446744073709551618", ""}) {
      EXPECT_THAT(refusal({{name, value}}),
                  AllOf(HasSubstr(concat(name, " = \"", value, "\"")), HasSubstr("1..64"), HasSubstr("from code")));
    }
  }
}

TEST_F(SettingValues, ASizeMayBeSpelledInManyWays) {
  for (const char* value : {"4096", "4k", "4K", "4KB", "4KiB", "4 kib", "4Ki", "4096 B", "4.0k"}) {
    EXPECT_EQ(with("min_chunk", value).min_chunk, 4096U) << value;
  }
  EXPECT_EQ(with("eager_credit", "1.5M").eager_credit, 3U << 19);
  EXPECT_EQ(with("eager_credit", "0").eager_credit, 0U);
  EXPECT_EQ(with("rendezvous_threshold", "9007199254740993").rendezvous_threshold, (1ULL << 53) + 1);
  EXPECT_EQ(with("rendezvous_threshold", "inf").rendezvous_threshold, std::numeric_limits<std::uint64_t>::max());
}

TEST_F(SettingValues, ASizeThatIsUnclearOrOverflowsIsRefused) {
  for (const char* value : {"4,096", "4.096", "4 096", "1e6", "0x1000", "k", ".k", "1.2.3k", "-4k", "4 pages",
                            "18446744073709551616", "16777216T"}) {
    EXPECT_THAT(refusal({{"rendezvous_threshold", value}}), HasSubstr(value));
  }
  for (const char* value : {"4095", "67108865", "inf"}) {
    EXPECT_THAT(refusal({{"min_chunk", value}}), HasSubstr("4 KiB..64 MiB"));
  }
}

TEST_F(SettingValues, ATimeNeedsItsUnit) {
  const std::map<std::string, std::chrono::nanoseconds> times{{"0", 0s},        {"50ns", 50ns},   {"200 µs", 200us},
                                                              {"0.3ms", 300us}, {"1.5S", 1500ms}, {"2min", 2min}};
  for (const auto& [value, time] : times) EXPECT_EQ(with("spin", value).spin, time) << value;
  for (const char* value : {"10", "1.5", "1,5s", "-1s", "18446744074s", "9223372037s"}) {
    EXPECT_THAT(refusal({{"spin", value}}), HasSubstr("with its unit"));
  }
  for (const char* value : {"0", "999us", "61min", "inf"}) {
    EXPECT_THAT(refusal({{"connect_timeout", value}}), HasSubstr("1ms..1h"));
  }
}

TEST_F(SettingValues, AnInfiniteTimeCanStillBeAddedToThePresent) {
  const auto now = std::chrono::steady_clock::now();
  EXPECT_GT(now + with("close_timeout", "inf").close_timeout, now + std::chrono::years(50));
}

TEST_F(SettingSources, CodeBeatsVariablesWhichBeatTheFile) {
  const std::string file = folder.write("site.conf", "paths = 3\nmax_rails = 3\nlog = info\n");
  set_environment({"WEFT_CONFIG_FILE=" + file, "WEFT_PATHS=5", "WEFT_MAX_RAILS=5"});
  const Config config = with("paths", "7");
  EXPECT_EQ(config.paths, 7U);
  EXPECT_EQ(config.max_rails, 5U);
  EXPECT_EQ(config.log, LogLevel::info);
  EXPECT_EQ(source_of(config, "WEFT_PATHS"), "code");
  EXPECT_EQ(source_of(config, "WEFT_MAX_RAILS"), "environment");
  EXPECT_EQ(source_of(config, "WEFT_LOG"), file + ":3");
  EXPECT_EQ(source_of(config, "WEFT_SPIN"), "default");
}

TEST_F(SettingSources, CodeCanUndoAVariable) {
  set_environment({"WEFT_PATHS=5", "WEFT_CONFIG_FILE=/no/such/file"});
  EXPECT_EQ(resolve_config({{"paths", "auto"}, {"config_file", ""}}).paths, std::nullopt);
}

TEST_F(SettingSources, TheLastValueInCodeHoldsHoweverItsNameIsSpelled) {
  EXPECT_EQ(resolve_config(Settings{}.set("WEFT_MAX_RAILS", 2).set("Max-Rails", 3)).max_rails, 3U);
}

TEST_F(SettingSources, AnEmptyVariableIsUnset) {
  set_environment({"WEFT_PATHS=", "WEFT_LOG= ", "WEFT_UNKNOWN="});
  EXPECT_EQ(resolve_config(file_with("paths = 3")).paths, 3U);
}

TEST_F(SettingSources, AWrongVariableSaysThatItIsOne) {
  set_environment({"WEFT_PATHS=300"});
  EXPECT_THAT(refusal({}), AllOf(HasSubstr("WEFT_PATHS = \"300\""), HasSubstr("from environment")));
}

TEST_F(SettingSources, AnUnknownNameGetsTheNearSpellingOrElseAllNames) {
  EXPECT_THAT(refusal({{"path", "2"}}), HasSubstr("Did you mean WEFT_PATHS?"));
  EXPECT_THAT(refusal({{"rndv_threshold", "2"}}), HasSubstr("Did you mean WEFT_RENDEZVOUS_THRESHOLD?"));
  EXPECT_THAT(refusal({{"background_colour", "red"}}), HasSubstr("The names are WEFT_TRANSPORTS, "));
  set_environment({"WEFT_TRANSPORT=tcp"});
  EXPECT_THAT(refusal({}), HasSubstr("Did you mean WEFT_TRANSPORTS?"));
}

TEST_F(SettingSources, VariablesOfModuleSystemsAndScriptsAreIgnored) {
  set_environment({"WEFT_HOME=/opt/weft",
                   "WEFT_ROOT=/opt/weft",
                   "WEFT_DIR=weft",
                   "WEFT_VERSION=0.1",
                   "WEFT_PATH=/opt",
                   "WEFT_BIN=bin",
                   "WEFT_LIB=weft",
                   "WEFT_LIBDIR=/lib",
                   "WEFT_INCLUDE_DIR=/include",
                   "WEFT_PREFIX=/opt",
                   "WEFT_CFLAGS=-O2",
                   "WEFT_PATCH=1",
                   "WEFT_TAG=v1",
                   "WEFT_ARCH=x86",
                   "WEFT_WERROR=ON",
                   "WEFT_=1",
                   "WEFT_LOG_DIR=/var/log",
                   "WEFT_CONFIG_DIR=/etc/weft",
                   "WEFT_IMAGE=a/b",
                   "WEFT_PATHS=3"});
  EXPECT_EQ(resolve_config({}).paths, 3U);
  EXPECT_THAT(refusal({{"home", "/opt/weft"}}), HasSubstr("is not a setting"));
}

TEST_F(SettingSources, AMisspeltVariableIsStillAnError) {
  const std::map<std::string, std::string> meant{{"WEFT_PATH=4", "PATHS"},
                                                 {"WEFT_PAHTS=4", "PATHS"},
                                                 {"WEFT_SECRT=a/b", "SECRET"},
                                                 {"WEFT_SECRETFILE=/a", "SECRET_FILE"},
                                                 {"WEFT_LOG_LEVEL=info", "LOG"},
                                                 {"WEFT_SHM_DIR=/run", "SHM_DIRECTORY"},
                                                 {"WEFT_CONFIG=/a", "CONFIG_FILE"},
                                                 {"WEFT_RNDV_THRESHOLD=1", "RENDEZVOUS_THRESHOLD"},
                                                 {"WEFT_NETWORKS=trusted", "NETWORK"}};
  for (const auto& [variable, name] : meant) {
    set_environment({variable});
    EXPECT_THAT(refusal({}), HasSubstr("Did you mean WEFT_" + name + "?")) << variable;
  }
}

TEST_F(SettingSources, VariablesThatKubernetesAddsForAServiceAreIgnored) {
  set_environment({"WEFT_SERVICE_HOST=host", "WEFT_SERVICE_PORT=7400", "WEFT_SERVICE_PORT_DATA=7400",
                   "WEFT_PORT=tcp://host:7400", "WEFT_PORT_7400_TCP_PROTO=tcp", "WEFT_DECODE_SERVICE_HOST=host",
                   "WEFT_DECODE_PORT=tcp://host:7400", "WEFT_PATHS=3"});
  EXPECT_EQ(resolve_config({}).paths, 3U);
}

TEST_F(SettingsFile, ReadsTheSameHoweverItWasSavedOrTyped) {
  for (const char* bytes : {
           "paths = 4\ntransports = tcp\n",
           "paths=4\ntransports=tcp",
           "paths = 4\r\ntransports = tcp\r\n",
           "paths = 4\rtransports = tcp\r",
           "\ufeffpaths = 4\n\n \t\n\ttransports\t=\ttcp  \n",
           "PATHS = 4\nWeft_Transports = TCP\n",
           "export WEFT_PATHS=\"4\"\nexport  WEFT_TRANSPORTS='tcp' # no shm\n",
           "# paths = 9\n; log = loud\npaths = 4 # it's enough\ntransports = tcp\t; for now\n",
           "paths = 4\ntransports = tcp\npaths = 4\n",
           "paths = 4  \r\n   \ntransports = tcp\r\r\n\n\n",
           "paths = 4 # \u201cfour\u201d\ntransports = tcp\n",
           "# Z\xfcrich, in Latin-1\npaths = 4\ntransports = tcp\n",
       }) {
    SCOPED_TRACE(bytes);
    const Config config = resolve_config(file_with(bytes));
    EXPECT_EQ(config.paths, 4U);
    EXPECT_TRUE(config.transports.has("tcp") && !config.transports.has("shm"));
  }
}

TEST_F(SettingsFile, Utf16IsRefusedByName) {
  for (const std::string& bytes : {"\xFF\xFE#\0\n\0"s, "\xFE\xFF\0#\0\n"s}) {
    EXPECT_THAT(refusal(file_with(bytes)), AllOf(HasSubstr("weft.conf"), HasSubstr("it is UTF-16. Save it as UTF-8")));
  }
}

TEST_F(SettingsFile, APathKeepsItsOddCharacters) {
  const Config config = resolve_config(file_with("shm_directory = /run/a#1=b\nhints_file = \"/etc/x #2\"\n"));
  EXPECT_EQ(config.shm_directory, "/run/a#1=b");
  EXPECT_EQ(config.hints_file, "/etc/x #2");
}

TEST_F(SettingsFile, AWrongLineIsNamedWithItsNumber) {
  const std::map<std::string, std::string> causes{
      {"paths = 65", "1..64"},
      {"paths =", "1..64"},
      {"pahts = 4", "Did you mean WEFT_PATHS?"},
      {"paths 4", "name = value"},
      {"= 4", "name = value"},
      {"paths = \"4", "closing \" is missing"},
      {"transports = \"shm\", \"tcp\"", "only a comment may follow"},
      {"[rails]", "no sections"},
      {"config_file = other.conf", "only in code or as a variable"},
      {"WEFT_LOG = debug", "set twice"},
      {"shm_directory = /donn\xe9s", "not UTF-8"},
      {"secret = \u201cTulip\u201d", "a curly quote"},
      {"secret = \u201eTulip\u201c", "a curly quote"},
      {"paths\u00a0= 4", "a no-break space"},
      {"trace = /tmp\u200b", "a zero-width space"},
      {"secret = #Tulip", "Put it in quotes"},
      {"fallback = error.", "one of allow, error"},
      {"fallback = \uff45rror", "one of allow, error"},
      {"\x1b[32m# in colour\x1b[0m", "name = value"},
      {"p\0a\0t\0h\0s\0"s, "UTF-8"},
  };
  for (const auto& [line, cause] : causes) {
    EXPECT_THAT(refusal(file_with("log = info\r\n\r\n" + line)), AllOf(HasSubstr("weft.conf:3"), HasSubstr(cause)));
  }
}

TEST_F(SettingsFile, OneThatCannotBeReadIsAnError) {
  EXPECT_THAT(refusal({{"config_file", folder.path() + "/absent"}}),
              AllOf(HasSubstr("WEFT_CONFIG_FILE"), HasSubstr("/absent"), HasSubstr(system_message(ENOENT))));
  EXPECT_THAT(refusal({{"config_file", folder.path()}}), HasSubstr(system_message(EISDIR)));
  EXPECT_THAT(refusal(file_with(std::string((1 << 20) + 1, '\n'))), HasSubstr("larger than 1 MiB"));
}

class SecretSettings : public ConfigTest {
 protected:
  std::vector<std::string> keys_of_file(std::string_view bytes) {
    return with("secret_file", folder.write("key", bytes)).secrets;
  }
};

TEST_F(SecretSettings, OneSecretGivesOneKeyHoweverItComes) {
  const std::vector<std::string> keys = with("secret", "Tulip#1").secrets;
  ASSERT_EQ(keys.size(), 1U);
  for (const char* bytes : {"Tulip#1", "Tulip#1\n", "\ufeff Tulip#1 \r\n\r\n"}) EXPECT_EQ(keys_of_file(bytes), keys);
  EXPECT_EQ(resolve_config(file_with("secret = \"Tulip#1\"\r\n")).secrets, keys);
  EXPECT_NE(keys_of_file("tulip#1"), keys);
  EXPECT_NE(keys_of_file("Tulip#1\n\0a"s), keys_of_file("Tulip#1\n\0b"s));
  EXPECT_THAT(resolve_config({}).secrets, IsEmpty());
}

TEST_F(SecretSettings, TheStrongerSourceHolds) {
  const std::vector<std::string> rose = keys_of_file("rose");
  set_environment({"WEFT_SECRET=tulip"});
  EXPECT_EQ(keys_of_file("rose"), rose);
  set_environment({"WEFT_SECRET_FILE=/no/such/file"});
  EXPECT_EQ(with("secret", "rose").secrets, rose);
}

TEST_F(SecretSettings, ADoubtfulSecretIsAnErrorAndNeverAnOpenDoor) {
  EXPECT_THAT(refusal({{"secret_file", folder.write("key", " \r\n")}}), HasSubstr("is empty"));
  EXPECT_THAT(refusal({{"secret_file", folder.path() + "/absent"}}), HasSubstr(system_message(ENOENT)));
  EXPECT_THAT(refusal({{"secret", "a"}, {"secret_file", folder.write("key", "b")}}), HasSubstr("both set"));
  EXPECT_THAT(refusal({{"secret", "(hidden)"}}), HasSubstr("Give the real one"));
  for (const char* text : {"$(cat file)", "${SECRET}", "`cat file`"})
    EXPECT_THAT(refusal({{"secret", text}}), HasSubstr("nothing has evaluated"));
  EXPECT_THAT(refusal({{"secret", ""}}), HasSubstr("WEFT_SECRET (from code) is empty"));
  EXPECT_THAT(refusal(file_with("secret =")), HasSubstr("weft.conf:1) is empty"));
  set_environment({"WEFT_SECRET="});
  EXPECT_THAT(refusal({}), HasSubstr("WEFT_SECRET (from environment) is empty"));
}

TEST_F(SettingsFile, RefusesWhatAShellWouldEvaluateUnlessItIsInSingleQuotes) {
  for (const char* line : {"export WEFT_SECRET=\"$(cat tulip)\"", "secret = `cat tulip`", "secret = a${tulip}",
                           "secret_file = $HOME/tulip", "secret_file = ~/tulip", "export WEFT_SECRET=tulip;",
                           "export WEFT_SECRET=tulip WEFT_LOG=info", "export WEFT_SECRET=tu\\lip",
                           "export WEFT_SECRET_FILE=<(cat tulip)"}) {
    EXPECT_THAT(refusal(file_with(line)),
                AllOf(HasSubstr("weft.conf:1"), HasSubstr("does not evaluate"), testing::Not(HasSubstr("tulip"))));
  }
  EXPECT_THAT(resolve_config(file_with("export WEFT_SECRET='~pa$$ `word`' # $5")).secrets, ElementsAre("~pa$$ `word`"));
}

TEST_F(SecretSettings, NoListingOrErrorShowsIt) {
  const Config config = with("secret", "tulip");
  EXPECT_EQ(std::ranges::find(config.listing, "WEFT_SECRET", &SettingInfo::name)->value, "(hidden)");
  for (const char* lines : {"secret: tulip", "secret tulip", "secret = \"tulip", "secret = 'tulip' x", "secert = tulip",
                            "shared_secret = tulip", "password = tulip", "secret = tulip\nSECRET = tulip2"}) {
    EXPECT_THAT(refusal(file_with(lines)), AllOf(HasSubstr("weft.conf:1"), testing::Not(HasSubstr("tulip"))));
  }
}

TEST_F(SettingsPage, HasTheTableRowForRow) {
  std::vector<std::string> documented;
  std::ifstream page(WEFT_SOURCE_DIR "/docs/settings.md");
  for (std::string line; std::getline(page, line);) {
    if (line.starts_with("| `WEFT_")) documented.push_back(line);
  }
  std::vector<std::string> expected;
  for (const SettingInfo& setting : resolve_config({}).listing) {
    expected.push_back(concat("| `", setting.name, "` | ", setting.value.empty() ? "(none)" : setting.value, " | ",
                              setting.range, " | ", setting.help, " |"));
  }
  EXPECT_THAT(documented, testing::ElementsAreArray(expected));
}

}  // namespace
}  // namespace weft::detail
