// Every setting, one entry each. A new one needs a field in `Config`, an entry here and a row in docs/settings.md.
#include "engine/settings/config.hpp"

#include "engine/settings/secrets.hpp"
#include "engine/settings/sources.hpp"
#include "engine/support/log_sink.hpp"

namespace weft::detail {
namespace {

using namespace std::chrono_literals;

bool means_all(std::string_view text) {
  const std::string word = folded(text);
  return word == "all" || word == "auto";
}

struct TransportsValue {
  std::vector<std::string> known;

  [[nodiscard]] std::optional<TransportSet> parse(std::string_view text) const {
    TransportSet all{known};
    if (means_all(text)) return all;
    TransportSet chosen;
    for (const std::string& name : split_list(text)) {
      if (!all.has(chosen.names.emplace_back(folded(name)))) return std::nullopt;
    }
    return chosen.names.empty() ? std::nullopt : std::optional{chosen};
  }
  [[nodiscard]] std::string range() const { return "all, or a comma list of " + joined(known); }
};

struct InterfacesValue {
  static std::optional<std::vector<std::string>> parse(std::string_view text) {
    if (means_all(text)) return std::vector<std::string>{};
    auto names = split_list(text);
    if (names.empty() || std::ranges::any_of(names, means_all)) return std::nullopt;
    return names;
  }
  static std::string range() { return "all, or a comma list of network interfaces and RDMA ports"; }
};

struct ProviderValue {
  static std::optional<std::string> parse(std::string_view text) {
    const std::string name = folded(text);
    return name.empty() || name == "auto" || name.size() > 60 ? std::nullopt : std::optional{name};
  }
  static std::string range() { return "the name of a libfabric provider"; }
};

struct PathValue {
  static std::optional<std::string> parse(std::string_view text) { return std::string(text); }
  static std::string range() { return "a path, or nothing"; }
};

}  // namespace

Config resolve_config(const Settings& settings, const std::vector<std::string>& transports) {
  const std::vector<Assignment> given = gather_settings(settings);
  Config config;
  config.log_sink = std::make_shared<LogSink>();
  const auto list = [&](std::string_view name, const char* default_value, std::string range, const char* help) {
    SettingInfo& row =
        config.listing.emplace_back(SettingInfo{std::string{name}, default_value, "default", std::move(range), help});
    for (const Assignment& one : given) {
      if (one.name != name) continue;
      row.value = name == secret_setting && !one.value.empty() ? std::string{hidden_value} : one.value;
      row.source = one.source;
    }
  };
  // A value that a stronger source overrides has to be valid too.
  const auto read = [&](const char* name, auto& field, const char* default_value, const auto& kind, const char* help) {
    list(name, default_value, kind.range(), help);
    field = read_value(kind, name, {name, default_value, "default"});
    for (const Assignment& one : given) {
      if (one.name == name) field = read_value(kind, name, one);
    }
  };
  const ChoiceValue<RendezvousChoice> rendezvous_protocols{{{"auto", RendezvousChoice::automatic},
                                                            {"direct", RendezvousChoice::direct},
                                                            {"read", RendezvousChoice::read},
                                                            {"fragments", RendezvousChoice::fragments}}};
  const ChoiceValue<PackingChoice> packings{
      {{"auto", PackingChoice::automatic}, {"always", PackingChoice::always}, {"never", PackingChoice::never}}};
  const ChoiceValue<ShmCopyChoice> shm_copies{
      {{"auto", ShmCopyChoice::automatic}, {"pull", ShmCopyChoice::pull}, {"ring", ShmCopyChoice::ring}}};
  const ChoiceValue<bool> fallbacks{{{"allow", true}, {"error", false}}};
  const ChoiceValue<bool> admissions{{{"user", false}, {"anyone", true}}};
  const ChoiceValue<bool> networks{{{"untrusted", false}, {"trusted", true}}};
  const ChoiceValue<bool> appliers{{{"worker", false}, {"card", true}}};
  const ChoiceValue<LogLevel> log_levels{{{"off", LogLevel::off},
                                          {"error", LogLevel::error},
                                          {"warning", LogLevel::warning},
                                          {"info", LogLevel::info},
                                          {"debug", LogLevel::debug}}};

  read("WEFT_TRANSPORTS", config.transports, "all", TransportsValue{transports}, "The lanes that may be used.");
  read("WEFT_NET_DEVICES", config.net_devices, "all", InterfacesValue{},
       "The network interfaces and RDMA ports that may be rails.");
  read("WEFT_PATHS", config.paths, "auto", OrAuto<CountValue>{path_or_rail_count},
       "Paths on each rail. auto follows the hints, by default 2. On shm, 1 means that the peer's core never "
       "helps with a copy.");
  read("WEFT_MAX_RAILS", config.max_rails, "auto", OrAuto<CountValue>{path_or_rail_count},
       "The most rails that one transfer takes. auto is two, or up to four of a GPU's own ports.");
  read("WEFT_MIN_CHUNK", config.min_chunk, "auto", OrAuto<SizeValue>{chunk_size},
       "The smallest chunk of a striped transfer. auto follows the hints, by default 128 KiB.");
  read("WEFT_HINTS_FILE", config.hints_file, "", PathValue{}, "The site's hints file.");
  list(config_file_setting, "", PathValue::range(), "The settings file. Name it in code or as a variable.");

  list(secret_setting, "", "any text that is not empty", "Only peers that prove that they hold this secret connect.");
  list(secret_file_setting, "", PathValue::range(), "A file that holds the secret, in place of WEFT_SECRET.");
  list(second_secret_file_setting, "", PathValue::range(),
       "A file with a secret that serves as well as the first, while a fleet changes over.");
  read("WEFT_CERTIFICATE_FILE", config.certificate_file, "", PathValue{},
       "This side's certificate and its chain, in PEM format, in place of a secret.");
  read("WEFT_PRIVATE_KEY_FILE", config.private_key_file, "", PathValue{}, "The certificate's private key.");
  read("WEFT_CA_FILE", config.ca_file, "", PathValue{}, "The authorities that a peer's certificate must come from.");
  read("WEFT_ALLOW", config.allows_anyone, "user", admissions,
       "Who may be a peer without a secret or certificates. user is this user's processes on this host.");
  read("WEFT_NETWORK", config.trusts_network, "untrusted", networks,
       "tcp data is encrypted unless both sides say trusted.");
  read("WEFT_MAX_CONNECTIONS", config.max_connections, "65536", CountValue{1, 1 << 24},
       "The most endpoints that one worker has open, accepted or dialled. Past it, connecting is refused.");

  read("WEFT_RENDEZVOUS_THRESHOLD", config.rendezvous_threshold, "auto", OrAuto<SizeValue>{},
       "Messages this large go by rendezvous, as do those that do not fit the lane's largest frame.");
  read("WEFT_RENDEZVOUS_PROTOCOL", config.rendezvous_protocol, "auto", rendezvous_protocols,
       "How a rendezvous moves its data. Set it on both sides.");
  read("WEFT_PACKING", config.packing, "auto", packings,
       "Whether puts and reads are packed into frames and unpacked by the target.");
  std::optional<std::uint64_t> eager_credit;
  read("WEFT_EAGER_CREDIT", eager_credit, "auto", OrAuto<SizeValue>{{0, 1 << 30}},
       "Unexpected eager payload that each peer may have waiting here. auto is 4 MiB, and grows to at most 64 MiB "
       "with a stream over a long link.");
  config.eager_credit = eager_credit.value_or(4 << 20);
  config.may_grow_eager_credit = !eager_credit;
  read("WEFT_MAX_UNEXPECTED", config.max_unexpected, "131072", CountValue{16, 1 << 24},
       "Unexpected messages that each peer may have waiting here. Past it, that sender waits.");
  read("WEFT_MAX_ALLOCATED_MESSAGE", config.max_allocated_message, "1 GiB", SizeValue{},
       "The largest payload that Weft allocates for a receive or an active-message handler.");

  read("WEFT_SHM_COPY", config.shm_copy, "auto", shm_copies,
       "How shm moves memory that a peer cannot map: pull is process_vm_readv, ring is two copies.");
  read("WEFT_SHM_DIRECTORY", config.shm_directory, "", PathValue{},
       "A folder shared between containers, for shm's Unix socket.");
  read("WEFT_FALLBACK", config.allow_fallback, "allow", fallbacks, "Whether a slower way may stand in.");

  read("WEFT_GID_INDEX", config.gid_index, "auto", OrAuto<CountValue>{{0, 255}},
       "The GID of each RDMA port. auto prefers RoCE v2 with a routable address.");
  read("WEFT_SERVICE_LEVEL", config.service_level, "0", CountValue{0, 15},
       "The service level of the RDMA packets that this side sends.");
  read("WEFT_TRAFFIC_CLASS", config.traffic_class, "auto", OrAuto<CountValue>{{0, 255}},
       "Their traffic class. On RoCE v2 that is four times the DSCP, plus the ECN bits, and auto is the system's or "
       "106. Elsewhere auto is 0.");
  read("WEFT_RDMA_ATOMICS", config.has_card_atomics, "worker", appliers,
       "Who applies RDMA peers' atomics to memory here. A card's are atomic only among themselves.");
  read("WEFT_FABRIC_PROVIDER", config.fabric_provider, "auto", OrAuto<ProviderValue>{},
       "The provider under the fabric lane. auto is efa or cxi where there is such a card, and otherwise none.");

  read("WEFT_CHANNELS", config.channels, "16", CountValue{1, 1024},
       "Channels that kernels can post to, for each worker and GPU.");
  read("WEFT_CHANNEL_SIZE", config.channel_size, "256 KiB", SizeValue{64 << 10, 64 << 20},
       "The pinned ring of each channel's queue, rounded up to a power of two.");
  read("WEFT_CHANNEL_TIMEOUT", config.channel_timeout, "30s", DurationValue{1ms},
       "How long a peer may take over operations from a channel's queue before they fail.");
  read("WEFT_COPY_BLOCKS", config.copy_blocks, "auto", OrAuto<CountValue>{{1, 65535}},
       "The most blocks of Weft's copy kernel, and so the most SMs that it takes. auto suits the GPU.");

  read("WEFT_SPIN", config.spin, "200us", DurationValue{}, "How long a worker polls without work before it sleeps.");
  read("WEFT_CONNECT_TIMEOUT", config.connect_timeout, "10s", DurationValue{1ms, 1h},
       "How long setting up a connection may take.");
  read("WEFT_CLOSE_TIMEOUT", config.close_timeout, "30s", DurationValue{1ms}, "How long a graceful close may take.");
  read("WEFT_PATH_TIMEOUT", config.path_timeout, "5s", DurationValue{50ms, 1h},
       "Silence after which a tcp or RDMA path with work outstanding counts as dead.");
  read("WEFT_KEEPALIVE", config.keepalive, "auto", OrAuto<DurationValue>{{1s, 2h}},
       "The longest that a silent network goes unnoticed, idle or not. auto is twice WEFT_PATH_TIMEOUT, and at "
       "least 5s.");
  read("WEFT_LOG", config.log, "warning", log_levels,
       "How much is logged, to standard error or to the callback of Context::on_log.");
  read("WEFT_TRACE", config.trace, "", PathValue{},
       "A file or a folder for a trace of all operations, which opens in Perfetto.");
  read("WEFT_TRACE_LIMIT", config.trace_limit, "256 MiB", SizeValue{64 << 10},
       "The size of a trace file at which tracing stops.");

  refuse_unknown_settings(given, config.listing);
  config.secrets = secrets_in_force(given);
  check_certificate_settings(given);
  return config;
}

}  // namespace weft::detail
