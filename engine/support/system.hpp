// Thin owners and helpers over what Linux and the processor provide.
#pragma once

#include <weft/detail/pooled.hpp>
#include <weft/error.hpp>

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#ifdef __has_feature
#define WEFT_HAS_FEATURE(feature) __has_feature(feature)
#else
#define WEFT_HAS_FEATURE(feature) 0
#endif

#if defined(__SANITIZE_THREAD__) || WEFT_HAS_FEATURE(thread_sanitizer)
#define WEFT_THREAD_SANITIZER 1
#endif

namespace weft::detail {

#if defined(__SANITIZE_ADDRESS__) || WEFT_HAS_FEATURE(address_sanitizer)
inline constexpr bool address_sanitizer = true;
#else
inline constexpr bool address_sanitizer = false;
#endif

inline constexpr std::size_t kib = 1024, mib = 1024 * kib;
inline constexpr std::size_t cache_line = 64;
inline constexpr std::size_t huge_page = 2 * mib;

constexpr std::size_t round_up(std::size_t size, std::size_t unit) noexcept { return (size + unit - 1) / unit * unit; }

/// The pages that lie wholly within `bytes`.
std::span<std::byte> whole_pages(std::span<std::byte> bytes) noexcept;
std::size_t system_page_size() noexcept;

/// True if `length` bytes at `offset` lie within `size` bytes. Cannot wrap.
constexpr bool fits(std::uint64_t offset, std::uint64_t length, std::uint64_t size) noexcept {
  return offset <= size && length <= size - offset;
}

/// Measured when the library loads, in units of 2^-32.
extern const std::uint64_t nanoseconds_per_tick;

/// A clock that is cheap enough for every turn. Its rate is right to a few percent, and it may step back.
inline std::uint64_t rough_time_ns() noexcept {
#ifdef __x86_64__
  return static_cast<std::uint64_t>(static_cast<__uint128_t>(__builtin_ia32_rdtsc()) * nanoseconds_per_tick >> 32U);
#else
  return static_cast<std::uint64_t>(std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds{1});
#endif
}

inline void cpu_relax() noexcept {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Fetches a cache line that is about to be written, taking it from other cores.
inline void prefetch_to_write(const void* address) noexcept {
#ifdef __x86_64__
  asm("prefetchw %0" : : "m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

inline void prefetch_to_write(std::span<const std::byte> bytes) noexcept {
  for (std::size_t at = 0; at < bytes.size(); at += cache_line) prefetch_to_write(&bytes[at]);
}

/// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int number) noexcept : number_(number) {}
  Fd(Fd&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Fd();

  [[nodiscard]] int get() const noexcept { return number_; }
  explicit operator bool() const noexcept { return number_ >= 0; }

 private:
  int number_ = -1;
};

/// A full stop and a sentence on the limit that gives this `errno` value, or nothing if none does.
std::string remedy_for(int number);
/// Throws `Errc::out_of_resources` for the current `errno`: "cannot WHAT: reason", and then `remedy`, or else the limit
/// that gives that error.
[[noreturn]] void throw_system_error(std::string_view what, std::string_view remedy = {});

/// Up to `most` bytes of a file, whatever signals arrive. Nothing, with `errno` set, if it cannot be read.
std::optional<std::string> read_file(const std::string& path, std::size_t most);

Fd make_event_fd();
void ring_event_fd(int fd) noexcept;
Fd make_timer_fd();
/// Has it ring once, after `delay`, or never if that is zero. Also withdraws a ring that has not been heard yet.
void set_timer_fd(int fd, std::chrono::nanoseconds delay) noexcept;

/// Gives the core to another thread, if one wants it, and says for about how long.
std::uint64_t yield_core_ns() noexcept;

/// Unguessable bytes from the kernel.
void fill_random(std::span<std::byte> bytes);
template <class T>
T random_value() {
  T value{};
  fill_random(std::as_writable_bytes(std::span{&value, 1}));
  return value;
}

/// A thread of Weft's own. It takes none of the host's signals.
std::thread start_thread(const char* name, std::function<void()> body);

/// While it lives, a write by this thread to a broken pipe, or past the limit on a file's size, only fails. Otherwise
/// SIGPIPE or SIGXFSZ would end the host. Sockets need none: they have MSG_NOSIGNAL.
class QuietWrites : Immovable {
 public:
  QuietWrites() noexcept;
  ~QuietWrites();

 private:
  sigset_t blocked_before_{};
  sigset_t ours_{};  // Not those that were pending already: they are the host's.
};

/// Runs a function when a thread that has armed it exits. Unlike a `thread_local` destructor, it may be armed again
/// while the thread is exiting.
class ThreadExitHook {
 public:
  explicit ThreadExitHook(void (*function)(void*)) noexcept : usable_(::pthread_key_create(&key_, function) == 0) {}
  void arm() const noexcept {
    if (usable_) ::pthread_setspecific(key_, this);
  }

 private:
  pthread_key_t key_{};
  bool usable_;
};

/// A fence in two halves, for a handshake with one hot side and one rare side: if each side stores, runs its half and
/// then loads, at least one sees the other's store. The light half is free where the kernel has `membarrier`.
class SplitFence {
 public:
  /// Call before any thread uses either half.
  static void prepare() noexcept;
  // Relaxed: set once in `prepare`.
  static bool is_light_free() noexcept { return kernel_helps.load(std::memory_order_relaxed); }
  static void light() noexcept {
    if (is_light_free()) [[likely]] {
      std::atomic_signal_fence(std::memory_order_seq_cst);
    } else {
      full();
    }
  }
  static void heavy() noexcept;
  /// An ordinary fence, which needs no other half.
  [[gnu::cold, gnu::noinline]] static void full() noexcept;

 private:
  static inline std::atomic<bool> kernel_helps{false};
};

}  // namespace weft::detail
