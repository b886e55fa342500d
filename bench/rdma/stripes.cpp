// A striped read between two hosts, against each of its rails alone.
#include "figures.hpp"

#include <iostream>
#include <thread>
#include <vector>

namespace weft::bench {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t striped_size = 8 << 20;
/// One rail reaches its rate at once, so less will do.
constexpr std::size_t single_size = 1 << 20;
constexpr Tag key_wanted{1};
constexpr Tag finished{2};

/// The links are thousands of times slower than a card's, and their queues hold seconds of data. Only the two guests
/// are on them.
Settings on_slow_links(const char* transports) {
  return {{"transports", transports}, {"path_timeout", "60s"}, {"allow", "anyone"}, {"network", "trusted"}};
}

Endpoint reach(const Worker& worker, const std::string& address) {
  for (int attempts_left = 600;; --attempts_left) {
    Result<Endpoint> peer = worker.connect(address).result();
    if (peer.error() != Errc::connection_refused || attempts_left == 0) return std::move(peer).value();
    std::this_thread::sleep_for(100ms);
  }
}

void time_rails(const char* lane, const std::string& rails, const std::string& address, int rounds,
                std::span<const std::byte> expected) {
  const bool is_striped = rails == "both";
  Settings settings = on_slow_links(lane);
  if (!is_striped) settings.set("net_devices", rails == "first" ? "eth0" : "eth1");
  const Context context{settings};
  const Worker worker{context, Mode::inline_progress};
  const Endpoint peer = reach(worker, address);
  peer.send(key_wanted, {}).get();
  const std::size_t size = is_striped ? striped_size : single_size;
  const RemoteSlice remote = context.import_key(worker.receive(key_wanted).get().bytes).slice(0, size);
  const Region local = context.allocate(size);

  // The first read is not timed: in it the rails come up, and the paths learn their speeds.
  for (int round = -1; round < rounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    peer.read(local, remote).get();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    verify_and_clear(local.bytes(), expected);
    if (round >= 0) std::cout << lane << '\t' << rails << '\t' << static_cast<double>(size) / time.count() << '\n';
  }
  if (peer.metrics().fallbacks != 0) throw std::runtime_error("a slower way stood in:\n" + peer.explain());
  peer.close().get();
}

}  // namespace

void serve_reads(const std::string& address) {
  const Context context{on_slow_links("verbs,tcp")};
  const Worker worker{context, Mode::inline_progress};
  const Region memory = context.allocate(striped_size, Access::read);
  write_payload(memory.bytes());
  const Key key = memory.key();
  const Listener listener = worker.listen(address);
  for (;;) {
    const Message request = worker.receive(Match::any(), MutableBuffer{}).timeout(10min).get();
    if (request.tag == finished) return;
    request.source.send(key_wanted, key).get();
  }
}

void time_reads(const std::string& first_address, const std::string& second_address, int rounds) {
  std::vector<std::byte> expected(striped_size);
  write_payload(expected);
  for (const char* lane : {"verbs", "tcp"}) {
    time_rails(lane, "first", first_address, rounds, expected);
    time_rails(lane, "second", second_address, rounds, expected);
    time_rails(lane, "both", first_address, rounds, expected);
  }
  const Worker worker{Context{on_slow_links("tcp")}};
  reach(worker, first_address).send(finished, {}).get();
}

}  // namespace weft::bench
