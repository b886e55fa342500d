// When a tcp socket makes way for messages.
#include "transports/tcp/share.hpp"

#include <gtest/gtest.h>

namespace weft::detail::tcp {
namespace {

TEST(TcpShare, ShrinksOnlyForMessagesInTheMiddleOfBulkData) {
  Share share;
  const std::uint64_t large = share.bytes();
  share.go_on(3);
  share.go_on(3);
  share.rest();
  share.go_on(9);
  EXPECT_EQ(share.bytes(), large);
  share.go_on(10);
  EXPECT_LE(share.bytes(), large / 8);
}

}  // namespace
}  // namespace weft::detail::tcp
