// What this program says when it crashes.
#include "support/sanitizers.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>

#include <gtest/gtest.h>

#include <csignal>
#include <thread>

namespace weft::test {
namespace {

void crash_in_a_thread() {
  ::prctl(PR_SET_DUMPABLE, 0);
  std::thread{[] {
    ::prctl(PR_SET_NAME, "culprit");
    static_cast<volatile char*>(::mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))[0xabc] = 1;
  }}.join();
}

TEST(CrashReport, AKilledProgramGivesTheAddressTheThreadTheStackAndTheCase) {
  if (sanitized) GTEST_SKIP() << "the sanitizer reports crashes";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(crash_in_a_thread(), ::testing::KilledBySignal(SIGSEGV),
              "at address 0x[0-9a-f]+abc, in thread culprit.*\\[0x[0-9a-f]+].*case is CrashReport\\.AKilledProgram");
}

}  // namespace
}  // namespace weft::test
