// Waiting that fails the test at a deadline instead of hanging, and assertions on the outcome.
#pragma once

#include <weft/weft.hpp>

#include <gtest/gtest.h>

#include <chrono>
#include <functional>
#include <initializer_list>
#include <string_view>

namespace weft::test {

using namespace std::chrono_literals;

/// Far beyond what any operation needs on a busy machine under a sanitizer, so only a hang reaches it.
inline constexpr std::chrono::seconds patience{30};

/// Fails the running test, and returns an error that says why.
Error report_hang(std::chrono::seconds limit);

/// Takes the outcome, driving this thread's inline workers meanwhile.
template <class T>
Result<T> wait(Future<T>&& future, std::chrono::seconds limit = patience) {
  if (future.wait_for(limit)) return future.result();
  // The test is about to free the buffers, so the operation has to let go of them.
  future.cancel();
  future.wait_for(5s);
  return report_hang(limit);
}
template <class T>
Result<T> wait(Future<T>& future, std::chrono::seconds limit = patience) {
  return wait(std::move(future), limit);
}

/// The value, for steps that the rest of a test cannot do without. A failure throws, which fails the test.
template <class T>
T must(Future<T>&& future) {
  return wait(future).value();
}
template <class T>
T must(Future<T>& future) {
  return wait(future).value();
}

::testing::AssertionResult check_success(const Error& failure);
::testing::AssertionResult check_failure(const Error& failure, std::initializer_list<Errc> allowed,
                                         std::string_view words);

/// `EXPECT_TRUE(succeeds(peer.flush()))` prints the error if there is one. Each takes a future or a result.
template <class T>
::testing::AssertionResult succeeds(const Result<T>& result) {
  return check_success(result.failure());
}
template <class T>
::testing::AssertionResult succeeds(Future<T>&& future) {
  return succeeds(wait(future));
}
template <class T>
::testing::AssertionResult succeeds(Future<T>& future) {
  return succeeds(wait(future));
}

/// The outcome is one of the `allowed` errors, and its message contains `words`.
template <class T>
::testing::AssertionResult fails(const Result<T>& result, std::initializer_list<Errc> allowed,
                                 std::string_view words = {}) {
  return check_failure(result.failure(), allowed, words);
}
template <class T>
::testing::AssertionResult fails(Future<T>&& future, std::initializer_list<Errc> allowed, std::string_view words = {}) {
  return fails(wait(future), allowed, words);
}
template <class T>
::testing::AssertionResult fails(Future<T>& future, std::initializer_list<Errc> allowed, std::string_view words = {}) {
  return fails(wait(future), allowed, words);
}
template <class Outcome>
::testing::AssertionResult fails(Outcome&& outcome, Errc code, std::string_view words = {}) {
  return fails(std::forward<Outcome>(outcome), std::initializer_list<Errc>{code}, words);
}

}  // namespace weft::test
