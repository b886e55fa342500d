// How the child's inline worker shares its time: beside a slow handler, and among many clients.
#include "threads/threads.hpp"

#include <algorithm>
#include <cstring>

#include "support/child.hpp"
#include "support/cpus.hpp"
#include "threads/loops.hpp"

namespace weft::bench {
namespace {

using namespace std::chrono_literals;

constexpr std::uint16_t flood_id = 2;
constexpr Tag flood_tag{4};

void work_for(std::chrono::nanoseconds time) {
  for (const auto end = std::chrono::steady_clock::now() + time; std::chrono::steady_clock::now() < end;) {
  }
}

/// Sends until its endpoint is cut. Each client's messages hold its number.
Future<> flood(Endpoint peer, bool is_active, std::uint64_t number) {
  const std::span payload{&number, 1};
  for (;;) {
    Future<> sent = is_active ? peer.send_active(flood_id, payload) : peer.send(flood_tag, payload);
    co_await sent;
  }
}

/// The most messages that a client gets through in a second, over the fewest.
double unevenness(const Side& near, const std::vector<Endpoint>& clients, bool is_active) {
  child::start([is_active, count = clients.size()] {
    const Worker& worker = far_side().worker;
    std::vector<double> counts(count);
    const auto handle = [&](const void* payload) {
      std::uint64_t number = 0;
      std::memcpy(&number, payload, sizeof number);
      ++counts.at(number);
      work_for(200ns);  // The clients share one thread, and have to be faster than this.
    };
    worker.on_active_message(flood_id, [&](const ActiveMessage& message) { handle(message.header.data()); });
    for (const auto time : {500ms, 2000ms}) {
      std::ranges::fill(counts, 0);
      for (const auto end = std::chrono::steady_clock::now() + time; std::chrono::steady_clock::now() < end;) {
        std::uint64_t number = 0;
        if (is_active) {
          worker.progress();
        } else {
          worker.receive(flood_tag, std::span{&number, 1}).get();
          handle(&number);
        }
      }
    }
    worker.on_active_message(flood_id, nullptr);
    const double ratio = std::ranges::max(counts) / std::ranges::min(counts);
    far_side().peer.send_sync(word_tag, std::span{&ratio, 1}).get();
  });
  std::vector<Future<>> floods;
  floods.reserve(clients.size());
  for (const Endpoint& client : clients) floods.push_back(flood(client, is_active, floods.size()));
  double ratio = 0;
  near.peer.receive(word_tag, std::span{&ratio, 1}).get();
  child::finish();
  return ratio;
}

void connect_pinned(Side& near) {
  connect(near);
  child::call([] { pin_this_thread(Role::worker); });
  pin_this_thread(Role::caller);
}

}  // namespace

void slow_handler(const std::string& lane) {
  const Setup setup{.is_tcp = lane == "tcp"};
  const WorkerOptions options{.mode = Mode::inline_progress};
  start_far_side(setup, options);
  Side near{setup, options};
  connect_pinned(near);
  connect_other(near);
  const std::string address = far_address();
  child::start([] {
    const Worker& worker = far_side().worker;
    answer_active_pings();
    worker.on_active_message(flood_id, [](const ActiveMessage& /*message*/) { work_for(100us); });
    Future<Message> told = worker.receive(word_tag, MutableBuffer{});
    std::vector<double> late_us;
    while (!told.ready()) {
      const auto wait = [&] { static_cast<void>(worker.receive(flood_tag).timeout(10ms).result()); };
      late_us.push_back(1e6 * seconds_of(wait) - 10'000);
    }
    return percentile(late_us, 90);
  });
  const Future<> flooding = flood(near.other, true, 0);
  const double ping_us = percentile(paced_times_us(near, 1000, [&] { active_ping(near); }), 99);
  const double connect_us = median(paced_times_us(near, 9, [&] { near.worker.connect(address).get(); }));
  near.peer.send(word_tag, {}).get();
  double late_us = 0;
  std::memcpy(&late_us, child::finish().bytes.data(), sizeof late_us);

  const std::string what = "turns: beside a flood of 100 us handlers on " + lane + ", ";
  report(what + "ping p99", ping_us, "us", 1000);
  report(what + "10 ms deadline late by", late_us, "us", 1000);
  report(what + "connect", connect_us, "us");
}

void many_clients(bool is_active) {
  const WorkerOptions options{.mode = Mode::inline_progress};
  start_far_side({}, options);
  Side near{{}, options};
  connect_pinned(near);
  const std::string address = far_address();
  child::start([] { far_side().worker.receive(word_tag, MutableBuffer{}).get(); });
  std::vector<Endpoint> clients(48);
  for (Endpoint& client : clients) client = near.worker.connect(address).get();
  near.peer.send_sync(word_tag, {}).get();
  child::finish();
  report(std::string{"turns: 48 shm clients, largest share over smallest, "} + (is_active ? "active" : "tagged"),
         unevenness(near, clients, is_active), "x", 1.5);
}

}  // namespace weft::bench
