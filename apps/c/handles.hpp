// What lies behind the C API's handles, and the two ways in which exceptions become its errors.
#pragma once

#include <weft.h>

#include <weft/weft.hpp>

#include <atomic>
#include <variant>

// NOLINTBEGIN(readability-identifier-naming): weft.h names these.
struct weft_error : weft::Error {};
struct weft_context : weft::Context {};
struct weft_worker : weft::Worker {};
struct weft_endpoint : weft::Endpoint {};
struct weft_region : weft::Region {};
struct weft_grant : weft::Grant {};
struct weft_remote : weft::RemoteRegion {};
struct weft_listener : weft::Listener {
  std::string own_address = address();
};

/// It goes from pending to settled, either when a function finds it ready, or else by way of `watcher`.
struct weft_future {
  std::variant<weft::Future<>, weft::Future<std::uint64_t>, weft::Future<weft::Endpoint>, weft::Future<weft::Message>,
               weft::Future<weft::Note>>
      operation;
  weft::Future<> watcher{};
  std::atomic<bool> is_settled{false};
  /// The program, the callback that is due, and any call that may run that.
  std::atomic<unsigned> owners{1};
  weft_error error{};
  std::variant<std::monostate, std::uint64_t, weft::Endpoint, weft::Message, weft::Note> value{};
};
// NOLINTEND(readability-identifier-naming)

namespace weft::c {

/// The one error that takes no memory to report.
weft_error* out_of_memory() noexcept;

[[noreturn]] inline void refuse(const std::string& why) { Error{Errc::invalid_argument, why}.raise(); }

template <class T>
T* required(T* pointer, const char* name) {
  if (pointer == nullptr) refuse(std::string{name} + " is NULL");
  return pointer;
}

template <class Function>
weft_error* guarded(Function function) noexcept {
  try {
    const Result<void> result = attempt(function);
    return result ? nullptr : new weft_error{result.failure()};
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  }
}

/// Gives out a handle for what `make` returns.
template <class Handle, class Make>
weft_error* give(Handle** handle, Make make) noexcept {
  return guarded([&] {
    required(handle, "the place for the handle");
    *handle = new Handle{make()};  // NOLINT(bugprone-unhandled-exception-at-new): `guarded` catches it.
  });
}

/// The handle is made first, so that no operation runs that the program cannot wait for.
template <class Start>
weft_future* started(Start start) noexcept {
  try {
    auto future = std::make_unique<weft_future>();
    try {
      future->operation = start();
    } catch (const std::exception&) {
      future->operation = Future<>{Error::from_current_exception()};
    }
    return future.release();
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

}  // namespace weft::c
