// The steps of a round. A warp does each piece of work, and no step knows whether its peers are mapped or queued.
#include <weft/device.hpp>

#include "kernels.hpp"

namespace moe {
namespace {

namespace device = weft::device;

constexpr unsigned warp_size = 32, block_size = 1024, all_lanes = ~0U;
constexpr unsigned dispatch_counter = tokens_per_rank;
constexpr std::uint64_t limit_ns = 10'000'000'000;

__device__ unsigned lane() { return threadIdx.x % warp_size; }
/// Neighbouring numbers are on different SMs, so that a little work is spread too.
__device__ unsigned warp() { return threadIdx.x / warp_size * gridDim.x + blockIdx.x; }
__device__ unsigned warps() { return block_size / warp_size * gridDim.x; }

__device__ bool succeeds(const Job& job, device::Status status) {
  if (status != device::Status::ok) *job.failure = status;
  return status == device::Status::ok;
}

/// Writes `from` to where `to` lies in the peer's memory, and then adds to one of the peer's counters.
template <class T>
__device__ bool put(const Job& job, unsigned peer, const T& from, const T& to, unsigned channel, unsigned counter,
                    std::uint64_t amount = 1) {
  const auto offset = [&](const void* part) {
    return static_cast<std::uint64_t>(static_cast<const char*>(part) - reinterpret_cast<const char*>(job.memory));
  };
  return succeeds(job, device::put_single(device::Warp{}, job.list, {peer, offset(&from), offset(&to), sizeof(T)},
                                          {peer, amount, offset(&job.memory->counters[counter])}, {channel}));
}

__device__ bool await(const Job& job, unsigned counter, std::uint64_t each_round) {
  return succeeds(job, device::wait(device::Warp{}, job.counters, counter, job.round * each_round, limit_ns));
}

/// Chooses each token's best experts. Of equal scores, the lower expert's wins.
__global__ void __launch_bounds__(block_size) route(const Job job) {
  Memory& memory = *job.memory;
  if (warp() == 0 && lane() == 0) memory.served_count = 0;
  for (unsigned token = warp(); token < tokens_per_rank; token += warps()) {
    // Scores are positive, so they sort as their bits do.
    std::uint64_t last = ~std::uint64_t{0}, mine = 0;
    float total = 0;
    for (unsigned k = 0; k < top_k; ++k) {
      std::uint64_t best = 0;
      for (unsigned expert = lane(); expert < job.ranks * experts_per_rank; expert += warp_size) {
        const std::uint64_t key = std::uint64_t{__float_as_uint(memory.scores[token][expert])} << 32U | ~expert;
        if (key < last && key > best) best = key;
      }
      for (int distance = 1; distance < int{warp_size}; distance *= 2)
        best = max(best, __shfl_xor_sync(all_lanes, best, distance));
      total += __uint_as_float(static_cast<unsigned>(best >> 32U));
      if (lane() == k) mine = best;
      last = best;
    }
    if (lane() < top_k) {
      const unsigned expert = ~static_cast<unsigned>(mine);
      memory.experts[token * top_k + lane()] = expert;
      memory.weights[token * top_k + lane()] = weight_of(memory.scores[token][expert], total);
    }
  }
}

/// Sends each token to its experts, and ends when all that is for this rank's experts has arrived.
__global__ void __launch_bounds__(block_size) dispatch(const __grid_constant__ Job job) {
  Memory& memory = *job.memory;
  // A peer cannot know how many tokens to expect. So the routing table makes their count up to a fixed sum.
  constexpr unsigned sum = choices_per_rank + 1;
  for (unsigned peer = warps() - 1 - warp(); peer < job.ranks; peer += warps()) {
    unsigned count = 0;
    for (unsigned choice = lane(); choice < choices_per_rank; choice += warp_size)
      count += __popc(__ballot_sync(all_lanes, memory.experts[choice] / experts_per_rank == peer));
    if (!put(job, peer, memory.experts, memory.experts_of[job.rank], peer, dispatch_counter, sum - count)) return;
  }
  for (unsigned choice = warp(); choice < choices_per_rank; choice += warps()) {
    const unsigned expert = memory.experts[choice];
    const Token& token = memory.input[choice / top_k];
    if (!put(job, expert / experts_per_rank, token, memory.received[job.rank][choice], expert, dispatch_counter))
      return;
  }
  if (warp() == 0) await(job, dispatch_counter, job.ranks * sum);
}

__global__ void __launch_bounds__(block_size) run_experts(const Job job) {
  Memory& memory = *job.memory;
  for (unsigned slot = warp(); slot < job.ranks * choices_per_rank; slot += warps()) {
    const unsigned source = slot / choices_per_rank, choice = slot % choices_per_rank;
    const unsigned expert = memory.experts_of[source][choice];
    if (expert / experts_per_rank != job.rank) continue;
    for (unsigned at = lane(); at < Token::size; at += warp_size) {
      Piece piece = memory.received[source][choice].pieces[at];
      for (Bf16& value : piece.values) value = apply_expert(expert, value);
      memory.received[source][choice].pieces[at] = piece;
    }
    if (lane() == 0) memory.served[atomicAdd(&memory.served_count, 1)] = slot;
  }
}

__device__ void add_up(Memory& memory, unsigned token, unsigned at) {
  Piece answers[top_k];
  for (unsigned k = 0; k < top_k; ++k) answers[k] = memory.returned[token * top_k + k].pieces[at];
  Piece sums;
  for (unsigned i = 0; i < Piece::size; ++i) {
    float sum = 0;
    for (unsigned k = 0; k < top_k; ++k) sum += memory.weights[token * top_k + k] * to_float(answers[k].values[i]);
    sums.values[i] = to_bf16(sum);
  }
  memory.output[token].pieces[at] = sums;
}

/// Sends the experts' answers back, and adds up each of this rank's tokens as soon as its answers are here.
__global__ void __launch_bounds__(block_size) combine(const __grid_constant__ Job job) {
  Memory& memory = *job.memory;
  for (unsigned i = warp(); i < memory.served_count; i += warps()) {
    const unsigned source = memory.served[i] / choices_per_rank, choice = memory.served[i] % choices_per_rank;
    const unsigned expert = memory.experts_of[source][choice];
    if (!put(job, source, memory.received[source][choice], memory.returned[choice], expert, choice / top_k)) return;
  }
  constexpr unsigned warps_per_token = 4;
  for (unsigned i = warp(); i < tokens_per_rank * warps_per_token; i += warps()) {
    const unsigned token = i / warps_per_token;
    if (!await(job, token, top_k)) return;
    for (unsigned at = i % warps_per_token * warp_size + lane(); at < Token::size; at += warps_per_token * warp_size)
      add_up(memory, token, at);
  }
}

void (*const kernels[])(Job) = {route, dispatch, run_experts, combine};  // By `Step`.

}  // namespace

cudaError_t load_kernels() {
  for (const auto kernel : kernels) {
    cudaFuncAttributes attributes{};
    if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel); error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

cudaError_t launch(Step step, const Job& job, unsigned blocks, cudaStream_t stream) {
  kernels[static_cast<unsigned>(step)]<<<blocks, block_size, 0, stream>>>(job);
  return cudaGetLastError();
}

}  // namespace moe
