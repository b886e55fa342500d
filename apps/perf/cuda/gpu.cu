// The measuring kernel, and the calls to CUDA's runtime. None of them waits for a kernel of another stream, apart from
// those that allocate, free and load, which run while no kernel does.
#include <cuda_runtime.h>

#include <chrono>
#include <stdexcept>
#include <string>

#include "perf/cuda/poster.cuh"
#include "perf/gpu.hpp"

namespace weft::apps::perf {
namespace {

/// In host memory, so that the thread which drives the worker can follow a kernel without calling CUDA.
struct Bulletin {
  std::uint64_t iterations;
  std::uint32_t failure;  ///< A `device::Status`.
  std::uint32_t has_ended;
};

/// Lets the kernel's first thread say how far it is: seldom enough that the write over the bus costs nothing.
class Reporter {
 public:
  __device__ explicit Reporter(volatile Bulletin* bulletin)
      : bulletin_(blockIdx.x == 0 && threadIdx.x == 0 ? bulletin : nullptr), last_(now()) {}

  __device__ void operator()(std::uint64_t iterations) {
    if (bulletin_ == nullptr || now() - last_ < cycles_between_reports) return;
    bulletin_->iterations = iterations;
    last_ = now();
  }

 private:
  static constexpr std::uint32_t cycles_between_reports = 1U << 18U;
  __device__ static std::uint32_t now() { return static_cast<std::uint32_t>(clock64()); }

  volatile Bulletin* bulletin_;
  std::uint32_t last_;
};

// Without the second bound the compiler may aim at two blocks a processor, and halve the registers.
template <class Group, bool IsSingle>
__global__ void __launch_bounds__(1024, 1)
    measure(const __grid_constant__ Job job, volatile Bulletin* bulletin, unsigned* ended_blocks) {
  Group group;
  Poster<Group, IsSingle> poster{group, job, job.posting.poster_of(blockIdx.x, threadIdx.x)};
  Reporter reporter{bulletin};
  const device::Status status = poster.run(reporter);
  if (status != device::Status::ok) bulletin->failure = static_cast<std::uint32_t>(status);

  // Only a hint that the stream is about to be idle, so it needs no fence. The count wraps to 0 for the next launch.
  __syncthreads();
  if (threadIdx.x == 0 && atomicInc(ended_blocks, gridDim.x - 1) == gridDim.x - 1) bulletin->has_ended = 1;
}

template <bool IsSingle>
auto kernel_at(Level level) {
  if (level == Level::thread) return measure<device::Thread, IsSingle>;
  if (level == Level::warp) return measure<device::Warp, IsSingle>;
  return level == Level::block ? measure<device::Block, IsSingle> : measure<device::Grid, IsSingle>;
}

auto kernel_for(const Job& job) {
  return job.verb == Verb::put_single ? kernel_at<true>(job.posting.level) : kernel_at<false>(job.posting.level);
}

void check(cudaError_t error, const std::string& what) {
  if (error == cudaSuccess) return;
  throw std::runtime_error{what + ": " + cudaGetErrorString(error) + " (" + cudaGetErrorName(error) + ')'};
}

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int id) : id_(id) {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cannot make a CUDA stream");
    stream_.reset(stream, cudaStreamDestroy);
  }

  Allocation allocate(std::size_t size) override {
    void* memory = nullptr;
    check(cudaMalloc(&memory, size),
          "cannot allocate " + std::to_string(size) + " bytes on GPU " + std::to_string(id_));
    return {static_cast<std::byte*>(memory), cudaFree};
  }

  void copy(std::byte* to, const std::byte* from, std::size_t size) override {
    if (size == 0) return;
    check(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream_.get()), "cannot copy between host and GPU");
    check(cudaStreamSynchronize(stream_.get()), "a copy between host and GPU failed");
  }

  std::uint64_t load(const Posting& posting, Verb verb) override {
    void* bulletin = nullptr;
    check(cudaHostAlloc(&bulletin, sizeof(Bulletin), cudaHostAllocMapped), "cannot allocate pinned memory");
    bulletin_.reset(static_cast<Bulletin*>(bulletin), cudaFreeHost);
    ended_blocks_ = allocate(sizeof(unsigned));
    check(cudaMemsetAsync(ended_blocks_.get(), 0, sizeof(unsigned), stream_.get()), "cannot clear GPU memory");

    // A launch of no iterations also has CUDA set the kernel's stack aside.
    Job nothing;
    nothing.posting = posting;
    nothing.verb = verb;
    launch(nothing);
    check(cudaStreamSynchronize(stream_.get()), "the kernel failed");

    int processors = 0;
    int blocks_each = 0;
    check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, id_), "cannot query the GPU");
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_each, kernel_for(nothing),
                                                        static_cast<int>(posting.threads), 0),
          "cannot query the kernel");
    return static_cast<std::uint64_t>(processors) * static_cast<std::uint64_t>(blocks_each);
  }

  void launch(const Job& job) override {
    *bulletin_ = {};
    cudaGetLastError();  // Forgets a "not ready" from `progress`.
    kernel_for(job)<<<job.posting.blocks, job.posting.threads, 0, stream_.get()>>>(
        job, bulletin_.get(), reinterpret_cast<unsigned*>(ended_blocks_.get()));
    check(cudaGetLastError(), "cannot launch the kernel");
    asked_at_ = Clock::now();
  }

  Progress progress() override {
    const volatile Bulletin& bulletin = *bulletin_;
    Progress progress{bulletin.iterations, device::Status::pending};
    // Asking CUDA takes microseconds from an inline worker, but only CUDA knows of a kernel that has crashed.
    if (bulletin.has_ended == 0 && Clock::now() - asked_at_ < std::chrono::milliseconds{5}) return progress;
    const cudaError_t state = cudaStreamQuery(stream_.get());
    asked_at_ = Clock::now();
    if (state == cudaErrorNotReady) return progress;
    check(state, "the kernel failed");
    progress.status = static_cast<device::Status>(bulletin.failure);
    return progress;
  }

  void settle() noexcept override { cudaStreamSynchronize(stream_.get()); }

 private:
  using Clock = std::chrono::steady_clock;

  int id_;
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<Bulletin> bulletin_;
  Allocation ended_blocks_;
  Clock::time_point asked_at_;
};

}  // namespace

std::unique_ptr<Gpu> open_gpu(int id) {
  const std::string refusal = "cannot use GPU " + std::to_string(id);
  int driver_version = 0;
  check(cudaDriverGetVersion(&driver_version), refusal);
  if (driver_version == 0) throw std::runtime_error{refusal + ": no CUDA driver is installed"};
  int count = 0;
  check(cudaGetDeviceCount(&count), refusal);
  if (id >= count) throw std::runtime_error{refusal + ": CUDA sees only " + std::to_string(count)};
  check(cudaSetDevice(id), refusal);
  return std::make_unique<CudaGpu>(id);
}

}  // namespace weft::apps::perf
