// A service's work, done by Weft, by UCX and by the bare machine. docs/performance.md has the method.
#include <charconv>
#include <iostream>
#include <stdexcept>

#include "service/pair.hpp"
#include "service/row.hpp"
#include "support/figures.hpp"

namespace weft::bench {
namespace {

constexpr const char* program = "weft_service_bench";
constexpr const char* usage = R"(Usage: ./run service [NAME...] [OPTION...]

Prints a Markdown table, and exits with 1 if a row misses a goal. Names narrow the run:
  links       shm tcp veth
  work        request reply4k stream1k stream128k mixed reads pages
  back ends   inline threaded ucx limit memcpy

  --short        fewer and shorter rounds: all rows in under a minute
  --seed N       draws the sizes, places and orders (1)
  --rounds N     runs of each back end in a row (15)
  --run-ms N     the length of a run, unless the pool ends first (60)
  --pool-mib N   each process's pool (512)
  --huge-pages   ask for huge pages for the pools, as NumPy does
  --all          also list every setting of UCX and every limit that was tried, on standard error
  --damage       change one byte of a source, to see the run fail
)";

std::size_t number_of(std::string_view option, std::string_view text, std::size_t least, std::size_t most) {
  std::size_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc{} && end == text.data() + text.size() && number >= least && number <= most) return number;
  throw std::invalid_argument{std::string{option} + " takes a whole number from " + std::to_string(least) + " to " +
                              std::to_string(most)};
}

Options parse(const std::vector<std::string_view>& words) {
  Options options;
  if (std::ranges::count(words, "--short") != 0) {
    options.rounds = 5;
    options.run_ms = 15;
    options.trials = 1;
  }
  for (std::size_t at = 0; at < words.size(); ++at) {
    const std::string_view word = words[at];
    const auto number = [&](std::size_t least, std::size_t most) {
      return number_of(word, ++at < words.size() ? words[at] : "", least, most);
    };
    if (std::ranges::count(link_names, word) != 0) {
      options.links.push_back(word);
    } else if (std::ranges::count(works, word, &Work::name) != 0) {
      options.kinds.push_back(word);
    } else if (std::ranges::count(family_names, word) != 0) {
      options.families.push_back(word);
    } else if (word == "--seed") {
      options.seed = number(0, SIZE_MAX);
    } else if (word == "--rounds") {
      options.rounds = number(1, 10'000);
    } else if (word == "--run-ms") {
      options.run_ms = number(1, 10'000);
    } else if (word == "--pool-mib") {
      options.pool_mib = number(16, 4095);
    } else if (word == "--huge-pages") {
      options.has_huge_pages = true;
    } else if (word == "--all") {
      options.lists_all = true;
    } else if (word == "--damage") {
      options.damages = true;
    } else if (word != "--short") {
      throw std::invalid_argument{"\"" + std::string{word} + "\" is no name or option: see --help"};
    }
  }
  return options;
}

void measure_link(Link link, const Options& options) {
  const Contenders& contenders = start_pair(link, options);
  for (const Work& work : works) {
    if (!is_chosen(options.kinds, work.name)) continue;
    renew_weft();
    if (!print_row(link, work, measure_row(contenders, work, options))) note_missed_goal();
  }
}

int run_benchmark(const Options& options) {
  Contenders ucx;
  add_ucx(ucx, Link::shm);
  if (ucx.empty() && is_chosen(options.families, "ucx"))
    std::cerr << "This build has no UCX, so only the threaded worker's goals are judged.\n";
  print_heading();
  bool is_met = true;
  for (const Link link : {Link::shm, Link::tcp, Link::veth}) {
    if (!is_chosen(options.links, link_names.at(static_cast<std::size_t>(link)))) continue;
    prepare_pair(link);
    is_met &= run_in_new_processes(program, [&] { measure_link(link, options); });
  }
  return is_met ? 0 : 1;
}

}  // namespace
}  // namespace weft::bench

int main(int count, char** arguments) try {
  const std::vector<std::string_view> words{arguments + 1, arguments + count};
  if (std::ranges::count(words, "--help") + std::ranges::count(words, "-h") == 0)
    return weft::bench::run_benchmark(weft::bench::parse(words));
  std::cout << weft::bench::usage;
  return 0;
} catch (const std::exception& error) {
  std::cerr << weft::bench::program << ": " << error.what() << '\n';
  return 2;
}
