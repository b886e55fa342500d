// The parts of the RDMA benchmark. Each prints one line of tab-separated fields for every round that it measures.
#pragma once

#include <weft/weft.hpp>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace weft::bench {

/// Two workers in this process, over verbs. Prints the operation's name, how many the round made, and both workers'
/// work requests, doorbells, completions and heap allocations.
void count_operations(int rounds);

/// Offers memory at this address until a reader says that it has finished.
void serve_reads(const std::string& address);
/// Reads from that server over the rail of each of its two addresses, and then over both.
/// Prints the lane, the rails ("first", "second" or "both") and the bytes a second.
void time_reads(const std::string& first_address, const std::string& second_address, int rounds);

/// On simulated cards: one worker, with that many peers in another process. Prints what they have done, and the
/// worker's queue pairs, and its MiB of queues, of other resident memory, and in all.
void weigh_peers(int peers);
/// On simulated cards: takes a port down amid a put, and brings it back. Prints where the port is, a step, and the
/// milliseconds from the port's event to that step.
void time_failover(int rounds);

/// Of every thread, so far.
std::uint64_t heap_allocations();

/// Never zero, and repeats at no power of two, so that a missing or misplaced piece shows.
inline void write_payload(std::span<std::byte> bytes) {
  std::ranges::generate(bytes, [i = std::size_t{0}]() mutable { return static_cast<std::byte>(i++ % 251 + 1); });
}

/// Checks what arrived, and clears it for the next time.
void verify_and_clear(std::span<std::byte> arrived, std::span<const std::byte> expected);

}  // namespace weft::bench
