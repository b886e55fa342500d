// What the device layer tells the RDMA lane of a GPU. No public call reaches it without an RDMA card.
#include "engine/gpu/gpus.hpp"
#include "gpu/support/gpu_pair.hpp"

#include <fcntl.h>
#include <unistd.h>

namespace weft::test {
namespace {

class GpuDirect : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!why_no_gpu().empty()) GTEST_SKIP() << why_no_gpu();
  }
  void TearDown() override {
    if (IsSkipped()) return;
    CUcontext current = nullptr;
    WEFT_CUDA_CALL(cuCtxGetCurrent, &current);
    EXPECT_EQ(current, nullptr);
  }

  static detail::Gpus& gpus() { return *detail::Gpus::get(); }

  const Context context;
};

TEST_F(GpuDirect, AGpusAddressIsWrittenAsInSysfs) {
  EXPECT_THAT(gpus().pci_address(0), ::testing::MatchesRegex("[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\\.[0-7]"));
  EXPECT_EQ(gpus().pci_address(UINT8_MAX), "");
}

TEST_F(GpuDirect, AGpuWithoutItSaysSo) {
  EXPECT_FALSE(gpus().allows_rdma(UINT8_MAX));
  if (!is_simulated() || std::getenv("SIMULATED_CUDA_RDMA") != nullptr) return;  // NOLINT(concurrency-mt-unsafe)
  EXPECT_FALSE(gpus().allows_rdma(0));
  EXPECT_FALSE(gpus().needs_rdma_flush(0));
  EXPECT_TRUE(check_failure(gpus().flush_rdma_writes(0), {Errc::gpu_failure}, "NOT_SUPPORTED"));
}

TEST_F(GpuDirect, BytesAtAnyPlaceAreExportedOrTheDriverSaysThatItCannot) {
  const Allocation memory{context, Kind::gpu_sub_range, 10'000, 0};
  const std::span<std::byte> bytes = memory.span();
  const Result<detail::DmaBuf> exported = gpus().export_dma_buf(gpus().identify(bytes.data(), bytes.size()).value(),
                                                                bytes.data(), bytes.size(), detail::DmaBuf::Way::usual);
  if (gpus().allows_rdma(0)) {
    EXPECT_TRUE(check_success(gpus().flush_rdma_writes(0)));
  }
  if (!exported) {
    EXPECT_TRUE(fails(exported, Errc::gpu_failure, "dma-buf: CUDA_ERROR_NOT_SUPPORTED"));
    return;
  }
  EXPECT_EQ(exported->offset, address_of(bytes.data()) % static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)));
  EXPECT_EQ(::fcntl(exported->file.get(), F_GETFD), FD_CLOEXEC);
}

}  // namespace
}  // namespace weft::test
