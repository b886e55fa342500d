// Stands between Weft and the real driver: notes what Weft asks of it, and can make it a lesser card.
// It only ever lowers what the driver reports or accepts. All the work is still the driver's.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <limits>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace weft::test {

struct CardLimits {
  static constexpr std::uint32_t none = std::numeric_limits<int>::max();

  bool has_reliable_connections = true;
  bool has_shared_receive_queues = true;
  bool has_atomics = true;
  bool has_memory_windows = true;
  bool has_on_demand_paging = true;
  std::uint32_t max_scatter_entries = none;
  std::uint32_t max_queue_depth = none;
  std::uint32_t max_reads_in_flight = none;
  std::uint32_t max_inline_bytes = none;
  std::uint32_t max_message_bytes = none;
  std::uint64_t max_registration_bytes = std::numeric_limits<std::uint64_t>::max();
  bool refuses_paths = false;  ///< Until the next queue pair that draws on a shared receive queue is made.
  bool finds_peers = true;     ///< If not, connecting a queue pair blocks and then fails.
  bool has_wr_calls = false;   ///< The log does not see what is posted through them.
};

/// What all of this process's workers have asked for.
struct CardLog {
  struct Registration {
    std::string device;
    std::span<const std::byte> bytes;
  };
  /// An address and an rkey.
  struct Way {
    std::uint64_t address = 0;
    std::uint32_t key = 0;
  };
  struct Route {
    std::string device;
    ibv_ah_attr address{};
  };

  /// For each device, how many registrations held any of `memory`.
  [[nodiscard]] std::map<std::string, std::size_t> registrations_of(std::span<const std::byte> memory) const;

  std::uint64_t work_requests = 0;
  std::uint64_t inline_requests = 0;
  std::uint64_t signalled_requests = 0;
  std::uint64_t doorbells = 0;
  std::uint64_t atomics = 0;
  std::uint64_t bytes_written = 0;
  std::uint64_t bytes_read = 0;
  std::uint64_t bytes_sent = 0;
  std::uint64_t shared_receive_queues = 0;
  std::map<ibv_wr_opcode, std::size_t> by_opcode;
  std::vector<Registration> registrations;
  std::vector<Way> ways_in;   ///< One for each window, and each registration for peers.
  std::vector<Route> routes;  ///< One for each queue pair that was connected.
};

/// Holds for every device from now on. A work request beyond these limits fails the running test.
void limit_cards(const CardLimits& limits);
/// Makes whoever posts the next write or read a peer that has guessed `way`, and uses that in place of its own.
void misdirect_next_transfer(const CardLog::Way& way);
/// Returns the log, and begins a new one.
CardLog take_card_log();

}  // namespace weft::test
