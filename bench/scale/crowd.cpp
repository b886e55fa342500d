// Each process has two workers, one with a single endpoint and one with a crowd, which take turns at being timed.
#include "scale/scale.hpp"

#include <algorithm>
#include <optional>

#include "support/child.hpp"

namespace weft::bench {
namespace {

constexpr std::size_t crowd_size = 1000, largest_echo = std::size_t{1} << 20U;
constexpr Tag stop_echoing{~std::uint64_t{0}};

struct Host {
  explicit Host(const Settings& settings) : context(settings) {}

  /// Sends every message back.
  void echo() {
    for (Message got; (got = worker.receive(Match::any(), buffer).get()).tag != stop_echoing;) {
      got.source.send(got.tag, std::span{buffer}.first(got.size)).get();
    }
  }

  Context context;
  std::vector<std::uint8_t> buffer = std::vector<std::uint8_t>(largest_echo, 1);
  Worker worker{context, Mode::inline_progress};
  Listener listener = worker.listen();
  std::vector<Endpoint> peers;
};

enum Company : std::uint8_t { alone, crowded };

std::optional<Host>& host(Company company) {
  static std::array<std::optional<Host>, 2> hosts;
  return hosts.at(company);
}
Host& here(Company company) { return host(company).value(); }  // NOLINT(bugprone-unchecked-optional-access)

void add_peers(Company company, std::size_t count) {
  const std::uint16_t port = child::call([=] { return here(company).listener.port(); });
  child::start([=] {
    for (std::size_t i = 0; i < count; ++i) here(company).peers.push_back(here(company).listener.accept().get());
    drive(here(company).worker, std::chrono::milliseconds{500});  // Further paths are dialled afterwards.
  });
  for (std::size_t i = 0; i < count; ++i) {
    here(company).peers.push_back(here(company).worker.connect("127.0.0.1:" + std::to_string(port)).get());
  }
  drive(here(company).worker, std::chrono::milliseconds{500});
  child::finish();
}

void while_echoing(Company company, const std::function<void()>& work) {
  child::start([=] { here(company).echo(); });
  work();
  here(company).peers.front().send(stop_echoing, {}).get();
  child::finish();
}

void burst(Host& from, const Endpoint& peer, std::size_t count, std::span<const std::uint8_t> payload) {
  for (std::uint64_t tag = 0; tag < count; ++tag) peer.send(Tag{tag}, payload);
  for (std::uint64_t tag = 0; tag < count; ++tag) {
    from.buffer[payload.size() - 1] = 0;
    const Message got = from.worker.receive(Tag{tag}, from.buffer).get();
    verify(std::ranges::equal(std::span{from.buffer}.first(got.size), payload), "an echo");
  }
}

/// One way, in microseconds.
double latency(Company company) {
  const Host& from = here(company);
  std::uint64_t trips = 0;
  const auto bounce = [&] {
    for (std::uint64_t back = 0, end = trips + 100; trips < end; ++trips) {
      from.peers.front().send(Tag{0}, std::span{&trips, 1}).get();
      from.worker.receive(Tag{0}, std::span{&back, 1}).get();
      verify(back == trips, "an echo");
    }
  };
  double seconds = 0;
  while_echoing(company, [&] {
    while (seconds < 0.04) seconds += seconds_of(bounce);
  });
  return seconds * 1e6 / 2 / static_cast<double>(trips);
}

}  // namespace

void crowd(const std::string& lane) {
  const bool is_shm = lane == "shm";
  const auto start = [is_shm] {
    for (const Company company : {alone, crowded})
      host(company).emplace(Settings{{"transports", is_shm ? "shm" : "tcp"}});
  };
  child::call(start);
  start();
  add_peers(alone, 1);
  std::vector<std::uint8_t> payload(largest_echo);
  std::ranges::generate(payload, [next = 0U]() mutable { return static_cast<std::uint8_t>(next++ % 251 + 1); });

  const auto child_resident = [] { return child::call([] { return resident_kib(); }); };
  const double before = resident_kib(), child_before = child_resident();
  const auto report_memory = [&](const char* when, const std::function<void(const Endpoint&)>& use) {
    while_echoing(crowded, [&] { std::ranges::for_each(here(crowded).peers, use); });
    const auto rest = [] { drive(here(crowded).worker, std::chrono::seconds{6}); };
    child::start(rest);
    rest();
    child::finish();
    const double most = std::max(resident_kib() - before, child_resident() - child_before);
    report(lane + ": resident for each of 1,000 idle endpoints, " + when, most / crowd_size, "KiB", 64);
  };
  add_peers(crowded, crowd_size);
  const std::span<const std::uint8_t> bytes{payload};
  report_memory("after one message", [&](const Endpoint& peer) { burst(here(crowded), peer, 1, bytes.first(8)); });
  report_memory("after 2 MiB each way", [&](const Endpoint& peer) {
    burst(here(crowded), peer, 256, bytes.first(8));
    burst(here(crowded), peer, 256, bytes.first(4096));
    burst(here(crowded), peer, 1, bytes);
  });

  std::vector<double> lone, ratios;
  for (int round = 0; round < 41; ++round) {
    lone.push_back(latency(alone));
    ratios.push_back(latency(crowded) / lone.back());
  }
  report(lane + ": 8-byte latency of an endpoint that is alone", median(lone), "us");
  report(lane + ": the same among 1,000, as a multiple", median(ratios), "x", 1.2);
}

}  // namespace weft::bench
