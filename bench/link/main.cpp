// How full Weft keeps a long link, beside a plain socket on the same one, and how many trips a put with a note takes.
//
// Each row has a new connection, and moves a pool five times. Its figure is the median of the last three passes.
#include <weft/weft.hpp>

#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <numeric>
#include <random>

#include "link/relay.hpp"
#include "support/child.hpp"
#include "support/figures.hpp"
#include "support/payload.hpp"

namespace weft::bench {
namespace {

using LinkClock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

constexpr std::size_t kib = 1024, mib = kib * kib, pool_size = 192 * mib, passes = 5, most_posted = 160 * mib;
constexpr Tag payload_tag{1}, end_tag{2};

enum class Verb : std::uint8_t { put, read, send };
struct Row {
  const char* name;
  Verb verb;
  std::size_t size;
  std::size_t page = 0;  ///< Unless 0, an operation is a list of shuffled pages.
  bool has_pings = false;
};
constexpr std::array rows{Row{"puts of 1 MiB", Verb::put, mib},
                          Row{"puts of 64 KiB", Verb::put, 64 * kib},
                          Row{"puts of 4 KiB", Verb::put, 4 * kib},
                          Row{"puts of 1 MiB amid small reads", Verb::put, mib, 0, true},
                          Row{"reads of 1 MiB", Verb::read, mib},
                          Row{"reads of 16 KiB", Verb::read, 16 * kib},
                          Row{"puts of 512 pages of 32 KiB", Verb::put, 16 * mib, 32 * kib},
                          Row{"reads of 32,768 pages of 512 B", Verb::read, 16 * mib, 512},
                          Row{"messages of 1 KiB", Verb::send, kib},
                          Row{"messages of 128 KiB", Verb::send, 128 * kib},
                          Row{"messages of 1 MiB", Verb::send, mib}};

/// Each process has one.
struct Host {
  static Host& get() {
    static Host only;
    return only;
  }

