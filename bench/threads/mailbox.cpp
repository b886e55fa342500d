// The application thread and its worker have a CPU each. Puts and atomics land in mapped memory, so the child idles.
#include "threads/threads.hpp"

#include <cstring>
#include <iostream>

#include "support/child.hpp"
#include "support/cpus.hpp"
#include "threads/loops.hpp"

namespace weft::bench {
namespace {

void report_rate(const std::string& what, const std::function<double()>& seconds_of_a_stream) {
  std::vector<double> rates(21);
  for (double& rate : rates) rate = stream_length / seconds_of_a_stream() / 1e6;
  report_at_least("mailbox: " + what + " from an application thread", median(rates), "M/s", 20);
}

double seconds_to_add(const Side& near, const RemoteSlice& counter) {
  const auto read_counter = [] {
    std::uint64_t value = 0;
    std::memcpy(&value, far_side().region.data(), sizeof value);
    return value;
  };
  std::uint64_t expected = child::call(read_counter), wrong_bits = 0;
  const double seconds = seconds_with_idle_child(near, [&] {
    stream([&](std::size_t) { return near.peer.fetch_add(counter, 1); },
           [&](Future<std::uint64_t>& before) { wrong_bits |= before.get() ^ expected++; });
  });
  verify(wrong_bits == 0 && child::call(read_counter) == expected, "a counter");
  return seconds;
}

}  // namespace

void mailbox() {
  const bool has_own_cpu = allowed_cpus().size() >= 4;
  start_far_side(stream_setup, has_own_cpu ? polling_inline : WorkerOptions{.mode = Mode::inline_progress});
  // The worker must not sleep while a run is checked, or the next would pay for waking it.
  Side near{stream_setup, {.cpu = cpu_for(Role::worker), .spin = std::chrono::nanoseconds::max()}};
  connect(near);
  child::call([=] { pin_this_thread(has_own_cpu ? Role::peer_caller : Role::caller); });
  pin_this_thread(Role::caller);

  const std::vector<RemoteSlice> targets = remote_words(near);
  report_rate("8-byte puts", [&] { return seconds_to_put(near, [&] { put_words(near, targets); }); });
  report_rate("fetch_add", [&] { return seconds_to_add(near, targets.front()); });
  if (has_own_cpu) {
    report_rate("8-byte sends", [&] { return seconds_to_send(near, [&] { send_words(near); }); });
  } else {
    std::cout << "mailbox: 8-byte sends are skipped, since they need four CPUs\n" << std::flush;
  }
}

}  // namespace weft::bench
