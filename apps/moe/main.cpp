// Mixture-of-experts dispatch and combine, started by kernels: see kernels.cu. Here the rounds are run and timed.
// The ranks share a process, because kernels of two processes on one GPU take turns.
#include <CLI/CLI.hpp>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <iomanip>
#include <iostream>

#include "rank.hpp"

namespace moe {
namespace {

constexpr unsigned warm_up_rounds = 2;

/// Runs one step on all ranks, and gives the microseconds from the first launch until the last rank has finished.
/// Nothing is queued behind a kernel that waits: streams share hardware queues, so that could hold up another stream.
double run_step(std::deque<Rank>& ranks, Step step) {
  const auto start = std::chrono::steady_clock::now();
  for (Rank& rank : ranks) rank.start(step);
  for (const Rank& rank : ranks) rank.finish();
  return std::chrono::duration<double, std::micro>{std::chrono::steady_clock::now() - start}.count();
}

double median_after_warm_up(std::vector<double> times) {
  std::sort(times.begin() + warm_up_rounds, times.end());
  return times[(times.size() + warm_up_rounds) / 2];
}

void run(unsigned rank_count, unsigned rounds) {
  int gpus = 0;
  check(cudaGetDeviceCount(&gpus), "this sample needs a GPU, and found none");
  cudaDeviceProp card{};
  check(cudaGetDeviceProperties(&card, 0), "asking for the GPU's name");

  std::deque<Rank> ranks;
  std::vector<std::array<Batch, 2>> batches;  // Rounds take them in turn, so what the last one left behind is wrong.
  for (unsigned rank = 0; rank < rank_count; ++rank) {
    ranks.emplace_back(rank, rank_count, gpus);
    for (unsigned other = 0; other < rank; ++other) ranks[rank].connect(ranks[other]);
    batches.push_back({make_batch(rank_count, 2 * rank), make_batch(rank_count, 2 * rank + 1)});
  }
  for (Rank& rank : ranks) rank.prepare();

  std::vector<double> dispatch_us, combine_us;
  for (unsigned round = 0; round < warm_up_rounds + rounds; ++round) {
    std::string stage = "routing";
    try {
      for (unsigned rank = 0; rank < rank_count; ++rank) ranks[rank].load(batches[rank][round % 2]);
      run_step(ranks, Step::route);
      stage = "dispatch";
      dispatch_us.push_back(run_step(ranks, Step::dispatch));
      run_step(ranks, Step::experts);
      stage = "combine";
      combine_us.push_back(run_step(ranks, Step::combine));
      for (unsigned rank = 0; rank < rank_count; ++rank) {
        stage = "output of rank " + std::to_string(rank);
        verify(batches[rank][round % 2], ranks[rank].output());
      }
    } catch (const std::exception& error) {
      throw std::runtime_error{"round " + std::to_string(round) + ", " + stage + ": " + error.what()};
    }
  }
  for (const Rank& rank : ranks) rank.list().flush().get();

  const bool is_queued = ranks[0].list().explain().find("queued") != std::string::npos;
  std::cout << std::fixed << std::setprecision(1) << rank_count << " ranks on "
            << std::min(static_cast<unsigned>(gpus), rank_count) << " x " << card.name << ", "
            << (is_queued ? "queued" : "mapped") << ": dispatch " << median_after_warm_up(dispatch_us)
            << " us, combine " << median_after_warm_up(combine_us) << " us, " << rounds << " rounds verified\n";
}

}  // namespace
}  // namespace moe

int main(int argc, char** argv) try {
  unsigned ranks = moe::max_ranks;
  unsigned rounds = 25;
  CLI::App app{
      "Mixture-of-experts dispatch and combine: 128 tokens a rank, 7168 bf16 values, top 8 of 32 experts a rank"};
  app.add_option("--ranks", ranks, "Ranks, all in this process")->check(CLI::Range(2U, moe::max_ranks));
  app.add_option("--rounds", rounds, "Rounds to take the medians of")->check(CLI::Range(1U, 1'000'000U));
  CLI11_PARSE(app, argc, argv);

  // With the default of 8 hardware queues, some ranks' streams would share one.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);  // NOLINT(concurrency-mt-unsafe): there is no other thread yet.
  moe::run(ranks, rounds);
} catch (const std::exception& error) {
  std::cerr << "weft_moe: " << error.what() << '\n';
  return 1;
}
