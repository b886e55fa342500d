// This binary is the tests, and with --serve also the second host of those that need two.
#include "processes/child.hpp"
#include "rdma/support/far_end.hpp"
#include "rdma/support/machine.hpp"
#include "rdma/support/orders.hpp"

#include <gmock/gmock.h>

#include <iostream>

int main(int argc, char** argv) try {
  using namespace weft::test;
  constexpr int skipped = 77;
  constexpr std::string_view peer_flag = "--peer=";

  ::testing::InitGoogleMock(&argc, argv);
  if (const std::optional<int> status = play_role(argc, argv)) return *status;
  const std::string_view flag = argc > 1 ? argv[1] : "";
  if (argc > 2 || (argc == 2 && flag != "--serve" && !flag.starts_with(peer_flag))) {
    std::cerr << "Usage: weft_rdma_tests [--peer=IPV4_ADDRESS] [--gtest_...]\n"
                 "       weft_rdma_tests --serve    on that peer, for the suites named TwoHosts*\n";
    return 2;
  }
  if (::testing::GTEST_FLAG(list_tests)) return RUN_ALL_TESTS();
  if (active_ports().empty()) {
    std::cout << "Skipped: this machine has no active RDMA port. `./run test-rdma` runs these tests on Soft-RoCE.\n";
    return skipped;
  }
  if (flag == "--serve") {
    serve_far_end();
    return 0;
  }
  if (!flag.empty()) meet_server(std::string{flag.substr(peer_flag.size())});
  return RUN_ALL_TESTS();
} catch (const std::exception& exception) {
  std::cerr << "weft_rdma_tests: " << exception.what() << '\n';
  return 1;
}
