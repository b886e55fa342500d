// The reports behind the waiting helpers.
#include "support/wait.hpp"

#include <algorithm>
#include <string>

namespace weft::test {

Error report_hang(std::chrono::seconds limit) {
  const std::string message = "the future was not ready after " + std::to_string(limit.count()) + " s";
  ADD_FAILURE() << message;
  return {Errc::exception, message};
}

::testing::AssertionResult check_success(const Error& failure) {
  if (!failure) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "it failed with \"" << failure.code().message()
                                       << "\": " << failure.message();
}

::testing::AssertionResult check_failure(const Error& failure, std::initializer_list<Errc> allowed,
                                         std::string_view words) {
  if (!failure) return ::testing::AssertionFailure() << "it succeeded";
  if (std::ranges::none_of(allowed, [&](Errc code) { return failure.code() == code; })) return check_success(failure);
  if (failure.message().empty()) return ::testing::AssertionFailure() << "the error has no message";
  if (failure.message().find(words) == std::string::npos) {
    return ::testing::AssertionFailure() << "\"" << words << "\" is missing from: " << failure.message();
  }
  return ::testing::AssertionSuccess();
}

}  // namespace weft::test
