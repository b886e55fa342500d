// Lists that mix kinds of memory. They are refused before a byte moves, so regions that are merely labelled as a
// GPU's are enough, and no GPU is needed.
#include <gmock/gmock.h>

#include "actors/worker/context_core.hpp"
#include "support/pair.hpp"

namespace weft::test {
namespace {

using ::testing::HasSubstr;

class MixedMemory : public Pair {
 protected:
  Region on_gpu(const Context& context, std::uint8_t gpu) {
    return detail::Internals::core(context)->domain->register_memory(bytes_, Access::read_write, true,
                                                                     {detail::MemoryKind::cuda, gpu});
  }

  void expect_refused(const Region& first_local, const Region& second_local, const Region& first_remote,
                      const Region& second_remote, const char* culprit) {
    const auto element = [&](const Region& local, const Region& remote) {
      return Element{local.slice(0, 64), a->context.import_key(remote.key()).slice(0, 64)};
    };
    const std::array list{element(first_local, first_remote), element(second_local, second_remote)};
    for (const Result<void>& result : {wait(a->peer.put(list)), wait(a->peer.read(list))}) {
      EXPECT_EQ(result.error(), Errc::mixed_memory);
      EXPECT_THAT(result.message(), HasSubstr("element 1"));
      EXPECT_THAT(result.message(), HasSubstr(culprit));
    }
  }

 private:
  std::array<std::byte, 64> bytes_{};
};

TEST_P(MixedMemory, HostAndGpuOrTwoGpusOnOneSideRejectTheList) {
  const Region here = a->context.allocate(64);
  const Region there = b->context.allocate(64);
  expect_refused(here, on_gpu(a->context, 0), there, there, "local side in GPU 0");
  expect_refused(on_gpu(a->context, 0), on_gpu(a->context, 1), there, there, "local side in GPU 1");
  expect_refused(here, here, on_gpu(b->context, 0), there, "remote side in host memory");
  expect_refused(here, here, on_gpu(b->context, 2), on_gpu(b->context, 3), "remote side in GPU 3");
}

TEST_P(MixedMemory, APageTableTakesOneKindOfMemory) {
  PageTable table{a->context.allocate(64), 64};
  EXPECT_EQ(attempt([&] { table.add(on_gpu(a->context, 0), 64, 64, 1); }).error(), Errc::mixed_memory);
}

WEFT_ON_LINKS(MixedMemory, links(Mode::inline_progress));

}  // namespace
}  // namespace weft::test
