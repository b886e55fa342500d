// Each way of copying, at the sizes and alignments where one hands over to another.
#include "engine/support/copy.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace weft::detail {
namespace {

TEST(CopyPayload, MovesExactlyItsBytesAtEveryAlignment) {
  std::vector<std::byte> source(17'000);
  for (std::size_t i = 0; i < source.size(); ++i) source[i] = static_cast<std::byte>(i % 251 + 1);
  for (const std::size_t size : {0, 1, 7, 8, 9, 16, 17, 1023, 1024, 2047, 2048, 2111, 4096, 16'384, 16'385, 16'700}) {
    for (std::size_t shift = 0; shift < 130; ++shift) {
      std::vector<std::byte> expected(source.size());
      std::vector<std::byte> target(source.size());
      std::memcpy(&expected[shift / 2], &source[shift % 7], size);
      copy_payload(&target[shift / 2], &source[shift % 7], size, {shift % 2 == 1, shift % 4 >= 2});
      finish_streaming();
      ASSERT_EQ(std::memcmp(target.data(), expected.data(), target.size()), 0) << size << " bytes, shift " << shift;
    }
  }
  for (std::size_t i = 0; i < source.size(); ++i) ASSERT_EQ(source[i], static_cast<std::byte>(i % 251 + 1)) << i;
}

}  // namespace
}  // namespace weft::detail
