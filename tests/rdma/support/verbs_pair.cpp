// Connecting over verbs, and reading its paths from the metrics.
#include "rdma/support/verbs_pair.hpp"

#include <algorithm>

namespace weft::test {

std::map<std::string, std::size_t> queue_pairs_up(const Metrics& metrics) {
  std::map<std::string, std::size_t> rails;
  for (const PathMetrics& path : metrics.paths) {
    if (path.name.starts_with("queue pair") && path.up) ++rails[path.rail];
  }
  return rails;
}

std::map<std::string, std::uint64_t> bytes_by_rail(const Metrics& metrics) {
  std::map<std::string, std::uint64_t> rails;
  for (const PathMetrics& path : metrics.paths) {
    if (path.name.starts_with("queue pair") && path.bytes != 0) rails[path.rail] += path.bytes;
  }
  return rails;
}

bool drive_until(const Worker& worker, const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    worker.progress(2ms);
  }
  return true;
}

::testing::AssertionResult fell_back(const Endpoint& peer, std::string_view words) {
  const std::string text = peer.explain();
  if (peer.metrics().fallbacks == 0) return ::testing::AssertionFailure() << "no fallback was counted:\n" << text;
  if (text.find(words, text.find("fallback: ")) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "no fallback says \"" << words << "\":\n" << text;
}

void VerbsPair::SetUp() {
  if (simulated_verbs::is_present()) simulated_verbs::reset();
  limit_cards({});
  ports = active_ports();
}

void SimulatedPair::SetUp() {
  if (!simulated_verbs::is_present()) GTEST_SKIP() << "it needs simulated cards: run it under weft_simulated_fabric";
  VerbsPair::SetUp();
}

CardLog VerbsPair::connect_rails(const Settings& for_a, const Settings& for_b, std::size_t rails) {
  take_card_log();
  connect(for_a, for_b);
  const auto is_complete = [&](const Side& side) {
    const Metrics metrics = side.peer.metrics();
    const auto is_awaited = [](const PathMetrics& path) { return path.name.starts_with("queue pair") && !path.up; };
    return queue_pairs_up(metrics).size() >= std::min(rails, ports.size()) &&
           std::ranges::none_of(metrics.paths, is_awaited);
  };
  if (!eventually([&] { return is_complete(*a) && is_complete(*b); })) {
    throw std::runtime_error("the rails did not come up:\n" + a->peer.explain());
  }
  return take_card_log();
}

Result<Endpoint> VerbsPair::try_connect(const Settings& for_a, const Settings& for_b) {
  listener = {};
  a = std::make_unique<Side>(on_lane(for_a), mode());
  b = std::make_unique<Side>(on_lane(for_b), mode());
  listener = b->worker.listen();
  return wait(a->worker.connect(listener.address()));
}

::testing::AssertionResult VerbsPair::puts_and_reads(std::size_t size) {
  for (const Verb verb : all_verbs) {
    const auto by_the_card = [&] {
      const Metrics metrics = a->peer.metrics();
      return used(metrics, name_of(verb), "verbs").bytes - used(metrics, name_of(verb), "verbs frames").bytes;
    };
    const std::uint64_t before = by_the_card();
    if (auto outcome = Transfer(*a, *b, {verb}, one_block(size)).run(); !outcome) return outcome;
    if (by_the_card() - before != size) {
      return ::testing::AssertionFailure() << "the " << name_of(verb) << " went another way:\n"
                                           << describe(a->peer.metrics());
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace weft::test
