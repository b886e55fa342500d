// Which sanitizer this build has.
#pragma once

#ifdef __has_feature
#define WEFT_TEST_HAS(feature) __has_feature(feature)
#else
#define WEFT_TEST_HAS(feature) 0
#endif

#if defined(__SANITIZE_THREAD__) || WEFT_TEST_HAS(thread_sanitizer)
#define WEFT_TEST_THREAD_SANITIZED 1
#else
#define WEFT_TEST_THREAD_SANITIZED 0
#endif
#if WEFT_TEST_THREAD_SANITIZED || defined(__SANITIZE_ADDRESS__) || WEFT_TEST_HAS(address_sanitizer)
#define WEFT_TEST_SANITIZED 1
#else
#define WEFT_TEST_SANITIZED 0
#endif

namespace weft::test {

inline constexpr bool thread_sanitized = WEFT_TEST_THREAD_SANITIZED != 0;
/// A sanitizer takes over the heap, and multiplies the memory in use.
inline constexpr bool sanitized = WEFT_TEST_SANITIZED != 0;

}  // namespace weft::test
