// One rank, with all that it would have in a process of its own: a context, a worker, a stream and its GPU memory.
#pragma once

#include <weft/cuda.hpp>

#include <memory>
#include <vector>

#include "kernels.hpp"
#include "reference.hpp"

namespace moe {

/// Throws unless CUDA succeeded in `doing` it.
void check(cudaError_t error, const char* doing);

class Rank {
 public:
  /// The ranks take the GPUs in turn.
  Rank(unsigned rank, unsigned ranks, unsigned gpus);

  /// Connects the two, and has each send the other its key.
  void connect(Rank& other);
  /// Once all are connected: receives the keys, and makes the handles for the kernels.
  void prepare();

  /// Begins a round: uploads the batch, and poisons the output.
  void load(const Batch& batch);
  void start(Step step);
  /// Waits for the step, and throws if a kernel's call has failed.
  void finish() const;
  [[nodiscard]] std::vector<Bf16> output() const;

  [[nodiscard]] const weft::DeviceList& list() const { return list_; }

 private:
  void use_gpu() const;
  void add_peer(weft::Endpoint peer);

  int gpu_;
  unsigned blocks_ = 0;
  Job job_;
  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream_{nullptr, cudaStreamDestroy};
  std::unique_ptr<void, decltype(&cudaFree)> memory_{nullptr, cudaFree};
  std::unique_ptr<void, decltype(&cudaFreeHost)> failure_{nullptr, cudaFreeHost};

  weft::Context context_;
  weft::Worker worker_{context_};
  weft::Listener listener_ = worker_.listen();
  std::vector<weft::Endpoint> peers_;
  weft::Region region_;
  weft::DeviceList list_;
  weft::DeviceCounters counters_;
};

}  // namespace moe
