// One process of the chaos run. It is a client of every other node and a server to each, and checks every byte.
#pragma once

#include "processes/party.hpp"

namespace weft::test {

/// Nodes below this number are never killed, so a connection to one must never fail. Odd nodes have inline workers.
inline constexpr std::size_t chaos_survivors = 2;
inline constexpr std::size_t chaos_nodes = 5;

/// Hears its settings, its number, a seed, and every node's address. Then it answers these commands, and at the first
/// fault that it sees, exits.
///
///   go          starts to dial the others, for ever
///   pause       closes what it has dialled
///   works N     waits for a further checked exchange with node N
///   lost N      waits until nothing is left waiting for node N, and tells since when, on the steady clock
///   rest        waits until it holds just what it did at its first rest, and tells its memory in use
///   report      tells what it has checked
void play_chaos_node(const Channel& parent);

}  // namespace weft::test
