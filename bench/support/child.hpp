// The second process, which runs the functions that it is sent, and otherwise sleeps.
// It is a fork, so code and constants have the same addresses there, and a lambda can go as its bytes.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <new>
#include <type_traits>

namespace weft::bench::child {

/// Call it once, before CUDA or any thread starts. The child does not outlive this process.
void spawn();

/// A function with its captures, or an answer.
struct Parcel {
  void (*open)(Parcel&) = nullptr;  ///< In an answer, null says that `bytes` is an error message.
  alignas(std::max_align_t) std::array<char, 1024> bytes{};
};

void send(const Parcel& parcel);
/// Waits for the function that was started last, and throws what it threw.
Parcel finish();

/// Starts `function` in the child. It must capture plain values only, and no pointer to a variable.
template <class Function>
void start(const Function& function) {
  static_assert(std::is_trivially_copyable_v<Function> && sizeof function <= sizeof(Parcel::bytes));
  Parcel request{[](Parcel& parcel) {
    const Function arrived = *std::launder(reinterpret_cast<const Function*>(parcel.bytes.data()));
    if constexpr (std::is_void_v<decltype(arrived())>) {
      arrived();
    } else {
      const auto value = arrived();
      static_assert(std::is_trivially_copyable_v<decltype(value)> && sizeof value <= sizeof(Parcel::bytes));
      std::memcpy(parcel.bytes.data(), static_cast<const void*>(&value), sizeof value);
    }
  }};
  new (request.bytes.data()) Function{function};
  send(request);
}

/// Runs `function` in the child, and gives what it returned.
template <class Function>
auto call(const Function& function) {
  start(function);
  [[maybe_unused]] const Parcel answer = finish();
  if constexpr (!std::is_void_v<decltype(function())>) {
    decltype(function()) value{};
    std::memcpy(static_cast<void*>(&value), answer.bytes.data(), sizeof value);
    return value;
  }
}

}  // namespace weft::bench::child
