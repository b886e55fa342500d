// A long link, made of a thread that forwards a loopback port with a delay and at a limited rate.
#pragma once

#include <chrono>
#include <cstdint>

namespace weft::bench {

inline constexpr std::chrono::milliseconds relay_round_trip{50};

/// Gives the port to connect to. All connections share the rate. The relay lasts as long as the process.
std::uint16_t start_relay(std::uint16_t to_port, double bytes_per_second);

// Blocking sockets on loopback.
int listen_on_loopback();
std::uint16_t port_of(int socket);
int dial_loopback(std::uint16_t port);

}  // namespace weft::bench
