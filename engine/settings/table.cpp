// Every setting, one entry each. A new one needs a field in `Config`, an entry here and a row in docs/settings.md.
#include "engine/settings/table.hpp"

#include "engine/settings/secrets.hpp"
#include "engine/settings/values.hpp"

#include <algorithm>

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

struct PathValue {
  static std::optional<std::string> parse(std::string_view text) { return std::string(text); }
  static std::string range() { return "a path, or nothing"; }
};

template <class Field, class Kind>
SettingDefinition setting(const char* name, Field Config::* field, const char* default_value, const Kind& kind,
                          const char* help) {
  return {name, default_value, kind.range(), help,
          [=](Config& config, const Assignment& given) { config.*field = read_value(kind, name, given); }};
}

/// One that has no field, because `resolve_config` reads it itself.
SettingDefinition without_field(std::string_view name, std::string range, const char* help) {
  return {std::string(name), "", std::move(range), help, [](Config&, const Assignment&) {}};
}

}  // namespace

std::vector<SettingDefinition> setting_table(const std::vector<std::string>& transports) {
  const ChoiceValue<RendezvousChoice> rendezvous_protocols{{{"auto", RendezvousChoice::automatic},
                                                            {"direct", RendezvousChoice::direct},
                                                            {"read", RendezvousChoice::read},
                                                            {"fragments", RendezvousChoice::fragments}}};
  const ChoiceValue<PackingChoice> packings{
      {{"auto", PackingChoice::automatic}, {"always", PackingChoice::always}, {"never", PackingChoice::never}}};
  const ChoiceValue<ShmCopyChoice> shm_copies{
      {{"auto", ShmCopyChoice::automatic}, {"pull", ShmCopyChoice::pull}, {"ring", ShmCopyChoice::ring}}};
  const ChoiceValue<bool> fallbacks{{{"allow", true}, {"error", false}}};
  const ChoiceValue<bool> appliers{{{"worker", false}, {"card", true}}};
  const ChoiceValue<LogLevel> log_levels{{{"off", LogLevel::off},
                                          {"error", LogLevel::error},
                                          {"warning", LogLevel::warning},
                                          {"info", LogLevel::info},
                                          {"debug", LogLevel::debug}}};
  return {
      setting("WEFT_TRANSPORTS", &Config::transports, "all", TransportsValue{transports},
              "The lanes that may be used."),
      setting("WEFT_NET_DEVICES", &Config::net_devices, "all", InterfacesValue{},
              "The network interfaces and RDMA ports that may be rails."),
      setting("WEFT_PATHS", &Config::paths, "auto", OrAuto<CountValue>{path_or_rail_count},
              "Paths on each rail. auto follows the hints, by default 2. On shm, 1 means that the peer's core never "
              "helps with a copy."),
      setting("WEFT_MAX_RAILS", &Config::max_rails, "auto", OrAuto<CountValue>{path_or_rail_count},
              "The most rails to one peer. auto is up to two."),
      setting("WEFT_MIN_CHUNK", &Config::min_chunk, "auto", OrAuto<SizeValue>{chunk_size},
              "The smallest chunk of a striped transfer. auto follows the hints, by default 128 KiB."),
      setting("WEFT_HINTS_FILE", &Config::hints_file, "", PathValue{}, "The site's hints file."),
      without_field(config_file_setting, PathValue::range(), "The settings file. Name it in code or as a variable."),

      without_field(secret_setting, "any text, or nothing",
                    "Only peers that prove that they hold this secret connect."),
      without_field(secret_file_setting, PathValue::range(), "A file that holds the secret, in place of WEFT_SECRET."),
      without_field(second_secret_file_setting, PathValue::range(),
                    "A file with a secret that serves as well as the first, while a fleet changes over."),
      setting("WEFT_MAX_CONNECTIONS", &Config::max_connections, "65536", CountValue{1, 1 << 24},
              "The most endpoints that one worker has open, accepted or dialled. Past it, connecting is refused."),

      setting("WEFT_RENDEZVOUS_THRESHOLD", &Config::rendezvous_threshold, "auto", OrAuto<SizeValue>{},
              "Messages this large go by rendezvous, as do those that do not fit the lane's largest frame."),
      setting("WEFT_RENDEZVOUS_PROTOCOL", &Config::rendezvous_protocol, "auto", rendezvous_protocols,
              "How a rendezvous moves its data. Set it on both sides."),
      setting("WEFT_PACKING", &Config::packing, "auto", packings,
              "Whether puts and reads are packed into frames and unpacked by the target."),
      setting("WEFT_EAGER_CREDIT", &Config::eager_credit, "4 MiB", SizeValue{0, 1 << 30},
              "Unexpected eager payload that each peer may have waiting here."),
      setting("WEFT_MAX_UNEXPECTED", &Config::max_unexpected, "131072", CountValue{16, 1 << 24},
              "Unexpected messages that each peer may have waiting here. Past it, that sender waits."),
      setting("WEFT_MAX_ALLOCATED_MESSAGE", &Config::max_allocated_message, "1 GiB", SizeValue{},
              "The largest payload that Weft allocates for a receive or an active-message handler."),

      setting("WEFT_SHM_COPY", &Config::shm_copy, "auto", shm_copies,
              "How shm moves memory that a peer cannot map: pull is process_vm_readv, ring is two copies."),
      setting("WEFT_SHM_DIRECTORY", &Config::shm_directory, "", PathValue{},
              "A folder shared between containers, for shm's Unix socket."),
      setting("WEFT_FALLBACK", &Config::allow_fallback, "allow", fallbacks, "Whether a slower way may stand in."),

      setting("WEFT_GID_INDEX", &Config::gid_index, "auto", OrAuto<CountValue>{{0, 255}},
              "The GID of each RDMA port. auto prefers RoCE v2 with a routable address."),
      setting("WEFT_SERVICE_LEVEL", &Config::service_level, "0", CountValue{0, 15},
              "The service level of the RDMA packets that this side sends."),
      setting("WEFT_TRAFFIC_CLASS", &Config::traffic_class, "0", CountValue{0, 255},
              "Their traffic class. On RoCE v2 that is four times the DSCP, plus the ECN bits."),
      setting("WEFT_RDMA_ATOMICS", &Config::has_card_atomics, "worker", appliers,
              "Who applies RDMA peers' atomics to memory here. A card's are atomic only among themselves."),

      setting("WEFT_CHANNELS", &Config::channels, "16", CountValue{1, 1024},
              "Channels that kernels can post to, for each worker and GPU."),
      setting("WEFT_CHANNEL_SIZE", &Config::channel_size, "256 KiB", SizeValue{64 << 10, 64 << 20},
              "The pinned ring of each channel's queue, rounded up to a power of two."),
      setting("WEFT_CHANNEL_TIMEOUT", &Config::channel_timeout, "30s", DurationValue{1ms},
              "How long a peer may take over operations from a channel's queue before they fail."),
      setting("WEFT_COPY_BLOCKS", &Config::copy_blocks, "auto", OrAuto<CountValue>{{1, 65535}},
              "The most blocks of Weft's copy kernel, and so the most SMs that it takes. auto suits the GPU."),

      setting("WEFT_SPIN", &Config::spin, "200us", DurationValue{},
              "How long a worker polls without work before it sleeps."),
      setting("WEFT_CONNECT_TIMEOUT", &Config::connect_timeout, "10s", DurationValue{1ms, 1h},
              "How long setting up a connection may take."),
      setting("WEFT_CLOSE_TIMEOUT", &Config::close_timeout, "30s", DurationValue{1ms},
              "How long a graceful close may take."),
      setting("WEFT_PATH_TIMEOUT", &Config::path_timeout, "5s", DurationValue{50ms, 1h},
              "Silence after which a tcp or RDMA path with work outstanding counts as dead."),
      setting("WEFT_KEEPALIVE", &Config::keepalive, "auto", OrAuto<DurationValue>{{1s, 2h}},
              "The longest that a silent network goes unnoticed, idle or not. auto is twice WEFT_PATH_TIMEOUT, and at "
              "least 5s."),
      setting("WEFT_LOG", &Config::log, "warning", log_levels,
              "How much is logged, to standard error or to the callback of Context::on_log."),
      setting("WEFT_TRACE", &Config::trace, "", PathValue{},
              "A file or a folder for a trace of all operations, which opens in Perfetto."),
      setting("WEFT_TRACE_LIMIT", &Config::trace_limit, "256 MiB", SizeValue{64 << 10},
              "The size of a trace file at which tracing stops."),
  };
}

}  // namespace weft::detail
