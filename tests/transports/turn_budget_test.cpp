// When a tcp socket makes way for messages.
#include "transports/tcp/turn_budget.hpp"

#include <gtest/gtest.h>

namespace weft::detail::tcp {
namespace {

TEST(TcpTurnBudget, ShrinksOnlyForMessagesInTheMiddleOfBulkData) {
  TurnBudget budget;
  const std::uint64_t large = budget.bytes();
  budget.on_bulk_pending(3);
  budget.on_bulk_pending(3);
  budget.on_idle();
  budget.on_bulk_pending(9);
  EXPECT_EQ(budget.bytes(), large);
  budget.on_bulk_pending(10);
  EXPECT_LE(budget.bytes(), large / 8);
}

}  // namespace
}  // namespace weft::detail::tcp
