// What only the simulated cards can show: the memory that many peers take, and how soon traffic leaves a lost rail.
#include "figures.hpp"
#include "simulated_verbs/control.hpp"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <vector>

namespace weft::bench {
namespace {

namespace sim = simulated_verbs;
using Milliseconds = std::chrono::duration<double, std::milli>;

void set_up_cards(unsigned count) {
  if (!sim::is_present()) throw std::runtime_error("run this under weft_simulated_fabric");
  sim::change([&](sim::Fabric& fabric) { fabric.card_count = count; });
}

Settings on_cards(const char* names) { return {{"transports", "verbs,tcp"}, {"net_devices", names}, {"log", "off"}}; }

/// Registering a buffer makes it resident.
std::uint64_t resident_bytes() {
  std::ifstream status{"/proc/self/status"};
  for (std::string word; status >> word;) {
    if (std::uint64_t kib = 0; word == "RssAnon:" && status >> kib) return kib << 10U;
  }
  throw std::runtime_error("/proc/self/status has no RssAnon");
}

/// Each peer sends a message, reads the start of a block, and then all of it until it has striped over four paths.
void be_peers(const std::string& address, int peers, std::span<const std::byte> expected) {
  const Context context{on_cards("sim2,sim3,lo")};
  const Worker worker{context, Mode::inline_progress};
  std::vector<Endpoint> ends;
  while (std::ssize(ends) < peers) ends.push_back(worker.connect(address).get());
  for (const Endpoint& end : ends) end.send(Tag{1}, expected.first(8)).get();
  const Region block = context.allocate(expected.size());
  for (const std::size_t size : {std::size_t{64} << 10U, expected.size()}) {
    const RemoteRegion remote = context.import_key(worker.receive(Tag{2}).get().bytes);
    for (const Endpoint& end : ends) {
      do {
        end.read(block.slice(0, size), remote.slice(0, size)).get();
        verify_and_clear(block.bytes().first(size), expected);
      } while (size == expected.size() && std::ranges::count_if(end.metrics().paths, [](const PathMetrics& path) {
                                            return path.chunks != 0;
                                          }) < 4);
      end.send(Tag{1}, expected.first(8)).get();
    }
  }
  worker.receive(Tag{3}).get();
}

}  // namespace

void weigh_peers(int peers) {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
  std::vector<std::byte> expected(1 << 20);
  write_payload(expected);
  std::array<int, 2> pipe{};
  std::array<char, 64> address{};
  if (::pipe(pipe.data()) != 0) throw std::runtime_error("no pipe can be made");
  const pid_t child = ::fork();
  if (child == 0) {
    ::close(pipe[1]);
    if (::read(pipe[0], address.data(), address.size()) > 0) be_peers(address.data(), peers, expected);
    return;
  }

  set_up_cards(4);
  const Context context{on_cards("sim0,sim1,lo")};
  const Worker worker{context, Mode::inline_progress};
  const Region block = context.allocate(expected.size());
  write_payload(block.bytes());
  const Key key = block.key();
  const Listener listener = worker.listen();
  listener.address().copy(address.data(), address.size() - 1);
  const std::uint64_t before = resident_bytes();
  if (::write(pipe[1], address.data(), address.size()) < 0) throw std::runtime_error("the peers have ended");

  std::vector<Endpoint> ends;
  const auto report = [&](const char* state) {
    for (int peer = 0; peer < peers; ++peer) worker.receive(Tag{1}).get();
    const sim::Usage usage = sim::usage();
    const std::uint64_t resident = resident_bytes() - before;
    std::cout << state << '\t' << usage.queue_pairs << '\t' << (usage.queue_bytes >> 20U) << '\t' << (resident >> 20U)
              << '\t' << ((usage.queue_bytes + resident) >> 20U) << '\n';
  };
  while (std::ssize(ends) < peers) ends.push_back(listener.accept().get());
  report("after a message");
  for (const char* state : {"after a read", "after striping"}) {
    ends.front().send(Tag{2}, key).get();
    report(state);
  }
  if (worker.metrics().fallbacks != 0) throw std::runtime_error("a slower way stood in");
  ends.front().send(Tag{3}, {}).get();
  ends.front().closed().wait_for(std::chrono::seconds{30});
  ::waitpid(child, nullptr, 0);
}

void time_failover(int rounds) {
  set_up_cards(6);
  std::vector<std::byte> expected(1 << 20);
  write_payload(expected);
  for (int round = 0; round < 2 * rounds; ++round) {
    const unsigned victim = round % 2 == 0 ? 0 : 3;
    const Context near{on_cards("sim0,sim1,sim2,lo")}, far{on_cards("sim3,sim4,sim5,lo")};
    const Worker worker{near, Mode::inline_progress}, other{far, Mode::inline_progress};
    const Listener listener = other.listen();
    const Endpoint peer = worker.connect(listener.address()).get(), back = listener.accept().get();
    const Region source = near.allocate(expected.size()), target = far.allocate(expected.size());
    write_payload(source.bytes());
    const RemoteRegion remote = near.import_key(target.key());
    const auto put = [&] { return peer.put(source, remote, {}, Completion::visible_at_target); };
    const auto put_until_used = [&](unsigned card) {
      for (const std::uint64_t before = sim::usage().bytes_sent.at(card);
           sim::usage().bytes_sent.at(card) < before + (64 << 10);) {
        put().get();
        other.progress();  // A put does not wait for it, and a dial does.
        verify_and_clear(target.bytes(), expected);
      }
    };
    const auto set_port = [&](bool is_up) {
      sim::change([&](sim::Fabric& fabric) {
        fabric.cards.at(victim).is_up = is_up;
        fabric.routes = {};
      });
      return std::chrono::steady_clock::now();
    };
    put_until_used(1);
    put_until_used(0);

    sim::change([](sim::Fabric& fabric) { fabric.routes[0][3].is_held = true; });
    Future<void> struck = put();
    worker.progress();
    auto start = set_port(false);
    const auto report = [&](const char* step) {
      std::cout << (victim == 0 ? "here" : "there") << '\t' << step << '\t'
                << Milliseconds{std::chrono::steady_clock::now() - start}.count() << '\n';
    };
    struck.get();
    verify_and_clear(target.bytes(), expected);
    report("the put has finished");
    put_until_used(2);
    report("the spare carries data");
    start = set_port(true);
    put_until_used(0);
    report("the rail is back");
    if (peer.metrics().fallbacks != 0) throw std::runtime_error("a slower way stood in:\n" + peer.explain());
  }
}

}  // namespace weft::bench
