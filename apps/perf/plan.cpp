// The table of tests, the rules that a plan must meet, and its form on the wire.
#include "perf/plan.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <stdexcept>

namespace weft::apps::perf {
namespace {

constexpr std::array<Test, 13> tests{{
    {"tag_lat", Operation::tag, Shape::ping_pong},
    {"tag_bw", Operation::tag, Shape::stream},
    {"tag_sync_lat", Operation::tag_sync, Shape::ping_pong},
    {"tag_sync_bw", Operation::tag_sync, Shape::stream},
    {"ucp_put_lat", Operation::put, Shape::ping_pong},
    {"ucp_put_bw", Operation::put, Shape::stream},
    {"ucp_get", Operation::get, Shape::one_by_one},
    {"ucp_am_lat", Operation::active, Shape::ping_pong},
    {"ucp_am_bw", Operation::active, Shape::stream},
    {"ucp_add", Operation::fetch_add, Shape::stream},
    {"ucp_fadd", Operation::fetch_add, Shape::one_by_one},
    {"ucp_swap", Operation::swap, Shape::one_by_one},
    {"ucp_cswap", Operation::compare_swap, Shape::one_by_one},
}};

// On the wire a plan is 64-bit words: this mark, the numbers, the switches, then the sizes.
constexpr std::uint64_t wire_mark = 0x7765'6674'7066'0001;
constexpr std::array numbers{&Plan::test_index, &Plan::iterations, &Plan::warm_up, &Plan::window, &Plan::pairs};
constexpr std::array switches{&Plan::list,     &Plan::sleep,      &Plan::threaded, &Plan::heap,
                              &Plan::wildcard, &Plan::unexpected, &Plan::verify,   &Plan::sweep};

constexpr std::uint64_t mebibyte = std::uint64_t{1} << 20;

/// UCX's tool allows 32, but does not count what its transport has merely taken over. A Weft put, atomic or
/// synchronous send stays in flight until the peer answers, so small ones need a wider window to stream alike.
std::uint64_t default_window(const Plan& plan) {
  if (plan.test().shape != Shape::stream) return 1;
  const std::uint64_t bytes = std::max<std::uint64_t>(plan.bytes(), 1);
  const std::uint64_t window = std::clamp<std::uint64_t>(mebibyte / bytes, 32, 256);
  // Verifying takes a buffer for each operation in flight.
  return plan.verify ? std::clamp<std::uint64_t>(64 * mebibyte / bytes, 2, window) : window;
}

/// Large sizes of a sweep run fewer iterations, so that each takes about as long.
Plan sweep_step(Plan plan, std::uint64_t size) {
  plan.sizes = {size};
  const std::uint64_t most = std::max<std::uint64_t>(1024 * mebibyte / size, 10);
  plan.iterations = std::min(plan.iterations, most);
  plan.warm_up = std::min(plan.warm_up, most / 5);
  return plan;
}

}  // namespace

std::optional<std::size_t> find_test(std::string_view name) {
  for (std::size_t index = 0; index < tests.size(); ++index) {
    if (tests[index].name == name || tests[index].name == "ucp_" + std::string{name}) return index;
  }
  return std::nullopt;
}

std::string test_names() {
  std::string names;
  for (const Test& test : tests) names.append(names.empty() ? "" : ", ").append(test.name);
  return names;
}

const Test& Plan::test() const { return tests.at(test_index); }

std::uint64_t Plan::bytes() const { return std::accumulate(sizes.begin(), sizes.end(), std::uint64_t{0}); }

void Plan::check() const {
  const auto require = [](bool holds, const std::string& otherwise) {
    if (!holds) throw std::invalid_argument{otherwise};
  };
  require(test_index < tests.size() && iterations <= max_iterations && warm_up <= max_iterations &&
              window <= max_window && pairs >= 1 && pairs <= max_pairs && !sizes.empty() &&
              sizes.size() <= (list ? max_elements : 1) && std::ranges::max(sizes) <= max_bytes,
          "the test has a number out of range");
  require(bytes() <= max_bytes, "-s: the most is 1 TiB in all");

  const std::string name{test().name};
  const Operation operation = test().operation;
  const bool tagged = operation == Operation::tag || operation == Operation::tag_sync;
  const bool takes_lists = operation == Operation::put || operation == Operation::get;
  const bool atomic = !tagged && !takes_lists && operation != Operation::active;
  require(!list || takes_lists, "-s: " + name + " takes one size; lists are for ucp_put_lat, ucp_put_bw and ucp_get");
  require(!atomic || !sweep, "--sweep: " + name + " has one size, 8 bytes");
  require(!atomic || bytes() == 8, "-s: " + name + " works on 8 bytes");
  require(!sweep || (!list && bytes() > 0), "--sweep: -s is the largest size, so it takes one size of at least 1 byte");
  require(tagged || !wildcard, "-C: " + name + " has no tagged receive");
  require(tagged || !unexpected, "-U: " + name + " has no tagged receive");
  require(!ping_pong() || window <= 1, "-O: " + name + " has one operation in flight");
}

std::vector<Plan> Plan::runs() const {
  std::vector<Plan> all;
  if (sweep) {
    for (std::uint64_t size = 1; size <= bytes(); size *= 2) all.push_back(sweep_step(*this, size));
  } else {
    all.push_back(*this);
  }
  for (Plan& run : all) {
    if (run.window == 0) run.window = default_window(run);
  }
  return all;
}

std::vector<std::uint64_t> Plan::encode() const {
  std::vector<std::uint64_t> words{wire_mark};
  for (const auto number : numbers) words.push_back(this->*number);
  for (const auto on : switches) words.push_back(this->*on ? 1 : 0);
  words.insert(words.end(), sizes.begin(), sizes.end());
  return words;
}

Plan Plan::decode(std::span<const std::byte> message) {
  std::vector<std::uint64_t> words(message.size() / sizeof(std::uint64_t));
  const bool whole = words.size() > 1 + numbers.size() + switches.size() && message.size() % sizeof(words[0]) == 0;
  if (whole) std::memcpy(words.data(), message.data(), message.size());
  if (!whole || words[0] != wire_mark) throw std::invalid_argument{"the client is not this version of weft perf"};

  Plan plan;
  auto word = words.begin() + 1;
  for (const auto number : numbers) plan.*number = *word++;
  for (const auto on : switches) plan.*on = *word++ != 0;
  plan.sizes.assign(word, words.end());
  plan.check();
  return plan;
}

}  // namespace weft::apps::perf
