// Turns Ctrl-C and its like into a request to stop, so that a program can tidy up first.
#pragma once

#include <weft/future.hpp>

#include <chrono>

namespace weft::apps {

/// From now on SIGINT, SIGTERM and SIGHUP only ask; a second one of a kind ends the process. A closed pipe and the
/// limit on file size give errors in place of signals.
void catch_stop_signals();

[[nodiscard]] bool stop_requested();
void throw_if_stop_requested();
/// Ends the process by the signal that it caught, if any, which is how a shell learns to leave its loop.
void pass_on_stop_signal();

inline constexpr std::chrono::milliseconds stop_check_interval{50};

/// `future.get()`, which a request to stop ends with an exception. The operation then goes on.
template <class T>
T get_unless_stopped(Future<T> future) {
  do throw_if_stop_requested();
  while (!future.wait_for(stop_check_interval));
  return future.get();
}

}  // namespace weft::apps
