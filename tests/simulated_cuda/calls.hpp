// What every call of the simulated CUDA driver has in common: its preconditions, and how it fails.
//
// The driver has two GPUs, and is at least as strict as a real one. Each stream is a thread, and
// Weft's own kernels run on it. The processor cannot touch GPU memory, unless SIMULATED_CUDA_OPEN=1 lets host threads
// play kernels.
// With CUDA_DEVICE_MAX_CONNECTIONS=1, a kernel waits for all earlier work of its context.
// A wait for a value holds up all later kernels of its context, and all later copies of its GPU, as if they shared its
// hardware queue.
// SIMULATED_CUDA_LAG_US=N delays each piece of work in a non-blocking stream, which widens the window for races.
// SIMULATED_CUDA_RDMA=1 gives the GPUs GPUDirect RDMA by dma-buf, whose writes need a flush.
#pragma once

#include <cuda.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <mutex>
#include <shared_mutex>

namespace weft::simulated {

/// Two of them show, unless SIMULATED_CUDA_GPUS says otherwise.
inline constexpr int device_count = 4;

/// Ends a call with `result`. On a stream, it poisons the context.
struct Failure {
  CUresult result;
};

inline void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw Failure{otherwise};
}

/// The bit for a GPU, in a set of them.
inline unsigned bit_of(int device) {
  require(device >= 0 && device < device_count, CUDA_ERROR_INVALID_DEVICE);
  return 1U << device;
}

bool is_initialised();
bool is_memory_open();
bool has_rdma();
/// Work that is given to a GPU sees what cards have written to it before.
void show_rdma_writes();
/// Of an environment variable, or 0.
int number_in(const char* variable);
std::chrono::microseconds lag();

/// Before a launch or a copy: stops this process there, if a test has asked for that.
void stop_if_asked();
/// A real GPU finishes the kernels of a process that is stopped, and a stream's thread would not. So a copy kernel
/// shares this lock, and the driver stops its process only while it has the lock alone.
std::shared_mutex& stop_lock();

/// Launches and copies are refused meanwhile.
inline thread_local bool is_in_host_function = false;

/// The body of a driver function.
template <class Body>
CUresult call(Body body) {
  if (!is_initialised()) return CUDA_ERROR_NOT_INITIALIZED;
  try {
    body();
    return CUDA_SUCCESS;
  } catch (const Failure& failure) {
    return failure.result;
  }
}

/// The calling thread's context. Fails if it has none, or if that is poisoned.
CUctx_st& current();

template <class Body>
CUresult call_in_context(Body body) {
  return call([&] { body(current()); });
}

/// The one instance of `State`. It is never destroyed, since streams may still run when the process exits.
template <class State>
State& the() {
  static auto* const state = new State;
  return *state;
}

}  // namespace weft::simulated

struct CUctx_st {
  int device = 0;
  std::atomic<unsigned> peers{0};  ///< The other GPUs whose plain allocations its kernels may touch.
  std::atomic<CUresult> poison{CUDA_SUCCESS};
  std::atomic<unsigned> flags{0};
  std::mutex launch_lock{};  ///< Some calls keep it, in the current context, while they wait for running work.

  void require_healthy() const { weft::simulated::require(poison == CUDA_SUCCESS, poison); }
};
