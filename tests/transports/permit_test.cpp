// Copies and atomics under a permit, which the kernel restarts at any instruction.
#include "transports/shm/permit.hpp"

#include <gtest/gtest.h>
#include <sys/time.h>

#include <csignal>

namespace weft::detail::shm {
namespace {

/// A timer's signals interrupt this process all the time.
class UnderAPermit : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!can_restart()) GTEST_SKIP() << "this thread has no restartable sequences";
    static_cast<void>(std::signal(SIGALRM, [](int /*number*/) {}));
    const itimerval often{{0, 200}, {0, 200}};
    ::setitimer(ITIMER_REAL, &often, nullptr);
  }
  void TearDown() override {
    const itimerval never{};
    ::setitimer(ITIMER_REAL, &never, nullptr);
  }

  std::uint32_t generation = 1;
  std::atomic<std::uint8_t> is_closed = 0;
  const Permit permit{&generation, 1, is_closed};
};

TEST_F(UnderAPermit, ACopyMovesExactlyItsBytesAndNoneOnceThatHasEnded) {
  std::vector<std::byte> source(140'000);
  for (std::size_t at = 0; at < source.size(); ++at) source[at] = static_cast<std::byte>(at % 251 + 1);
  std::vector<std::byte> target(source.size());
  for (const std::size_t size : {0, 1, 7, 8, 13, 16, 17, 63, 64, 65, 128, 1023, 1024, 4099, 16'385, 65'536, 131'075}) {
    for (std::size_t shift = 0; shift < 130; ++shift) {
      std::byte* const to = &target[1 + shift / 2];
      generation = 2;
      ASSERT_FALSE(permit.copy(to, &source[shift % 7], size, shift % 2 == 1));
      ASSERT_EQ(std::memcmp(target.data(), &target[1], size + 200), 0);
      generation = 1;
      ASSERT_TRUE(permit.copy(to, &source[shift % 7], size, shift % 2 == 1));
      finish_streaming();
      ASSERT_EQ(std::memcmp(to, &source[shift % 7], size), 0) << size << " bytes, shift " << shift;
      std::memset(to, 0, size);
      ASSERT_EQ(std::memcmp(target.data(), &target[1], size + 200), 0) << "it wrote beside its " << size << " bytes";
    }
  }
}

TEST_F(UnderAPermit, AnAtomicIsAppliedExactlyOnce) {
  constexpr std::uint64_t count = 2'000'000;
  std::uint64_t word = 0;
  std::uint64_t before = 0;
  const auto add = [&] { return permit.apply(reinterpret_cast<std::byte*>(&word), {AtomicKind::add, 1}, before); };
  for (std::uint64_t done = 0; done < count; ++done) ASSERT_TRUE(add() && before == done);
  is_closed = 1;
  EXPECT_FALSE(add());
  EXPECT_EQ(word, count);
}

}  // namespace
}  // namespace weft::detail::shm
