// What encryption costs: tcp beside OpenSSL alone, the time to connect, and the memory of an idle endpoint.
#include <weft/weft.hpp>

#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <iostream>
#include <map>

#include "encrypted/openssl_stream.hpp"
#include "support/child.hpp"
#include "support/cpus.hpp"
#include "support/figures.hpp"
#include "support/payload.hpp"

namespace weft::bench {
namespace {

enum class Link : std::uint8_t { encrypted, encrypted_one_path, trusted, shm };
enum class Verb : std::uint8_t { read, put, send };
constexpr Tag payload_tag{1}, end_tag{2};

Settings settings_for(Link link) {
  if (link == Link::shm) return {{"transports", "shm"}};
  return {{"transports", "tcp"},
          {"secret", "the benchmark's"},
          {"network", link == Link::trusted ? "trusted" : "untrusted"},
          {"paths", link == Link::encrypted_one_path ? "1" : "auto"}};
}

/// Each process has one for each kind of link.
struct Host {
  explicit Host(Link link) : context(settings_for(link)) {}
  static Host& on(Link link) {
    static std::map<Link, Host> all;
    return all.try_emplace(link, link).first->second;
  }

  HeapMemory memory{block_size, 0};
  Context context;
  Worker worker{context, Mode::inline_progress};
  Listener listener = worker.listen();
  Region region = context.register_memory(memory.bytes());
  std::vector<Endpoint> peers;
  RemoteRegion remote;
};

void serve_until_told(Link link) { Host::on(link).worker.receive(end_tag, MutableBuffer{}).get(); }

/// In milliseconds.
double connect_once(Link link) {
  const std::uint16_t port = child::call([=] { return Host::on(link).listener.port(); });
  Host& here = Host::on(link);
  child::start([=] {
    Host& there = Host::on(link);
    const Key key = there.region.key();
    there.peers.emplace_back(there.listener.accept().get()).send(payload_tag, key).get();
    serve_until_told(link);
  });
  const double seconds =
      seconds_of([&] { here.peers.push_back(here.worker.connect("127.0.0.1:" + std::to_string(port)).get()); });
  here.remote = here.context.import_key(here.worker.receive(payload_tag).get().bytes);
  here.peers.back().send(end_tag, {}).get();
  child::finish();
  return seconds * 1e3;
}

/// Runs a round of operations, with a few in flight.
void in_a_window(const std::function<Future<void>()>& start) {
  std::array<Future<void>, 8> window;
  for (std::size_t i = 0; i < blocks_in_a_round + window.size(); ++i) {
    Future<void>& place = window.at(i % window.size());
    if (i >= window.size()) place.get();
    if (i < blocks_in_a_round) place = start();
  }
}

/// In GB/s.
double weft_speed(Link link, Verb verb) {
  Host& here = Host::on(link);
  const Endpoint& peer = here.peers.front();
  write_pattern(here.memory.bytes(), verb == Verb::read ? 0 : 1);
  child::call([=] { write_pattern(Host::on(link).memory.bytes(), verb == Verb::read ? 1 : 0); });
  child::start([=] {
    const Host& there = Host::on(link);
    if (verb == Verb::send)
      in_a_window([&] { return there.worker.receive(payload_tag, there.region).then([](const Message&) {}); });
    serve_until_told(link);
    verify_pattern(there.memory.bytes(), 1);
  });
  const double seconds = seconds_of([&] {
    in_a_window([&] {
      if (verb == Verb::send) return peer.send(payload_tag, here.region);
      return verb == Verb::read ? peer.read(here.region, here.remote) : peer.put(here.region, here.remote);
    });
    peer.flush().get();
  });
  peer.send(end_tag, {}).get();
  child::finish();
  verify_pattern(here.memory.bytes(), 1);
  return blocks_in_a_round * block_size / seconds / 1e9;
}

void speeds() {
  const std::array links{std::pair{Link::encrypted, "encrypted"},
                         std::pair{Link::encrypted_one_path, "encrypted, 1 path"}, std::pair{Link::trusted, "trusted"}};
  const std::array verbs{std::pair{Verb::read, "read"}, std::pair{Verb::put, "put"}, std::pair{Verb::send, "send"}};
  for (const auto& link : links) connect_once(link.first);
  std::vector<double> plain, batched;
  std::map<std::pair<Link, Verb>, std::vector<double>> figures;
  for (int round = 0; round < 9; ++round) {
    plain.push_back(openssl_speed(false));
    batched.push_back(openssl_speed(true));
    for (const auto& link : links) {
      for (const auto& verb : verbs) figures[{link.first, verb.first}].push_back(weft_speed(link.first, verb.first));
    }
  }
  report("OpenSSL alone, a system call for each record", median(plain), "GB/s");
  report("OpenSSL alone, records in batches", median(batched), "GB/s");
  for (const auto& [link, link_name] : links) {
    for (const auto& [verb, verb_name] : verbs) {
      const std::string name = std::string{"tcp "} + verb_name + " of 1 MiB, " + link_name;
      const double speed = median(figures[{link, verb}]);
      report(name, speed, "GB/s");
      if (link != Link::trusted)
        report_at_least("  of OpenSSL's better figure", 100 * speed / std::max(median(plain), median(batched)), "%",
                        80);
    }
  }
}

double resident_kib() {
  std::size_t pages = 0;
  std::ifstream{"/proc/self/statm"} >> pages >> pages;
  return static_cast<double>(pages) * static_cast<double>(getpagesize()) / 1024;
}

void connecting(Link link, const std::string& name) {
  constexpr std::size_t count = 1000;
  connect_once(link);
  const double before = resident_kib();
  std::vector<double> times(count);
  std::ranges::generate(times, [&] { return connect_once(link); });
  report(name + ": time to connect", median(times), "ms");
  const auto rest = [=] {
    for (double seconds = 0; seconds < 6;)
      seconds += seconds_of([=] { Host::on(link).worker.progress(std::chrono::milliseconds{10}); });
  };
  child::start(rest);
  rest();
  child::finish();
  report(name + ": resident for each idle endpoint", (resident_kib() - before) / count, "KiB", 64);
}

}  // namespace
}  // namespace weft::bench

int main(int count, char** /*arguments*/) {
  using namespace weft::bench;
  if (count > 1) {
    std::cerr << "Usage: ./run encrypted\nThe status is 1 if a figure misses its goal.\n";
    return 2;
  }
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  bool is_all_met = true;
  const auto run = [&](const std::function<void()>& part) {
    is_all_met &= run_in_new_processes("encrypted", [&] {
      child::call([] { pin_this_thread(Role::worker); });
      pin_this_thread(Role::caller);
      part();
    });
  };
  run(speeds);
  run([] { connecting(Link::shm, "shm"); });
  run([] { connecting(Link::encrypted, "encrypted tcp"); });
  return is_all_met ? 0 : 1;
}
