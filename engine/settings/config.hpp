// The settings in force, as typed values.
#pragma once

#include <weft/settings.hpp>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace weft::detail {

class LogSink;

enum class RendezvousChoice : std::uint8_t { automatic, direct, read, fragments };
/// How shm moves memory that the peer cannot map.
enum class ShmCopyChoice : std::uint8_t { automatic, pull, ring };
/// Who copies tcp's bulk data to a peer on this host: Weft into its ring, or the kernel.
enum class PackingChoice : std::uint8_t { automatic, always, never };

struct TransportSet {
  std::vector<std::string> names;

  [[nodiscard]] bool has(std::string_view name) const { return std::ranges::find(names, name) != names.end(); }
};

/// Every field is set by `resolve_config`, from the table that holds its default. An empty optional is `auto`.
struct Config {
  TransportSet transports;
  std::vector<std::string> net_devices;  ///< Empty: all.
  std::optional<unsigned> paths;
  std::optional<unsigned> max_rails;
  std::optional<std::uint64_t> min_chunk;
  std::string hints_file;

  std::optional<std::uint64_t> rendezvous_threshold;
  RendezvousChoice rendezvous_protocol{};
  PackingChoice packing{};
  std::uint64_t eager_credit{};
  bool may_grow_eager_credit{};
  std::uint64_t max_unexpected{};
  std::uint64_t max_allocated_message{};

  std::vector<std::string> secrets;  ///< At most two.
  // All three are set, or none.
  std::string certificate_file;
  std::string private_key_file;
  std::string ca_file;
  bool allows_anyone{};
  bool trusts_network{};
  unsigned max_connections{};

  ShmCopyChoice shm_copy{};
  std::string shm_directory;
  bool allow_fallback{};

  std::optional<unsigned> gid_index;
  unsigned service_level{};
  std::optional<unsigned> traffic_class;
  bool has_card_atomics{};
  std::optional<std::string> fabric_provider;

  unsigned channels{};
  std::uint64_t channel_size{};
  std::chrono::nanoseconds channel_timeout{};
  std::optional<unsigned> copy_blocks;

  std::chrono::nanoseconds spin{};
  std::chrono::nanoseconds connect_timeout{};
  std::chrono::nanoseconds close_timeout{};
  std::chrono::nanoseconds path_timeout{};
  std::optional<std::chrono::nanoseconds> keepalive;
  LogLevel log{};
  std::shared_ptr<LogSink> log_sink;
  std::string trace;  ///< Empty: none.
  std::uint64_t trace_limit{};

  std::vector<SettingInfo> listing;

  [[nodiscard]] bool allows_device(std::string_view name) const {
    return net_devices.empty() || std::ranges::find(net_devices, name) != net_devices.end();
  }
};

/// Merges code, WEFT_* variables, the settings file and defaults. Throws `Errc::invalid_setting`.
/// `transports` are the names that WEFT_TRANSPORTS accepts.
Config resolve_config(const Settings& settings, const std::vector<std::string>& transports = {});

}  // namespace weft::detail
