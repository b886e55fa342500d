// What a peer's replies can make this side hold. It needs no card.
#include <gtest/gtest.h>

#include "transports/verbs/rkey_cache.hpp"

namespace weft::detail::verbs {
namespace {

class DeafChannel final : public ControlChannel {
  void flush_soon() noexcept override {}
  void set_link(failover::PacketLink* /*link*/) override {}
  std::byte* append_control(std::uint32_t /*type*/, std::size_t /*size*/) override { return room_.data(); }

  std::array<std::byte, 64> room_{};
};

TEST(RkeyCacheLimits, RepliesThatNobodyAskedForDoNotPileUp) {
  DeafChannel control;
  RkeyCache cache{control};
  constexpr std::uint32_t limit = 128 * 1024;
  for (std::uint32_t slot = 0; slot <= limit; ++slot) {
    ASSERT_EQ(cache.find({0, 1, 1}) != nullptr, slot != 0);
    ASSERT_TRUE(cache.on_reply(bytes_of(RkeyReply{.handle = {slot, 1, 1}})));
  }
  EXPECT_EQ(cache.find({0, 1, 1}), nullptr);
  EXPECT_NE(cache.find({limit, 1, 1}), nullptr);
}

}  // namespace
}  // namespace weft::detail::verbs
