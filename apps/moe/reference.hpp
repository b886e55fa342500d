// Random inputs for one rank, and what the layer makes of them, worked out on the processor.
#pragma once

#include <vector>

#include "layer.hpp"

namespace moe {

struct Batch {
  std::vector<Bf16> input;     ///< By token and position.
  std::vector<float> scores;   ///< By token and expert, `max_experts` to a token.
  std::vector<Bf16> expected;  ///< As `input`.
};

Batch make_batch(unsigned ranks, unsigned seed);

/// Throws, naming the first wrong value.
void verify(const Batch& batch, const std::vector<Bf16>& output);

}  // namespace moe
