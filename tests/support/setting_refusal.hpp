// Catching the error that a wrong setting or hint must raise.
#pragma once

#include <weft/error.hpp>

#include <gtest/gtest.h>

#include <string>

namespace weft::test {

/// The message of the `invalid_setting` error that `action` throws. The test fails if there is none.
template <class Action>
std::string setting_refusal(const Action& action) {
  try {
    action();
  } catch (const Exception& exception) {
    EXPECT_EQ(exception.code(), Errc::invalid_setting);
    return exception.what();
  }
  ADD_FAILURE() << "it was accepted";
  return {};
}

}  // namespace weft::test
