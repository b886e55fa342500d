// What a rank keeps on its GPU, and the four steps of a round.
#pragma once

#include <cuda_runtime.h>

#include "layer.hpp"

namespace moe {

// std::array is not for kernels.

/// As much of a token as a thread loads at once.
struct alignas(16) Piece {
  static constexpr unsigned size = 8;
  Bf16 values[size];
};

struct Token {
  static constexpr unsigned size = hidden_size / Piece::size;
  Piece pieces[size];
};

/// The same on every rank, so an offset in one's own is also the offset at a peer.
struct Memory {
  Token input[tokens_per_rank];
  Token output[tokens_per_rank];
  Token received[max_ranks][choices_per_rank];  ///< By source and its choice. The experts work in place.
  Token returned[choices_per_rank];

  float scores[tokens_per_rank][max_experts];
  float weights[choices_per_rank];
  unsigned experts[choices_per_rank];
  unsigned experts_of[max_ranks][choices_per_rank];  ///< Each source's `experts`.
  unsigned served[max_ranks * choices_per_rank];     ///< Which of `received` went through this rank's experts.
  unsigned served_count;

  /// One for each token's answers, and a last one for all that is dispatched to this rank. They only grow.
  alignas(128) std::uint64_t counters[tokens_per_rank + 1];
};

/// What every kernel is given.
struct Job {
  Memory* memory = nullptr;
  weft::device::List list;  ///< Element `r` leads from `memory` to that of rank `r`.
  weft::device::Counters counters;
  weft::device::Status* failure = nullptr;  ///< In pinned memory. Stays `ok` unless a call fails.
  unsigned rank = 0;
  unsigned ranks = 0;
  unsigned round = 0;  ///< From 1.
};

enum class Step : std::uint8_t { route, dispatch, experts, combine };

/// The first launch of a kernel would load it, and that waits for the kernels that are running.
cudaError_t load_kernels();

/// Each block takes up to a whole SM, and all blocks of a dispatch or a combine have to run at once.
cudaError_t launch(Step step, const Job& job, unsigned blocks, cudaStream_t stream);

}  // namespace moe
