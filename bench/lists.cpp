// Lists: what posting costs the caller, and a whole put, for shuffled elements and for pages.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "support/loopback.hpp"

namespace weft::bench {
namespace {

constexpr std::size_t page_size = 576;

struct Paged {
  explicit Paged(std::size_t pages) : count(pages), from(pages), to(pages) {
    std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): every run should shuffle alike.
    for (std::vector<std::uint32_t>* indices : {&from, &to}) {
      std::iota(indices->begin(), indices->end(), 0);
      std::ranges::shuffle(*indices, random);
    }
    for (std::size_t i = 0; i < pages; ++i) {
      elements.emplace_back(source.slice(from[i] * page_size, page_size), remote.slice(to[i] * page_size, page_size));
    }
    link.out.put(elements).get();  // Maps the target.
  }

  std::size_t count;
  Loopback link{{{"transports", "shm"}, {"paths", "1"}}};
  Region source = link.context.allocate(count * page_size);
  Region target = link.context.allocate(count * page_size);
  RemoteRegion remote = link.context.import_key(target.key());
  PageTable local_pages{source, page_size};
  RemotePageTable remote_pages{remote, page_size};
  std::vector<std::uint32_t> from;
  std::vector<std::uint32_t> to;
  std::vector<Element> elements;
};

enum class Form : std::uint8_t { elements, pages };

/// Times the call alone, or `until_done`.
void put_list(benchmark::State& state, Form form, bool until_done) {
  const Paged paged{static_cast<std::size_t>(state.range(0))};
  for ([[maybe_unused]] auto round : state) {
    const auto start = std::chrono::steady_clock::now();
    Future<void> put = form == Form::elements
                           ? paged.link.out.put(paged.elements)
                           : paged.link.out.put(paged.local_pages[paged.from], paged.remote_pages[paged.to]);
    const auto posted = std::chrono::steady_clock::now();
    put.get();
    const auto end = until_done ? std::chrono::steady_clock::now() : posted;
    state.SetIterationTime(std::chrono::duration<double>{end - start}.count());
  }
  state.SetItemsProcessed(state.iterations() * state.range(0));
}

void lengths(benchmark::internal::Benchmark* benchmark) {
  benchmark->Arg(16)->Arg(2048)->Arg(100'000)->UseManualTime()->MinTime(0.05);
}
BENCHMARK_CAPTURE(put_list, post_elements, Form::elements, false)->Apply(lengths);
BENCHMARK_CAPTURE(put_list, post_pages, Form::pages, false)->Apply(lengths);
BENCHMARK_CAPTURE(put_list, whole_pages, Form::pages, true)->Apply(lengths);

}  // namespace
}  // namespace weft::bench
