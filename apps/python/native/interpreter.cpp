// Taking the GIL back safely, counting forks, and making exceptions.
#include "interpreter.hpp"

#include <pthread.h>
#include <unistd.h>

#include <cmath>

namespace weft::python {
namespace {

/// Calls a function of Python's that may have to wait for the GIL, as any Python code may.
///
/// Once the interpreter is exiting, Python before 3.14 ends a daemon thread in that wait, with pthread_exit. To unwind
/// would release objects without the GIL, and abort in a noexcept frame. So the thread stays until the process is gone.
template <class Function>
auto taking_gil(Function function) {
  try {
    return function();
  } catch (...) {
    for (;;) ::pause();
  }
}

}  // namespace

WithoutGil::~WithoutGil() {
  taking_gil([&] { PyEval_RestoreThread(thread_); });
}

Seconds seconds_of(double seconds) {
  if (std::isnan(seconds)) refuse(Errc::invalid_argument, "the time in seconds is not a number");
  return std::clamp(Seconds{seconds}, Seconds::zero(), for_ever);
}

unsigned Birth::forks_so_far() noexcept {
  static unsigned forks = 0;
  [[maybe_unused]] static const int hook = ::pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

void Birth::refuse_if_inherited() const {
  if (!is_inherited()) return;
  refuse(Errc::invalid_argument, "this object belongs to the process that forked this one. Make a new Context here.");
}

void refuse(Errc code, const std::string& message) { throw Exception{Error{code, message}}; }

nb::object exception_for(const Error& error) {
  static constinit FromPackage make{"weft.errors", "_make"};
  error.detail_mark_seen();
  return make(error.code().value(), text_of(error.message()), error.real_size(), error.is_outcome_unknown());
}

void set_exception(const Error& error) {
  static constinit FromPackage to_raise{"weft._callbacks", "to_raise"};
  const nb::object exception = to_raise(exception_for(error));
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
}

void FromPackage::find() {
  const nb::object module = nb::steal(taking_gil([&] { return PyImport_ImportModule(module_); }));
  if (!module.is_valid()) throw nb::python_error{};
  found_ = nb::getattr(module, name_).release().ptr();
}

nb::object FromPackage::call(std::initializer_list<PyObject*> arguments) const {
  PyObject* result =
      taking_gil([&] { return PyObject_Vectorcall(found_, arguments.begin(), arguments.size(), nullptr); });
  if (result == nullptr) throw nb::python_error{};
  return nb::steal(result);
}

nb::object FromPackage::blank() {
  if (found_ == nullptr) find();
  PyObject* object = PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(found_), 0);
  if (object == nullptr) throw nb::python_error{};
  return nb::steal(object);
}

nb::object text_of(std::string_view text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace");
  if (decoded == nullptr) throw nb::python_error{};
  return nb::steal(decoded);
}

}  // namespace weft::python
