// Streams and graphs, for the cases that only a real GPU can run. Each function throws if CUDA refuses.
#pragma once

#include "channels/launch.hpp"

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>

namespace weft::test {

void check(cudaError_t result, const char* what);

/// Does not wait for the default stream. Waits for its own work when it is destroyed.
class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  operator cudaStream_t() const { return stream_; }
  void synchronize() const { check(cudaStreamSynchronize(stream_), "cudaStreamSynchronize"); }

 private:
  cudaStream_t stream_ = nullptr;
};

void enqueue(cudaStream_t stream, const Shape& shape, const Script& script);

class Graph {
 public:
  /// Captures what `work` puts in the stream. The mode is the global one, which a call from any thread can break.
  Graph(cudaStream_t stream, const std::function<void()>& work);

  void launch(cudaStream_t stream) const { check(cudaGraphLaunch(graph_.get(), stream), "cudaGraphLaunch"); }

 private:
  std::unique_ptr<CUgraphExec_st, cudaError_t (*)(cudaGraphExec_t)> graph_{nullptr, cudaGraphExecDestroy};
};

}  // namespace weft::test
