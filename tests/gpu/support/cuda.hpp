// The tests' own way to the CUDA driver, which is found at run time, and may be the simulated one.
#pragma once

#include <cuda.h>

#include <gtest/gtest.h>

#include <future>
#include <span>
#include <string>

namespace weft::test {

/// Null if the driver has no such function. It does not start CUDA.
void* find_in_driver(const char* name);
void throw_unless_success(CUresult result, const char* call);

/// Calls a driver function. The first gives its result, and the second throws unless that is success.
#define WEFT_TRY_CUDA(function, ...) \
  reinterpret_cast<decltype(&(function))>(::weft::test::find_in_driver(#function))(__VA_ARGS__)
#define WEFT_CUDA_CALL(function, ...) \
  ::weft::test::throw_unless_success( \
      reinterpret_cast<decltype(&(function))>(::weft::test::find_in_driver(#function))(__VA_ARGS__), #function)

/// Starts CUDA. Empty if there is a GPU, and otherwise the reason to skip.
const std::string& why_no_gpu();
int gpu_count();
bool is_simulated();
/// Only in the simulation: the most blocks that one of Weft's copy kernels has had since the last call.
unsigned take_widest_copy_grid();
/// Only in the simulation: how many pools of other processes this one holds.
unsigned imported_pools();
/// Only in the simulation: of all streams so far. The lower the number, the higher.
int highest_stream_priority();
/// Only in the simulation: does to this process what CUDA_VISIBLE_DEVICES=0 would have.
void hide_second_gpu(bool is_hidden);
/// Only in the simulation: makes cuMemCreate find the GPU full.
void refuse_virtual_memory(bool is_refused);
/// Only in the simulation: this process gets SIGSTOP just before its next launch or copy.
void stop_before_next_copy();
/// Only in the simulation, whose GPU stops with its process: this process gets SIGSTOP once no copy kernel is running.
void stop_between_kernels();
inline constexpr unsigned simulated_sms = 8;

/// Makes a GPU's primary context current. Outside such scopes a test's thread has none, and Weft must not need one.
class OnGpu {
 public:
  explicit OnGpu(int gpu = 0);
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu();
};

/// Waits for the first GPU, and throws if an illegal access has poisoned its context.
void require_healthy_gpu();
/// On the first GPU. The simulation counts only what this process has mapped.
std::size_t free_gpu_memory();

inline CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

/// A non-blocking stream on the first GPU.
class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  [[nodiscard]] CUstream handle() const { return stream_; }
  void set(std::span<std::byte> bytes, std::byte value) const;

  /// Once only. Later work waits until `release`, or for ten seconds if a call that should not block does.
  void hold();
  void release();
  /// False once the ten seconds are over.
  [[nodiscard]] bool is_still_held() const;

 private:
  CUstream stream_ = nullptr;
  std::promise<void> release_;
  std::future<void> released_ = release_.get_future();
  bool is_held_ = false;
};

}  // namespace weft::test
