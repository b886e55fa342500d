// Makes a test program that crashes say where. Linking this file is enough.
//
// A crash inside the driver may take many runs on a GPU to come again, so the one that happens has to tell.
#include "support/sanitizers.hpp"

#include <execinfo.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <gtest/gtest.h>

#include <array>
#include <csignal>
#include <cstdio>

namespace weft::test {
namespace {

/// The heap may be broken, so nothing here allocates: standard error has no buffer.
void report_crash(int signal, siginfo_t* details, void* /*context*/) {
  ::alarm(10);  // The thread may hold a lock that is needed below.
  std::array<char, 16> thread{};
  ::prctl(PR_GET_NAME, thread.data());
  // Only a signal from the kernel has an address.
  std::fprintf(stderr, "\ncrash: signal %d at address %p, in thread %s of process %d\n", signal,
               details->si_code > 0 ? details->si_addr : nullptr, thread.data(), ::getpid());
  std::array<void*, 64> frames{};
  ::backtrace_symbols_fd(frames.data(), ::backtrace(frames.data(), frames.size()), STDERR_FILENO);
  if (const ::testing::TestInfo* test = ::testing::UnitTest::GetInstance()->current_test_info())
    std::fprintf(stderr, "crash: the running case is %s.%s\n", test->test_suite_name(), test->name());
  ::raise(signal);  // It has its default action again.
}

bool watch_for_crashes() noexcept {
  std::array<void*, 1> frame{};
  ::backtrace(frame.data(), frame.size());  // Its first call loads a library.
  struct sigaction action{};
  action.sa_sigaction = report_crash;
  action.sa_flags = static_cast<int>(SA_SIGINFO | SA_RESETHAND);
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT}) ::sigaction(signal, &action, nullptr);
  return true;
}

// A sanitizer's own report says more.
[[maybe_unused]] const bool is_watching = !sanitized && watch_for_crashes();

}  // namespace
}  // namespace weft::test
