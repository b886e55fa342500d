// The parts of the benchmark of threads and waiting. Each runs in a process of its own, which has a `child`.
#pragma once

#include <string>

namespace weft::bench {

/// Small operations that an application thread posts to a threaded worker.
void mailbox();
/// A coroutine on a threaded worker's own thread, beside plain code on an inline worker.
void coroutine();
/// A ping-pong between two threaded processes, whose four threads have two CPUs.
void oversubscribed();

/// A ping-pong on an endpoint that also moves 1 GiB.
void behind(const std::string& lane, bool is_heap);

}  // namespace weft::bench
