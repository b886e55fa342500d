// Numbers as people read them.
#include "engine/support/text.hpp"

#include <gtest/gtest.h>

#include <limits>

namespace weft::detail {
namespace {

TEST(Text, ASizeTakesTheLargestUnitThatFits) {
  EXPECT_EQ(size_text(0), "0 B");
  EXPECT_EQ(size_text(1023), "1023 B");
  EXPECT_EQ(size_text(32 << 10), "32 KiB");
  EXPECT_EQ(size_text(3 << 19), "1.5 MiB");
  EXPECT_EQ(size_text((1 << 20) - 1), "1 MiB");
  EXPECT_EQ(size_text(std::numeric_limits<std::uint64_t>::max()), "16 EiB");
}

TEST(Text, OnlyPrintableUtf8IsKept) {
  EXPECT_EQ(printable("pr\u00e9fill \"\u4e00\" \\"), "pr\u00e9fill \"\u4e00\" \\");
  EXPECT_EQ(printable("a\nb\x1b[2J\u009b\u2028"), "a?b?[2J??");
  EXPECT_EQ(printable("a\xff-\xe4\xb8"), "a?-?");
}

TEST(Text, DecimalsAreRoundedAndPadded) {
  EXPECT_EQ(decimal_text(2.0 / 3, 2), "0.67");
  EXPECT_EQ(decimal_text(12, 1), "12.0");
  EXPECT_EQ(decimal_text(11.7, 0), "12");
}

}  // namespace
}  // namespace weft::detail
