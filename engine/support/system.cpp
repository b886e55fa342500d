// The system calls behind system.hpp.
#include "engine/support/system.hpp"

#include <fcntl.h>
#include <linux/membarrier.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <mutex>

#include "engine/support/assert.hpp"
#include "engine/support/own_sockets.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {

#ifdef __x86_64__
const std::uint64_t nanoseconds_per_tick = []() noexcept {
  constexpr std::uint64_t ticks = 16'384;
  // An interruption can only make a trial longer.
  std::chrono::nanoseconds shortest{4 * ticks};
  for (int trial = 0; trial < 3; ++trial) {
    const auto began = std::chrono::steady_clock::now();
    for (const std::uint64_t first = __builtin_ia32_rdtsc(); __builtin_ia32_rdtsc() - first < ticks;) cpu_relax();
    shortest = std::min(shortest, std::chrono::steady_clock::now() - began);
  }
  return (std::max<std::uint64_t>(shortest.count(), ticks / 8) << 32U) / ticks;
}();
#endif

void fail_assertion(const char* condition, const char* file, int line) noexcept {
  static_cast<void>(
      std::fprintf(stderr, "weft: %s:%d: `%s` does not hold. This is a bug in Weft.\n", file, line, condition));
  std::abort();
}

std::size_t system_page_size() noexcept { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

std::span<std::byte> whole_pages(std::span<std::byte> bytes) noexcept {
  const std::size_t page = system_page_size();
  const std::size_t before = std::min(bytes.size(), -reinterpret_cast<std::uintptr_t>(bytes.data()) % page);
  return bytes.subspan(before, (bytes.size() - before) / page * page);
}

Fd::~Fd() {
  const int saved = errno;
  if (number_ >= 0) close_descriptor(number_);
  errno = saved;
}

namespace {

std::string limit_text(decltype(RLIMIT_AS) resource, const char* flag, rlim_t unit = 1) {
  rlimit limit{};
  ::getrlimit(resource, &limit);
  return concat("ulimit ", flag, " is ", limit.rlim_cur == RLIM_INFINITY ? "unlimited" : concat(limit.rlim_cur / unit));
}

}  // namespace

std::string remedy_for(int number) {
  switch (number) {
    case EMFILE:
    case ETOOMANYREFS:
      return concat(". Raise the limit on open files (", limit_text(RLIMIT_NOFILE, "-n"), ").");
    case ENFILE:
      return ". Raise the whole machine's limit on open files (sysctl fs.file-max).";
    case EFBIG:
      return concat(". Raise the limit on the size of files (", limit_text(RLIMIT_FSIZE, "-f", kib), ").");
    case ENOMEM:
      return concat(". Free some memory, or raise the limit on address space (", limit_text(RLIMIT_AS, "-v", kib),
                    ") or on mappings (sysctl vm.max_map_count).");
    default:
      return "";
  }
}

void throw_system_error(std::string_view what, std::string_view remedy) {
  const int number = errno;
  const Error error = make_error(Errc::out_of_resources, "cannot ", what, ": ", system_message(number),
                                 remedy.empty() ? remedy_for(number) : concat(". ", remedy));
  errno = number;
  error.raise();
}

std::optional<std::string> read_file(const std::string& path, std::size_t most) {
  const Fd file{static_cast<int>(TEMP_FAILURE_RETRY(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY)))};
  if (!file) return std::nullopt;
  std::string bytes;
  std::array<char, 4 * kib> piece{};
  while (bytes.size() < most) {
    const ssize_t count = ::read(file.get(), piece.data(), std::min(piece.size(), most - bytes.size()));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return std::nullopt;
    if (count > 0) bytes.append(piece.data(), static_cast<std::size_t>(count));
  }
  return bytes;
}

Fd make_event_fd() {
  Fd fd{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  if (!fd) throw_system_error("create an eventfd");
  return fd;
}

void ring_event_fd(int fd) noexcept { ::eventfd_write(fd, 1); }

Fd make_timer_fd() {
  Fd fd{::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)};
  if (!fd) throw_system_error("create a timerfd");
  return fd;
}

void set_timer_fd(int fd, std::chrono::nanoseconds delay) noexcept {
  const itimerspec setting{{}, {delay.count() / 1'000'000'000, delay.count() % 1'000'000'000}};
  ::timerfd_settime(fd, 0, &setting, nullptr);
}

std::uint64_t yield_core_ns() noexcept {
  const std::uint64_t began = rough_time_ns();
  ::sched_yield();
  return rough_time_ns() - began;
}

void fill_random(std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::getrandom(bytes.data(), bytes.size(), 0);
    if (count < 0 && errno != EINTR) throw_system_error("get random bytes");
    if (count > 0) bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

std::thread start_thread(const char* name, std::function<void()> body) {
  struct BlockedSignals {
    sigset_t before{};
    BlockedSignals() {
      sigset_t blocked;
      ::sigfillset(&blocked);
      // Faults belong to the thread that causes them, and must reach the host's crash handler.
      for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS, SIGTRAP}) ::sigdelset(&blocked, fault);
      ::pthread_sigmask(SIG_BLOCK, &blocked, &before);
    }
    ~BlockedSignals() { ::pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  } const inherited;
  try {
    return std::thread{[name, run = std::move(body)] {
      ::pthread_setname_np(::pthread_self(), name);
      keep_sockets_of_this_thread();
      run();
    }};
  } catch (const std::system_error& failure) {
    const std::string remedy =
        concat("Raise the limit on threads (", limit_text(RLIMIT_NPROC, "-u"),
               ", or the container's pids.max) or on address space (", limit_text(RLIMIT_AS, "-v", kib), ").");
    errno = failure.code().value();
    throw_system_error("start a thread", remedy);
  }
}

QuietWrites::QuietWrites() noexcept {
  sigset_t pending;
  ::sigpending(&pending);
  ::sigemptyset(&ours_);
  for (const int number : {SIGPIPE, SIGXFSZ}) {
    if (::sigismember(&pending, number) == 0) ::sigaddset(&ours_, number);
  }
  ::pthread_sigmask(SIG_BLOCK, &ours_, &blocked_before_);
}

QuietWrites::~QuietWrites() {
  const int saved = errno;
  const timespec at_once{};
  while (::sigtimedwait(&ours_, nullptr, &at_once) > 0 || errno == EINTR) cpu_relax();
  ::pthread_sigmask(SIG_SETMASK, &blocked_before_, nullptr);
  errno = saved;
}

void SplitFence::prepare() noexcept {
  static std::once_flag once;
  std::call_once(
      once, [] { kernel_helps = ::syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0; });
}

void SplitFence::heavy() noexcept {
  if (!kernel_helps) return full();
  // A filter installed after `prepare` may refuse the call. A millisecond drains every store buffer as well.
  if (::syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) != 0)
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
}

void SplitFence::full() noexcept {
#ifdef WEFT_THREAD_SANITIZER
  // ThreadSanitizer refuses fences. A locked instruction is one too, and on a word of its own it orders no threads.
  std::atomic<unsigned> own{0};
  own.fetch_add(1, std::memory_order_seq_cst);
#else
  // Keeps the caller's store before its load, so that the two sides cannot both miss each other.
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

}  // namespace weft::detail
