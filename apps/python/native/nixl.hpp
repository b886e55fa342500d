// The calls of weft.nixl that an engine makes for each request. The rest of it is Python, in src/weft/nixl.
#pragma once

#include "interpreter.hpp"

namespace weft::python::nixl {

/// Raises the exception of that name in `weft.nixl`.
[[noreturn]] inline void raise_as(const char* kind, const std::string& message) {
  PyErr_SetObject(nb::module_::import_("weft.nixl._errors").attr(kind).ptr(), text_of(message).ptr());
  throw nb::python_error{};
}

/// NIXL takes a message as text or as bytes.
inline nb::bytes as_bytes(nb::handle message) {
  static constinit FromPackage convert{"weft.nixl._descriptors", "as_bytes"};
  return nb::borrow<nb::bytes>(PyBytes_CheckExact(message.ptr()) ? nb::borrow(message) : convert(message));
}

void bind_addresses(nb::module_& module);
void bind_prepared_list(nb::module_& module);
void bind_inbox(nb::module_& module);
void bind_transfers(nb::module_& module);

}  // namespace weft::python::nixl
