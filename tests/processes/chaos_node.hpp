// One process of the chaos run or the soak. It is a client of every server, may be one itself, and checks every byte.
#pragma once

#include "processes/party.hpp"

namespace weft::test {

/// Nodes below this number are never killed, so a connection to one must never fail.
inline constexpr std::size_t chaos_survivors = 2;

inline Settings chaos_settings(bool may_use_shm) {
  return {{"transports", may_use_shm ? "shm,tcp" : "tcp"}, {"spin", "20us"}, {"connect_timeout", "30s"}};
}

struct ChaosPart {
  Settings settings;
  std::size_t number = 0;  ///< Odd nodes have inline workers.
  std::uint64_t seed = 0;
  std::vector<std::string> servers{};  ///< Where the nodes with the first numbers listen.
  std::size_t longest_visit = 512;     ///< Exchanges of each stream before it connects anew. With 0 it stays.
  std::chrono::microseconds pause{};   ///< Of a stream between two exchanges, on average.
};

/// It exits at the first fault that it sees.
class ChaosChild : public Child {
 public:
  explicit ChaosChild(const ChaosPart& part);

  ///   go          starts to dial the servers, for ever
  ///   pause       closes what it has dialled
  ///   works N     waits for a further checked exchange with node N
  ///   lost N      waits until nothing is left waiting for node N, and tells since when, on the steady clock
  ///   weigh N     waits until it has N clients, and tells its resident memory, heap, address space, descriptors,
  ///               shared mappings and threads, and how many connections it has accepted and requests answered
  ///   rest        waits until it holds just what it did at its first rest, and tells its memory in use
  ///   report      tells what it has checked
  std::string ask(const std::string& command) const;
};

}  // namespace weft::test
