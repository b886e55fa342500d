// The checker on real processes, which are stopped and killed by signals.
#pragma once

#include "checker/processes/process_player.hpp"
#include "checker/stage.hpp"

namespace weft::checker {

/// Starts a child that calls `play_parts`.
using Spawn = std::unique_ptr<test::Child> (*)();

/// Sizes and times for real lanes, with these kinds of memory.
Scale real_scale(std::vector<MemoryKind> pool_memory, std::vector<MemoryKind> peer_memory);

/// Runs TEST_SEEDS seeds from TEST_SEED on, and fails the test at the first that breaks a rule. A seed fixes the
/// settings and the draws, but not how the processes interleave.
void check_processes(const std::string& transports, const Scale& scale, Spawn spawn);

}  // namespace weft::checker
