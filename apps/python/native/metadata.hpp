// A peer's metadata as Python holds it.
#pragma once

#include "worker.hpp"

namespace weft::python {

/// `weft.Metadata`
struct PyMetadata {
  Metadata metadata;
  nb::dict regions;
};

PyMetadata import_metadata(const PyContext& self, nb::handle blob);
void bind_metadata(nb::module_& module);

}  // namespace weft::python
