// A peer that may not read the owner's process is handed no more GPU memory than its key opens.
#include "gpu/support/gpu_pair.hpp"

#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace weft::test {
namespace {

/// This thread may not look into other processes meanwhile, even as root.
class WithoutPtrace {
 public:
  WithoutPtrace() {
    ::syscall(SYS_capget, &header_, before_.data());
    auto less = before_;
    less[0].effective &= ~(1U << CAP_SYS_PTRACE);
    ::syscall(SYS_capset, &header_, less.data());
  }
  WithoutPtrace(const WithoutPtrace&) = delete;
  WithoutPtrace& operator=(const WithoutPtrace&) = delete;
  ~WithoutPtrace() { ::syscall(SYS_capset, &header_, before_.data()); }

 private:
  __user_cap_header_struct header_{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> before_{};
};

/// The far end owns the memory.
class GpuUntrustedPeer : public GpuPair {
 protected:
  static constexpr std::size_t size = 2 * MiB;

  void SetUp() override {
    GpuPair::SetUp();
    if (IsSkipped()) return;
    const Started accepted = far->start([](Party& party) {
      ::prctl(PR_SET_DUMPABLE, 0);
      return party.listener.accept().then([&party](const Endpoint& peer) { party.peer = peer; });
    });
    const WithoutPtrace stranger;
    here->peer = must(here->worker.connect(far->run([](Party& party) { return party.listener.address(); })));
    outcome(accepted).value();
  }

  /// Reads the first bytes behind the key, and says whether that went through a mapping.
  bool is_read_by_mapping(const Key& key) {
    const Block copy = near->make(Kind::gpu, 128 * KiB);
    const std::uint64_t before = used(here->peer.metrics(), "read", "cuda_ipc").bytes;
    must(here->peer.read((*here)[copy].region(), here->context.import_key(key).slice(0, copy.size)));
    EXPECT_TRUE(holds(near->contents(copy), 1));
    return used(here->peer.metrics(), "read", "cuda_ipc").bytes != before;
  }
};

TEST_P(GpuUntrustedPeer, MapsAnAllocationOnlyForAKeyToAllOfIt) {
  for (const Kind kind : {Kind::gpu, Kind::virtual_shared})
    EXPECT_TRUE(is_read_by_mapping(far->key(far->make(kind, size, 1)))) << kind;
  for (const Kind kind : {Kind::gpu_sub_range, Kind::pool_shared})
    EXPECT_FALSE(is_read_by_mapping(far->key(far->make(kind, size, 1)))) << kind;
  EXPECT_FALSE(is_read_by_mapping(far->key(far->make(Kind::gpu, size / 2, 1)))) << "it shares its huge page";
  EXPECT_THAT(here->peer.explain(), ::testing::HasSubstr("CUDA would share more than the key opens"));
}

TEST_P(GpuUntrustedPeer, GetsGrantsAndMessagesWithoutAMapping) {
  for (const Kind kind : {Kind::gpu, Kind::allocated}) {
    const Block pool = far->make(kind, size, 1);
    EXPECT_FALSE(is_read_by_mapping(far->run([=](Party& party) {
      party.grant = party[pool].region().grant(0, size / 2, Access::read_write);
      return party.grant.key();
    }))) << kind;
  }
  expect_message(*far, *near, gpu_to_gpu, size);
  expect_message(*near, *far, gpu_to_gpu, size);
  // The far end may map this one's memory, but this end's GPU copies nothing.
  for (const PathMetrics& path : here->peer.metrics().paths) EXPECT_NE(path.lane, "cuda_ipc") << report();
}

WEFT_ON_ROUTES(GpuUntrustedPeer, (std::vector<Route>{{"shm,cuda_ipc", Mode::inline_progress, Place::other_process}}));

}  // namespace
}  // namespace weft::test
