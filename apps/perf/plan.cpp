// The table of tests, the rules that a plan must meet, and its form on the wire.
#include "perf/plan.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <tuple>

namespace weft::apps::perf {
namespace {

constexpr std::array<Test, 19> tests{{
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
    {"ucp_put_single_lat", Operation::put, Shape::ping_pong, Verb::put_single},
    {"ucp_put_single_bw", Operation::put, Shape::stream, Verb::put_single},
    {"ucp_put_multi_lat", Operation::put, Shape::ping_pong, Verb::put_multi},
    {"ucp_put_multi_bw", Operation::put, Shape::stream, Verb::put_multi},
    {"ucp_put_partial_lat", Operation::put, Shape::ping_pong, Verb::put_multi_partial},
    {"ucp_put_partial_bw", Operation::put, Shape::stream, Verb::put_multi_partial},
}};

// On the wire a plan is 64-bit words: this mark, the fields, then the sizes.
constexpr std::uint64_t wire_mark = 0x7765'6674'7066'0002;

auto fields_of(auto& plan) {
  return std::tie(plan.test_index, plan.iterations, plan.warm_up, plan.window, plan.pairs, plan.list, plan.sleep,
                  plan.threaded, plan.heap, plan.wildcard, plan.unexpected, plan.verify, plan.sweep, plan.source_on_gpu,
                  plan.target_on_gpu, plan.from_kernel, plan.client_gpu, plan.server_gpu, plan.posting.level,
                  plan.posting.channel_choice, plan.posting.threads, plan.posting.blocks, plan.posting.flow_window,
                  plan.posting.seed);
}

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

/// For each poster, as in UCX's tool. Verifying takes a place for each operation in flight, and `put_multi` a list.
std::uint64_t default_kernel_window(const Plan& plan) {
  if (plan.ping_pong()) return 1;
  const std::uint64_t window = std::max<std::uint64_t>(32, plan.posting.flow_window);
  if (!plan.verify) return window;
  const std::uint64_t most_places = plan.verb() == Verb::put_multi ? 256 : mebibyte / plan.sizes.size();
  const std::uint64_t places = std::min(most_places, 64 * mebibyte / std::max<std::uint64_t>(plan.bytes(), 1));
  return std::clamp<std::uint64_t>(places / plan.posters(), 1, window);
}

/// A kernel has whole flow-control windows in flight.
Plan with_window(Plan run) {
  if (run.window == 0) run.window = run.from_kernel ? default_kernel_window(run) : default_window(run);
  if (!run.from_kernel) return run;
  run.posting.flow_window = static_cast<std::uint32_t>(std::min<std::uint64_t>(run.posting.flow_window, run.window));
  run.window -= run.window % run.posting.flow_window;
  return run;
}

/// Large sizes of a sweep run fewer iterations, so that each takes about as long.
Plan sweep_step(Plan plan, std::uint64_t size) {
  plan.sizes = {size};
  const std::uint64_t most = plan.modest_iterations();
  plan.iterations = std::min(plan.iterations, most);
  plan.warm_up = std::min(plan.warm_up, most / 5);
  return plan;
}

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::invalid_argument{otherwise};
}

void check_kernel(const Plan& plan) {
  const Posting& posting = plan.posting;
  require(posting.level <= Level::grid && posting.channel_choice <= ChannelChoice::per_thread && posting.threads >= 1 &&
              posting.threads <= Plan::max_threads && posting.blocks >= 1 && posting.blocks <= Plan::max_blocks &&
              posting.flow_window >= 1 && posting.flow_window <= Plan::max_window && plan.pairs == 1,
          "the test has a number out of range");
  const Test& test = plan.test();
  const std::string name{test.name};
  require(test.operation == Operation::put || (test.operation == Operation::fetch_add && test.shape == Shape::stream),
          "-a: a kernel cannot post " + name + "; it runs the ucp_put tests and ucp_add");
  require(plan.source_on_gpu, "-m: a kernel sends from GPU memory, so with -a it takes cuda or cuda,host");
  require(!plan.list || plan.verb() != Verb::put_single, "-s: " + name + " takes one size");
  require(plan.bytes() <= Plan::max_bytes / plan.posters(), "-s and -T: the most is 1 TiB for all posters together");

  const Plan run = with_window(plan);
  const std::uint64_t places = run.slots() * run.posters();
  require(run.window / run.posting.flow_window <= Job::max_requests,
          "-O: with -a the most is " + std::to_string(Job::max_requests) + " times -F");
  require(run.verb() != Verb::put_multi || places <= Plan::max_device_lists,
          "-T: put_multi would take " + std::to_string(places) + " device lists, and the most is " +
              std::to_string(Plan::max_device_lists) + "; the ucp_put_partial tests take one");
  require(run.verb() == Verb::put_single || run.verb() == Verb::counter_inc ||
              places <= Plan::max_elements / run.sizes.size(),
          "-s and -T: the most is " + std::to_string(Plan::max_elements) + " elements for all posters together");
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

std::string_view name(Verb verb) {
  constexpr std::array<std::string_view, 4> names{"put_single", "put_multi", "put_multi_partial", "counter_inc"};
  return names.at(static_cast<std::size_t>(verb));
}

const Test& Plan::test() const { return tests.at(test_index); }

std::uint64_t Plan::bytes() const { return std::accumulate(sizes.begin(), sizes.end(), std::uint64_t{0}); }

bool Plan::paged() const {
  return list && source_on_gpu && target_on_gpu && !from_kernel && sizes.front() > 0 &&
         std::ranges::adjacent_find(sizes, std::not_equal_to{}) == sizes.end();
}

Verb Plan::verb() const {
  if (test().operation != Operation::put) return Verb::counter_inc;
  return test().verb.value_or(list ? Verb::put_multi : Verb::put_single);
}

std::uint64_t Plan::modest_iterations() const {
  const std::uint64_t size = std::max<std::uint64_t>(bytes(), 1);
  const std::uint64_t most = 1024 * mebibyte / size / posters();
  if (!from_kernel) return std::max<std::uint64_t>(most, 10);
  // One thread copies about 100 MB a second, and a poster goes through a list's elements one after another.
  const std::uint64_t threads_each = std::uint64_t{posting.threads} * posting.blocks / posters();
  const std::uint64_t elements_each = std::min<std::uint64_t>(4 * mebibyte / posters(), 100'000);
  return std::max<std::uint64_t>(std::min({most, 32 * mebibyte * threads_each / size, elements_each / sizes.size()}),
                                 5);
}

void Plan::check() const {
  require(test_index < tests.size() && iterations <= max_iterations && warm_up <= max_iterations &&
              window <= max_window && pairs >= 1 && pairs <= max_pairs && !sizes.empty() &&
              sizes.size() <= (list ? max_elements : 1) && std::ranges::max(sizes) <= max_bytes &&
              client_gpu <= max_gpu && server_gpu <= max_gpu,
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
  require(from_kernel || !test().verb, "-t: " + name + " is posted by a kernel, so it needs -a cuda");
  if (from_kernel) check_kernel(*this);
}

std::vector<Plan> Plan::runs() const {
  std::vector<Plan> all;
  if (sweep) {
    for (std::uint64_t size = 1; size <= bytes(); size *= 2) all.push_back(sweep_step(*this, size));
  } else {
    all.push_back(*this);
  }
  for (Plan& run : all) run = with_window(std::move(run));
  return all;
}

std::vector<std::uint64_t> Plan::encode() const {
  std::vector<std::uint64_t> words{wire_mark};
  std::apply([&](const auto&... field) { (words.push_back(static_cast<std::uint64_t>(field)), ...); },
             fields_of(*this));
  words.insert(words.end(), sizes.begin(), sizes.end());
  return words;
}

Plan Plan::decode(std::span<const std::byte> message) {
  Plan plan;
  const auto fields = fields_of(plan);
  std::vector<std::uint64_t> words(message.size() / sizeof(std::uint64_t));
  const bool whole = words.size() > 1 + std::tuple_size_v<decltype(fields)> && message.size() % sizeof(words[0]) == 0;
  if (whole) std::memcpy(words.data(), message.data(), message.size());
  if (!whole || words[0] != wire_mark) throw std::invalid_argument{"the client is not this version of weft perf"};

  auto word = words.begin() + 1;
  std::apply([&]<class... Field>(Field&... field) { ((field = static_cast<Field>(*word++)), ...); }, fields);
  plan.sizes.assign(word, words.end());
  plan.check();
  return plan;
}

}  // namespace weft::apps::perf
