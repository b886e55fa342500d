// Checks of Weft's own invariants. They are on in every build, so the tests run the code that ships.
//
// Going on from a broken invariant could put bytes in the wrong memory, so a failed check ends the process. Input from
// a caller or a peer is never asserted: it is checked, and refused with an error.
#pragma once

namespace weft::detail {

[[noreturn, gnu::cold]] void fail_assertion(const char* condition, const char* file, int line) noexcept;

}  // namespace weft::detail

#define WEFT_ASSERT(condition)                          \
  (__builtin_expect(static_cast<bool>(condition), true) \
       ? void()                                         \
       : ::weft::detail::fail_assertion(#condition, __FILE_NAME__, __LINE__))
