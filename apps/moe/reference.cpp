// The layer with no ranks and no transfers: one token at a time.
#include "reference.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>

namespace moe {
namespace {

void run_layer(const Bf16* token, const float* scores, unsigned experts, Bf16* output) {
  std::vector<unsigned> chosen(experts);
  std::iota(chosen.begin(), chosen.end(), 0U);
  std::ranges::sort(chosen, {}, [&](unsigned expert) { return std::pair{-scores[expert], expert}; });
  chosen.resize(top_k);
  float total = 0;
  for (const unsigned expert : chosen) total += scores[expert];

  std::vector<float> sums(hidden_size);
  for (const unsigned expert : chosen) {
    const float weight = weight_of(scores[expert], total);
    for (unsigned i = 0; i < hidden_size; ++i) sums[i] += weight * to_float(apply_expert(expert, token[i]));
  }
  std::ranges::transform(sums, output, to_bf16);
}

}  // namespace

Batch make_batch(unsigned ranks, unsigned seed) {
  std::mt19937 random{seed};
  std::uniform_real_distribution<float> value{-2, 2};
  std::lognormal_distribution<float> score;
  Batch batch;
  batch.input.resize(std::size_t{tokens_per_rank} * hidden_size);
  batch.scores.resize(std::size_t{tokens_per_rank} * max_experts);
  batch.expected.resize(batch.input.size());
  std::ranges::generate(batch.input, [&] { return to_bf16(value(random)); });
  std::ranges::generate(batch.scores, [&] { return score(random); });
  for (std::size_t token = 0; token < tokens_per_rank; ++token) {
    run_layer(&batch.input[token * hidden_size], &batch.scores[token * max_experts], ranks * experts_per_rank,
              &batch.expected[token * hidden_size]);
  }
  return batch;
}

void verify(const Batch& batch, const std::vector<Bf16>& output) {
  if (output == batch.expected) return;
  const auto [got, expected] = std::ranges::mismatch(output, batch.expected);
  const auto at = static_cast<std::size_t>(got - output.begin());
  throw std::runtime_error{"value " + std::to_string(at % hidden_size) + " of token " +
                           std::to_string(at / hidden_size) + " is " + std::to_string(to_float(*got)) +
                           ", and the reference has " + std::to_string(to_float(*expected))};
}

}  // namespace moe
