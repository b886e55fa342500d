// The terms on which a threaded executor is lent, on a made-up clock.
#include "engine/runtime/loan_terms.hpp"

#include <gtest/gtest.h>

namespace weft::detail {
namespace {

constexpr std::uint64_t loan_start = 1'000'000'000;

/// Whether a caller that turns the loop so often, and always finds work, keeps the executor for 10 ms.
bool keeps_loan(std::uint64_t between_turns) {
  LoanTerms terms;
  terms.begin(loan_start);
  for (std::uint64_t now = loan_start; now < loan_start + 10'000'000; now += between_turns) {
    if (terms.is_renewal_due(now) && terms.renew(now) > LoanTerms::longest_lease) return false;
    terms.on_turn(now, now, true, false);
    if (terms.is_neglected()) return false;
  }
  return true;
}

TEST(LoanTerms, LetOnlyATightLoopKeepAWorkerThatHasWork) {
  EXPECT_TRUE(keeps_loan(1000));
  EXPECT_TRUE(keeps_loan(30'000));
  EXPECT_FALSE(keeps_loan(60'000));
  EXPECT_FALSE(keeps_loan(350'000));
}

TEST(LoanTerms, PauseEverLongerAfterLoansThatDelayWorkUntilOneLasts) {
  LoanTerms terms;
  const auto pause_after = [&](std::uint64_t length, bool has_delayed_work) {
    terms.begin(loan_start);
    return terms.end(loan_start + length, has_delayed_work);
  };
  const std::uint64_t first = pause_after(100'000, true);
  EXPECT_EQ(pause_after(100'000, true), 2 * first);
  for (int loan = 0; loan < 100; ++loan) EXPECT_LE(pause_after(100'000, true), 25'000'000U);
  EXPECT_EQ(pause_after(100'000, false), 0U);
  EXPECT_EQ(pause_after(10'000'000, true), 0U);
  EXPECT_EQ(pause_after(100'000, true), first);
}

}  // namespace
}  // namespace weft::detail
