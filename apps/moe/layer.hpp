// The model: the shape of one mixture-of-experts layer, and its arithmetic.
// Every product here is exact in a float, so the GPU and the processor agree to the bit, fused multiply-add or not.
#pragma once

#include <weft/device/handles.hpp>

#include <cstdint>
#include <cstring>

namespace moe {

constexpr unsigned max_ranks = 8;
constexpr unsigned experts_per_rank = 32;
constexpr unsigned max_experts = max_ranks * experts_per_rank;
constexpr unsigned tokens_per_rank = 128;
constexpr unsigned hidden_size = 7168;
constexpr unsigned top_k = 8;
/// Choice `token * top_k + k` is that token's k-th best expert.
constexpr unsigned choices_per_rank = tokens_per_rank * top_k;

using Bf16 = std::uint16_t;

WEFT_ANYWHERE inline float to_float(Bf16 value) {
  const std::uint32_t bits = std::uint32_t{value} << 16U;
  float wide = 0;
  std::memcpy(&wide, &bits, sizeof wide);
  return wide;
}

/// Rounds to the nearest, and a tie to even.
WEFT_ANYWHERE inline Bf16 to_bf16(float value) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return static_cast<Bf16>((bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U);
}

/// Stands in for an expert's network: a scale and a shift of its own.
WEFT_ANYWHERE inline Bf16 apply_expert(unsigned expert, Bf16 value) {
  const auto scale = static_cast<float>(max_experts + expert) / max_experts;
  return to_bf16(to_float(value) * scale + static_cast<float>(expert % 16) / 16);
}

/// A chosen expert's share of its token. `total` is the sum of the chosen scores, from the best down.
WEFT_ANYWHERE inline float weight_of(float score, float total) { return to_float(to_bf16(score / total)); }

}  // namespace moe
