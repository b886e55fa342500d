// The chaos run: nodes under mixed, checked traffic are killed and restarted at random.
//
// TEST_KILLS sets its length. TEST_SEED fixes who is killed after how long, the lanes and the traffic, though not how
// the processes interleave.
#include "processes/chaos_node.hpp"
#include "processes/holdings.hpp"
#include "processes/kept_port.hpp"

#include <algorithm>
#include <iostream>
#include <random>
#include <thread>

namespace weft::test {
namespace {

constexpr std::size_t chaos_nodes = 5;

class Chaos : public ::testing::Test {
 protected:
  std::string ask(std::size_t node, const std::string& command) { return nodes.at(node)->ask(command); }
  void ask_survivors(const std::string& command) {
    for (std::size_t node = 0; node < chaos_survivors; ++node) ask(node, command);
  }

  void start(std::size_t node) {
    const bool may_use_shm = node < chaos_survivors || random() % 2 == 0;
    ChaosPart part{.settings = chaos_settings(may_use_shm), .number = node, .seed = random()};
    for (const KeptPort& port : ports) part.servers.push_back(port.address);
    nodes.at(node).emplace(part);
    ask(node, node < chaos_survivors ? "rest" : "go");
  }

  void kill(std::size_t victim) {
    const std::int64_t killed_at = std::chrono::steady_clock::now().time_since_epoch() / 1ns;
    nodes.at(victim)->kill();
    for (std::size_t node = 0; node < chaos_survivors; ++node) {
      const std::int64_t ended_at = std::stoll(ask(node, "lost " + std::to_string(victim)));
      if (ended_at > killed_at) delays_ms.push_back(static_cast<double>(ended_at - killed_at) / 1e6);
    }
  }

  /// Ends with only the survivors, at rest. Returns the memory that each has in use.
  std::array<std::size_t, chaos_survivors> rage(std::size_t kills) {
    constexpr std::size_t mortals = chaos_nodes - chaos_survivors;
    ask_survivors("go");
    for (std::size_t node = chaos_survivors; node < chaos_nodes; ++node) start(node);
    for (std::size_t done = mortals; done < kills && !HasFailure(); ++done) {
      const std::size_t victim = chaos_survivors + random() % mortals;
      // The others are killed wherever they are, which may be in their first handshakes.
      if (random() % 2 == 0) ask_survivors("works " + std::to_string(victim));
      std::this_thread::sleep_for(random() % 20'000 * 1us);
      kill(victim);
      start(victim);
    }
    ask(0, "works 1");
    ask(1, "works 0");
    for (std::size_t node = chaos_survivors; node < chaos_nodes; ++node) kill(node);
    ask_survivors("pause");
    std::array<std::size_t, chaos_survivors> memory{};
    for (std::size_t node = 0; node < chaos_survivors; ++node) memory.at(node) = std::stoul(ask(node, "rest"));
    std::cout << kills << " kills: the survivors have " << memory[0] / KiB << " and " << memory[1] / KiB
              << " KiB in use\n";
    return memory;
  }

  const std::size_t seed = count_from("TEST_SEED", 1);
  std::mt19937_64 random{seed};
  std::array<KeptPort, chaos_nodes> ports;
  std::array<std::optional<ChaosChild>, chaos_nodes> nodes;
  std::vector<double> delays_ms;
};

TEST_F(Chaos, RandomKillsCauseNoHangNoWrongByteAndNoGrowth) {
  SCOPED_TRACE("TEST_SEED=" + std::to_string(seed));
  const std::size_t kills = count_from("TEST_KILLS", sanitized ? 10 : 32);
  const std::size_t parts = kills < 100 ? 2 : 4;
  for (std::size_t node = 0; node < chaos_survivors; ++node) start(node);
  const auto warm = rage(kills / parts);
  auto last = warm;
  for (std::size_t part = 1; part < parts; ++part) last = rage(kills / parts);

  for (std::size_t node = 0; node < chaos_survivors; ++node) {
    std::cout << "survivor " << node << ": " << ask(node, "report") << '\n';
    // Pools keep their highest level, which a short run is still reaching. A sanitizer keeps what was freed.
    if (!sanitized) {
      EXPECT_LT(last.at(node), warm.at(node) + (kills < 1000 ? 16 : 4) * MiB);
    }
  }
  ASSERT_FALSE(delays_ms.empty());
  std::ranges::sort(delays_ms);
  std::cout << "from a kill until all of a connection's futures had failed, " << delays_ms.size() << " times: median "
            << delays_ms[delays_ms.size() / 2] << " ms, 99% " << delays_ms[delays_ms.size() * 99 / 100] << " ms, most "
            << delays_ms.back() << " ms\n";
}

}  // namespace
}  // namespace weft::test
