// Living beside the interpreter: its lock, its exit, its forks and its exceptions.
//
// One rule keeps the GIL and Weft's threads from waiting for each other: those threads never take the GIL, and never
// own a Python object. They leave C++ values in a `Queue`, and a Python thread fetches them.
#pragma once

#include <nanobind/nanobind.h>
#include <weft/error.hpp>

#include <algorithm>
#include <chrono>
#include <initializer_list>
#include <memory>
#include <string_view>
#include <utility>

namespace weft::python {

namespace nb = nanobind;
using namespace nb::literals;

/// Lets other Python threads run while it lives.
class WithoutGil {
 public:
  WithoutGil() noexcept : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  PyThreadState* thread_;
};

template <class Function>
auto without_gil(Function function) {
  const WithoutGil released;
  return function();
}

using Seconds = std::chrono::duration<double>;
inline constexpr Seconds for_ever{1e18};

/// Calls `wait(Seconds)` without the GIL until it returns true or `limit` has passed, and says which. In between it
/// runs Python's signal handlers, and throws what they raise.
template <class Wait>
bool wait_interruptibly(Seconds limit, Wait wait) {
  constexpr Seconds slice{0.05};
  const auto now = [&] { return limit < for_ever ? std::chrono::steady_clock::now().time_since_epoch() : Seconds{}; };
  const Seconds start = now();
  for (Seconds left = limit;;) {
    if (without_gil([&] { return wait(std::min(left, slice)); })) return true;
    if (PyErr_CheckSignals() != 0) throw nb::python_error{};
    left = limit - (now() - start);
    if (left <= Seconds::zero()) return false;
  }
}

/// Refuses NaN.
Seconds seconds_of(double seconds);

/// Remembers the process that made it. A forked child has none of Weft's threads, and shares memory with its parent.
class Birth {
 public:
  [[nodiscard]] bool is_inherited() const noexcept { return forks_ != forks_so_far(); }
  void refuse_if_inherited() const;

 private:
  static unsigned forks_so_far() noexcept;
  unsigned forks_ = forks_so_far();
};

/// Keeps a destructor from running.
template <class T>
void leak(T value) {
  [[maybe_unused]] const T* const for_good = new T{std::move(value)};
}

/// A Weft object whose destructor may block, and must not run in a forked child. Use it with the GIL held.
template <class T>
class Owned {
 public:
  Owned() = default;
  explicit Owned(T value) : value_(std::make_shared<T>(std::move(value))) {}
  Owned(Owned&&) noexcept = default;
  Owned& operator=(Owned&&) = delete;
  ~Owned() { reset(); }

  /// For a caller that drops many without the GIL. Null in a forked child.
  [[nodiscard]] std::shared_ptr<T> take() {
    if (value_ && birth_.is_inherited()) leak(std::exchange(value_, nullptr));
    return std::move(value_);
  }
  void reset() {
    std::shared_ptr<T> value = take();
    if (!value) return;
    const WithoutGil released;
    value.reset();
  }

  /// Null once it has been reset.
  [[nodiscard]] const std::shared_ptr<T>& get() const {
    birth_.refuse_if_inherited();
    return value_;
  }

 private:
  std::shared_ptr<T> value_;
  Birth birth_;
};

[[noreturn]] void refuse(Errc code, const std::string& message);

/// The `weft.Error` for a failure.
nb::object exception_for(const Error& error);
/// Makes it the current Python exception.
void set_exception(const Error& error);

/// Something from one of the package's Python modules, looked up at its first use and never released.
/// As a static it needs no guard, whose lock could deadlock with the GIL.
class FromPackage {
 public:
  constexpr FromPackage(const char* module, const char* name) noexcept : module_(module), name_(name) {}

  template <class... Arguments>
  nb::object operator()(Arguments&&... arguments) {
    if (found_ == nullptr) find();
    // Each converted argument lives until the call has returned.
    return call({nb::cast(std::forward<Arguments>(arguments)).ptr()...});
  }
  nb::handle get() {
    if (found_ == nullptr) find();
    return found_;
  }
  /// For a class: an object whose `__init__` has not run. To set its fields from here takes half as long.
  nb::object blank();

 private:
  void find();
  [[nodiscard]] nb::object call(std::initializer_list<PyObject*> arguments) const;

  const char* module_;
  const char* name_;
  PyObject* found_ = nullptr;
};

/// The name of an attribute on a fast path, where making the string anew would cost more than the look-up.
class Name {
 public:
  constexpr explicit Name(const char* text) noexcept : text_(text) {}

  nb::object of(nb::handle object) { return nb::getattr(object, interned()); }
  void set(nb::handle object, nb::handle value) { nb::setattr(object, interned(), value); }
  bool is_in(nb::handle object) { return nb::hasattr(object, interned()); }
  nb::handle interned() {
    if (interned_ == nullptr) interned_ = PyUnicode_InternFromString(text_);
    if (interned_ == nullptr) throw nb::python_error{};
    return interned_;
  }

 private:
  const char* text_;
  PyObject* interned_ = nullptr;
};

/// The bound `T` inside `object`, or null. Unlike nanobind's casts, it looks nothing up.
template <class T>
T* bound(nb::handle object) noexcept {
  static constinit PyTypeObject* type = nullptr;
  if (type == nullptr) type = reinterpret_cast<PyTypeObject*>(nb::type<T>().ptr());
  return PyObject_TypeCheck(object.ptr(), type) && nb::inst_ready(object) ? nb::inst_ptr<T>(object) : nullptr;
}

/// Text that may come from a peer, and so may not be UTF-8.
nb::object text_of(std::string_view text);
inline nb::bytes bytes_of(const auto& range) {
  return nb::bytes{reinterpret_cast<const char*>(range.data()), range.size()};
}

}  // namespace weft::python
