// Automatic selection beside each forced protocol, between two heaps: with one buffer that stays in the caches and with
// memory that is in none, and with one operation in flight and with many.
#include <weft/weft.hpp>

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <optional>
#include <string>

#include "service/meeting.hpp"
#include "support/child.hpp"
#include "support/cpus.hpp"
#include "support/figures.hpp"
#include "support/payload.hpp"

namespace weft::bench {
namespace {

constexpr const char* usage = R"(Usage: ./run selection [NAME...] [--all]

Prints automatic selection's share of the best forced protocol at each size, and exits with 1 if one is below 90%.
Names narrow the run: shm tcp, put read send, hot cold, one many. --all lists every speed on standard error.
)";

constexpr std::size_t half_pool = 128 * MiB, least_size = KiB, most_size = 4 * MiB, most_in_flight = 32;
constexpr double goal = 0.9, run_s = 0.002, learning_s = 0.03;
constexpr int rounds = 5;

enum class Verb : std::uint8_t { put, read, send };

struct Way {
  const char* name;
  bool is_for_sends;
  bool is_for_tcp;
  std::array<std::pair<const char*, const char*>, 2> settings;
};
constexpr std::array ways{
    Way{"automatic", false, true, {}},
    Way{"packed", false, true, {{{"packing", "always"}}}},
    Way{"unpacked", false, true, {{{"packing", "never"}, {"shm_copy", "pull"}}}},
    Way{"eager", true, true, {{{"rendezvous_threshold", "inf"}}}},
    Way{"direct", true, true, {{{"rendezvous_threshold", "0"}, {"rendezvous_protocol", "direct"}}}},
    Way{"read", true, true, {{{"rendezvous_threshold", "0"}, {"rendezvous_protocol", "read"}}}},
    Way{"fragments", true, true, {{{"rendezvous_threshold", "0"}, {"rendezvous_protocol", "fragments"}}}},
    Way{"ring", true, false, {{{"rendezvous_threshold", "0"}, {"shm_copy", "ring"}}}},
};

struct Series {
  bool is_tcp;
  Verb verb;
  bool is_cold;
  bool has_many;
};

struct Card {
  std::array<char, 256> address{}, key{};
  std::size_t key_size = 0;
};

struct End {
  End(const Settings& settings, std::span<std::byte> memory)
      : context(settings), pool(context.register_memory(memory)), worker(context, {.mode = Mode::inline_progress}) {}

