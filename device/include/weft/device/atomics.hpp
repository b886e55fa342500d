// Atomics on 8-byte words, and time, for kernels and for host threads alike. Not part of the API.
#pragma once

#include <weft/device/handles.hpp>

#ifndef __CUDACC__
#include <chrono>
#include <thread>
#endif

namespace weft::device::detail {

/// Who else uses a word: only this GPU's threads, or the processor and other GPUs too.
enum class Scope : std::uint8_t { gpu, system };

#ifdef __CUDACC__

WEFT_DEVICE std::uint64_t load_relaxed(const std::uint64_t* word) {
  std::uint64_t value = 0;
  asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(word));
  return value;
}
WEFT_DEVICE std::uint64_t load_acquire(const std::uint64_t* word) {
  std::uint64_t value = 0;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}
WEFT_DEVICE void store_relaxed(std::uint64_t* word, std::uint64_t value) {
  asm volatile("st.relaxed.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
}
WEFT_DEVICE void release_fence(Scope scope) {
  if (scope == Scope::gpu) {  // NOLINT(bugprone-branch-clone): the instructions differ.
    asm volatile("fence.acq_rel.gpu;" : : : "memory");
  } else {
    asm volatile("fence.acq_rel.sys;" : : : "memory");
  }
}
WEFT_DEVICE void store_release(std::uint64_t* word, std::uint64_t value, Scope scope) {
  release_fence(scope);
  store_relaxed(word, value);
}

WEFT_DEVICE unsigned long long* native(std::uint64_t* word) { return reinterpret_cast<unsigned long long*>(word); }
WEFT_DEVICE std::uint64_t add_relaxed(std::uint64_t* word, std::uint64_t amount) {
  return atomicAdd(native(word), amount);
}
WEFT_DEVICE std::uint64_t add_release(std::uint64_t* word, std::uint64_t amount, Scope scope) {
  release_fence(scope);
  return atomicAdd_system(native(word), amount);
}
WEFT_DEVICE std::uint64_t add_acquire_release(std::uint64_t* word, std::uint64_t amount, Scope scope) {
  const std::uint64_t before = add_release(word, amount, scope);
  release_fence(Scope::gpu);  // The fence orders both ways.
  return before;
}
WEFT_DEVICE std::uint64_t swap_release(std::uint64_t* word, std::uint64_t value) {
  release_fence(Scope::gpu);
  return atomicExch_system(native(word), value);
}
/// Acquire and release.
WEFT_DEVICE std::uint64_t compare_swap(std::uint64_t* word, std::uint64_t expected, std::uint64_t desired) {
  release_fence(Scope::gpu);
  const std::uint64_t before = atomicCAS_system(native(word), expected, desired);
  release_fence(Scope::gpu);
  return before;
}
WEFT_DEVICE bool try_replace_relaxed(std::uint64_t* word, std::uint64_t expected, std::uint64_t desired) {
  return atomicCAS(native(word), expected, desired) == expected;
}
/// Makes the word at least `value`. Release.
WEFT_DEVICE void raise_to(std::uint64_t* word, std::uint64_t value) {
  release_fence(Scope::gpu);
  atomicMax(native(word), value);
}

WEFT_DEVICE std::uint64_t now_ns() {
  std::uint64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}
WEFT_DEVICE void pause(std::uint32_t duration_ns) { __nanosleep(duration_ns); }

#else

inline std::uint64_t load_relaxed(const std::uint64_t* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
inline std::uint64_t load_acquire(const std::uint64_t* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
inline void store_relaxed(std::uint64_t* word, std::uint64_t value) { __atomic_store_n(word, value, __ATOMIC_RELAXED); }
inline void store_release(std::uint64_t* word, std::uint64_t value, Scope /*scope*/) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
inline std::uint64_t add_relaxed(std::uint64_t* word, std::uint64_t amount) {
  return __atomic_fetch_add(word, amount, __ATOMIC_RELAXED);
}
inline std::uint64_t add_release(std::uint64_t* word, std::uint64_t amount, Scope /*scope*/) {
  return __atomic_fetch_add(word, amount, __ATOMIC_RELEASE);
}
inline std::uint64_t add_acquire_release(std::uint64_t* word, std::uint64_t amount, Scope /*scope*/) {
  return __atomic_fetch_add(word, amount, __ATOMIC_ACQ_REL);
}
inline std::uint64_t swap_release(std::uint64_t* word, std::uint64_t value) {
  return __atomic_exchange_n(word, value, __ATOMIC_RELEASE);
}
inline std::uint64_t compare_swap(std::uint64_t* word, std::uint64_t expected, std::uint64_t desired) {
  __atomic_compare_exchange_n(word, &expected, desired, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
  return expected;
}
inline bool try_replace_relaxed(std::uint64_t* word, std::uint64_t expected, std::uint64_t desired) {
  return __atomic_compare_exchange_n(word, &expected, desired, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}
inline void raise_to(std::uint64_t* word, std::uint64_t value) {
  for (std::uint64_t seen = load_relaxed(word); seen < value; seen = load_relaxed(word))
    compare_swap(word, seen, value);
}

inline std::uint64_t now_ns() {
  return static_cast<std::uint64_t>(
      std::chrono::nanoseconds{std::chrono::steady_clock::now().time_since_epoch()}.count());
}
inline void pause(std::uint32_t /*duration_ns*/) { std::this_thread::yield(); }

#endif

/// True for one caller in each period. Relaxed: it publishes nothing.
WEFT_DEVICE bool is_due(std::uint64_t& asked_at_ns, std::uint64_t period_ns) {
  const std::uint64_t last_ns = load_relaxed(&asked_at_ns);
  const std::uint64_t time_ns = now_ns();
  return time_ns - last_ns >= period_ns && try_replace_relaxed(&asked_at_ns, last_ns, time_ns);
}

/// Paces a wait, and ends it.
class TimedBackoff {
 public:
  WEFT_DEVICE explicit TimedBackoff(std::uint64_t limit_ns) : limit_ns_(limit_ns), since_ns_(now_ns()) {}

  /// False once the limit has passed.
  WEFT_DEVICE bool wait() {
    if (now_ns() - since_ns_ >= limit_ns_) return false;
    pause(pause_ns_);
    if (pause_ns_ < 1024) pause_ns_ *= 2;
    return true;
  }
  /// Starts the limit again if `progress` has changed.
  WEFT_DEVICE void note(std::uint64_t progress) {
    if (progress != progress_) since_ns_ = now_ns();
    progress_ = progress;
  }

 private:
  std::uint64_t limit_ns_;
  std::uint64_t since_ns_;
  std::uint64_t progress_ = 0;
  std::uint32_t pause_ns_ = 64;
};

}  // namespace weft::device::detail