  HeapMemory memory{pool_size, 0};
  Context context{{{"transports", "tcp"}, {"network", "trusted"}}};
  Worker worker{context, WorkerOptions{.mode = Mode::inline_progress, .spin = std::chrono::nanoseconds{0}}};
  Listener listener = worker.listen();
  Region region = context.register_memory(memory.bytes());
  Endpoint peer;
  RemoteRegion remote;
};

/// Calls `start` with each offset in the pool, `passes` times, with `window` operations in flight. Gives MB/s.
template <class Start>
double stream(std::size_t size, std::size_t window, Start start) {
  const std::size_t count = pool_size / size;
  std::deque<decltype(start(size))> posted;
  std::vector<double> rates;
  LinkClock::time_point began = LinkClock::now();
  for (std::size_t started = 0, done = 0; done < passes * count;) {
    while (started < passes * count && posted.size() < window) posted.push_back(start(started++ % count * size));
    posted.front().get();
    posted.pop_front();
    if (++done % count != 0) continue;
    const LinkClock::time_point now = LinkClock::now();
    const Milliseconds taken = now - std::exchange(began, now);
    if (done > 2 * count) rates.push_back(static_cast<double>(pool_size) / 1e3 / taken.count());
  }
  return median(rates);
}

double childs_figure() {
  double figure = 0;
  std::memcpy(&figure, child::finish().bytes.data(), sizeof figure);
  return figure;
}

double plain_socket(double bytes_per_second) {
  const int listener = child::call([] { return listen_on_loopback(); });
  const int out = dial_loopback(start_relay(child::call([=] { return port_of(listener); }), bytes_per_second));
  const HeapMemory source{pool_size, 1};
  child::start([=] {
    const HeapMemory destination{pool_size, 0};
    const int in = ::accept(listener, nullptr, nullptr);
    const double rate = stream(mib, 1, [&](std::size_t at) {
      verify(::recv(in, destination.data() + at, mib, MSG_WAITALL) == mib, "a receive");
      return when_all(std::vector<Future<void>>{});
    });
    verify_pattern(destination.bytes(), 1);
    return rate;
  });
  for (std::size_t at = 0; at < passes * pool_size; at += mib)
    verify(::send(out, source.data() + at % pool_size, mib, 0) == mib, "a send");
  return childs_figure();
}

void connect_through_relay(double bytes_per_second) {
  const std::uint16_t port = start_relay(child::call([] { return Host::get().listener.port(); }), bytes_per_second);
  child::start([] {
    Host& there = Host::get();
    const Key key = there.region.key();
    there.peer = there.listener.accept().get();
    there.peer.send(payload_tag, key).get();
  });
  Host& here = Host::get();
  here.peer = here.worker.connect("127.0.0.1:" + std::to_string(port)).get();
  here.remote = here.context.import_key(here.worker.receive(payload_tag).get().bytes);
  child::finish();
}

double weft_rate(const Row& row, std::vector<double>& ping_ms) {
  Host& here = Host::get();
  write_pattern(here.memory.bytes(), row.verb == Verb::read ? 0 : 1);
  child::call([=] { write_pattern(Host::get().memory.bytes(), row.verb == Verb::read ? 1 : 0); });
  child::start([=] {
    const Host& there = Host::get();
    const auto receive = [&](std::size_t at) {
      return there.peer.receive(payload_tag, there.region.slice(at, row.size));
    };
    // A large message moves only once its receive is posted.
    const double rate = row.verb != Verb::send ? 0 : stream(row.size, row.size < mib ? 64 : most_posted / mib, receive);
    there.worker.receive(end_tag).get();
    verify_pattern(there.memory.bytes(), 1);
    return rate;
  });

  const std::size_t page = row.page != 0 ? row.page : row.size;
  const PageTable mine{here.region, page};
  const RemotePageTable theirs{here.remote, page};
  std::vector<std::uint32_t> order(pool_size / page);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937{1});
  std::uint64_t word = 0;
  Future<void> ping = when_all(std::vector<Future<void>>{});
  const double rate = stream(row.size, most_posted / row.size, [&](std::size_t at) {
    if (row.has_pings && ping.ready()) {
      ping =
          here.peer.read({&word, sizeof word}, here.remote.slice(0, sizeof word)).then([&, began = LinkClock::now()] {
            ping_ms.push_back(Milliseconds{LinkClock::now() - began}.count());
          });
    }
    if (row.page != 0) {
      const std::span chosen = std::span{order}.subspan(at / page, row.size / page);
      return row.verb == Verb::put ? here.peer.put(mine[chosen], theirs[chosen])
                                   : here.peer.read(mine[chosen], theirs[chosen]);
    }
    const Slice local = here.region.slice(at, row.size);
    if (row.verb == Verb::send) return here.peer.send(payload_tag, local);
    const RemoteSlice remote = here.remote.slice(at, row.size);
    return row.verb == Verb::put ? here.peer.put(local, remote) : here.peer.read(local, remote);
  });
  ping.get();
  here.peer.send(end_tag, {}).get();
  const double receivers_rate = childs_figure();
  verify_pattern(here.memory.bytes(), 1);
  return row.verb == Verb::send ? receivers_rate : rate;
}

/// The time from the call until the target has the note, in one-way trips.
double trips_of_a_put(std::size_t size) {
  constexpr std::size_t rounds = 7;
  const Host& here = Host::get();
  child::start([] {
    std::vector<double> trips(rounds);
    for (double& each : trips) {
      const LinkClock::duration sent_at{Host::get().worker.next_note().get().id()};
      each = Milliseconds{LinkClock::now().time_since_epoch() - sent_at} / (relay_round_trip / 2);
    }
    Host::get().worker.receive(end_tag).get();
    return median(trips);
  });
  for (std::size_t round = 0; round < rounds; ++round) {
    const auto now = static_cast<std::uint64_t>(LinkClock::now().time_since_epoch().count());
    here.peer.put(here.region.slice(0, size), here.remote.slice(0, size), Signal::note(now)).get();
  }
  here.peer.send(end_tag, {}).get();
  return childs_figure();
}

void measure(double bytes_per_second, std::string_view wanted) {
  const double plain = plain_socket(bytes_per_second);
  report("a plain socket", plain, "MB/s");
  for (const Row& row : rows) {
    if (!std::string_view{row.name}.starts_with(wanted)) continue;
    connect_through_relay(bytes_per_second);
    std::vector<double> ping_ms;
    const double rate = weft_rate(row, ping_ms);
    report_at_least(std::string{row.name} + ", of the plain socket's rate", 100 * rate / plain, "%", 90);
    if (row.has_pings) report("  p99 of those reads", percentile(ping_ms, 99), "ms", 3 * relay_round_trip.count());
  }
  connect_through_relay(bytes_per_second);
  report("a put of 8 bytes until its note arrives", trips_of_a_put(8), "trips", 1.5);
  report("a put of 1 MiB until its note arrives", trips_of_a_put(mib), "trips", 1.5);
}

}  // namespace
}  // namespace weft::bench

int main(int count, char** arguments) {
  const double gigabits = count > 1 ? std::strtod(arguments[1], nullptr) : 5;
  if (count > 3 || !(gigabits >= 1)) {
    std::cerr
        << "Usage: ./run link [GBITS [ROW]]\nThe link carries GBITS gigabits a second: at least 1, and by default "
           "5. ROW is how the names of the rows to run begin. The status is 1 if a figure misses its goal.\n";
    return 2;
  }
  const auto part = [&] { weft::bench::measure(gigabits * 1e9 / 8, count > 2 ? arguments[2] : ""); };
  return weft::bench::run_in_new_processes("link", part) ? 0 : 1;
}
