// A value or an error: the form of an outcome that does not throw.
#pragma once

#include <weft/error.hpp>

#include <optional>
#include <type_traits>
#include <utility>
#include <variant>

namespace weft {
namespace detail {
/// Lets `void` be stored like any other value.
template <class T>
using Stored = std::conditional_t<std::is_void_v<T>, std::monostate, T>;
}  // namespace detail

/// A value, or the error that took its place.
template <class T>
class [[nodiscard]] Result {
 public:
  Result()
    requires std::is_void_v<T>
      : value_(std::in_place) {}
  Result(detail::Stored<T> value) : value_(std::move(value)) {}
  Result(Error failure) : failure_(std::move(failure)) {}

  /// True on success.
  explicit operator bool() const noexcept { return value_.has_value(); }
  [[nodiscard]] std::error_code error() const noexcept { return failure_.code(); }
  [[nodiscard]] const std::string& message() const noexcept { return failure_.message(); }
  [[nodiscard]] const Error& failure() const noexcept { return failure_; }

  /// Each of these throws the failure if there is no value.
  T value() && { return static_cast<T>(std::move(checked(*this))); }
  const detail::Stored<T>& value() const& { return checked(*this); }
  detail::Stored<T>& operator*() { return checked(*this); }
  const detail::Stored<T>& operator*() const { return checked(*this); }
  detail::Stored<T>* operator->() { return &checked(*this); }
  const detail::Stored<T>* operator->() const { return &checked(*this); }

 private:
  static auto& checked(auto& self) {
    if (!self.value_) self.failure_.raise();
    return *self.value_;
  }

  std::optional<detail::Stored<T>> value_;
  Error failure_;
};

/// Calls `function` and catches what it throws: `attempt([&] { return context.import_key(bytes); })`.
template <class Function>
Result<std::invoke_result_t<Function&>> attempt(Function&& function) {
  try {
    if constexpr (std::is_void_v<std::invoke_result_t<Function&>>) {
      function();
      return {};
    } else {
      return function();
    }
  } catch (...) {
    return Error::from_current_exception();
  }
}

}  // namespace weft
