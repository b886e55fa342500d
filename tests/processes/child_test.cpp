// The other suites here prove nothing unless what goes wrong in a child fails the test.
#include "processes/child.hpp"

#include <fcntl.h>
#include <gtest/gtest-spi.h>
#include <unistd.h>

#include <stdexcept>

namespace weft::test {
namespace {

/// Keeps a failure that is meant out of the log.
void silence() { ::dup2(::open("/dev/null", O_WRONLY | O_CLOEXEC), STDOUT_FILENO); }

TEST(ChildProcess, AFailedCheckFailsTheTest) {
  Child child{[](const Channel& parent) {
    silence();
    EXPECT_EQ(parent.hear(), "right");
  }};
  child.tell("wrong");
  EXPECT_NONFATAL_FAILURE(child.finish(), "exited with status 1");
}

TEST(ChildProcess, AnExceptionFailsTheTest) {
  Child child{[](const Channel& /*parent*/) {
    silence();
    throw std::runtime_error("meant");
  }};
  EXPECT_NONFATAL_FAILURE(child.finish(), "exited with status 1");
}

}  // namespace
}  // namespace weft::test
