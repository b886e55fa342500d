// The real GPU, through the CUDA runtime.
#include "kernels/runtime.hpp"

#include "channels/rig.hpp"
#include "kernels/player.hpp"

#include <stdexcept>

namespace weft::test {

void check(cudaError_t result, const char* what) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // So that the next case is not blamed.
  throw std::runtime_error(std::string{what} + ": " + cudaGetErrorName(result) + ", " + cudaGetErrorString(result));
}

Stream::Stream() { check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags"); }

Stream::~Stream() {
  cudaStreamSynchronize(stream_);
  cudaStreamDestroy(stream_);
}

void enqueue(cudaStream_t stream, const Shape& shape, const Script& script) {
  // Three dimensions wherever the numbers allow, since ranks have to be right in all of them.
  const dim3 blocks = shape.blocks % 6 == 0 ? dim3{shape.blocks / 6, 3, 2} : dim3{shape.blocks};
  const dim3 threads = shape.threads % 6 == 0 ? dim3{shape.threads / 6, 2, 3} : dim3{shape.threads};
  Script copy = script;
  void* argument = &copy;
  check(cudaLaunchKernel(player_for(shape.level), blocks, threads, &argument, 0, stream), "cudaLaunchKernel");
}

Graph::Graph(cudaStream_t stream, const std::function<void()>& work) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "cudaStreamBeginCapture");
  const Result<void> worked = attempt(work);  // A capture that is left open would fail all later cases.
  cudaGraph_t captured = nullptr;
  const cudaError_t ended = cudaStreamEndCapture(stream, &captured);
  const std::unique_ptr<CUgraph_st, cudaError_t (*)(cudaGraph_t)> owner{captured, cudaGraphDestroy};
  worked.value();
  check(ended, "cudaStreamEndCapture");
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiate(&graph, captured, 0), "cudaGraphInstantiate");
  graph_.reset(graph);
}

namespace machine {
namespace {

cudaStream_t kernel_stream = nullptr;

}  // namespace

bool is_real() { return true; }

std::optional<std::string> start() {
  int count = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&count); result != cudaSuccess)
    return std::string{"no usable GPU: "} + cudaGetErrorString(result);
  check(cudaSetDevice(0), "cudaSetDevice");
  check(cudaStreamCreateWithFlags(&kernel_stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  // Loading a kernel later would wait for those that spin.
  for (const Level level : every_level) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, player_for(level)), "cudaFuncGetAttributes");
  }
  return std::nullopt;
}

int gpu_count() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
  return count;
}

std::byte* allocate(std::size_t size, int gpu) {
  void* memory = nullptr;
  check(cudaSetDevice(gpu), "cudaSetDevice");
  check(cudaMalloc(&memory, size), "cudaMalloc");
  check(cudaSetDevice(0), "cudaSetDevice");
  return static_cast<std::byte*>(memory);
}

void release(std::byte* memory) { EXPECT_EQ(cudaFree(memory), cudaSuccess); }

void* allocate_shared(std::size_t size) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, size), "cudaMallocHost");
  return memory;
}

void copy(void* to, const void* from, std::size_t size) {
  check(cudaMemcpy(to, from, size, cudaMemcpyDefault), "cudaMemcpy");
  // From pageable memory, the call may return before the bytes are there.
  check(cudaStreamSynchronize(nullptr), "cudaStreamSynchronize");
}

std::uint32_t resident_blocks(Level level, std::uint32_t threads) {
  int on_each = 0;
  int processors = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&on_each, player_for(level), static_cast<int>(threads), 0),
        "cudaOccupancyMaxActiveBlocksPerMultiprocessor");
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0), "cudaDeviceGetAttribute");
  return on_each * processors;
}

void play(const Shape& shape, const Script& script) {
  enqueue(kernel_stream, shape, script);
  check(cudaStreamSynchronize(kernel_stream), "the kernel");
}

}  // namespace machine
}  // namespace weft::test
