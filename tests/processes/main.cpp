// This binary is both the tests and the other processes that they talk to.
#include "processes/child.hpp"

#include <gmock/gmock.h>

int main(int argc, char** argv) {
  ::testing::InitGoogleMock(&argc, argv);
  if (const std::optional<int> status = weft::test::play_role(argc, argv)) return *status;
  return RUN_ALL_TESTS();
}
