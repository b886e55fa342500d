// What the machine can do without Weft: the cases, and what they share.
// A case runs on the first allowed CPU. Its partner, a thread or the `child`, runs on the second.
#pragma once

#include <benchmark/benchmark.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "support/copies.hpp"
#include "support/figures.hpp"
#include "support/payload.hpp"

namespace weft::bench {

/// The seeds of what a source holds, and of what a target holds until it is written.
inline constexpr std::uint64_t fresh = 1, stale = 2;

void add_line_cases();
void add_copy_cases();
void add_ring_cases();
void add_pull_cases();
void add_socket_cases();

void add_case(const std::string& name, const std::function<void(benchmark::State&)>& run);
/// A case called `name/SIZE` for each size.
void add_cases(const std::string& name, const std::vector<std::size_t>& sizes,
               const std::function<void(benchmark::State&, std::size_t size)>& run);
std::vector<std::size_t> powers_of_two(std::size_t first, std::size_t last);

/// Times one call of `work`, which does `count` operations of `size` bytes and waits until the last has landed.
void time_stream(benchmark::State& state, std::size_t size, const std::function<void(std::uint64_t count)>& work);
/// Times each call of `work`, which makes that many round trips. Gives the median, as `weft perf` does, in
/// `one_way_us`.
void time_round_trips(benchmark::State& state, std::uint64_t trips, const std::function<void()>& work);
/// Runs both at once, and returns when both have. Neither may throw.
void on_two_cores(const std::function<void()>& first, const std::function<void()>& second);

}  // namespace weft::bench
