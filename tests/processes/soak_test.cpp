// The soak: one server's clients come, go and are killed under checked traffic, and what it holds must stay flat.
//
// TEST_SECONDS sets its length, and TEST_RATE how many exchanges all clients together start in a second. One client is
// replaced for every hundred. `./run soak` sets both.
#include "processes/chaos_exchange.hpp"
#include "processes/chaos_node.hpp"
#include "processes/holdings.hpp"
#include "processes/kept_port.hpp"

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <random>
#include <sstream>
#include <thread>

namespace weft::test {
namespace {

struct Gauge {
  const char* name;
  std::size_t unit;
  /// By how much it may rise under load, where it also counts the clients' memory and what is in flight.
  std::size_t slack_under_load;
  /// And with no client left. Pools keep their highest level, and a fragmented heap keeps pages.
  std::size_t slack_at_rest;
};
/// In the order of the answer to "weigh".
constexpr std::array<Gauge, 6> gauges{{{"resident KiB", KiB, 32 * MiB, 8 * MiB},
                                       {"heap KiB", KiB, 16 * MiB, 2 * MiB},
                                       {"mapped KiB", KiB, 96 * MiB, 96 * MiB},
                                       {"descriptors", 1, 16, 0},
                                       {"shared maps", 1, 48, 0},
                                       {"threads", 1, 0, 0}}};
using Weight = std::array<std::size_t, gauges.size()>;

class SoakAlone : public ::testing::Test {
 protected:
  using Clock = std::chrono::steady_clock;

  /// Half are on shm. The first few are never replaced, and keep one connection throughout.
  void start_client(std::size_t place) {
    const auto pause = std::chrono::microseconds{1s} * clients.size() * chaos_streams / rate;
    clients[place].emplace(ChaosPart{.settings = chaos_settings(place % 4 < 2),
                                     .number = chaos_survivors + place,
                                     .seed = random(),
                                     .servers = {port.address},
                                     .longest_visit = place < lasting ? 0U : 32U,
                                     .pause = pause});
    clients[place]->ask("go");
  }

  void replace_a_client() {
    const std::size_t place = lasting + random() % (clients.size() - lasting);
    if (random() % 8 == 0) {
      clients[place]->ask("pause");
      clients[place]->ask("lost 0");
      clients[place]->finish();
    } else {
      clients[place]->kill();
      ++kills;
    }
    start_client(place);
  }

  Weight weigh(std::size_t client_count) {
    std::istringstream figures{server.ask("weigh " + std::to_string(client_count))};
    Weight weight{};
    std::cout << std::setw(column) << (Clock::now() - began) / 1s << std::setw(column) << client_count;
    for (std::size_t index = 0; index < gauges.size(); ++index) {
      figures >> weight[index];
      std::cout << std::setw(column) << weight[index] / gauges[index].unit;
    }
    for (std::size_t total = 0; figures >> total;) std::cout << std::setw(column) << total;
    std::cout << std::setw(column) << kills << '\n' << std::flush;
    return weight;
  }

  /// Gives the series, which ends with the server alone again and holding no more descriptors or threads than at first.
  std::vector<Weight> run_for(Clock::duration length, int samples) {
    for (std::size_t place = 0; place < clients.size(); ++place) start_client(place);
    std::vector<Weight> series;
    for (int sample = 0; sample < samples && !HasFailure(); ++sample) {
      for (const auto end = Clock::now() + length / samples; Clock::now() < end;) {
        const Clock::time_point next = Clock::now() + std::chrono::microseconds{100s} / rate;
        replace_a_client();
        std::this_thread::sleep_until(std::min(next, end));
      }
      series.push_back(weigh(clients.size()));
    }
    for (std::optional<ChaosChild>& client : clients) client->kill();
    server.ask("rest");
    series.push_back(weigh(0));
    return series;
  }

  static std::size_t median(std::span<const Weight> series, std::size_t gauge) {
    std::vector<std::size_t> values;
    for (const Weight& weight : series) values.push_back(weight.at(gauge));
    std::ranges::sort(values);
    return values.at(values.size() / 2);
  }

  static constexpr int column = 13;
  static constexpr std::size_t lasting = 4;
  const std::size_t rate = std::max<std::size_t>(count_from("TEST_RATE", 2000), 1);
  const Clock::time_point began = Clock::now();
  std::mt19937_64 random{count_from("TEST_SEED", 1)};
  KeptPort port;
  ChaosChild server{{.settings = chaos_settings(true), .servers = {port.address}}};
  std::vector<std::optional<ChaosChild>> clients{sanitized ? 8U : 64U};
  std::size_t kills = 0;
};

TEST_F(SoakAlone, AServersMemoryDescriptorsAndThreadsStayFlat) {
  const Clock::duration length = count_from("TEST_SECONDS", 4) * 1s;
  const bool is_long = length >= 1min;
  std::cout << std::setw(column) << "seconds" << std::setw(column) << "clients";
  for (const Gauge& gauge : gauges) std::cout << std::setw(column) << gauge.name;
  for (const char* total : {"connections", "requests", "kills"}) std::cout << std::setw(column) << total;
  std::cout << '\n';

  server.ask("rest");
  const Weight warm = run_for(length / 5, is_long ? 6 : 1).back();
  std::vector<Weight> series = run_for(length * 4 / 5, is_long ? 24 : 6);
  const Weight last = series.back();
  series.pop_back();
  // A sanitizer keeps what was freed.
  if (HasFailure() || sanitized) return;

  const std::size_t third = series.size() / 3;
  for (std::size_t index = 0; index < gauges.size(); ++index) {
    const Gauge& gauge = gauges.at(index);
    EXPECT_LE(median(std::span{series}.last(third), index),
              median(std::span{series}.first(third), index) + gauge.slack_under_load)
        << gauge.name << " grew under load";
    // In a short run the pools are still filling.
    EXPECT_LE(last.at(index), warm.at(index) + gauge.slack_at_rest * (is_long ? 1 : 4))
        << gauge.name << " grew at rest";
  }
}

}  // namespace
}  // namespace weft::test
