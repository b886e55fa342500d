// Reporting a broken invariant.
#include "engine/support/assert.hpp"

#include <cstdio>
#include <cstdlib>

namespace weft::detail {

void fail_assertion(const char* condition, const char* file, int line) noexcept {
  static_cast<void>(
      std::fprintf(stderr, "weft: %s:%d: `%s` does not hold. This is a bug in Weft.\n", file, line, condition));
  std::abort();
}

}  // namespace weft::detail
