// The parts of the benchmark of threads and waiting. Each runs in a process of its own, which has a `child`.
#pragma once

#include <weft/worker.hpp>

#include <string>

namespace weft::bench {

/// Small operations that an application thread posts to a threaded worker.
void mailbox();
/// A coroutine on a threaded worker's own thread, beside plain code on an inline worker.
void coroutine();
/// A ping-pong between two threaded processes, whose four threads have two CPUs.
void oversubscribed();

/// Small and urgent operations behind each kind of bulk data, each way, on the same endpoint and on another.
void behind(const std::string& lane, bool is_heap, Mode mode);
/// A ping, a deadline and a connect, while another client floods a slow handler.
void slow_handler(const std::string& lane);
/// The shares of clients that all send as fast as they can.
void many_clients(bool is_active);

}  // namespace weft::bench