  Context context;
  Region pool;
  Worker worker;
  Listener listener;
  Endpoint peer;
  RemoteRegion remote;
};

/// Each process has one. Sources lie in the first half of its pool, and targets in the second.
struct Half {
  SharedCount* arrivals = nullptr;
  bool is_near = false;
  std::optional<HeapMemory> pool;
  std::array<std::optional<End>, ways.size()> ends;
  std::size_t walked = 0;
};
Half& half() {
  static Half only;
  return only;
}

std::uint64_t pattern_of(bool is_near) { return is_near ? 1 : 2; }

Card open_end(std::size_t way, bool is_tcp) {
  Settings settings{{"transports", is_tcp ? "tcp" : "shm"}, {"network", "trusted"}};
  for (const auto& [name, value] : ways.at(way).settings) {
    if (name != nullptr) settings.set(name, value);
  }
  End& end = half().ends.at(way).emplace(settings, half().pool->bytes());
  Card card;
  const Key key = end.pool.key();
  std::memcpy(card.key.data(), key.data(), card.key_size = key.size());
  end.listener = end.worker.listen("127.0.0.1:0");
  end.listener.address().copy(card.address.data(), card.address.size() - 1);
  return card;
}

void meet_at(End& end) {
  meet(*half().arrivals, [&] { end.worker.progress(); });
}

void join_end(std::size_t way, const Card& theirs) {
  End& end = *half().ends.at(way);
  end.remote = end.context.import_key({theirs.key.data(), theirs.key_size});
  end.peer = half().is_near ? end.worker.connect(theirs.address.data()).get() : end.listener.accept().get();
  meet_at(end);
}

void connect_anew(std::size_t way, bool is_tcp) {
  const Card near = open_end(way, is_tcp), far = child::call([=] { return open_end(way, is_tcp); });
  child::start([=] { join_end(way, near); });
  join_end(way, far);
  child::finish();
}

/// Keeps `window` futures of `post` in flight.
void stream(std::size_t window, std::size_t count, auto post) {
  std::array<decltype(post(0)), most_in_flight> futures;
  for (std::size_t index = 0; index < count + window; ++index) {
    if (index >= window) futures.at(index % window).get();
    if (index < count) futures.at(index % window) = post(index);
  }
}

/// Gives the seconds, and checks the last payload.
double run_half(std::size_t way, Series series, std::size_t size, std::size_t count) {
  End& end = *half().ends.at(way);
  const bool is_near = half().is_near, is_target = is_near == (series.verb == Verb::read);
  const std::size_t first = half().walked / size + 1;
  if (series.is_cold) half().walked = (first + count) * size;
  const auto from = [&](std::size_t index) { return series.is_cold ? (first + index) * size % half_pool : 0; };
  const auto source = [&](const auto& region, std::size_t index) { return region.slice(from(index), size); };
  const auto target = [&](const auto& region, std::size_t index) {
    return region.slice(half_pool + from(index), size);
  };
  const std::span<std::byte> last = target(end.pool, count - 1).bytes();
  if (is_target) std::ranges::fill(last, std::byte{0});

  const std::size_t window = series.has_many ? std::min(most_in_flight, 8 * MiB / size) : 1;
  const auto send = [&](std::size_t index) { return end.peer.send(Tag{1}, source(end.pool, index)); };
  const auto receive = [&](std::size_t index) { return end.worker.receive(Tag{1}, target(end.pool, index)); };
  // A send may complete as it leaves, so the receiver answers the last one, or each if they are to go one at a time.
  const auto exchange = [&](std::size_t begin, std::size_t length) {
    if (is_near) stream(window, length, [&](std::size_t index) { return send(begin + index); });
    if (is_near) end.worker.next_note().get();
    if (!is_near) stream(window, length, [&](std::size_t index) { return receive(begin + index); });
    if (!is_near) end.peer.notify(begin).get();
  };
  meet_at(end);
  const double seconds = seconds_of([&] {
    if (series.verb == Verb::send) {
      const std::size_t length = series.has_many ? count : 1;
      for (std::size_t begin = 0; begin < count; begin += length) exchange(begin, length);
    } else if (is_near) {
      stream(window, count, [&](std::size_t index) {
        if (series.verb == Verb::read) return end.peer.read(target(end.pool, index), source(end.remote, index));
        return end.peer.put(source(end.pool, index), target(end.remote, index), {}, Completion::visible_at_target);
      });
    }
  });
  meet_at(end);
  if (is_target) verify_pattern(last, pattern_of(!is_near), from(count - 1));
  return seconds;
}

/// Runs for about so long at the last speed, and gives the new one, in bytes a second.
double run_for(double seconds, double speed, std::size_t way, Series series, std::size_t size) {
  const std::size_t count =
      std::max<std::size_t>(series.has_many ? 8 : 2, static_cast<std::size_t>(seconds * speed) / size);
  alarm(60);  // A side that spins would wait for ever for one that has failed.
  child::start([=] { run_half(way, series, size, count); });
  const double took = run_half(way, series, size, count);
  child::finish();
  return static_cast<double>(count * size) / took;
}

/// The ways take turns, and a share is the median of the rounds' shares.
double measure(Series series, std::size_t size, std::span<const std::size_t> chosen, const std::string& title) {
  std::array<std::vector<double>, ways.size()> speeds;
  std::array<double, ways.size()> latest{};
  for (const std::size_t way : chosen) {
    for (const double seconds : {0.0, run_s / 4}) latest.at(way) = run_for(seconds, latest.at(way), way, series, size);
  }
  latest[0] = run_for(learning_s * (size >= MiB ? 3 : 1), latest[0], 0, series, size);
  for (int round = 0; round < rounds; ++round) {
    for (const std::size_t way : chosen)
      speeds.at(way).push_back(latest.at(way) = run_for(run_s, latest.at(way), way, series, size));
  }
  double least = 1e9;
  if (!title.empty()) std::fprintf(stderr, "%s, %zu KiB:", title.c_str(), size / KiB);
  for (const std::size_t way : chosen) {
    std::vector<double> shares = speeds[0];
    for (std::size_t round = 0; round < shares.size(); ++round) shares[round] /= speeds.at(way)[round];
    if (way != 0) least = std::min(least, median(shares));
    if (!title.empty()) std::fprintf(stderr, " %s %.2f", ways.at(way).name, median(speeds.at(way)) / 1e9);
  }
  if (!title.empty()) std::fputs(" GB/s\n", stderr);
  return least;
}

void print_series(Series series, const std::string& title, bool lists_all) {
  std::vector<std::size_t> chosen{0};
  for (std::size_t way = 1; way < ways.size(); ++way) {
    if (ways.at(way).is_for_sends == (series.verb == Verb::send) && (ways.at(way).is_for_tcp || !series.is_tcp))
      chosen.push_back(way);
  }
  for (const std::size_t way : chosen) connect_anew(way, series.is_tcp);
  std::string row = "| " + title + " |";
  for (std::size_t size = least_size; size <= most_size; size *= 2) {
    const double share = measure(series, size, chosen, lists_all ? title : "");
    const std::string mark = share < goal ? "**" : "";
    row.append(" ").append(mark).append(std::to_string(static_cast<int>(100 * share))).append(mark).append(" |");
    if (share < goal) note_missed_goal();
  }
  if (lists_all) std::fputs(half().ends[0]->peer.explain().c_str(), stderr);
  std::puts(row.c_str());
  std::fflush(stdout);
}

void start_half(bool is_near) {
  pin_this_thread(is_near ? Role::caller : Role::peer_caller);
  half().is_near = is_near;
  half().pool.emplace(2 * half_pool, pattern_of(is_near), false);
}

int run_benchmark(std::vector<std::string> words) {
  const auto take = [&](const char* word) { return std::erase(words, word) != 0; };
  // The numbers of the names that were given, or of all if none was.
  const auto choose = [&](const std::vector<const char*>& names) {
    std::vector<std::pair<int, std::string>> all, given;
    for (const char* name : names) {
      all.emplace_back(static_cast<int>(all.size()), name);
      if (take(name)) given.push_back(all.back());
    }
    return given.empty() ? all : given;
  };
  const bool lists_all = take("--all"), wants_help = take("--help");
  const auto lanes = choose({"shm", "tcp"}), verbs = choose({"put", "read", "send"});
  const auto memories = choose({"hot", "cold"}), depths = choose({"one", "many"});
  if (wants_help || !words.empty()) {
    std::fputs(usage, words.empty() ? stdout : stderr);
    return words.empty() ? 0 : 2;
  }

  std::string heading = "| % of the best, at KiB |", rule = "|---|";
  for (std::size_t size = least_size; size <= most_size; size *= 2, rule += "---|")
    heading.append(" ").append(std::to_string(size / KiB)).append(" |");
  std::printf("%s\n%s\n", heading.c_str(), rule.c_str());
  std::fflush(stdout);
  allowed_cpus();
  void* shared = mmap(nullptr, sizeof(SharedCount), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  verify(shared != MAP_FAILED, "mmap");
  half().arrivals = static_cast<SharedCount*>(shared);
  const auto measure_all = [&] {
    child::start([] { start_half(false); });
    start_half(true);
    child::finish();
    for (const auto& lane : lanes) {
      for (const auto& verb : verbs) {
        for (const auto& memory : memories) {
          for (const auto& depth : depths) {
            print_series({lane.first == 1, static_cast<Verb>(verb.first), memory.first == 1, depth.first == 1},
                         lane.second + " " + verb.second + ", " + memory.second + ", " + depth.second, lists_all);
          }
        }
      }
    }
  };
  return run_in_new_processes("weft_selection_bench", measure_all) ? 0 : 1;
}

}  // namespace
}  // namespace weft::bench

int main(int count, char** arguments) { return weft::bench::run_benchmark({arguments + 1, arguments + count}); }
