// `weft kv`, on the host and on the simulated GPU driver.
#include "apps/damaging_relay.hpp"
#include "samples/fixtures.hpp"

namespace weft::test {
namespace {

void expect_handed_over(const Finished& run, const std::string& how) {
  ASSERT_TRUE(ran_cleanly(run));
  EXPECT_THAT(run.out, ::testing::MatchesRegex(
                           "17 tokens, 32 layers: 128 pages of 32 KiB, 4 MiB a request, into " + how +
                           "[^\n]*\nfirst layer [0-9.]+ ms, all layers [0-9.]+ ms, [0-9.]+ GB/s \\(medians of 1\\)\n"
                           "Every byte was verified.\n"));
}

const std::string small_request = "kv --tokens 17 --requests 1 ";

TEST(Kv, StartsBothSides) { expect_handed_over(weft_command(small_request), "host memory over shm"); }

TEST(Kv, RunsAsTwoCommands) {
  SampleServer prefill{{"kv"}};
  EXPECT_TRUE(ran_cleanly(run_weft({"info", prefill.address})));
  expect_handed_over(weft_command(small_request + prefill.address, {"WEFT_TRANSPORTS=tcp"}), "host memory over tcp");
  EXPECT_TRUE(ran_cleanly(prefill->finish()));
}

TEST(Kv, NoticesADamagedByte) {
  const Variables one_socket{"WEFT_TRANSPORTS=tcp", "WEFT_PATHS=1", "WEFT_NETWORK=trusted"};
  const SampleServer prefill{{"kv"}, one_socket};
  const DamagingRelay relay{static_cast<std::uint16_t>(std::stoi(split(prefill.address, ':').back())), 1'000'000};
  const Finished run = weft_command(small_request + "127.0.0.1:" + std::to_string(relay.port()), one_socket);
  EXPECT_TRUE(refused(run, "request 0, layer 7: byte"));
}

TEST(Kv, SaysSoIfThereIsNoGpu) {
  EXPECT_TRUE(refused(weft_command("kv --memory cuda", {"CUDA_VISIBLE_DEVICES="}), "--memory cuda needs a GPU"));
}

TEST(Kv, HandsOverOnTheSimulatedDriver) {
#ifdef WEFT_SIMULATED_CUDA
  const std::string driver = "LD_LIBRARY_PATH=" WEFT_SIMULATED_CUDA;
  const std::string command = small_request + "--memory cuda";
  expect_handed_over(weft_command(command, {driver, "SIMULATED_CUDA_LAG_US=100"}), "cuda memory over cuda_ipc");
  expect_handed_over(weft_command(command, {driver, "WEFT_TRANSPORTS=tcp"}), "cuda memory over staged");
#else
  GTEST_SKIP() << "Weft is built without GPU support";
#endif
}

}  // namespace
}  // namespace weft::test
