// The parts of the scale benchmark, and what they share. Each part runs in a process of its own, which has a `child`.
#pragma once

#include <weft/weft.hpp>

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "support/figures.hpp"

namespace weft::bench {

/// 1,000 endpoints on one worker: what an idle one holds, and what they cost the active one.
void crowd(const std::string& lane);
/// Messages of this size, to a receiver that posts nothing.
void flood(const std::string& lane, std::size_t size);
/// Lists and queues from 100 to 100,000 long.
void growth(const std::string& lane);

/// Of this process, shared pages included.
double resident_kib();
/// Drives an inline worker for that long.
void drive(const Worker& worker, std::chrono::milliseconds time);

}  // namespace weft::bench
