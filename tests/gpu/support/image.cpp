// The loops over many bytes, which are compiled with optimisation.
#include "gpu/support/image.hpp"

#include <cstring>

namespace weft::test {
namespace {

::testing::AssertionResult compare(std::span<const std::byte> found, std::span<const std::byte> wanted,
                                   bool may_be_zero) {
  if (found.size() != wanted.size()) {
    return ::testing::AssertionFailure() << found.size() << " bytes, not " << wanted.size();
  }
  if (found.empty() || std::memcmp(found.data(), wanted.data(), found.size()) == 0)
    return ::testing::AssertionSuccess();
  std::size_t wrong = 0, first = 0, last = 0;
  for (std::size_t at = 0; at < found.size(); ++at) {
    if (found[at] == wanted[at] || (may_be_zero && found[at] == std::byte{0})) continue;
    if (wrong++ == 0) first = at;
    last = at;
  }
  if (wrong == 0) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << wrong << " of " << found.size() << " bytes are wrong, from " << first
                                       << " to " << last << "; the first is " << std::to_integer<int>(found[first])
                                       << ", not " << std::to_integer<int>(wanted[first]) << " (0 is untouched)";
}

}  // namespace

Bytes image_after(Verb verb, const Layout& layout, std::uint64_t seed, std::size_t size) {
  Bytes image(size);
  for (const Piece& piece : layout) {
    const bool is_put = verb == Verb::put;
    fill(std::span{image}.subspan(is_put ? piece.remote : piece.local, piece.size), seed,
         is_put ? piece.local : piece.remote);
  }
  return image;
}

::testing::AssertionResult equal(std::span<const std::byte> found, std::span<const std::byte> wanted) {
  return compare(found, wanted, false);
}

::testing::AssertionResult partly_equal(std::span<const std::byte> found, std::span<const std::byte> wanted) {
  return compare(found, wanted, true);
}

}  // namespace weft::test
