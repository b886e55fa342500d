// The second host's part. It has one threaded worker, which sends every message back, and memory to put to and read.
//
// - start NAME VALUE ...: makes a new worker with these settings. Answers its port, its memory's key and its word's.
// - fill SEED: writes that pattern to the memory.
// - holds SEED: answers "yes", or which byte is wrong.
// - expect SEED: makes that check at the moment when a signal raises the word.
// - verdict: answers what it found.
// - word: answers the word's value.
// - revoke: ends the memory's key, then clears the memory.
// - untouched: answers "yes", or which byte is not zero.
// - kill: ends the worker's process with SIGKILL.
// - fault KIND RAIL ON: calls `set_fault`, with numbers.
// - mend: calls `mend_all_faults`.
#pragma once

#include "support/pattern.hpp"

namespace weft::test {

inline constexpr std::size_t far_memory_size = MiB + 512 * KiB;

void serve_far_end();

}  // namespace weft::test
